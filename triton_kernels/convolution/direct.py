"""Depthwise correlation as a plain sum over taps. It is slow, and takes every geometry and dtype."""

from __future__ import annotations

from tilegrad.triton_kernels.compat import Config, inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import (
    Map,
    Stencil,
    element,
    initial_sums,
    load_parameter,
    read_map,
    tap,
)
from tilegrad.triton_kernels.convolution.problem import CHANNELS, Correlation
from tilegrad.triton_kernels.launch import Plan
from tilegrad.triton_kernels.layout import cdiv
from tilegrad.triton_kernels.primitives import read, store, widen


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
    for count in range(stencil.fan_in * rows.size * columns.size):
        step = tl.cast(count, INDEX)
        which = channel * stencil.fan_in + step // (rows.size * columns.size)
        tap_row, tap_column = step // columns.size % rows.size, step % columns.size
        down = row * rows.down + tap_row * rows.dilation - rows.pad
        across = column * columns.down + tap_column * columns.dilation - columns.pad
        inside = live & (down >= 0) & (down % rows.up == 0) & (down // rows.up < src.rows)
        inside &= (across >= 0) & (across % columns.up == 0) & (across // columns.up < src.columns)
        offset = element(src, image, which // stencil.fan_out, down // rows.up, across // columns.up)
        factor = load_parameter(
            weight + tap(weight_strides, which, tap_row, tap_column, INDEX),
            which < src.channels * stencil.fan_out,
            source,
        )
        sums += tl.where(inside, widen(tl.load(source + offset, inside, 0)) * widen(factor), 0)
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
    pixels, channels = (16, 32) if problem.channels_last else (512, 1)
    return [Config({"kernel": "direct", "pixels": pixels, "channels": channels})]


def correlate(plan: Plan, problem: Correlation, config: Config) -> None:
    images, channels, rows, columns = problem.out.shape
    block_pixels, block_channels = config.kwargs["pixels"], config.kwargs["channels"]
    grid = (cdiv(images * rows * columns, block_pixels) * cdiv(channels, block_channels),)
    scalars = *problem.scalars(CHANNELS), plan.index_type(), block_pixels, block_channels
    plan.launch(direct_kernel, grid, problem.tensors(), scalars, config)
