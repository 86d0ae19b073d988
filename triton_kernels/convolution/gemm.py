"""The filter gradient of any convolution, as an implicit matrix product over pixels."""

from __future__ import annotations

import math

import torch

from tilegrad.triton_kernels.compat import Config, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import CHANNELS, Map, Stencil, element, read_map, tap
from tilegrad.triton_kernels.convolution.problem import FilterGradient
from tilegrad.triton_kernels.launch import Plan
from tilegrad.triton_kernels.layout import cdiv
from tilegrad.triton_kernels.primitives import dot, read, runtime, widen
from tilegrad.triton_kernels.reduction import allocate_parts, finish


@kernel
def gemm_filter_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    parts: tl.tensor,
    x_map: Map,
    grad_map: Map,
    dw_strides: tl.tuple,
    part_sizes: tl.tuple,
    stencil: Stencil,
    BIAS: tl.constexpr,
    grouping: tl.tuple,
    INDEX: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """A program takes some taps, a block of filters and a block of input channels, over its share of the pixels.

    Groups narrower than a block share one product, of which the diagonal blocks are kept.
    """
    rows: tl.constexpr = stencil.rows
    columns: tl.constexpr = stencil.columns
    TAPS: tl.constexpr = stencil.rows.size * stencil.columns.size
    TAP_BLOCKS: tl.constexpr = (TAPS + BLOCK_TAPS - 1) // BLOCK_TAPS
    src, dst = read_map(x_map, INDEX), read_map(grad_map, INDEX)
    group_channels, channel_blocks = read(grouping[0], INDEX), read(grouping[1], INDEX)
    program = tl.program_id(0).to(INDEX)
    first_tap, channel_block = program % TAP_BLOCKS * BLOCK_TAPS, program // TAP_BLOCKS % channel_blocks
    first_filter = program // TAP_BLOCKS // channel_blocks * BLOCK_CHANNELS
    first_channel = first_filter // stencil.fan_out * group_channels // 8 * 8 + channel_block * BLOCK_CHANNELS
    which, channel = first_filter + tl.arange(0, BLOCK_CHANNELS), first_channel + tl.arange(0, BLOCK_CHANNELS)[None, :]

    sums = (tl.full((BLOCK_CHANNELS, BLOCK_CHANNELS), 0, parts.dtype.element_ty),) * BLOCK_TAPS
    bias_sums = tl.full((BLOCK_CHANNELS,), 0, parts.dtype.element_ty)
    first_pixel = tl.program_id(1).to(INDEX) * BLOCK_PIXELS
    for block in range(first_pixel, dst.images * dst.rows * dst.columns, tl.num_programs(1) * BLOCK_PIXELS):
        pixel = block + tl.arange(0, BLOCK_PIXELS).to(INDEX)
        image, row, column = pixel // dst.columns // dst.rows, pixel // dst.columns % dst.rows, pixel % dst.columns
        offsets = element(dst, image[None, :], which[:, None], row[None, :], column[None, :])
        grads = tl.load(grad + offsets, (image < dst.images)[None, :] & (which < dst.channels)[:, None], 0)
        if BIAS:
            bias_sums += tl.sum(widen(grads), 1)
        added: tl.tuple = ()
        for index in tl.static_range(BLOCK_TAPS):
            down = row * rows.down + (first_tap + index) // columns.size * rows.dilation - rows.pad
            across = column * columns.down + (first_tap + index) % columns.size * columns.dilation - columns.pad
            inside = (image < dst.images) & (down >= 0) & (down < src.rows) & (across >= 0) & (across < src.columns)
            patch = element(src, image[:, None], channel, down[:, None], across[:, None])
            values = tl.load(x + patch, inside[:, None] & (channel < src.channels), 0)
            added = added + (dot(grads, values, sums[index], PRECISION),)
        sums = added

    parts += tl.program_id(1).to(INDEX) * read(part_sizes[1], INDEX)
    member = channel - (which // stencil.fan_out * group_channels)[:, None]
    wanted = (member >= 0) & (member < group_channels) & (which < dst.channels)[:, None]
    for index in tl.static_range(BLOCK_TAPS):
        number = first_tap + index
        offset = tap(dw_strides, which[:, None], number // columns.size, number % columns.size, INDEX)
        tl.store(parts + offset + member * read(dw_strides[2], INDEX), sums[index], wanted & (number < TAPS))
    if BIAS:
        is_first = (first_tap == 0) & (channel_block == 0)
        tl.store(parts + read(part_sizes[0], INDEX) + which, bias_sums, (which < dst.channels) & is_first)


def filter_candidates(problem: FilterGradient) -> list[Config]:
    height, width = problem.dw.shape[2:]
    row, dtype = min(width, 3), problem.x.dtype
    is_vectorised = problem.channels_last and math.gcd(problem.x.shape[1], problem.grad.shape[1]) % 4 == 0
    if dtype == torch.float64 or (dtype == torch.float32 and not problem.allow_tf32):  # no tensor cores
        tiles = [(1, 128 // dtype.itemsize, 32, 4), (row, 16, 32, 4)]
    elif not is_vectorised:  # Single loads take more registers.
        tiles = [(row, 32, 32, 4), (min(height * width, 9), 64, 32, 4), (row, 64, 32, 2)]
    elif dtype == torch.float32:
        tiles = [(row, 64, 32, 2), (row, 32, 32, 4), (1, 32, 64, 4)]
    else:
        tiles = [(row, 64, 64, 4), (row, 64, 32, 2), (1, 64, 128, 8)]
    return [
        Config({"kernel": "gemm", "taps": taps, "pixels": pixels, "channels": channels, "programs": programs}, warps)
        for taps, pixels, channels, warps in tiles
        for programs in (2 * problem.card.multiprocessors, 4 * problem.card.multiprocessors)
    ]


def _channel_blocks(problem: FilterGradient, block: int) -> int:
    """How many blocks of input channels a block of filters can reach, from a start aligned as in the kernel."""
    (filters, group_channels, _, _), group_filters = problem.dw.shape, problem.stencil.fan_out
    reaches = (
        cdiv(min(first + block, filters), group_filters) * group_channels
        - first // group_filters * group_channels // 8 * 8
        for first in range(0, filters, block)
    )
    return cdiv(max(reaches), block)


def filter_gradient(plan: Plan, problem: FilterGradient, config: Config) -> None:
    (filters, group_channels, height, width), (images, _, rows, columns) = problem.dw.shape, problem.grad.shape
    tile = config.kwargs
    channel_blocks = _channel_blocks(problem, tile["channels"])
    programs = cdiv(height * width, tile["taps"]) * channel_blocks * cdiv(filters, tile["channels"])
    splits = min(cdiv(images * rows * columns, tile["pixels"]), max(1, tile["programs"] // programs))
    parts = allocate_parts(plan, splits, problem.dw, problem.dbias)
    grouping = runtime(group_channels, math.gcd(group_channels, 4)), runtime(channel_blocks)
    precision = "tf32" if problem.allow_tf32 else "ieee"
    blocks = tile["taps"], tile["pixels"], tile["channels"]
    scalars = *problem.scalars(CHANNELS, CHANNELS), grouping, plan.index_type(), precision, *blocks
    plan.launch(gemm_filter_kernel, (programs, splits), (problem.x, problem.grad, parts), scalars, config)
    finish(plan, parts, problem.dw, problem.dbias)
