"""What the sliding kernels share. A lane is some adjacent output columns of one image, and the source columns that they
read. A program holds each value of a row, and each tap, as a tile of lanes by channels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.convolution.geometry import COLUMNS, Map, Stencil, tap, vector_multiple
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import next_power_of_2
from tilegrad.triton_kernels.primitives import widen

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


def has_pairs(maps: Operand, axis: int) -> bool:
    """Whether two neighbours along an axis, the first at an even place, can move as one vector."""
    return maps.is_aligned and vector_multiple(maps, axis) % 2 == 0


def lanes_of(stencil: Stencil, tile: dict[str, Any], source: Operand, out: Operand) -> Lanes:
    """An input gradient's lane spans whole strides, so that every lane skips the same taps."""
    taps, width = stencil.columns, tile.get("columns", 1)
    columns, advance = width * taps.up, width * taps.down
    spreads = [at * taps.down + tap * taps.dilation - taps.pad for at in range(columns) for tap in range(taps.size)]
    offsets = sorted({spread // taps.up for spread in spreads if spread % taps.up == 0})
    # At stride 2 in NCHW, single accesses would use every other element of each sector.
    loads_pairs, stores_pairs = taps.down == 2 and has_pairs(source, COLUMNS), taps.up == 2 and has_pairs(out, COLUMNS)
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
    fields += slots, slots.bit_length() - 1, loads_pairs, stores_pairs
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
    return (dst.columns + (lanes.columns - 1)) // lanes.columns


@inline
def place_lanes(first_lane: tl.tensor, channel: tl.tensor, src: Map, dst: Map, lanes: Lanes) -> tl.tuple:
    """Each lane's image, its first source and output columns, and a mask for each of its source and output columns."""
    lane = first_lane + tl.arange(0, lanes.count)[:, None]
    image, number = lane // lanes_in_image(dst, lanes), lane % lanes_in_image(dst, lanes)
    source_column, out_column = number * lanes.advance, number * lanes.columns
    live = (image < dst.images) & (channel < dst.channels)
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
    return image, source_column, out_column, in_source, in_out


@inline
def load_step(
    pointers: tl.tensor, first_row: tl.tensor, masks: tl.tuple, src: Map, stencil: Stencil, lanes: Lanes
) -> tl.tuple:
    """A lane's source columns in each of the rows of one step, end to end, with zeros for padding."""
    values: tl.tuple = ()
    for phase in tl.static_range(stencil.rows.down if stencil.rows.down < stencil.rows.size else stencil.rows.size):
        exists = (first_row + phase >= 0) & (first_row + phase < src.rows)
        for index in tl.static_range(0, len(lanes.offsets), 2 if lanes.loads_pairs else 1):
            at, mask = (
                pointers + phase * src.row_stride + lanes.offsets[index] * src.column_stride,
                masks[index] & exists,
            )
            if lanes.loads_pairs:
                even, odd = tl.split(tl.load(at[:, :, None] + tl.arange(0, 2), mask[:, :, None], 0))
                values = values + (widen(even), widen(odd))
            else:
                values = values + (widen(tl.load(at, mask, 0)),)
    return values


@inline
def split_taps(block: tl.tensor, lanes: Lanes) -> tl.tuple:
    """A tile for each tap, from a block of channels by taps. That is one pass through shared memory."""
    whole = tl.reshape(block, (1, lanes.channels, lanes.slots))
    parts: tl.tuple = (tl.broadcast_to(whole, (lanes.count, lanes.channels, lanes.slots)),)
    for _ in tl.static_range(lanes.slot_bits):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for index in tl.static_range(len(parts)):
            pairs = tl.reshape(parts[index], (lanes.count, lanes.channels, lanes.slots // (2 * len(parts)), 2))
            even, odd = tl.split(pairs)
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    tiles: tl.tuple = ()
    for index in tl.static_range(lanes.slots):
        tiles = tiles + (tl.reshape(parts[index], (lanes.count, lanes.channels)),)
    return tiles


@inline
def sum_lanes(tiles: tl.tuple, lanes: Lanes) -> tl.tensor:
    """The reverse, summed over the lanes: one reduction and not one for each tap, each with its barriers."""
    parts: tl.tuple = ()
    for index in tl.static_range(lanes.slots):
        parts = parts + (tiles[index] if index < len(tiles) else tl.zeros_like(tiles[0]),)
    for _ in tl.static_range(lanes.slot_bits):
        joined: tl.tuple = ()
        for index in tl.static_range(len(parts) // 2):
            joined = joined + (tl.join(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    return tl.sum(parts[0], 0)


@inline
def filter_block(
    strides: tl.tuple, first_channel: tl.tensor, dst: Map, stencil: Stencil, lanes: Lanes, INDEX: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of a program's filters, flat, with each filter's taps side by side as they lie in memory."""
    flat = tl.arange(0, lanes.channels * lanes.slots)
    channel, number = first_channel + flat // lanes.slots, flat % lanes.slots
    offsets = tap(strides, channel, number // stencil.columns.size, number % stencil.columns.size, INDEX)
    return offsets, (channel < dst.channels) & (number < stencil.rows.size * stencil.columns.size)
