"""Test inputs as short descriptions. They shrink well, and their `repr` is the Python that rebuilds them."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tilegrad.harness.memory import MARGIN_BYTES, poison
from tilegrad.triton_kernels.layout import Ints, dense, inner_product, with_item

FAR = 2**31


def _short_repr(value: Any) -> str:
    def is_default(item: dataclasses.Field[Any]) -> bool:
        default = item.default_factory() if callable(item.default_factory) else item.default
        return bool(getattr(value, item.name) == default)

    items = (f"{item.name}={getattr(value, item.name)!r}" for item in dataclasses.fields(value) if not is_default(item))
    return f"{type(value).__name__}({', '.join(items)})"


@dataclass(frozen=True, repr=False)
class Array:
    """A tensor: its shape and dtype, how it lies in memory, and what kind of values it holds.

    Args:
        shape, dtype: such as (2, 3) and "float16".
        order, gap, step, offset, expanded, far: its strides, as each field below says.
        values, seed: what it holds.

    Example:
        >>> Array((2, 3), order=(1, 0)).build("cpu").stride()
        (1, 2)
    """

    shape: Ints
    dtype: str = "float32"
    order: Ints | None = None  # the axes from outermost to innermost; by default as they come
    gap: int | None = None  # an axis of which memory holds more than is used, as after a slice
    step: int = 1  # between neighbours on the innermost axis
    offset: int = 0  # in elements, from an aligned address
    expanded: Ints = ()  # axes of stride 0
    far: bool = False  # stretches one axis past offset 2^31
    values: str = "normal"  # or "whole", "wide", "distant" (from zero) or "special"; none but the last has zeros
    seed: int = 0

    __repr__ = _short_repr

    def build(self, device: str | torch.device) -> torch.Tensor:
        """The tensor, in a buffer that is poisoned wherever the tensor is not."""
        dtype = getattr(torch, self.dtype)
        stored = tuple(min(size, 1) if axis in self.expanded else size for axis, size in enumerate(self.shape))
        padded = stored if self.gap is None else with_item(stored, self.gap, stored[self.gap] + 3)
        strides = tuple(self.step * s for s in dense(padded, self.order or range(len(stored)), dtype).strides)
        margin = MARGIN_BYTES // dtype.itemsize
        tensor = self._stretched(stored, strides, dtype, device) if self.far else None
        if tensor is None:
            buffer = poison(
                torch.empty(2 * margin + self.offset + self.step * math.prod(padded), dtype=dtype, device=device)
            )
            tensor = buffer.as_strided(stored, strides, margin + self.offset)
        return tensor.copy_(torch.from_numpy(self._numbers(stored, dtype))).expand(self.shape).detach()

    def _stretched(self, shape: Ints, strides: Ints, dtype: torch.dtype, device: Any) -> torch.Tensor | None:
        """None if there is no axis to stretch or no room. Host pages that are never touched cost nothing."""
        if max(shape, default=0) < 2 or 0 in shape:
            return None
        axis = shape.index(min(size for size in shape if size > 1))
        span = inner_product(shape, strides)
        strides = with_item(strides, axis, max(FAR // (shape[axis] - 1) + 1, span))
        start = (
            FAR if torch.device(device).type == "cpu" else 0
        )  # A wrapped offset then reads zeros, and does not crash.
        try:
            buffer = torch.empty(start + strides[axis] * (shape[axis] - 1) + span + 1, dtype=dtype, device=device)
        except RuntimeError:
            return None
        return buffer.as_strided(shape, strides, start)

    def _numbers(self, shape: Ints, dtype: torch.dtype) -> np.ndarray:
        random = np.random.default_rng(self.seed)
        signs = random.choice([-1, 1], shape) if dtype.is_signed else np.ones(shape, int)
        if dtype == torch.bool:
            return np.asarray(random.random(shape) < 0.5)
        if self.values == "whole" or not dtype.is_floating_point:
            return np.asarray(signs * random.integers(1, 12 if self.values == "whole" else 100, shape))
        info = torch.finfo(dtype)
        if self.values == "wide":  # the whole range, subnormals included; in float64, what float32 can hold
            info = torch.finfo(torch.float32) if dtype == torch.float64 else info
            return np.asarray(signs * 2 ** random.uniform(math.log2(info.tiny * info.eps), math.log2(info.max), shape))
        numbers = signs * 2 ** random.uniform(-2, 2, shape)
        if self.values == "distant":
            numbers = numbers + min(1e4, 4 / math.sqrt(info.eps))
        if self.values == "special":
            is_special = np.asarray(random.random(shape) < min(0.25, 2 / max(1, math.prod(shape))))
            is_special.reshape(-1)[:: 1 if random.random() < 0.5 else -1][:1] = True  # Faults gather at the edges.
            numbers = np.where(is_special, random.choice([0, -0.0, np.inf, -np.inf, np.nan], shape), numbers)
        return np.asarray(numbers)


@dataclass(frozen=True, repr=False)
class Case:
    """One call: `function(*inputs, **options)`, where an input is an `Array`, a number or None.

    Args:
        inputs, options: the positional and the keyword arguments.
        seed, as_large: as each field below says.

    Example:
        >>> Case((Array((2, 4, 3)),), {"groups": 2})
        Case(inputs=(Array(shape=(2, 4, 3)),), options={'groups': 2})
    """

    inputs: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0  # picks the gradients to ask for and the cotangents' layouts; 0: all, laid out like the results
    as_large: bool = False  # gives tilegrad's kernels the tiles of an input that fills the GPU

    __repr__ = _short_repr
