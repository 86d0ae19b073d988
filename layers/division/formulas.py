"""Division and its broadcasting in plain PyTorch, for any size. TorchScript can compile all of it."""

import torch
from torch import Tensor


def _placed(shape: list[int], rank: int, axis: int) -> list[int]:
    """Paddle's alignment: `shape` starts at `axis` of `rank` axes. Trailing ones may overhang."""
    if axis == -1 or len(shape) == 0 or len(shape) == rank:
        return shape
    if axis >= rank or any([size != 1 for size in shape[rank - axis :]]):  # noqa: C419
        raise ValueError(f"axis must be -1 or place shape {shape} within {rank} axes, got {axis}")
    return (shape + [1] * rank)[: rank - axis]


def aligned_shapes(x_shape: list[int], y_shape: list[int], axis: int) -> tuple[list[int], list[int]]:
    """The shapes with which x and y broadcast by NumPy's rule."""
    if axis < -1 or (len(x_shape) == len(y_shape) and axis > 0 and x_shape != y_shape):
        raise ValueError(f"axis must be -1 or place shapes {x_shape} and {y_shape} on each other, got {axis}")
    rank = max(len(x_shape), len(y_shape))
    return _placed(x_shape, rank, axis), _placed(y_shape, rank, axis)


def reshaped(value: Tensor, shape: list[int]) -> Tensor:
    """Alignment only adds or drops ones, so the rank tells whether there is anything to do."""
    return value if value.dim() == len(shape) else value.reshape(shape)


def quotient(x: Tensor, y: Tensor, dtype: torch.dtype, rounding_mode: str | None, is_by_number: bool = False) -> Tensor:
    """Computed in float32 or, if either operand is that, in float64, and rounded once to `dtype`."""
    wide = dtype
    if x.new_empty([0], dtype=dtype).is_floating_point():
        wide = torch.float64 if torch.float64 in [x.dtype, y.dtype, dtype] else torch.float32
        # torch.div rounds a quotient of tensors to their dtype before it truncates.
        if rounding_mode is not None and rounding_mode == "trunc" and not is_by_number:
            return torch.div(x.to(wide), y.to(wide)).to(dtype).trunc()
    if rounding_mode is None:
        return torch.div(x.to(wide), y.to(wide)).to(dtype)
    return torch.div(x.to(wide), y.to(wide), rounding_mode=rounding_mode).to(dtype)


def divide(x: Tensor, y: Tensor, axis: int, rounding_mode: str | None) -> Tensor:
    """All of `functional.divide`, for tensors."""
    x_shape, y_shape = aligned_shapes(list(x.shape), list(y.shape), axis)
    x, y = reshaped(x, x_shape), reshaped(y, y_shape)
    ones = [operand.new_ones([1] * operand.dim()) for operand in [x, y]]
    return quotient(x, y, torch.div(ones[0], ones[1], rounding_mode=rounding_mode).dtype, rounding_mode)
