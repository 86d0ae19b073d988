"""How a lane of the sequence kernels loads and stores its steps.

Every tensor may lie either way, so a transposed view needs no copy. Where steps lie side by side, a lane moves them in
*blocks*, which Triton coalesces; where channels do, one step at a time.

A sequence of odd length starts some steps into a vector: its *skew*. The lanes then start that much early, so that
they store whole vectors. A tensor with another skew is loaded in whole vectors too, and shifted in registers.
"""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, element
from tilegrad.triton_kernels.convolution.lanes import (
    Lanes,
    join_tiles,
    load_row,
    load_step,
    part,
    split_tiles,
    store_row,
    widened,
)
from tilegrad.triton_kernels.primitives import cast_to


class Blocks(NamedTuple):
    """How a lane moves its steps of one tensor."""

    width: tl.constexpr  # a power of two; 0 for one step at a time
    bits: tl.constexpr  # and that power
    advance: tl.constexpr  # steps from one lane to the next
    starts: tl.tuple  # of the blocks, from the lane's own first step
    places: tl.tuple  # of the steps that the lane wants, among those of its blocks
    is_skewed: tl.constexpr  # whether a sequence may start or end inside a block, which is then a vector
    shift_bits: tl.constexpr  # in how many bits, from the highest down, its skew may differ from the lanes'


class Place(NamedTuple):
    """Where a program's lanes are in one tensor."""

    image: tl.tensor
    channel: tl.tensor
    first_lane: tl.tensor  # among those of its sequence
    step: tl.tensor
    masks: tl.tuple  # for each step that the lane wants
    skew: tl.tensor  # of the lanes


@inline
def _block(place: Place, START: tl.constexpr, blocks: Blocks, lanes: Lanes) -> tl.tuple:
    """Channels by the steps of all lanes, so that Triton sees how far they lie side by side."""
    index = tl.arange(0, lanes.count * blocks.width)[None, :]
    if blocks.advance != blocks.width:
        index = index // blocks.width * blocks.advance + index % blocks.width
    return tl.trans(place.channel), place.first_lane * blocks.advance + START + index


@inline
def _whole(steps: tl.tensor, blocks: Blocks) -> tl.tensor:
    """Rounded down to a block."""
    return (steps >> blocks.bits) * blocks.width


@inline
def _load_block(
    tensor: tl.tensor, maps: Map, place: Place, START: tl.constexpr, blocks: Blocks, lanes: Lanes
) -> tl.tensor:
    channel, step = _block(place, START, blocks, lanes)
    start, mask = element(maps, place.image, channel, 0, 0), channel < maps.channels
    if blocks.is_skewed:  # Every vector that holds a step of the sequence is loaded.
        origin = _whole(start - tl.trans(place.skew), blocks)
        first, end = start - origin, start - origin + maps.columns + (blocks.width - 1)
        start, mask = origin, mask & (step >= _whole(first, blocks)) & (step < _whole(end, blocks))
    else:
        mask = mask & (step < maps.columns)
        if START < 0:
            mask = mask & (step >= 0)
    return tl.load(tensor + start + step, mask, 0)


@inline
def _store_block(
    out: tl.tensor, block: tl.tensor, dst: Map, place: Place, START: tl.constexpr, blocks: Blocks, lanes: Lanes
) -> None:
    channel, step = _block(place, START, blocks, lanes)
    start, is_channel = element(dst, place.image, channel, 0, 0), channel < dst.channels
    if not blocks.is_skewed:
        tl.store(out + start + step, block, is_channel & (step < dst.columns))
    elif (place.first_lane > 0) & ((place.first_lane + lanes.count) * blocks.width <= dst.columns):
        tl.store(out + _whole(start, blocks) + step, block, is_channel)
    else:  # A vector may hold steps of two sequences.
        own = step - tl.trans(place.skew)
        tl.store(out + start + own, block, is_channel & (own >= 0) & (own < dst.columns))


@inline
def _shifted(values: tl.tuple, shift: tl.tensor, BIT: tl.constexpr) -> tl.tuple:
    """By one bit of the shift, since registers cannot be indexed."""
    moved: tl.tuple = ()
    for index in tl.static_range(len(values) - BIT):
        moved = moved + (tl.where(shift & BIT != 0, values[index + BIT], values[index]),)
    return moved


@inline
def _load_blocks(tensor: tl.tensor, maps: Map, place: Place, blocks: Blocks, lanes: Lanes) -> tl.tuple:
    """All are asked for before any is split, which may pass through shared memory and so wait."""
    whole: tl.tuple = ()
    for index in tl.static_range(len(blocks.starts)):
        whole = whole + (_load_block(tensor, maps, place, blocks.starts[index], blocks, lanes),)
    loaded: tl.tuple = ()
    for index in tl.static_range(len(whole)):
        block = tl.reshape(whole[index], (lanes.channels, lanes.count, blocks.width))
        loaded = loaded + split_tiles(tl.permute(block, (1, 0, 2)), lanes, blocks.bits)
    loaded = widened(loaded)
    for bit in tl.static_range(blocks.shift_bits):
        shift = element(maps, place.image, place.channel, 0, 0) - place.skew
        loaded = _shifted(loaded, shift, blocks.width >> (bit + 1))
    values: tl.tuple = ()
    for index in tl.static_range(len(blocks.places)):
        value = loaded[blocks.places[index]]
        values = values + (tl.where(place.masks[index], value, 0.0) if blocks.is_skewed else value,)
    return values


@inline
def load_window(source: tl.tensor, src: Map, place: Place, blocks: Blocks, stencil: Stencil, lanes: Lanes) -> tl.tuple:
    """The source steps that a lane reads, with zeros for padding."""
    if blocks.width > 0:
        values = _load_blocks(source, src, place, blocks, lanes)
    else:
        at = source + element(src, place.image, place.channel, 0, place.step)
        values = load_step(at, 0, place.masks, src, stencil, lanes)
    return widened(values)


@inline
def load_own(tensor: tl.tensor, dst: Map, place: Place, blocks: Blocks, lanes: Lanes) -> tl.tuple:
    if blocks.width > 0:
        values = _load_blocks(tensor, dst, place, blocks, lanes)
    else:
        values = load_row(
            tensor + element(dst, place.image, place.channel, 0, place.step), True, place.masks, dst, False
        )
    return widened(values)


@inline
def store_own(out: tl.tensor, values: tl.tuple, dst: Map, place: Place, blocks: Blocks, lanes: Lanes) -> None:
    if blocks.width > 0:
        for index in tl.static_range(len(blocks.starts)):
            joined = join_tiles(part(values, blocks.starts[index], blocks.width), blocks.bits)
            block = tl.reshape(cast_to(joined, out.dtype.element_ty), (lanes.count, lanes.channels, blocks.width))
            block = tl.reshape(tl.permute(block, (1, 0, 2)), (lanes.channels, lanes.count * blocks.width))
            _store_block(out, block, dst, place, blocks.starts[index], blocks, lanes)
    else:
        store_row(out + element(dst, place.image, place.channel, 0, place.step), values, True, place.masks, dst, False)
