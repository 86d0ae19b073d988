"""Small depthwise filters. A lane owns one column of one image and walks down it with the open rows in registers,
so each source row is loaded once for each filter column, and not once for each tap.
"""

from __future__ import annotations

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import (
    Map,
    Stencil,
    Taps,
    element,
    initial_sums,
    load_parameter,
    read_map,
    tap,
)
from tilegrad.triton_kernels.primitives import read, store, widen


@inline
def _repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`(value,) * COUNT`, which the interpreter of Triton 3.6 cannot do with a constexpr."""
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values = values + (value,)
    return values


@inline
def _source_columns(column: tl.tensor, live: tl.tensor, src: Map, taps: Taps) -> tl.tuple:
    """The source column of a lane's first tap; then for each tap, whether it meets a column, and one in the map."""
    spread = column * taps.down + -taps.pad % taps.up
    first = spread // taps.up + -taps.pad // taps.up
    meets: tl.tuple = ()
    inside: tl.tuple = ()
    for index in tl.static_range(taps.size):
        at = first + (index * taps.dilation + taps.up - 1) // taps.up
        meets = meets + ((spread + index * taps.dilation) % taps.up == 0,)
        inside = inside + (live & meets[index] & (at >= 0) & (at < src.columns),)
    return first, meets, inside


