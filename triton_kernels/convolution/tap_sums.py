"""How the sliding kernels end a filter gradient: each lane's sums become one row of parts."""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, element, tap
from tilegrad.triton_kernels.convolution.lanes import (
    Lanes,
    filter_block,
    lanes_in_image,
    on_load,
    place_lanes,
    sum_lanes,
)
from tilegrad.triton_kernels.primitives import read, widen


class Share(NamedTuple):
    """What one program sums over: every so many blocks of lanes, within a strip of the rows that they walk down."""

    source: tl.tensor
    walked: tl.tensor
    src: Map
    dst: Map
    first_channel: tl.tensor
    channel: tl.tensor
    low: tl.tensor
    high: tl.tensor


@inline
def _exact_tap_sum(
    share: Share,
    zero: tl.tensor,
    number: tl.tensor,
    coefficients: tl.tuple,
    ACTIVATION: tl.constexpr,
    stencil: Stencil,
    lanes: Lanes,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Each lane's sum for one tap, over the products that exist and no others. It is slow, and small."""
    source, walked, src, dst, _, channel, low, high = share
    rows, columns = stencil.rows, stencil.columns
    total, all_lanes = zero, dst.images * lanes_in_image(dst, lanes)
    for first_lane in range(tl.program_id(1).to(INDEX) * lanes.count, all_lanes, tl.num_programs(1) * lanes.count):
        image, _column, first_column, _masks, live = place_lanes(tl.cast(first_lane, INDEX), channel, src, dst, lanes)
        for count in tl.range(low * lanes.columns, high * lanes.columns, loop_unroll_factor=1):
            pixel = tl.cast(count, INDEX)
            row, column = pixel // lanes.columns, first_column + pixel % lanes.columns
            down = row * rows.down + number // columns.size * rows.dilation - rows.pad
            across = column * columns.down + number % columns.size * columns.dilation - columns.pad
            is_live = (channel < dst.channels) & (column >= 0) if lanes.max_skew > 0 else live[0]
            exists = is_live & (column < dst.columns) & (across >= 0) & (across < src.columns * columns.up)
            exists &= (down >= 0) & (down < src.rows * rows.up) & (down % rows.up == 0) & (across % columns.up == 0)
            at = element(src, image, channel // stencil.fan_out, down // rows.up, across // columns.up)
            value = tl.load(walked + element(dst, image, channel, row, column), exists, 0)
            total += widen(tl.load(source + at, exists, 0)) * on_load(value, exists, coefficients, ACTIVATION)
    return total


@inline
def store_tap_sums(
    parts: tl.tensor,
    part_sizes: tl.tuple,
    dw_strides: tl.tuple,
    sums: tl.tuple,
    bias_sums: tl.tuple,
    share: Share,
    coefficients: tl.tuple,
    ACTIVATION: tl.constexpr,
    stencil: Stencil,
    lanes: Lanes,
    INDEX: tl.constexpr,
    REDO: tl.constexpr,
) -> None:
    """`bias_sums` holds one tile, or none. A zero that stands for a missing gradient may have met an inf or NaN of x,
    so with REDO sums that are not finite are made again.
    """
    WIDTH: tl.constexpr = stencil.columns.size
    channel, dst = share.channel, share.dst
    parts += (tl.program_id(2).to(INDEX) * tl.num_programs(1) + tl.program_id(1)) * read(part_sizes[1], INDEX)
    is_channel = channel < dst.channels
    if len(bias_sums) > 0:
        tl.store(parts + read(part_sizes[0], INDEX) + channel, tl.sum(bias_sums[0], 0, keep_dims=True), is_channel)
    totals = tl.reshape(sum_lanes(sums, lanes), (lanes.channels * lanes.slots,))
    offsets, is_tap = filter_block(dw_strides, share.first_channel, dst, stencil, lanes, INDEX)
    if not REDO or tl.sum(totals * 0) == 0:
        tl.store(parts + offsets, totals, is_tap)
    else:
        for count in range(stencil.rows.size * WIDTH):
            number, zero = tl.cast(count, INDEX), tl.zeros_like(sums[0])
            exact = _exact_tap_sum(share, zero, number, coefficients, ACTIVATION, stencil, lanes, INDEX)
            at = parts + tap(dw_strides, channel, number // WIDTH, number % WIDTH, INDEX)
            tl.store(at, tl.sum(exact, 0, keep_dims=True), is_channel)
