"""Depthwise correlation as a plain sum over taps. It is slow, and takes every geometry and dtype."""

from __future__ import annotations

from tilegrad.triton_kernels.compat import Config, inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import (
    CHANNELS,
    Map,
    Stencil,
    Taps,
    element,
    initial_sums,
    load_parameter,
    read_map,
    tap,
)
from tilegrad.triton_kernels.convolution.problem import Correlation
from tilegrad.triton_kernels.launch import Plan
from tilegrad.triton_kernels.layout import cdiv
from tilegrad.triton_kernels.primitives import read, store, widen


@inline
def _source_position(position: tl.tensor, index: tl.tensor, length: tl.tensor, taps: Taps) -> tl.tuple:
    """Along one axis, where a tap of an output reads, and whether the source has such a place."""
    at = position * taps.down + (index * taps.dilation - taps.pad)
    exists = at >= 0
    if taps.up > 1:
        exists &= at % taps.up == 0
        at = at // taps.up
    return at, exists & (at < length)


@inline
def direct_sum(
    source: tl.tensor,
    weight: tl.tensor,
    src: Map,
    weight_strides: tl.tuple,
    stencil: Stencil,
    place: tl.tuple,
    live: tl.tensor,
    sums: tl.tensor,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Adds to `sums` the outputs at `place`: image, channel, row and column. Each sees only its own window."""
    image, channel, row, column = place
    rows: tl.constexpr = stencil.rows
    columns: tl.constexpr = stencil.columns
    for count in range(stencil.fan_in * rows.size):
        which, tap_row = channel * stencil.fan_in + count // rows.size, tl.cast(count, INDEX) % rows.size
        source_row, in_row = _source_position(row, tap_row, src.rows, rows)
        source_at = source + element(src, image, which // stencil.fan_out, source_row, 0)
        weight_at, is_filter = (
            weight + tap(weight_strides, which, tap_row, 0, INDEX),
            which < src.channels * stencil.fan_out,
        )
        in_row, tap_stride = in_row & live, read(weight_strides[4], INDEX)
        for tap_column in range(columns.size):
            source_column, in_column = _source_position(column, tap_column, src.columns, columns)
            inside = in_row & in_column
            factor = widen(load_parameter(weight_at + tap_column * tap_stride, is_filter, source))
            sums += tl.where(
                inside, widen(tl.load(source_at + source_column * src.column_stride, inside, 0)) * factor, 0
            )
    return sums


@kernel
def direct_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    source_map: Map,
    out_map: Map,
    weight_strides: tl.tuple,
    bias_stride: tl.tuple,
    stencil: Stencil,
    INDEX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """A program computes a block of output pixels, counted through the batch, for a block of channels."""
    src, dst = read_map(source_map, INDEX), read_map(out_map, INDEX)
    program, channel_blocks = tl.program_id(0).to(INDEX), (dst.channels + (BLOCK_CHANNELS - 1)) // BLOCK_CHANNELS
    channel = program % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    pixel = program // channel_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    image, row, column = pixel // dst.columns // dst.rows, pixel // dst.columns % dst.rows, pixel % dst.columns
    live = (image < dst.images) & (channel < dst.channels)
    sums = initial_sums(bias, read(bias_stride, INDEX), channel, live, source)
    sums = direct_sum(source, weight, src, weight_strides, stencil, (image, channel, row, column), live, sums, INDEX)
    store(out + element(dst, image, channel, row, column), sums, live)


def correlation_candidates(problem: Correlation) -> list[Config]:
    has_few_pixels = problem.out.numel <= 256 * problem.out.shape[1]
    pixels, channels = (16, 32) if problem.channels_last else (64, 8) if has_few_pixels else (512, 1)
    return [Config({"kernel": "direct", "pixels": pixels, "channels": channels})]


def correlate(plan: Plan, problem: Correlation, config: Config) -> None:
    images, channels, rows, columns = problem.out.shape
    block_pixels, block_channels = config.kwargs["pixels"], config.kwargs["channels"]
    grid = (cdiv(images * rows * columns, block_pixels) * cdiv(channels, block_channels),)
    scalars = *problem.scalars(CHANNELS, CHANNELS), plan.index_type(), block_pixels, block_channels
    plan.launch(direct_kernel, grid, problem.tensors(), scalars, config)
