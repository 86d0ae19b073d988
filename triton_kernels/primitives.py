"""What all kernels share: integer arguments that cause no recompiles, and arithmetic that is right in every dtype."""

from __future__ import annotations

from typing import Any

import torch

from tilegrad.triton_kernels.compat import INTERPRETING, inline, tl
from tilegrad.triton_kernels.layout import dtype_name

INTERPRETED = tl.constexpr(INTERPRETING)
VECTOR_BYTES = 16
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# An integer on its way to a kernel: any run-time factor, then a compile-time one. `read` multiplies them.
# The order matters. Triton 3.6 tells the specialisations of a function apart by where its constants lie, and not by
# where its run-time values do, so the two kinds must keep their constant in different places.
Number = tuple[Any, ...]


def _disguised(value: int) -> int:
    """Hides an integer from Triton's specialisation, which compiles anew for each that equals 1 or divides by 16.

    `do_not_specialize` would turn that off, but Triton ignores it inside tuples. -4 * value - 1 is odd and never 1.
    """
    return -4 * value - 1


@inline
def _undisguised(value: tl.tensor) -> tl.tensor:
    return (-1 - value) >> 2


def runtime(value: int, multiple: int = 1) -> Number:
    """A value of which the compiler learns only that `multiple` divides it."""
    return _disguised(value // multiple), tl.constexpr(multiple)


def constant(value: int) -> Number:
    return (tl.constexpr(value),)


def stride(value: int, multiple: int = 1) -> Number:
    """A run-time stride, unless it is 1: vector accesses need that known."""
    return constant(1) if value == 1 else runtime(value, multiple if value % multiple == 0 else 1)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which results of `dtype` are computed."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, dtype_name(dtype))


@inline
def read(number: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    if len(number) == 1:
        value = tl.full((), number[0], INDEX)
    else:
        value = _undisguised(number[0]).to(INDEX) * number[1]
    return value


@inline
def unravel(index: tl.tensor, sizes: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """Coordinates of a flat index, innermost first. The outermost size is not read."""
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(sizes) - 1):
        size = read(sizes[axis], INDEX)
        coordinates = coordinates + (index % size,)
        index = index // size
    return coordinates + (index,)


@inline
def offset_of(coordinates: tl.tuple, strides: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    offset = coordinates[0] * read(strides[0], INDEX)
    for axis in tl.static_range(1, len(strides)):
        offset += coordinates[axis] * read(strides[axis], INDEX)
    return offset


@inline
def cast_to(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`value.to(DTYPE)`. The interpreter truncates to bfloat16 and garbles its subnormals, so there bits are moved."""
    if INTERPRETED and value.dtype != DTYPE:
        if value.dtype == tl.bfloat16:
            value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        if DTYPE.is_bf16():
            value = value.to(tl.float32)
            bits = value.to(tl.uint32, bitcast=True)
            bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
            value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return value.to(DTYPE)


@inline
def widen(value: tl.tensor) -> tl.tensor:
    """Half precision as float32; anything else as it is."""
    if value.dtype == tl.float16 or value.dtype == tl.bfloat16:
        value = cast_to(value, tl.float32)
    return value


@inline
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, cast_to(value, pointers.dtype.element_ty), mask)


@inline
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # Its bfloat16 product is wrong.
        left, right = widen(left), widen(right)
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
