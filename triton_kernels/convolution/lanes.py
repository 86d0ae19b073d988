"""What the sliding kernels share. A lane is some adjacent output columns of one image, and the source columns that they
read. A program holds each value of a row, and each tap, as a tile of lanes by channels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.convolution.geometry import (
    COLUMNS,
    Map,
    Stencil,
    element,
    load_parameter,
    tap,
    vector_multiple,
)
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import cdiv, next_power_of_2
from tilegrad.triton_kernels.normalization.activations import activate
from tilegrad.triton_kernels.normalization.channels import normalized
from tilegrad.triton_kernels.primitives import store, widen

SKIPPED = tl.constexpr(-1)


class Lanes(NamedTuple):
    """A program's tile. All of it is known to the compiler, which then keeps every value of a row in a register."""

    count: tl.constexpr
    channels: tl.constexpr
    columns: tl.constexpr  # of the output, in each lane
    advance: tl.constexpr  # source columns from one lane to the next
    is_ragged: tl.constexpr  # whether the last lane of an image overhangs it
    offsets: tl.tuple  # of the source columns that a lane reads, from its own first
    first_unsure: tl.constexpr  # the least offset that may lie past the source's last column
    reads: tl.tuple  # for each column and tap of a filter row, its place in `offsets`; SKIPPED between strides
    slots: tl.constexpr  # a filter's taps, rounded up to a power of two
    slot_bits: tl.constexpr  # and that power
    loads_pairs: tl.constexpr  # whether two source columns are loaded as one vector
    stores_pairs: tl.constexpr  # and two output columns stored as one
    in_one_image: tl.constexpr  # whether a block of lanes never spans two, which spares each lane a division
    max_skew: tl.constexpr  # the most columns by which a row's lanes start early, to lie on its aligned vectors


def has_pairs(maps: Operand, axis: int) -> bool:
    """Whether two neighbours along an axis, the first at an even place, can move as one vector."""
    return maps.is_aligned and vector_multiple(maps, axis) % 2 == 0


def even_shares(blocks: int, programs: int) -> int:
    """The fewest programs that take some blocks of lanes in as few turns as `programs` would."""
    return cdiv(blocks, max(1, cdiv(blocks, max(1, programs))))


