"""Division with broadcasting and type promotion, and Paddle's gradient operators, as functions."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat
from tilegrad.layers.core.arguments import check_beside, check_tensor, integer, remembered, shape_of
from tilegrad.layers.core.operator import ONE
from tilegrad.layers.core.routing import state
from tilegrad.layers.division.ops import DIVIDE, RAW_GRADIENTS, RAW_SECOND_GRADIENTS
from tilegrad.triton_kernels.division.planning import Division
from tilegrad.triton_kernels.layout import Ints
from tilegrad.triton_kernels.primitives import FLOATS

INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class ZeroDivisorError(ZeroDivisionError, ValueError, RuntimeError):
    """An integer divisor of zero. It is a bad argument like any other, and a RuntimeError as from `torch.div`."""


class _Kind(NamedTuple):
    """What promotion and broadcasting need to know of an operand."""

    shape: Ints
    dtype: torch.dtype
    is_number: bool


def _operand(name: str, value: Any) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(value, Tensor):
        check_tensor(name, value)
        return value, (value.shape, value.dtype, False)
    if isinstance(value, bool):
        return int(value), ((), torch.bool, True)
    if isinstance(value, (float, torch.SymFloat)):
        return value, ((), torch.float64, True)
    if isinstance(value, (int, torch.SymInt)):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{name} must fit in int64, got {value}")
        return value, ((), torch.int64, True)
    if isinstance(value, numbers.Real):
        return _operand(name, integer(name, value) if isinstance(value, numbers.Integral) else float(value))
    raise TypeError(f"{name} must be a tensor or a real number, got {type(value).__name__}")


def _promoted(x: _Kind, y: _Kind, default: torch.dtype) -> torch.dtype:
    """`torch.result_type`, which Dynamo cannot trace: tensors outrank 0-d tensors, and those outrank numbers."""

    def rank(kind: _Kind) -> int:
        return 0 if kind.is_number else 2 if kind.shape else 1

    def category(kind: _Kind) -> int:
        return 2 if kind.dtype.is_floating_point else 0 if kind.dtype == torch.bool else 1

    if rank(x) == rank(y):
        return torch.promote_types(x.dtype, y.dtype)
    higher, lower = (x, y) if rank(x) > rank(y) else (y, x)
    if category(lower) <= category(higher):
        return higher.dtype
    return default if lower.is_number and lower.dtype.is_floating_point else lower.dtype


def _placed(shape: Ints, rank: int, axis: int) -> Ints:
    """Paddle's alignment: `shape` starts at `axis` of `rank` axes. Trailing ones may overhang."""
    if axis == -1 or not shape:
        return tuple(shape)
    if not 0 <= axis < rank or any([size != 1 for size in shape[rank - axis :]]):  # noqa: C419
        raise ValueError(f"axis must be -1 or place shape {tuple(shape)} within {rank} axes, got {axis}")
    return (*shape, *(1,) * rank)[: rank - axis]


def _aligned(x_shape: Ints, y_shape: Ints, axis: int) -> tuple[Ints, Ints, Ints]:
    """The quotient's shape, and those with which x and y broadcast to it by NumPy's rule."""
    x, y, rank = tuple(x_shape), tuple(y_shape), max(len(x_shape), len(y_shape))
    if axis < -1 or (len(x) == len(y) and axis > 0 and x != y):
        raise ValueError(f"axis must be -1 or place shapes {x} and {y} on each other, got {axis}")
    if len(x) < len(y):
        x = _placed(x, rank, axis)
    elif len(y) < len(x):
        y = _placed(y, rank, axis)
    shape = []
    for left, right in zip((1,) * (rank - len(x)) + x, (1,) * (rank - len(y)) + y, strict=True):
        if left != 1 and right != 1 and left != right:
            raise ValueError(f"shapes {tuple(x_shape)} and {tuple(y_shape)} do not broadcast with axis={axis}")
        shape.append(right if left == 1 else left)
    return tuple(shape), x, y


def check_rounding_mode(rounding_mode: object) -> None:
    if rounding_mode not in (None, "trunc", "floor"):
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")


@remembered
def _division(x_kind: Any, y_kind: Any, axis: int, rounding_mode: str | None, default: torch.dtype) -> Division:
    x, y = _Kind(*x_kind), _Kind(*y_kind)
    check_rounding_mode(rounding_mode)
    if x.is_number and y.is_number:
        raise TypeError("x or y must be a tensor, got two numbers")
    for name, kind in (("x", x), ("y", y)):
        if kind.dtype not in (*FLOATS, *INTEGERS, torch.bool):
            raise TypeError(f"{name} must be float16, bfloat16, float32, float64, integer or bool, got {kind.dtype}")
    dtype = _promoted(x, y, default)
    if rounding_mode is None and not dtype.is_floating_point:
        dtype = default
    if dtype == torch.bool:
        raise TypeError(f"rounding_mode={rounding_mode!r} needs numbers, got two bool operands")
    return Division(_aligned(x.shape, y.shape, axis), (dtype, x.dtype, y.dtype), rounding_mode)


def _is_readable(value: Any) -> bool:
    """Whether the host can see a tensor's values at once, and no trace would take them for constants."""
    return value.is_cpu and not is_dynamo_compiling() and compat.are_plain((value,))


def _check_divisor(y: Any, dtype: torch.dtype) -> None:
    has_zero = (_is_readable(y) and bool((y.to(dtype) == 0).any())) if isinstance(y, Tensor) else y == 0
    if has_zero:
        raise ZeroDivisorError("y must not be or hold 0 in integer division (ZeroDivisionError)")


