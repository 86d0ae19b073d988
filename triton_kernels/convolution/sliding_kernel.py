"""Small depthwise filters. A lane owns some adjacent columns of one image and walks down them with the open rows in
registers, so each source value is loaded about once, and not once for each tap.
"""

from __future__ import annotations

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, element, initial_sums, read_phase
from tilegrad.triton_kernels.convolution.lanes import (
    SKIPPED,
    Lanes,
    load_filters,
    load_step,
    on_load,
    part,
    place_lanes,
    repeated,
    store_row,
)
from tilegrad.triton_kernels.normalization.channels import (
    Moments,
    add_value,
    count_batch,
    load_coefficients,
    merge_tile,
    store_fields,
)
from tilegrad.triton_kernels.primitives import cast_to, read, widen


@inline
def _source_values(
    loaded: tl.tuple, first_row: tl.tensor, masks: tl.tuple, src: Map, coefficients: tl.tuple, ACTIVATION: tl.constexpr
) -> tl.tuple:
    values: tl.tuple = ()
    for phase in tl.static_range(len(loaded) // len(masks)):
        exists = (first_row + phase >= 0) & (first_row + phase < src.rows)
        for index in tl.static_range(len(masks)):
            value = on_load(loaded[phase * len(masks) + index], masks[index] & exists, coefficients, ACTIVATION)
            values = values + (value,)
    return values


@inline
def _add_step(sums: tl.tuple, values: tl.tuple, factors: tl.tuple, stencil: Stencil, lanes: Lanes) -> tl.tuple:
    """Adds a step's source rows to the open output rows, which lie in `sums` from the oldest on."""
    WIDTH: tl.constexpr = stencil.columns.size
    DOWN: tl.constexpr = stencil.rows.down
    SPAN: tl.constexpr = (stencil.rows.size + DOWN - 1) // DOWN
    added: tl.tuple = ()
    for slot in tl.static_range(len(sums) // lanes.columns):
        for column in tl.static_range(lanes.columns):
            total = sums[slot * lanes.columns + column]
            for phase in tl.static_range(DOWN):
                if slot < SPAN and phase + (SPAN - 1 - slot) * DOWN < stencil.rows.size:
                    for index in tl.static_range(WIDTH):
                        if lanes.reads[column * WIDTH + index] != SKIPPED:
                            value = values[phase * len(lanes.offsets) + lanes.reads[column * WIDTH + index]]
                            total = tl.fma(value, factors[(phase + (SPAN - 1 - slot) * DOWN) * WIDTH + index], total)
            added = added + (total,)
    return added


@inline
def _store_oldest(
    sums: tl.tuple,
    pointers: tl.tensor,
    first_row: tl.tensor,
    strip: tl.tuple,
    masks: tl.tuple,
    dst: Map,
    UP: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    """Stores the UP rows that a step has finished, as far as they are the strip's. The others stay open."""
    for slot in tl.static_range(UP):
        is_ours = (first_row + slot >= strip[0]) & (first_row + slot < strip[1])
        row = part(sums, slot * len(masks), len(masks))
        store_row(pointers + slot * dst.row_stride, row, is_ours, masks, dst, PAIRS)
    return part(sums, UP * len(masks), len(sums) - UP * len(masks))


@inline
def _add_oldest(
    moments: Moments, sums: tl.tuple, out: tl.tensor, row: tl.tensor, low: tl.tensor, masks: tl.tuple
) -> Moments:
    """Of the values as they are stored, since those are what the norm will be given."""
    for column in tl.static_range(len(masks)):
        value = widen(cast_to(sums[column], out.dtype.element_ty))
        if column == 0:
            moments = Moments(tl.where(row <= low, value, moments.pivot), moments.total, moments.squares)
        moments = add_value(moments, value, masks[column] & (row >= low))
    return moments


@kernel
def sliding_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    counter: tl.tensor,
    source_map: Map,
    out_map: Map,
    weight_strides: tl.tuple,
    bias_stride: tl.tuple,
    stencil: Stencil,
    strip_rows: tl.tuple,
    lanes: Lanes,
    INDEX: tl.constexpr,
    UNROLL: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A program computes a strip of rows for a block of lanes and channels.

    Each step reads DOWN source rows, adds them to the OPEN unfinished output rows, and stores the UP oldest. With a
    norm's `table`, the source is normalised and activated as it is loaded. `parts` gets the output's moments.
    """
    DOWN: tl.constexpr = stencil.rows.down
    UP: tl.constexpr = stencil.rows.up
    SPAN: tl.constexpr = (stencil.rows.size + DOWN - 1) // DOWN
    OPEN: tl.constexpr = SPAN if SPAN > UP else UP
    SOURCE_ORIGIN: tl.constexpr = -stencil.rows.pad if UP == 1 else 0
    OUT_ORIGIN: tl.constexpr = 1 - SPAN if UP == 1 else stencil.rows.pad + 1 - stencil.rows.size

    strip = tl.program_id(1).to(INDEX)
    source, src = read_phase(source, source_map, strip, stencil.phases, INDEX)
    out, dst = read_phase(out, out_map, strip, stencil.phases, INDEX)
    program, channel_blocks = tl.program_id(0).to(INDEX), (dst.channels + (lanes.channels - 1)) // lanes.channels
    first_channel = program % channel_blocks * lanes.channels
    channel = first_channel + tl.arange(0, lanes.channels)[None, :]
    first_lane = program // channel_blocks * lanes.count
    image, source_column, out_column, in_source, in_out = place_lanes(first_lane, channel, src, dst, lanes)

    low = strip // stencil.phases * read(strip_rows, INDEX)
    high = tl.minimum(low + read(strip_rows, INDEX), dst.rows)
    padding_steps = tl.maximum(tl.minimum(-SOURCE_ORIGIN // DOWN, SPAN - 1), 0)
    first_step = tl.maximum((low + (UP - OUT_ORIGIN - OPEN)) // UP, padding_steps)
    end_step = (high - 1 - OUT_ORIGIN) // UP + 1
    first_empty = tl.maximum(first_step, tl.minimum(end_step, (src.rows + (DOWN - 1 - SOURCE_ORIGIN)) // DOWN))
    source_row, out_row = first_step * DOWN + SOURCE_ORIGIN, first_step * UP + OUT_ORIGIN
    source += element(src, image, channel // stencil.fan_out, source_row, source_column)
    out += element(dst, image, channel, out_row, out_column)

    factors = load_filters(weight, weight_strides, first_channel, source, dst, stencil, lanes, INDEX)
    fresh = initial_sums(bias, read(bias_stride, INDEX), channel, in_out[0], source)
    sums = repeated(fresh, (OPEN - UP) * lanes.columns)
    coefficients = () if table is None else load_coefficients(table, channel, dst.channels)
    moments = Moments(tl.zeros_like(fresh), tl.zeros_like(fresh), tl.zeros_like(fresh))
    # With more arithmetic, ptxas sinks each load to its use, and waits for them in turn. So they go a step ahead.
    AHEAD: tl.constexpr = table is not None or parts is not None
    ahead = load_step(source, source_row, in_source, src, stencil, lanes) if AHEAD else ()
    for _ in tl.range(first_step, first_empty, loop_unroll_factor=UNROLL):
        if AHEAD:
            loaded = ahead
            ahead = load_step(source + DOWN * src.row_stride, source_row + DOWN, in_source, src, stencil, lanes)
        else:
            loaded = load_step(source, source_row, in_source, src, stencil, lanes)
        values = _source_values(loaded, source_row, in_source, src, coefficients, ACTIVATION)
        added = _add_step(sums + repeated(fresh, UP * lanes.columns), values, factors, stencil, lanes)
        if parts is not None:
            moments = _add_oldest(moments, added, out, out_row, low, in_out)
        sums = _store_oldest(added, out, out_row, (low, high), in_out, dst, UP, lanes.stores_pairs)
        source, source_row = source + DOWN * src.row_stride, source_row + DOWN
        out, out_row = out + UP * dst.row_stride, out_row + UP
    for _ in tl.range(first_empty, end_step, loop_unroll_factor=1):  # Only padding is left to finish these rows.
        padded = sums + repeated(fresh, UP * lanes.columns)
        if parts is not None:
            moments = _add_oldest(moments, padded, out, out_row, low, in_out)
        sums = _store_oldest(padded, out, out_row, (low, high), in_out, dst, UP, lanes.stores_pairs)
        out, out_row = out + UP * dst.row_stride, out_row + UP

    if parts is not None:
        count = tl.where(in_out[0], (high - low) * tl.minimum(dst.columns - out_column, lanes.columns), 0)
        lane_blocks = tl.num_programs(0).to(INDEX) // channel_blocks
        number, numbers = tl.program_id(1) * lane_blocks + program // channel_blocks, tl.num_programs(1) * lane_blocks
        fields = merge_tile(moments, count, lanes.channels == 1)
        store_fields(parts, fields, first_channel if lanes.channels == 1 else channel, number, dst.channels, numbers)
        count_batch(counter)
