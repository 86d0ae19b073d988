"""Division with broadcasting and type promotion, and Paddle's gradient operators, as functions."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat
from tilegrad.layers.core.arguments import check_beside, check_tensor, integer, shape_of
from tilegrad.layers.core.entrance import Entrance, Way
from tilegrad.layers.core.operator import THE_RESULT
from tilegrad.layers.division import formulas
from tilegrad.layers.division.ops import QUOTIENT, RAW_GRADIENTS, RAW_SECOND_GRADIENTS
from tilegrad.triton_kernels.division.planning import Division, Terms
from tilegrad.triton_kernels.layout import Ints
from tilegrad.triton_kernels.primitives import FLOATS

INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_FLOAT32_TINY, _FLOAT32_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


class ZeroDivisorError(ZeroDivisionError, ValueError, RuntimeError):
    """An integer divisor of zero. It is a bad argument like any other, and a RuntimeError as from `torch.div`."""


class _Kind(NamedTuple):
    """What promotion and broadcasting need to know of an operand."""

    shape: Ints
    dtype: torch.dtype
    is_number: bool


def _number(name: str, value: Any) -> Any:
    """As one of Python's own, or a symbol for one."""
    if isinstance(value, (bool, torch.SymFloat, torch.SymInt)):
        return value
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"{name} must fit in int64, got {value}")
        return int(value)
    if isinstance(value, numbers.Real):
        return value if type(value) is float else float(value)
    raise TypeError(f"{name} must be a tensor or a real number, got {type(value).__name__}")


def _is_beyond_float32(value: Any) -> bool:
    return isinstance(value, float) and (0 < abs(value) < _FLOAT32_TINY or _FLOAT32_MAX < abs(value) < math.inf)


def _kind(name: str, value: Any) -> _Kind:
    if not isinstance(value, Tensor):
        is_float = isinstance(value, (float, torch.SymFloat))
        return _Kind((), torch.bool if isinstance(value, bool) else torch.float64 if is_float else torch.int64, True)
    check_tensor(name, value)
    if value.dtype not in (*FLOATS, *INTEGERS, torch.bool):
        raise TypeError(f"{name} must be float16, bfloat16, float32, float64, integer or bool, got {value.dtype}")
    return _Kind(tuple(value.shape), value.dtype, False)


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


def _aligned(x_shape: Ints, y_shape: Ints, axis: int) -> Terms:
    """The quotient's shape, and those with which x and y broadcast to it by NumPy's rule."""
    x, y = formulas.aligned_shapes(list(x_shape), list(y_shape), axis)
    shape, rank = [], max(len(x), len(y))
    for left, right in zip([1] * (rank - len(x)) + x, [1] * (rank - len(y)) + y, strict=True):
        if left != 1 and right != 1 and left != right:
            raise ValueError(f"shapes {tuple(x_shape)} and {tuple(y_shape)} do not broadcast with axis={axis}")
        shape.append(right if left == 1 else left)
    return Terms(tuple(shape), tuple(x), tuple(y))


def check_rounding_mode(rounding_mode: object) -> None:
    if rounding_mode not in (None, "trunc", "floor"):
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")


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
    return formulas.reshaped(value, list(shape)) if isinstance(value, Tensor) else value


def _check_range(name: str, value: Any, dtype: torch.dtype) -> None:
    if isinstance(value, int) and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise ValueError(f"{name} must fit in {dtype}, the dtype of the quotient, got {value}")


@Entrance
def _divide(x: Any, y: Any, axis: Any, rounding_mode: str | None, has_extreme_number: bool) -> Way:
    kinds, axis = (_kind("x", x), _kind("y", y)), integer("axis", axis)
    check_rounding_mode(rounding_mode)
    if kinds[0].is_number and kinds[1].is_number:
        raise TypeError("x or y must be a tensor, got two numbers")
    dtype = _promoted(*kinds, torch.get_default_dtype())
    if rounding_mode is None and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype == torch.bool:
        raise TypeError(f"rounding_mode={rounding_mode!r} needs numbers, got two bool operands")
    tensors = [kind.dtype for kind in kinds if not kind.is_number]
    is_wide = dtype in FLOATS[:3] and (has_extreme_number or torch.float64 in tensors)
    shapes = _aligned(kinds[0].shape, kinds[1].shape, axis)
    division = Division(shapes, Terms(dtype, kinds[0].dtype, kinds[1].dtype), rounding_mode, is_wide)
    is_apart = len(tensors) == 2 and x.device != y.device

    def adapt(x: Any, y: Any) -> tuple[Any, Any]:
        x, y = (int(value) if isinstance(value, bool) else value for value in (x, y))
        if not dtype.is_floating_point:
            _check_range("x", x, dtype)
            _check_range("y", y, dtype)
            if 0 not in shapes.out:
                _check_divisor(y, dtype)
        if is_apart:
            x, y = (_beside("x", x, "y", y), y) if x.is_cpu else (x, _beside("y", y, "x", x))
        return _reshaped(x, shapes.x), _reshaped(y, shapes.y)

    is_direct = dtype.is_floating_point and axis == -1 and not is_apart and torch.bool not in division.dtypes
    follows_default = not any([its.is_floating_point for its in tensors])  # noqa: C419
    return Way(QUOTIENT, division, THE_RESULT, None if is_direct else adapt, is_lasting=not follows_default)