def _beside(name: str, value: Tensor, other_name: str, other: Tensor) -> Any:
    """As in PyTorch, a 0-d CPU tensor may meet a tensor on any device."""
    if value.dim() or not value.is_cpu:
        check_beside(name, value, other_name, other)
    return value.item() if _is_readable(value) and not value.requires_grad else value.to(other.device)


def _reshaped(value: Any, shape: Ints) -> Any:
    return value.reshape(shape) if isinstance(value, Tensor) and value.shape != shape else value


def divide(x: Tensor | float, y: Tensor | float, *, axis: int = -1, rounding_mode: str | None = None) -> Tensor:
    """`torch.div`, with both gradients from one pass. `axis` says where the operand of lower rank starts."""
    (x, x_kind), (y, y_kind) = _operand("x", x), _operand("y", y)
    division = _division(
        x_kind, y_kind, axis if type(axis) is int else integer("axis", axis), rounding_mode, torch.get_default_dtype()
    )
    if not division.dtypes[0].is_floating_point:
        x, y = _in_range("x", x, division.dtypes[0]), _in_range("y", y, division.dtypes[0])
        if 0 not in division.shapes[0]:
            _check_divisor(y, division.dtypes[0])
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.device != y.device:
        x, y = (_beside("x", x, "y", y), y) if x.is_cpu else (x, _beside("y", y, "x", x))
    if axis != -1:
        x, y = _reshaped(x, division.shapes[1]), _reshaped(y, division.shapes[2])
    return DIVIDE(state.route, division, ONE, x, y)[0]


def _in_range(name: str, value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, int) and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise ValueError(f"{name} must fit in {dtype}, the dtype of the quotient, got {value}")
    return value


@remembered
def _raw_division(x_shape: Ints, y_shape: Ints, out_shape: Ints, axis: int, dtypes: Any) -> Division:
    shapes = _aligned(x_shape, y_shape, axis)
    if shapes[0] != tuple(out_shape):
        raise ValueError(f"out must have shape {shapes[0]}, that of x and y broadcast, got {tuple(out_shape)}")
    return Division(shapes, dtypes)


def _raw_operands(y: Tensor, out: Tensor, x_shape: Any, axis: int, **others: Tensor) -> Division:
    """Checks the operands of one of Paddle's gradient operators."""
    check_tensor("out", out)
    for name, tensor in {"out": out, "y": y, **others}.items():
        check_beside(name, tensor, "out", out)
        if tensor.dtype not in (*FLOATS, torch.int32, torch.int64):
            raise TypeError(f"{name} must be float16, bfloat16, float32, float64, int32 or int64, got {tensor.dtype}")
        if tensor.dtype != out.dtype and not (tensor.is_floating_point() and out.is_floating_point()):
            raise TypeError(f"{name} must be {out.dtype} like out, unless both are floating point, got {tensor.dtype}")
        like = {"grad": out, "dx": out, "ddy": y}.get(name, tensor)
        if tensor.shape != like.shape:
            raise ValueError(f"{name} must have shape {tuple(like.shape)}, got {tuple(tensor.shape)}")
    x_shape = out.shape if x_shape is None else x_shape
    division = _raw_division(x_shape, y.shape, out.shape, integer("axis", axis), (out.dtype, out.dtype, y.dtype))
    if not out.is_floating_point() and out.numel():
        _check_divisor(y, y.dtype)
    return division


def divide_grad(
    grad: Tensor, y: Tensor, out: Tensor, *, x_shape: Sequence[int] | None = None, axis: int = -1
) -> tuple[Tensor, Tensor]:
    """Paddle's elementwise_div_grad: dx and dy from the quotient. `x_shape` is by default that of `out`."""
    x_shape = None if x_shape is None else shape_of("x_shape", x_shape)
    division = _raw_operands(y, out, x_shape, axis, grad=grad)
    _, dx, dy = RAW_GRADIENTS(state.route, division, (False, True, True), grad, out, _reshaped(y, division.shapes[2]))
    return dx if x_shape is None else _reshaped(dx, x_shape), _reshaped(dy, y.shape)


def divide_grad_grad(
    y: Tensor, out: Tensor, dx: Tensor, ddx: Tensor | None = None, ddy: Tensor | None = None, *, axis: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Paddle's elementwise_div_grad_grad: dy with `out` held fixed, dout and ddout. `dx` is the unreduced grad / y."""
    cotangents = {name: tensor for name, tensor in (("ddx", ddx), ("ddy", ddy)) if tensor is not None}
    ddx_shape = ddx.shape if isinstance(ddx, Tensor) else None
    if ddx is None and isinstance(y, Tensor) and isinstance(out, Tensor) and y.dim() == out.dim():
        axis = min(integer("axis", axis), -1)  # It can only have placed x, of which nothing is left.
    (shape, x_shape, y_shape), dtypes, _ = _raw_operands(y, out, ddx_shape, axis, dx=dx, **cotangents)
    operands = dx, out, _reshaped(y, y_shape), _reshaped(ddx, x_shape), _reshaped(ddy, y_shape)
    ddout, dout, dy = RAW_SECOND_GRADIENTS(state.route, Division((shape, shape, y_shape), dtypes), ONE * 3, *operands)
    return _reshaped(dy, y.shape), dout, ddout
