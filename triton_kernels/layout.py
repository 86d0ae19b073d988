"""Shapes, strides and the order of axes in memory. All of it works on symbolic sizes too."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch

Ints = tuple[int, ...]
T = TypeVar("T")


class Layout(NamedTuple):
    shape: Ints
    strides: Ints
    dtype: torch.dtype


class Span(NamedTuple):
    """`length` positions along one axis, from `start`, `step` apart."""

    start: int
    length: int
    step: int = 1

    @property
    def last(self) -> int:
        return self.start + (self.length - 1) * self.step

    def ascending(self) -> "Span":
        return self if self.step > 0 else Span(self.last, self.length, -self.step)


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def dense(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Layout:
    """A layout without gaps whose axes lie in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)  # type: ignore[assignment]
    return Layout(tuple(shape), tuple(strides), dtype)


def same_addresses(layout: Layout, strides: Sequence[int]) -> bool:
    """Whether `strides` put each element where the layout's do. Those of axes of length 1 do not matter."""
    return all([size == 1 or a == b for size, a, b in zip(layout.shape, layout.strides, strides, strict=True)])  # noqa: C419


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_order(shape: Sequence[int], *all_strides: Sequence[int]) -> Ints:
    """The axes from outermost to innermost, as PyTorch orders them: by the first strides that tell two axes apart."""

    def compare(inner: int, outer: int) -> int:
        for strides in all_strides:
            if strides[inner] != 0 and strides[outer] != 0:
                if strides[inner] != strides[outer]:
                    return 1 if strides[inner] > strides[outer] else -1
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # An insertion sort, because an expanded axis compares with no other.
    order = list(range(len(shape) - 1, -1, -1))
    for moving in range(1, len(order)):
        for place in range(moving - 1, -1, -1):
            verdict = compare(order[place], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[place], order[moving] = order[moving], order[place]
                moving = place
    return tuple(reversed(order))


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return len(shape) in (4, 5) and memory_order(shape, strides)[-1] == 1


def order_of_format(rank: int, channels_last: bool) -> Ints:
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def format_order(shape: Sequence[int], strides: Sequence[int]) -> Ints:
    """The order of the nearer of PyTorch's two memory formats."""
    return order_of_format(len(shape), is_channels_last(shape, strides))


def permuted(values: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple([values[axis] for axis in order])


def with_item(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def inner_product(left: Sequence[int], right: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(left, right, strict=True))


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of memory from a tensor's first to its last, with the gaps."""
    return inner_product([size - 1 for size in shape], strides) + 1 if all(shape) else 0
