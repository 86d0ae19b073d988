"""Both gradients of a small depthwise filter in one pass, back through the activation and into the norm before it."""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, element, read_map
from tilegrad.triton_kernels.convolution.lanes import (
    SKIPPED,
    Lanes,
    lanes_in_image,
    load_filters,
    load_row,
    load_step,
    on_load,
    part,
    place_lanes,
    repeated,
    store_row,
    widened,
)
from tilegrad.triton_kernels.convolution.tap_sums import Share, store_tap_sums
from tilegrad.triton_kernels.normalization.activations import through_activation
from tilegrad.triton_kernels.normalization.channels import load_coefficients, normalized, store_fields, sum_tiles
from tilegrad.triton_kernels.primitives import read


class Window(NamedTuple):
    """The rows of grad that a lane holds, end to end, for the rows of x in one step."""

    first: tl.constexpr  # from the step's own row
    rows: tl.constexpr
    own: tl.constexpr  # the place of the lane's first own value, of those that add up to the bias gradient
    reads: tl.tuple  # for each value of x and each tap, the place of the value that they meet, or SKIPPED


def window_of(stencil: Stencil, lanes: Lanes) -> Window:
    """`stencil` is the input gradient's."""
    taps, width, offsets = stencil.rows, stencil.columns.size, [offset.value for offset in lanes.offsets]
    first, last = -(taps.pad // taps.up), (taps.up + taps.size - 2 - taps.pad) // taps.up

    def place(phase: int, column: int, number: int) -> int:
        row, rest = divmod(phase + number // width - taps.pad, taps.up)
        across = lanes.reads[column * width + number % width].value
        return SKIPPED.value if rest or across == SKIPPED.value else (row - first) * len(offsets) + across

    values = [(phase, column) for phase in range(taps.up) for column in range(lanes.columns.value)]
    reads = tuple(tl.constexpr(place(*value, number)) for value in values for number in range(stencil.taps))
    own = offsets.index(0) - first * len(offsets)
    return Window(tl.constexpr(first), tl.constexpr(last - first + 1), tl.constexpr(own), reads)


@inline
def _load_rows(
    pointers: tl.tensor, row: tl.tensor, masks: tl.tuple, dst: Map, UP: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    values: tl.tuple = ()
    for phase in tl.static_range(UP):
        values = values + load_row(pointers + phase * dst.row_stride, row + phase < dst.rows, masks, dst, PAIRS)
    return values


@inline
def _input_gradient(
    grads: tl.tuple, factors: tl.tuple, zero: tl.tensor, window: Window, FIRST: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    total = zero
    for number in tl.static_range(TAPS):
        if window.reads[FIRST + number] != SKIPPED:
            total += grads[window.reads[FIRST + number]] * factors[number]
    return total


@inline
def _add_products(sums: tl.tuple, grads: tl.tuple, value: tl.tensor, window: Window, FIRST: tl.constexpr) -> tl.tuple:
    added: tl.tuple = ()
    for number in tl.static_range(len(sums)):
        total = sums[number]
        if window.reads[FIRST + number] != SKIPPED:
            total += grads[window.reads[FIRST + number]] * value
        added = added + (total,)
    return added


@kernel
def sliding_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    dx: tl.tensor,
    filter_parts: tl.tensor,
    norm_parts: tl.tensor,
    grad_map: Map,
    x_map: Map,
    weight_strides: tl.tuple,
    dw_strides: tl.tuple,
    part_sizes: tl.tuple,
    stencil: Stencil,
    BIAS: tl.constexpr,
    strip_steps: tl.tuple,
    lanes: Lanes,
    window: Window,
    INDEX: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FINAL: tl.constexpr,
) -> None:
    """A program walks its share of the lanes of x for a block of channels, within one strip of rows.

    Each step reads one row of grad and UP rows of x, which it normalises and activates again. `dx` lies as x does.
    Unless it is FINAL, it gets the gradient of the norm's output, which the norm's sums must still correct.
    """
    UP: tl.constexpr = stencil.rows.up
    TAPS: tl.constexpr = stencil.rows.size * stencil.columns.size
    src, dst = read_map(grad_map, INDEX), read_map(x_map, INDEX)
    first_channel = tl.program_id(0).to(INDEX) * lanes.channels
    channel = first_channel + tl.arange(0, lanes.channels)[None, :]
    low = tl.program_id(2).to(INDEX) * read(strip_steps, INDEX)
    high = tl.minimum(low + read(strip_steps, INDEX), (dst.rows + (UP - 1)) // UP)
    factors = load_filters(weight, weight_strides, first_channel, x, dst, stencil, lanes, INDEX)
    coefficients: tl.tuple = () if table is None else load_coefficients(table, channel, dst.channels)
    zero = tl.full((lanes.count, lanes.channels), 0, factors[0].dtype)
    sums, bias_sum, total, moment = repeated(zero, TAPS), zero, zero, zero

    all_lanes = dst.images * lanes_in_image(dst, lanes)
    for first_lane in range(tl.program_id(1).to(INDEX) * lanes.count, all_lanes, tl.num_programs(1) * lanes.count):
        image, grad_column, x_column, in_grad, in_x = place_lanes(tl.cast(first_lane, INDEX), channel, src, dst, lanes)
        grad_row, x_row = low + window.first, low * UP
        grad_at = grad + element(src, image, channel, grad_row, grad_column)
        x_offset = element(dst, image, channel, x_row, x_column)
        recent: tl.tuple = ()
        for _age in tl.static_range(window.rows - 1):
            recent = recent + widened(load_step(grad_at, grad_row, in_grad, src, stencil, lanes))
            grad_at, grad_row = grad_at + src.row_stride, grad_row + 1
        # Loads go a step ahead. Otherwise ptxas sinks each to its use, and waits for them in turn.
        next_grads = load_step(grad_at, grad_row, in_grad, src, stencil, lanes)
        next_values = _load_rows(x + x_offset, x_row, in_x, dst, UP, lanes.stores_pairs)
        for _ in tl.range(low, high, loop_unroll_factor=1):
            grads, values = recent + widened(next_grads), widened(next_values)
            grad_at, grad_row = grad_at + src.row_stride, grad_row + 1
            next_grads = load_step(grad_at, grad_row, in_grad, src, stencil, lanes)
            next_values = _load_rows(x + x_offset + UP * dst.row_stride, x_row + UP, in_x, dst, UP, lanes.stores_pairs)
            for phase in tl.static_range(UP):
                results: tl.tuple = ()
                for column in tl.static_range(lanes.columns):
                    value, exists = values[phase * lanes.columns + column], in_x[column] & (x_row + phase < dst.rows)
                    activated = on_load(value, exists, coefficients, ACTIVATION)
                    sums = _add_products(sums, grads, activated, window, (phase * lanes.columns + column) * TAPS)
                    result = _input_gradient(
                        grads, factors, zero, window, (phase * lanes.columns + column) * TAPS, TAPS
                    )
                    if table is not None:
                        result = through_activation(result, normalized(value, coefficients), ACTIVATION)
                        result = tl.where(exists, result, 0.0)
                        total, moment = total + result, moment + result * (value - coefficients.mean)
                        if FINAL:
                            result *= coefficients.scale
                    results = results + (result,)
                if dx is not None:
                    dx_at = dx + x_offset + phase * dst.row_stride
                    store_row(dx_at, results, x_row + phase < dst.rows, in_x, dst, lanes.stores_pairs)
            for column in tl.static_range(lanes.columns // UP):
                bias_sum += grads[window.own + column]
            recent = part(grads, len(lanes.offsets), len(recent))
            x_offset, x_row = x_offset + UP * dst.row_stride, x_row + UP

    if norm_parts is not None:
        number = tl.program_id(2).to(INDEX) * tl.num_programs(1) + tl.program_id(1)
        count = tl.num_programs(2).to(INDEX) * tl.num_programs(1)
        fields = sum_tiles(total, moment, lanes.channels == 1)
        store_fields(norm_parts, fields, first_channel if lanes.channels == 1 else channel, number, dst.channels, count)
    if filter_parts is not None:
        share = Share(grad, x, src, dst, first_channel, channel, low * UP, tl.minimum(high * UP, dst.rows))
        bias_sums = (bias_sum,) if BIAS else ()
        # With the batch's statistics, one value that is not finite spoils its whole channel anyway.
        store_tap_sums(
            filter_parts,
            part_sizes,
            dw_strides,
            sums,
            bias_sums,
            share,
            coefficients,
            ACTIVATION,
            stencil,
            lanes,
            INDEX,
            FINAL,
        )