@inline
def _load_row(pointers: tl.tensor, row: tl.tensor, inside: tl.tuple, src: Map, taps: Taps) -> tl.tuple:
    """What each filter column sees in one source row."""
    pointers += row * src.row_stride
    values: tl.tuple = ()
    for index in tl.static_range(taps.size):
        shift = (index * taps.dilation + taps.up - 1) // taps.up * src.column_stride
        values = values + (widen(tl.load(pointers + shift, inside[index] & ((row >= 0) & (row < src.rows)), 0)),)
    return values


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
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program computes a strip of rows for a block of lanes and channels.

    Each step reads DOWN source rows, adds them to the OPEN unfinished output rows, and stores the UP oldest.
    """
    HEIGHT: tl.constexpr = stencil.rows.size
    WIDTH: tl.constexpr = stencil.columns.size
    DOWN: tl.constexpr = stencil.rows.down
    UP: tl.constexpr = stencil.rows.up
    SPAN: tl.constexpr = (HEIGHT + DOWN - 1) // DOWN
    OPEN: tl.constexpr = SPAN if SPAN > UP else UP
    SOURCE_ORIGIN: tl.constexpr = -stencil.rows.pad if UP == 1 else 0
    OUT_ORIGIN: tl.constexpr = 1 - SPAN if UP == 1 else stencil.rows.pad + 1 - HEIGHT

    src, dst = read_map(source_map, INDEX), read_map(out_map, INDEX)
    program, channel_blocks = tl.program_id(0).to(INDEX), (dst.channels + (BLOCK_CHANNELS - 1)) // BLOCK_CHANNELS
    channel = program % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    lane = program // channel_blocks * BLOCK_LANES + tl.arange(0, BLOCK_LANES)[:, None]
    image, column = lane // dst.columns, lane % dst.columns
    live = (image < dst.images) & (channel < dst.channels)
    first_column, meets, inside = _source_columns(column, live, src, stencil.columns)
    source_at = source + element(src, image, channel // stencil.fan_out, 0, first_column)
    out_at = out + element(dst, image, channel, 0, column)

    factors: tl.tuple = ()
    for tap_row in tl.static_range(HEIGHT):
        for index in tl.static_range(WIDTH):
            pointers = weight + tap(weight_strides, channel, tap_row, index, INDEX)
            factor = widen(load_parameter(pointers, channel < dst.channels, source))
            if stencil.columns.up > 1:  # An infinite tap must not reach the columns that it skips.
                factor = tl.where(meets[index], factor, 0)
            factors = factors + (factor,)

    low = tl.program_id(1).to(INDEX) * read(strip_rows, INDEX)
    high = tl.minimum(low + read(strip_rows, INDEX), dst.rows)
    padding_steps = tl.maximum(tl.minimum(-SOURCE_ORIGIN // DOWN, SPAN - 1), 0)
    first_step = tl.maximum((low + (UP - OUT_ORIGIN - OPEN)) // UP, padding_steps)
    fresh = initial_sums(bias, read(bias_stride, INDEX), channel, live, source)
    sums = _repeated(fresh, OPEN)
    for count in tl.range(first_step, (high - 1 - OUT_ORIGIN) // UP + 1, loop_unroll_factor=UNROLL):
        step = tl.cast(count, INDEX)
        for phase in tl.static_range(DOWN if DOWN < HEIGHT else HEIGHT):
            values = _load_row(source_at, step * DOWN + phase + SOURCE_ORIGIN, inside, src, stencil.columns)
            added: tl.tuple = ()
            for slot in tl.static_range(OPEN):
                total = sums[slot]
                if slot < SPAN and phase + (SPAN - 1 - slot) * DOWN < HEIGHT:
                    for index in tl.static_range(WIDTH):
                        total = total + values[index] * factors[(phase + (SPAN - 1 - slot) * DOWN) * WIDTH + index]
                added = added + (total,)
            sums = added
        remaining: tl.tuple = ()
        for slot in tl.static_range(OPEN):
            if slot < UP:
                row = step * UP + slot + OUT_ORIGIN
                store(out_at + row * dst.row_stride, sums[slot], live & ((row >= low) & (row < high)))
            else:
                remaining = remaining + (sums[slot],)
        sums = remaining + _repeated(fresh, UP)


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
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program sums every tap of a block of filters over its share of the lanes, within one strip of rows.

    Each step reads one row of grad and DOWN rows of x, which meet the last SPAN rows of grad.
    """
    HEIGHT: tl.constexpr = stencil.rows.size
    WIDTH: tl.constexpr = stencil.columns.size
    DOWN: tl.constexpr = stencil.rows.down
    SPAN: tl.constexpr = (HEIGHT + DOWN - 1) // DOWN

    src, dst = read_map(x_map, INDEX), read_map(grad_map, INDEX)
    channel = tl.program_id(0).to(INDEX) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    low = tl.program_id(2).to(INDEX) * read(strip_rows, INDEX)
    high = tl.minimum(low + read(strip_rows, INDEX), dst.rows)
    zero = tl.full((BLOCK_LANES, BLOCK_CHANNELS), 0, parts.dtype.element_ty)
    sums, bias_sum = _repeated(zero, HEIGHT * WIDTH), zero
    first_lane = tl.program_id(1).to(INDEX) * BLOCK_LANES
    for start in range(first_lane, dst.images * dst.columns, tl.num_programs(1) * BLOCK_LANES):
        lane = start + tl.arange(0, BLOCK_LANES)[:, None].to(INDEX)
        image, column = lane // dst.columns, lane % dst.columns
        live = (image < dst.images) & (channel < dst.channels)
        first_column, _, inside = _source_columns(column, live, src, stencil.columns)
        x_at = x + element(src, image, channel // stencil.fan_out, 0, first_column)
        grad_at = grad + element(dst, image, channel, 0, column)
        recent = _repeated(zero, SPAN)
        for count in tl.range(low, high + (SPAN - 1), loop_unroll_factor=UNROLL):
            step = tl.cast(count, INDEX)
            newest: tl.tuple = (widen(tl.load(grad_at + step * dst.row_stride, live & (step < high), 0)),)
            for age in tl.static_range(SPAN - 1):
                newest = newest + (recent[age],)
            recent = newest
            if BIAS:
                bias_sum += recent[0]
            rows: tl.tuple = ()
            for phase in tl.static_range(DOWN if DOWN < HEIGHT else HEIGHT):
                rows = rows + (_load_row(x_at, step * DOWN + phase - stencil.rows.pad, inside, src, stencil.columns),)
            added: tl.tuple = ()
            for tap_row in tl.static_range(HEIGHT):
                # Skipping a row of grad that does not exist keeps 0 * NaN out. It compiles to predicated FMAs.
                exists = (step - tap_row // DOWN >= low) & (step - tap_row // DOWN < high)
                for index in tl.static_range(WIDTH):
                    total = sums[tap_row * WIDTH + index]
                    product = recent[tap_row // DOWN] * rows[tap_row - tap_row // DOWN * DOWN][index]
                    added = added + (tl.where(exists, total + product, total),)
            sums = added

    parts += (tl.program_id(2).to(INDEX) * tl.num_programs(1) + tl.program_id(1)) * read(part_sizes[1], INDEX)
    for tap_row in tl.static_range(HEIGHT):
        for index in tl.static_range(WIDTH):
            tap_sum = tl.sum(sums[tap_row * WIDTH + index], 0, keep_dims=True)
            tl.store(parts + tap(dw_strides, channel, tap_row, index, INDEX), tap_sum, channel < dst.channels)
    if BIAS:
        tl.store(
            parts + read(part_sizes[0], INDEX) + channel, tl.sum(bias_sum, 0, keep_dims=True), channel < dst.channels
        )
