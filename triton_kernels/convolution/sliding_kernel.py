"""Small depthwise filters. A lane owns some adjacent columns of one image and walks down them with the open rows in
registers, so each source value is loaded about once, and not once for each tap.
"""

from __future__ import annotations

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import (
    Map,
    Stencil,
    element,
    initial_sums,
    load_parameter,
    read_map,
    tap,
)
from tilegrad.triton_kernels.convolution.lanes import (
    SKIPPED,
    Lanes,
    filter_block,
    load_step,
    part,
    place_lanes,
    repeated,
    split_taps,
)
from tilegrad.triton_kernels.primitives import read, store, widen


@inline
def _load_filters(
    weight: tl.tensor,
    strides: tl.tuple,
    first_channel: tl.tensor,
    source: tl.tensor,
    dst: Map,
    stencil: Stencil,
    lanes: Lanes,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """A tile for each tap. Loaded by itself, one tap of 32 large filters would lie in 32 sectors, for every warp."""
    if lanes.channels > 1:
        offsets, is_tap = filter_block(strides, first_channel, dst, stencil, lanes, INDEX)
        factors = split_taps(widen(load_parameter(weight + offsets, is_tap, source)), lanes)
    else:
        factors = ()
        for tap_row in tl.static_range(stencil.rows.size):
            for index in tl.static_range(stencil.columns.size):
                pointer = weight + tap(strides, first_channel, tap_row, index, INDEX)
                factors = factors + (widen(load_parameter(pointer, first_channel < dst.channels, source)),)
    return factors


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
        for column in tl.static_range(0, len(masks), 2 if PAIRS else 1):
            at, mask = pointers + (slot * dst.row_stride + column * dst.column_stride), masks[column] & is_ours
            if PAIRS:
                pair = tl.join(sums[slot * len(masks) + column], sums[slot * len(masks) + column + 1])
                store(at[:, :, None] + tl.arange(0, 2), pair, mask[:, :, None])
            else:
                store(at, sums[slot * len(masks) + column], mask)
    return part(sums, UP * len(masks), len(sums) - UP * len(masks))


@kernel
def sliding_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    source_map: Map,
    out_map: Map,
    weight_strides: tl.tuple,
    bias_stride: tl.tuple,
    stencil: Stencil,
    strip_rows: tl.tuple,
    lanes: Lanes,
    INDEX: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program computes a strip of rows for a block of lanes and channels.

    Each step reads DOWN source rows, adds them to the OPEN unfinished output rows, and stores the UP oldest.
    """
    DOWN: tl.constexpr = stencil.rows.down
    UP: tl.constexpr = stencil.rows.up
    SPAN: tl.constexpr = (stencil.rows.size + DOWN - 1) // DOWN
    OPEN: tl.constexpr = SPAN if SPAN > UP else UP
    SOURCE_ORIGIN: tl.constexpr = -stencil.rows.pad if UP == 1 else 0
    OUT_ORIGIN: tl.constexpr = 1 - SPAN if UP == 1 else stencil.rows.pad + 1 - stencil.rows.size

    src, dst = read_map(source_map, INDEX), read_map(out_map, INDEX)
    program, channel_blocks = tl.program_id(0).to(INDEX), (dst.channels + (lanes.channels - 1)) // lanes.channels
    first_channel = program % channel_blocks * lanes.channels
    channel = first_channel + tl.arange(0, lanes.channels)[None, :]
    first_lane = program // channel_blocks * lanes.count
    image, source_column, out_column, in_source, in_out = place_lanes(first_lane, channel, src, dst, lanes)

    low = tl.program_id(1).to(INDEX) * read(strip_rows, INDEX)
    high = tl.minimum(low + read(strip_rows, INDEX), dst.rows)
    padding_steps = tl.maximum(tl.minimum(-SOURCE_ORIGIN // DOWN, SPAN - 1), 0)
    first_step = tl.maximum((low + (UP - OUT_ORIGIN - OPEN)) // UP, padding_steps)
    end_step = (high - 1 - OUT_ORIGIN) // UP + 1
    first_empty = tl.maximum(first_step, tl.minimum(end_step, (src.rows + (DOWN - 1 - SOURCE_ORIGIN)) // DOWN))
    source_row, out_row = first_step * DOWN + SOURCE_ORIGIN, first_step * UP + OUT_ORIGIN
    source += element(src, image, channel // stencil.fan_out, source_row, source_column)
    out += element(dst, image, channel, out_row, out_column)

    factors = _load_filters(weight, weight_strides, first_channel, source, dst, stencil, lanes, INDEX)
    fresh = initial_sums(bias, read(bias_stride, INDEX), channel, in_out[0], source)
    sums = repeated(fresh, (OPEN - UP) * lanes.columns)
    for _ in tl.range(first_step, first_empty, loop_unroll_factor=UNROLL):
        values = load_step(source, source_row, in_source, src, stencil, lanes)
        added = _add_step(sums + repeated(fresh, UP * lanes.columns), values, factors, stencil, lanes)
        sums = _store_oldest(added, out, out_row, (low, high), in_out, dst, UP, lanes.stores_pairs)
        source, source_row = source + DOWN * src.row_stride, source_row + DOWN
        out, out_row = out + UP * dst.row_stride, out_row + UP
    for _ in tl.range(first_empty, end_step, loop_unroll_factor=1):  # Only padding is left to finish these rows.
        sums = _store_oldest(
            sums + repeated(fresh, UP * lanes.columns), out, out_row, (low, high), in_out, dst, UP, lanes.stores_pairs
        )
        out, out_row = out + UP * dst.row_stride, out_row + UP