def lanes_of(
    stencil: Stencil, tile: dict[str, Any], source: Operand, out: Operand, in_one_image: bool = False
) -> Lanes:
    """An input gradient's lane spans whole strides, so that every lane skips the same taps."""
    taps, width = stencil.columns, tile.get("columns", 1)
    columns, advance = width * taps.up, width * taps.down
    spreads = [at * taps.down + tap * taps.dilation - taps.pad for at in range(columns) for tap in range(taps.size)]
    offsets = sorted({spread // taps.up for spread in spreads if spread % taps.up == 0})
    # In NCHW, where lanes lie two columns apart, single accesses would use every other element of each sector.
    loads_pairs, stores_pairs = advance == 2 and has_pairs(source, COLUMNS), columns == 2 and has_pairs(out, COLUMNS)
    if loads_pairs:
        offsets = sorted({*offsets, *(offset ^ 1 for offset in offsets)})
    reads = [SKIPPED.value if spread % taps.up else offsets.index(spread // taps.up) for spread in spreads]
    is_ragged = out.shape[3] % columns != 0
    # Each mask costs a predicate register, and each value of `first_unsure` a compile.
    is_inside = not is_ragged and out.shape[3] // columns * advance <= source.shape[3]
    first_unsure, slots = advance if is_inside else offsets[0], next_power_of_2(stencil.taps)
    fields: tuple[Any, ...] = (
        tile["lanes"],
        tile["channels"],
        columns,
        advance,
        is_ragged,
        offsets,
        first_unsure,
        reads,
    )
    fields += slots, slots.bit_length() - 1, loads_pairs, stores_pairs, in_one_image, 0
    return Lanes(*(tuple(map(tl.constexpr, it)) if isinstance(it, list) else tl.constexpr(it) for it in fields))


@inline
def repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`(value,) * COUNT`, which the interpreter of Triton 3.6 cannot do with a constexpr."""
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values = values + (value,)
    return values


@inline
def part(values: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    taken: tl.tuple = ()
    for index in tl.static_range(COUNT):
        taken = taken + (values[FIRST + index],)
    return taken


@inline
def lanes_in_image(dst: Map, lanes: Lanes) -> tl.tensor:
    WHOLE: tl.constexpr = lanes.count if lanes.in_one_image else 1
    return (dst.columns + (lanes.max_skew + lanes.columns * WHOLE - 1)) // (lanes.columns * WHOLE) * WHOLE


@inline
def skew_of(dst: Map, image: tl.tensor, channel: tl.tensor, lanes: Lanes) -> tl.tensor:
    return element(dst, image, channel, 0, 0) & lanes.max_skew


@inline
def _inside(column: tl.tensor, COUNT: tl.constexpr, maps: Map) -> tl.tuple:
    """A mask for each of some columns from this one on. As the bits of one number they cost few instructions."""
    first = tl.minimum(tl.maximum(-column, 0), COUNT).to(tl.int32)
    end = tl.minimum(tl.maximum(maps.columns - column, 0), COUNT).to(tl.int32)
    bits = (1 << end) - (1 << first)
    masks: tl.tuple = ()
    for index in tl.static_range(COUNT):
        masks = masks + (bits & (1 << index) != 0,)
    return masks


@inline
def place_lanes(first_lane: tl.tensor, channel: tl.tensor, src: Map, dst: Map, lanes: Lanes) -> tl.tuple:
    """Each lane's image, its first source and output columns, and a mask for each of its source and output columns."""
    lane, each_image = tl.arange(0, lanes.count)[:, None], lanes_in_image(dst, lanes)
    if lanes.in_one_image:
        image, number = first_lane // each_image, first_lane % each_image + lane
    else:
        image, number = (first_lane + lane) // each_image, (first_lane + lane) % each_image
    return place_in_image(image, number, channel, src, dst, lanes)


@inline
def place_in_image(
    image: tl.tensor, number: tl.tensor, channel: tl.tensor, src: Map, dst: Map, lanes: Lanes
) -> tl.tuple:
    """The same, for lanes whose numbers in their images are known."""
    source_column, out_column = number * lanes.advance, number * lanes.columns
    if lanes.max_skew > 0:  # Only at stride 1. These masks leave the channel to the loads.
        out_column = out_column - skew_of(dst, image, channel, lanes)
        source_column = out_column
        in_source = _inside(source_column + lanes.offsets[0], len(lanes.offsets), src)
        in_out = _inside(out_column, lanes.columns, dst)
    else:
        in_source, in_out = _masks(image, channel, source_column, out_column, src, dst, lanes)
    return image, source_column, out_column, in_source, in_out


@inline
def _masks(
    image: tl.tensor,
    channel: tl.tensor,
    source_column: tl.tensor,
    out_column: tl.tensor,
    src: Map,
    dst: Map,
    lanes: Lanes,
) -> tl.tuple:
    live = (out_column < dst.columns if lanes.in_one_image else image < dst.images) & (channel < dst.channels)
    in_source: tl.tuple = ()
    for index in tl.static_range(len(lanes.offsets)):
        mask = live
        if lanes.offsets[index] < 0:
            mask = mask & (source_column + lanes.offsets[index] >= 0)
        if lanes.offsets[index] >= lanes.first_unsure:
            mask = mask & (source_column + lanes.offsets[index] < src.columns)
        in_source = in_source + (mask,)
    in_out: tl.tuple = (live,)
    for index in tl.static_range(1, lanes.columns):
        in_out = in_out + (live & (out_column + index < dst.columns) if lanes.is_ragged else live,)
    return in_source, in_out


@inline
def on_load(value: tl.tensor, exists: tl.tensor, coefficients: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Normalised and activated, if there are a norm's coefficients. Padding is zero after both."""
    value = widen(value)
    if len(coefficients) > 0:
        value = tl.where(exists, activate(normalized(value, coefficients), ACTIVATION), 0.0)
    return value


@inline
def load_row(pointers: tl.tensor, exists: tl.tensor, masks: tl.tuple, dst: Map, PAIRS: tl.constexpr) -> tl.tuple:
    """A lane's own columns."""
    values: tl.tuple = ()
    for column in tl.static_range(0, len(masks), 2 if PAIRS else 1):
        values = values + _load_columns(pointers + column * dst.column_stride, masks[column] & exists, PAIRS)
    return values


@inline
def store_row(
    pointers: tl.tensor, values: tl.tuple, exists: tl.tensor, masks: tl.tuple, dst: Map, PAIRS: tl.constexpr
) -> None:
    for column in tl.static_range(0, len(masks), 2 if PAIRS else 1):
        at, mask = pointers + column * dst.column_stride, masks[column] & exists
        if PAIRS:
            store(at[:, :, None] + tl.arange(0, 2), tl.join(values[column], values[column + 1]), mask[:, :, None])
        else:
            store(at, values[column], mask)


@inline
def _load_columns(pointers: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr) -> tl.tuple:
    if PAIRS:
        even, odd = tl.split(tl.load(pointers[:, :, None] + tl.arange(0, 2), mask[:, :, None], 0))
        values: tl.tuple = (even, odd)
    else:
        values = (tl.load(pointers, mask, 0),)
    return values


@inline
def widened(values: tl.tuple) -> tl.tuple:
    wide: tl.tuple = ()
    for index in tl.static_range(len(values)):
        wide = wide + (widen(values[index]),)
    return wide


@inline
def load_step(
    pointers: tl.tensor, first_row: tl.tensor, masks: tl.tuple, src: Map, stencil: Stencil, lanes: Lanes
) -> tl.tuple:
    """A lane's source columns in each of the rows of one step, end to end, with zeros for padding."""
    values: tl.tuple = ()
    for phase in tl.static_range(stencil.rows.down if stencil.rows.down < stencil.rows.size else stencil.rows.size):
        exists = (first_row + phase >= 0) & (first_row + phase < src.rows)
        for index in tl.static_range(0, len(lanes.offsets), 2 if lanes.loads_pairs else 1):
            at = pointers + phase * src.row_stride + lanes.offsets[index] * src.column_stride
            values = values + _load_columns(at, masks[index] & exists, lanes.loads_pairs)
    return values


@inline
def split_tiles(block: tl.tensor, lanes: Lanes, BITS: tl.constexpr) -> tl.tuple:
    """A tile for each of the 2^BITS places along the last axis of a block."""
    parts: tl.tuple = (block,)
    for _ in tl.static_range(BITS):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for index in tl.static_range(len(parts)):
            pairs = tl.reshape(parts[index], (lanes.count, lanes.channels, block.shape[2] // (2 * len(parts)), 2))
            even, odd = tl.split(pairs)
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    tiles: tl.tuple = ()
    for index in tl.static_range(len(parts)):
        tiles = tiles + (tl.reshape(parts[index], (lanes.count, lanes.channels)),)
    return tiles


@inline
def join_tiles(tiles: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """The reverse, with an axis of two for each bit."""
    for _ in tl.static_range(BITS):
        joined: tl.tuple = ()
        for index in tl.static_range(len(tiles) // 2):
            joined = joined + (tl.join(tiles[index], tiles[index + len(tiles) // 2]),)
        tiles = joined
    return tiles[0]


@inline
def split_taps(block: tl.tensor, lanes: Lanes) -> tl.tuple:
    """A tile for each tap, from a block of channels by taps. That is one pass through shared memory."""
    whole = tl.reshape(block, (1, lanes.channels, lanes.slots))
    return split_tiles(tl.broadcast_to(whole, (lanes.count, lanes.channels, lanes.slots)), lanes, lanes.slot_bits)


@inline
def sum_lanes(tiles: tl.tuple, lanes: Lanes) -> tl.tensor:
    """The reverse, summed over the lanes: one reduction and not one for each tap, each with its barriers."""
    parts: tl.tuple = ()
    for index in tl.static_range(lanes.slots):
        parts = parts + (tiles[index] if index < len(tiles) else tl.zeros_like(tiles[0]),)
    return tl.sum(join_tiles(parts, lanes.slot_bits), 0)


@inline
def filter_block(
    strides: tl.tuple, first_channel: tl.tensor, dst: Map, stencil: Stencil, lanes: Lanes, INDEX: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of a program's filters, flat, with each filter's taps side by side as they lie in memory."""
    flat = tl.arange(0, lanes.channels * lanes.slots)
    channel, number = first_channel + flat // lanes.slots, flat % lanes.slots
    offsets = tap(strides, channel, number // stencil.columns.size, number % stencil.columns.size, INDEX)
    return offsets, (channel < dst.channels) & (number < stencil.rows.size * stencil.columns.size)


@inline
def load_filters(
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
