"""The filter gradient of small depthwise filters, on the lanes of the sliding kernel."""

from __future__ import annotations

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, element, read_phase
from tilegrad.triton_kernels.convolution.lanes import (
    Lanes,
    lanes_in_image,
    load_row,
    load_step,
    part,
    place_lanes,
    repeated,
    widened,
)
from tilegrad.triton_kernels.convolution.tap_sums import Share, store_tap_sums
from tilegrad.triton_kernels.primitives import read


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
    x, grad, src, dst, _first, channel, low, high = share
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
                recent = recent + widened(load_row(grad_at - age * dst.row_stride, exists, in_grad, dst, False))
            else:
                recent = recent + repeated(zero, lanes.columns)
        for index in tl.static_range(SKIPPED_STEPS * lanes.columns):
            bias_sum += recent[index]
        for _ in tl.range(first_step, end_step, loop_unroll_factor=UNROLL):
            grads = widened(load_row(grad_at, grad_row < high, in_grad, dst, False)) + recent
            values = widened(load_step(x_at, x_row, in_x, src, stencil, lanes))
            sums = _add_products(sums, grads, values, stencil, lanes)
            for column in tl.static_range(lanes.columns):
                bias_sum += grads[column]
            recent = part(grads, 0, len(recent))
            x_at, x_row = x_at + DOWN * src.row_stride, x_row + DOWN
            grad_at, grad_row = grad_at + dst.row_stride, grad_row + 1
    return sums, bias_sum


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
    strip = tl.program_id(2).to(INDEX)
    x, src = read_phase(x, x_map, strip, stencil.phases, INDEX)
    grad, dst = read_phase(grad, grad_map, strip, stencil.phases, INDEX)
    first_channel = tl.program_id(0).to(INDEX) * lanes.channels
    channel = first_channel + tl.arange(0, lanes.channels)[None, :]
    low = strip // stencil.phases * read(strip_rows, INDEX)
    share = Share(x, grad, src, dst, first_channel, channel, low, tl.minimum(low + read(strip_rows, INDEX), dst.rows))
    zero = tl.full((lanes.count, lanes.channels), 0, parts.dtype.element_ty)
    sums, bias_sum = _tap_sums(share, zero, stencil, lanes, INDEX, UNROLL)
    bias_sums = (bias_sum,) if BIAS else ()
    store_tap_sums(parts, part_sizes, dw_strides, sums, bias_sums, share, (), None, stencil, lanes, INDEX, True)