def divide(x: Tensor | float, y: Tensor | float, *, axis: int = -1, rounding_mode: str | None = None) -> Tensor:
    """`torch.div`, with both gradients from one pass, and a gradient for `y` that keeps its range.

    Args:
        x, y: real tensors that broadcast, or one tensor and one number.
        axis: -1 for NumPy's broadcasting. Any other is the axis at which the operand of lower rank starts.
        rounding_mode: None, "trunc" or "floor". With either of the last two the gradient is zero.

    Returns:
        The quotient, in the dtype that `torch.div` would give.

    Example:
        >>> divide(torch.ones(1, 2, 2), torch.tensor([2.0, 4.0]), axis=1)[0, :, 0]
        tensor([0.5000, 0.2500])
    """
    has_extreme_number = False
    if not isinstance(y, Tensor):
        y = _number("y", y)
        has_extreme_number = _is_beyond_float32(y)
    if not isinstance(x, Tensor):
        x = _number("x", x)
        has_extreme_number = _is_beyond_float32(x)
    return _divide((axis, rounding_mode, has_extreme_number), x, y)[0]


def _raw_division(y: Tensor, out: Tensor, x_shape: Any, axis: int, **others: Tensor) -> Division:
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
    shapes = _aligned(out.shape if x_shape is None else x_shape, y.shape, integer("axis", axis))
    if shapes.out != tuple(out.shape):
        raise ValueError(f"out must have shape {shapes.out}, that of x and y broadcast, got {tuple(out.shape)}")
    return Division(Terms(tuple(out.shape), shapes.x, shapes.y), Terms(out.dtype, out.dtype, y.dtype))


def _raw_way(operator: Any, division: Division, needs: Terms, shapes: Sequence[Ints], operands: Sequence[Any]) -> Way:
    """`shapes` are those that the operands are to have. The third is the divisor."""

    def adapt(*operands: Any) -> tuple[Any, ...]:
        if not division.dtypes.out.is_floating_point and 0 not in division.shapes.out:
            _check_divisor(operands[2], division.dtypes.y)
        return tuple([_reshaped(operand, shape) for operand, shape in zip(operands, shapes, strict=True)])

    is_aligned = all([it is None or it.dim() == len(shape) for it, shape in zip(operands, shapes, strict=True)])  # noqa: C419
    return Way(operator, division, needs, None if is_aligned and division.dtypes.out.is_floating_point else adapt)


@Entrance
def _divide_grad(grad: Tensor, out: Tensor, y: Tensor, x_shape: Any, axis: int) -> Way:
    division = _raw_division(y, out, x_shape, axis, grad=grad)
    full, _, y_shape = division.shapes
    return _raw_way(RAW_GRADIENTS, division, Terms(x=True, y=True), (full, full, y_shape), (grad, out, y))


def divide_grad(
    grad: Tensor, y: Tensor, out: Tensor, *, x_shape: Sequence[int] | None = None, axis: int = -1
) -> tuple[Tensor, Tensor]:
    """Paddle's elementwise_div_grad: the gradients of a division, from its quotient.

    Args:
        grad: the gradient of `out`, in its shape.
        y: the divisor.
        out: the quotient.
        x_shape: that of the dividend; by default that of `out`.
        axis: as in `divide`.

    Returns:
        dx and dy, summed to the shapes of x and `y`.

    Example:
        >>> divide_grad(torch.ones(2), y=torch.tensor([2.0]), out=torch.tensor([3.0, 1.0]))
        (tensor([0.5000, 0.5000]), tensor([-2.]))
    """
    x_shape = None if x_shape is None else shape_of("x_shape", x_shape)
    _, dx, dy = _divide_grad((x_shape, axis), grad, out, y)
    return dx if x_shape is None else _reshaped(dx, x_shape), _reshaped(dy, y.shape)


@Entrance
def _divide_grad_grad(dx: Tensor, out: Tensor, y: Tensor, ddx: Tensor | None, ddy: Tensor | None, axis: int) -> Way:
    cotangents = {name: tensor for name, tensor in (("ddx", ddx), ("ddy", ddy)) if tensor is not None}
    if ddx is None and isinstance(y, Tensor) and isinstance(out, Tensor) and y.dim() == out.dim():
        axis = min(integer("axis", axis), -1)  # It can only have placed x, of which nothing is left.
    first = _raw_division(y, out, ddx.shape if isinstance(ddx, Tensor) else None, axis, dx=dx, **cotangents)
    full, x_shape, y_shape = first.shapes
    division, shapes = Division(Terms(full, full, y_shape), first.dtypes), (full, full, y_shape, x_shape, y_shape)
    return _raw_way(RAW_SECOND_GRADIENTS, division, Terms(out=True, x=True, y=True), shapes, (dx, out, y, ddx, ddy))


def divide_grad_grad(
    y: Tensor, out: Tensor, dx: Tensor, ddx: Tensor | None = None, ddy: Tensor | None = None, *, axis: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Paddle's elementwise_div_grad_grad: the gradients of `divide_grad`, with `out` held fixed.

    Args:
        y: the divisor.
        out: the quotient.
        dx: grad / y, in the shape of `out`.
        ddx, ddy: the gradients of dx and dy, in the shapes of x and `y`. A missing one counts as zero.
        axis: as in `divide`.

    Returns:
        dy in the shape of `y`; then dout and ddout in that of `out`.

    Example:
        >>> two, three = torch.tensor([2.0]), torch.tensor([3.0])
        >>> divide_grad_grad(y=two, out=three, dx=1 / two, ddy=two)
        (tensor([1.5000]), tensor([-1.]), tensor([-3.]))
    """
    ddout, dout, dy = _divide_grad_grad((axis,), dx, out, y, ddx, ddy)
    return _reshaped(dy, y.shape), dout, ddout
