"""The filter gradient of small depthwise filters, on the lanes of the sliding kernel."""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, element, read_map, tap
from tilegrad.triton_kernels.convolution.lanes import (
    Lanes,
    filter_block,
    lanes_in_image,
    load_step,
    part,
    place_lanes,
    repeated,
    sum_lanes,
)
from tilegrad.triton_kernels.primitives import read, widen


class Share(NamedTuple):
    """What one program sums over: every so many blocks of lanes, within a strip of grad's rows."""

    x: tl.tensor
    grad: tl.tensor
    src: Map
    dst: Map
    channel: tl.tensor
    low: tl.tensor
    high: tl.tensor


@inline
def _load_grad_row(pointers: tl.tensor, exists: tl.tensor, masks: tl.tuple, dst: Map) -> tl.tuple:
    values: tl.tuple = ()
    for column in tl.static_range(len(masks)):
        values = values + (widen(tl.load(pointers + column * dst.column_stride, masks[column] & exists, 0)),)
    return values


@inline
def _add_products(sums: tl.tuple, grads: tl.tuple, values: tl.tuple, stencil: Stencil, lanes: Lanes) -> tl.tuple:
    """Adds to each tap what a step's rows of x give with the rows of grad, which lie in `grads` from the newest on."""
    WIDTH: tl.constexpr = stencil.columns.size
    DOWN: tl.constexpr = stencil.rows.down
    added: tl.tuple = ()
    for tap_row in tl.static_range(stencil.rows.size):
        for index in tl.static_range(WIDTH):
            total = sums[tap_row * WIDTH + index]
            for column in tl.static_range(lanes.columns):
                value = values[
                    (tap_row - tap_row // DOWN * DOWN) * len(lanes.offsets) + lanes.reads[column * WIDTH + index]
                ]
                total = tl.fma(grads[tap_row // DOWN * lanes.columns + column], value, total)
            added = added + (total,)
    return added


@inline
def _tap_sums(
    share: Share, zero: tl.tensor, stencil: Stencil, lanes: Lanes, INDEX: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tuple:
    """Each lane's sum for each tap, and for the bias. What grad lacks is taken as zero."""
    DOWN: tl.constexpr = stencil.rows.down
    SPAN: tl.constexpr = (stencil.rows.size + DOWN - 1) // DOWN
    PAD: tl.constexpr = stencil.rows.pad
    SKIPPED_STEPS: tl.constexpr = PAD // DOWN if PAD // DOWN < SPAN - 1 else SPAN - 1
    x, grad, src, dst, channel, low, high = share
    # Steps whose rows of x are all padding are left out. Of those at the top, only the rows of grad are loaded.
    first_step = tl.where(low == 0, SKIPPED_STEPS, low)
    end_step = tl.minimum(high + (SPAN - 1), tl.maximum(high, (src.rows + (PAD + DOWN - 1)) // DOWN))
    sums, bias_sum = repeated(zero, stencil.rows.size * stencil.columns.size), zero
    all_lanes = dst.images * lanes_in_image(dst, lanes)
    for first_lane in range(tl.program_id(1).to(INDEX) * lanes.count, all_lanes, tl.num_programs(1) * lanes.count):
        image, x_column, grad_column, in_x, in_grad = place_lanes(tl.cast(first_lane, INDEX), channel, src, dst, lanes)
        x_row, grad_row = first_step * DOWN - PAD, first_step
        x_at = x + element(src, image, channel // stencil.fan_out, x_row, x_column)
        grad_at = grad + element(dst, image, channel, grad_row, grad_column)
        recent: tl.tuple = ()
        for age in tl.static_range(1, SPAN):
            if age <= SKIPPED_STEPS:
                exists = (grad_row - age >= low) & (grad_row - age < high)
                recent = recent + _load_grad_row(grad_at - age * dst.row_stride, exists, in_grad, dst)
            else:
                recent = recent + repeated(zero, lanes.columns)
        for index in tl.static_range(SKIPPED_STEPS * lanes.columns):
            bias_sum += recent[index]
        for _ in tl.range(first_step, end_step, loop_unroll_factor=UNROLL):
            grads = _load_grad_row(grad_at, grad_row < high, in_grad, dst) + recent
            sums = _add_products(sums, grads, load_step(x_at, x_row, in_x, src, stencil, lanes), stencil, lanes)
            for column in tl.static_range(lanes.columns):
                bias_sum += grads[column]
            recent = part(grads, 0, len(recent))
            x_at, x_row = x_at + DOWN * src.row_stride, x_row + DOWN
            grad_at, grad_row = grad_at + dst.row_stride, grad_row + 1
    return sums, bias_sum


@inline
def _exact_tap_sum(
    share: Share,
    zero: tl.tensor,
    tap_row: tl.tensor,
    index: tl.tensor,
    stencil: Stencil,
    lanes: Lanes,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Each lane's sum for one tap, over the products that exist and no others. It is slow, and small."""
    x, grad, src, dst, channel, low, high = share
    total, all_lanes = zero, dst.images * lanes_in_image(dst, lanes)
    for first_lane in range(tl.program_id(1).to(INDEX) * lanes.count, all_lanes, tl.num_programs(1) * lanes.count):
        image, _, first_column, _, in_grad = place_lanes(tl.cast(first_lane, INDEX), channel, src, dst, lanes)
        for count in tl.range(low * lanes.columns, high * lanes.columns, loop_unroll_factor=1):
            pixel = tl.cast(count, INDEX)
            row, column = pixel // lanes.columns, first_column + pixel % lanes.columns
            x_row = row * stencil.rows.down + tap_row * stencil.rows.dilation - stencil.rows.pad
            x_column = column * stencil.columns.down + index * stencil.columns.dilation - stencil.columns.pad
            exists = in_grad[0] & (column < dst.columns) & (x_column >= 0) & (x_column < src.columns)
            exists &= (x_row >= 0) & (x_row < src.rows)
            value = tl.load(x + element(src, image, channel // stencil.fan_out, x_row, x_column), exists, 0)
            total += widen(value) * widen(tl.load(grad + element(dst, image, channel, row, column), exists, 0))
    return total


@kernel
def sliding_filter_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    parts: tl.tensor,
    x_map: Map,
    grad_map: Map,
    dw_strides: tl.tuple,
    part_sizes: tl.tuple,
    stencil: Stencil,
    BIAS: tl.constexpr,
    strip_rows: tl.tuple,
    lanes: Lanes,
    INDEX: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program sums every tap of a block of filters over its share of the lanes, within one strip of rows.

    Each step reads one row of grad and DOWN rows of x, which meet the last SPAN rows of grad.
    """
    WIDTH: tl.constexpr = stencil.columns.size
    TAPS: tl.constexpr = stencil.rows.size * WIDTH
    src, dst = read_map(x_map, INDEX), read_map(grad_map, INDEX)
    first_channel = tl.program_id(0).to(INDEX) * lanes.channels
    channel = first_channel + tl.arange(0, lanes.channels)[None, :]
    low = tl.program_id(2).to(INDEX) * read(strip_rows, INDEX)
    share = Share(x, grad, src, dst, channel, low, tl.minimum(low + read(strip_rows, INDEX), dst.rows))
    zero = tl.full((lanes.count, lanes.channels), 0, parts.dtype.element_ty)
    sums, bias_sum = _tap_sums(share, zero, stencil, lanes, INDEX, UNROLL)

    parts += (tl.program_id(2).to(INDEX) * tl.num_programs(1) + tl.program_id(1)) * read(part_sizes[1], INDEX)
    is_channel = channel < dst.channels
    if BIAS:
        tl.store(parts + read(part_sizes[0], INDEX) + channel, tl.sum(bias_sum, 0, keep_dims=True), is_channel)
    totals = tl.reshape(sum_lanes(sums, lanes), (lanes.channels * lanes.slots,))
    if tl.sum(totals * 0) == 0:
        offsets, is_tap = filter_block(dw_strides, first_channel, dst, stencil, lanes, INDEX)
        tl.store(parts + offsets, totals, is_tap)
    else:  # A zero that stands for a missing gradient may have met an inf or NaN of x.
        for count in range(TAPS):
            redone = tl.cast(count, INDEX)
            exact = _exact_tap_sum(share, zero, redone // WIDTH, redone % WIDTH, stencil, lanes, INDEX)
            at = parts + tap(dw_strides, channel, redone // WIDTH, redone % WIDTH, INDEX)
            tl.store(at, tl.sum(exact, 0, keep_dims=True), is_channel)
