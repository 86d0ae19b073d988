"""Merges the parts of each channel in a fixed order: into a table forward, and into gradients backward."""

from __future__ import annotations

from typing import Any

from tilegrad.triton_kernels.compat import Config, inline, kernel, tl
from tilegrad.triton_kernels.launch import Operand, Plan
from tilegrad.triton_kernels.layout import cdiv, dense
from tilegrad.triton_kernels.normalization.channels import table_layout
from tilegrad.triton_kernels.normalization.run import Norm, NormTensors
from tilegrad.triton_kernels.primitives import read, runtime, store, widen

TILE_ELEMENTS = 1024


@inline
def _load_field(parts: tl.tensor, row: tl.tensor, part: tl.tensor, exists: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(parts + row[:, None] * count + part[None, :], exists[:, None] & (part < count)[None, :], 0)


@inline
def _load_vector(vector: tl.tensor, stride: tl.tensor, channel: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return widen(tl.load(vector + channel * stride, exists, 0)).to(tl.float64)


@inline
def _merge_moments(
    parts: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    BLOCK_PARTS: tl.constexpr,
) -> tl.tuple:
    """Mean and biased variance, in two passes over the parts. The first part is never empty."""
    exists = channel < channels
    pivot = tl.load(parts + (channels + channel) * count, exists, 0)
    totals = tl.full((channel.shape[0], BLOCK_PARTS), 0, parts.dtype.element_ty)
    squares = totals
    for first in range(0, count, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)
        distance = _load_field(parts, channels + channel, part, exists, count) - pivot[:, None]
        totals += _load_field(parts, channel, part, exists, count) * distance
    mean = pivot.to(tl.float64) + tl.sum(totals, 1).to(tl.float64) / values
    for first in range(0, count, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)
        distance = _load_field(parts, channels + channel, part, exists, count) - mean.to(pivot.dtype)[:, None]
        squares += _load_field(parts, channel, part, exists, count) * distance * distance
        squares += _load_field(parts, 2 * channels + channel, part, exists, count)
    return mean, tl.sum(squares, 1).to(tl.float64) / values


@kernel
def table_kernel(
    parts: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    counter: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    momentum: tl.float64,
    eps: tl.float64,
    INDEX: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    """A program fills some channels of the table: from `parts`, which also move the running statistics, or from those.

    With a `counter` the running statistics are a cumulative average.
    """
    channels, count, values = read(sizes[0], INDEX), read(sizes[1], INDEX), read(sizes[2], INDEX).to(tl.float64)
    channel = tl.program_id(0).to(INDEX) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    exists = channel < channels
    if running_mean is not None:
        old_mean = _load_vector(running_mean, read(strides[2], INDEX), channel, exists)
        old_variance = _load_vector(running_var, read(strides[3], INDEX), channel, exists)
    if parts is None:
        mean, variance = old_mean, old_variance
    else:
        mean, variance = _merge_moments(parts, channel, channels, count, values, BLOCK_PARTS)
        if running_mean is not None:
            share = tl.full((), momentum, tl.float64) if counter is None else 1 / tl.load(counter).to(tl.float64)
            new_variance = (1 - share) * old_variance + share * variance * values / (values - 1)
            tl.debug_barrier()  # Several threads hold each channel, and all must have read it.
            store(running_mean + channel * read(strides[2], INDEX), (1 - share) * old_mean + share * mean, exists)
            store(running_var + channel * read(strides[3], INDEX), new_variance, exists)
    scale, shift = tl.full(channel.shape, 1, tl.float64), tl.full(channel.shape, 0, tl.float64)
    if weight is not None:
        scale = _load_vector(weight, read(strides[0], INDEX), channel, exists)
    if bias is not None:
        shift = _load_vector(bias, read(strides[1], INDEX), channel, exists)
    rows = mean, 1 / tl.sqrt(variance + tl.full((), eps, tl.float64)), scale, shift, variance
    for row in tl.static_range(len(rows)):
        store(table + row * channels + channel, rows[row], exists)


@kernel
def corrections_kernel(
    parts: tl.tensor,
    table: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    corrections: tl.tensor,
    sizes: tl.tuple,
    INDEX: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    """A program writes some channels' parameter gradients, and the offset and slope by which the batch's statistics
    correct the gradient of x.
    """
    channels, count, values = read(sizes[0], INDEX), read(sizes[1], INDEX), read(sizes[2], INDEX).to(tl.float64)
    channel = tl.program_id(0).to(INDEX) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    exists = channel < channels
    inverse_deviation = tl.load(table + channels + channel, exists, 0).to(tl.float64)
    totals = tl.full((BLOCK_CHANNELS, BLOCK_PARTS), 0, parts.dtype.element_ty)
    moments = totals
    for first in range(0, count, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)
        totals += _load_field(parts, channel, part, exists, count)
        moments += _load_field(parts, channels + channel, part, exists, count)
    total, moment = tl.sum(totals, 1).to(tl.float64), tl.sum(moments, 1).to(tl.float64) * inverse_deviation
    if dweight is not None:
        store(dweight + channel, moment, exists)
    if dbias is not None:
        store(dbias + channel, total, exists)
    if corrections is not None:
        store(corrections + channel, total / values, exists)
        store(corrections + channels + channel, moment * inverse_deviation / values, exists)


def _launch(plan: Plan, kernel: Any, maps: Operand, parts: Operand | None, tensors: Any, *scalars: Any) -> None:
    channels, count = maps.shape[1], parts.shape[2] if parts else 0
    block_parts = 8 if count <= 8 else 128 if count <= 128 else TILE_ELEMENTS
    block_channels = TILE_ELEMENTS // block_parts
    sizes = runtime(channels), runtime(count), runtime(maps.numel // channels)
    scalars = sizes, *scalars, plan.index_type(), block_channels, block_parts
    plan.launch(kernel, (cdiv(channels, block_channels),), (parts, *tensors), scalars, Config({}, num_stages=1))


def make_table(plan: Plan, norm: Norm, tensors: NormTensors, maps: Operand, moments: Operand | None) -> Operand:
    table = plan.allocate(table_layout(maps.shape[1], maps.dtype))
    strides = tuple(runtime(vector.strides[0] if vector else 0) for vector in tensors[:4])
    operands = table, *tensors[:4], tensors.counter if norm.momentum is None else None
    _launch(plan, table_kernel, maps, moments, operands, strides, float(norm.momentum or 0), float(norm.eps))
    return table


def merge_gradients(
    plan: Plan, maps: Operand, parts: Operand, table: Operand, dweight: Any, dbias: Any, corrects: bool
) -> Operand | None:
    corrections = plan.allocate(dense((2, maps.shape[1]), (0, 1), table.dtype)) if corrects else None
    _launch(plan, corrections_kernel, maps, parts, (table, dweight, dbias, corrections))
    return corrections
