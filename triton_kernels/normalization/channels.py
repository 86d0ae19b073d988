"""What kernels hold for each channel of a norm.

A *table* has five rows of channels: mean, 1 / deviation, weight, bias and variance. The forward pass makes it, and the
backward pass gets it saved. *Parts* are the sums of single programs, which a later launch merges in a fixed order.
They lie as (field, channel, part), so that it reads a channel's side by side.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.launch import Operand, Plan
from tilegrad.triton_kernels.layout import Layout, dense
from tilegrad.triton_kernels.primitives import accumulator

MEAN, VARIANCE = 0, 4  # rows
MOMENT_FIELDS = 3  # count, mean, and the sum of squared distances from it
GRADIENT_FIELDS = 2  # the sums of the gradient, and of the gradient times x - mean


def table_layout(channels: int, dtype: torch.dtype) -> Layout:
    return dense((5, channels), (0, 1), accumulator(dtype))


def allocate_fields(plan: Plan, fields: int, maps: Operand, parts: int) -> Operand:
    return plan.allocate(dense((fields, maps.shape[1], parts), (0, 1, 2), accumulator(maps.dtype)))


class Coefficients(NamedTuple):
    mean: tl.tensor
    scale: tl.tensor
    shift: tl.tensor


@inline
def load_coefficients(table: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> Coefficients:
    at, exists = table + channel, channel < channels
    scale = tl.load(at + channels, exists, 0) * tl.load(at + 2 * channels, exists, 0)
    return Coefficients(tl.load(at, exists, 0), scale, tl.load(at + 3 * channels, exists, 0))


@inline
def normalized(value: tl.tensor, coefficients: Coefficients) -> tl.tensor:
    """Folding the mean into the shift would save an instruction, and a constant channel would not come out as 0."""
    return (value - coefficients.mean) * coefficients.scale + coefficients.shift


class Moments(NamedTuple):
    """Sums of distances from a pivot. That is one of the values, so a large mean cancels nothing."""

    pivot: tl.tensor
    total: tl.tensor
    squares: tl.tensor


@inline
def add_value(moments: Moments, value: tl.tensor, exists: tl.tensor) -> Moments:
    distance = tl.where(exists, value - moments.pivot, 0.0)
    return Moments(moments.pivot, moments.total + distance, moments.squares + distance * distance)


@inline
def _sum(tile: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """A number and not a tile of one, for which Triton 3.6 would have every thread compute all that leads to it."""
    return tl.sum(tl.sum(tile, 1), 0) if WHOLE else tl.sum(tile, 0, keep_dims=True)


@inline
def merge_tile(moments: Moments, count: tl.tensor, WHOLE: tl.constexpr) -> tl.tuple:
    """The fields of each column of a tile, or of the WHOLE of it. `count` values went into each element."""
    count = count.to(moments.total.dtype) + tl.zeros_like(moments.total)
    pivots = tl.where(count > 0, moments.pivot, float("-inf"))
    pivot = tl.max(tl.max(pivots, 1), 0) if WHOLE else tl.max(pivots, 0, keep_dims=True)
    all_values = _sum(count, WHOLE)
    own = moments.total / tl.maximum(count, 1.0)
    distance = tl.where(count > 0, (moments.pivot - pivot) + own, 0.0)
    mean = _sum(count * distance, WHOLE) / tl.maximum(all_values, 1.0)
    squares = (moments.squares - moments.total * own) + count * (distance - mean) * (distance - mean)
    return all_values, tl.where(all_values > 0, pivot + mean, 0.0), _sum(squares, WHOLE)


@inline
def sum_tiles(first: tl.tensor, second: tl.tensor, WHOLE: tl.constexpr) -> tl.tuple:
    return _sum(first, WHOLE), _sum(second, WHOLE)


@inline
def store_fields(
    parts: tl.tensor, fields: tl.tuple, channel: tl.tensor, part: tl.tensor, channels: tl.tensor, count: tl.tensor
) -> None:
    """`count` is the number of parts of each channel."""
    for field in tl.static_range(len(fields)):
        tl.store(parts + ((field * channels + channel) * count + part), fields[field], channel < channels)


@inline
def count_batch(counter: tl.tensor) -> None:
    """Done where moments are taken. The programs that merge them all read the counter, so none may write it."""
    if counter is not None:
        if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
            tl.store(counter, tl.load(counter) + 1)
