"""Depthwise filters along one axis. A lane is some adjacent steps of one sequence, and each of its values a register.

Every tensor may lie either way, so a transposed view needs no copy. Where steps lie side by side, a lane moves them in
*blocks*, which Triton coalesces; where channels do, one step at a time.
"""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, element, initial_sums, read_map
from tilegrad.triton_kernels.convolution.lanes import (
    SKIPPED,
    Lanes,
    join_tiles,
    lanes_in_image,
    load_filters,
    load_row,
    load_step,
    part,
    place_lanes,
    repeated,
    split_tiles,
    store_row,
    widened,
)
from tilegrad.triton_kernels.convolution.tap_sums import Share, store_tap_sums
from tilegrad.triton_kernels.primitives import cast_to, read


class Blocks(NamedTuple):
    """How a lane moves its steps of one tensor."""

    width: tl.constexpr  # a power of two; 0 for one step at a time
    bits: tl.constexpr  # and that power
    advance: tl.constexpr  # steps from one lane to the next
    starts: tl.tuple  # of the blocks, from the lane's own first step
    places: tl.tuple  # of the steps that the lane wants, among those of its blocks


class Place(NamedTuple):
    """Where a program's lanes are in one tensor."""

    image: tl.tensor
    channel: tl.tensor
    first_lane: tl.tensor  # among those of its sequence
    step: tl.tensor
    masks: tl.tuple  # for each step that the lane wants


@inline
def _block(tensor: tl.tensor, maps: Map, place: Place, START: tl.constexpr, blocks: Blocks, lanes: Lanes) -> tl.tuple:
    """Pointers and mask, as channels by the steps of all lanes, so that Triton sees how far they lie side by side."""
    channel, index = tl.trans(place.channel), tl.arange(0, lanes.count * blocks.width)[None, :]
    if blocks.advance != blocks.width:
        index = index // blocks.width * blocks.advance + index % blocks.width
    step = place.first_lane * blocks.advance + START + index
    mask = (channel < maps.channels) & (step < maps.columns)
    return tensor + element(maps, place.image, channel, 0, 0) + step, mask & (step >= 0) if START < 0 else mask


@inline
def _load_blocks(tensor: tl.tensor, maps: Map, place: Place, blocks: Blocks, lanes: Lanes) -> tl.tuple:
    loaded: tl.tuple = ()
    for index in tl.static_range(len(blocks.starts)):
        pointers, mask = _block(tensor, maps, place, blocks.starts[index], blocks, lanes)
        block = tl.reshape(tl.load(pointers, mask, 0), (lanes.channels, lanes.count, blocks.width))
        loaded = loaded + split_tiles(tl.permute(block, (1, 0, 2)), lanes, blocks.bits)
    values: tl.tuple = ()
    for index in tl.static_range(len(blocks.places)):
        values = values + (loaded[blocks.places[index]],)
    return values


@inline
def _load_window(source: tl.tensor, src: Map, place: Place, blocks: Blocks, stencil: Stencil, lanes: Lanes) -> tl.tuple:
    """The source steps that a lane reads, with zeros for padding."""
    if blocks.width > 0:
        values = _load_blocks(source, src, place, blocks, lanes)
    else:
        at = source + element(src, place.image, place.channel, 0, place.step)
        values = load_step(at, 0, place.masks, src, stencil, lanes)
    return widened(values)


@inline
def _load_own(tensor: tl.tensor, dst: Map, place: Place, blocks: Blocks, lanes: Lanes) -> tl.tuple:
    if blocks.width > 0:
        values = _load_blocks(tensor, dst, place, blocks, lanes)
    else:
        values = load_row(
            tensor + element(dst, place.image, place.channel, 0, place.step), True, place.masks, dst, False
        )
    return widened(values)


@inline
def _store_own(out: tl.tensor, values: tl.tuple, dst: Map, place: Place, blocks: Blocks, lanes: Lanes) -> None:
    if blocks.width > 0:
        for index in tl.static_range(len(blocks.starts)):
            pointers, mask = _block(out, dst, place, blocks.starts[index], blocks, lanes)
            joined = join_tiles(part(values, blocks.starts[index], blocks.width), blocks.bits)
            block = tl.reshape(cast_to(joined, out.dtype.element_ty), (lanes.count, lanes.channels, blocks.width))
            tl.store(pointers, tl.reshape(tl.permute(block, (1, 0, 2)), pointers.shape), mask)
    else:
        store_row(out + element(dst, place.image, place.channel, 0, place.step), values, True, place.masks, dst, False)


@inline
def _places(first_lane: tl.tensor, channel: tl.tensor, src: Map, dst: Map, stencil: Stencil, lanes: Lanes) -> tl.tuple:
    """In the source, and in what the lanes walk along."""
    image, source_step, own_step, in_source, in_own = place_lanes(first_lane, channel, src, dst, lanes)
    first = first_lane % lanes_in_image(dst, lanes)
    source = Place(image, channel // stencil.fan_out, first, source_step, in_source)
    return source, Place(image, channel, first, own_step, in_own)


@inline
def _correlated(window: tl.tuple, factors: tl.tuple, fresh: tl.tensor, TAPS: tl.constexpr, lanes: Lanes) -> tl.tuple:
    results: tl.tuple = ()
    for step in tl.static_range(lanes.columns):
        total = fresh
        for index in tl.static_range(TAPS):
            if lanes.reads[step * TAPS + index] != SKIPPED:
                total = tl.fma(window[lanes.reads[step * TAPS + index]], factors[index], total)
        results = results + (total,)
    return results


@kernel
def sequence_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    source_map: Map,
    out_map: Map,
    weight_strides: tl.tuple,
    bias_stride: tl.tuple,
    stencil: Stencil,
    lanes: Lanes,
    source_blocks: Blocks,
    out_blocks: Blocks,
    INDEX: tl.constexpr,
) -> None:
    """A program computes every so many blocks of lanes, for a block of channels."""
    src, dst = read_map(source_map, INDEX), read_map(out_map, INDEX)
    first_channel = tl.program_id(0).to(INDEX) * lanes.channels
    channel = first_channel + tl.arange(0, lanes.channels)[None, :]
    factors = load_filters(weight, weight_strides, first_channel, source, dst, stencil, lanes, INDEX)
    is_channel = tl.broadcast_to(channel < dst.channels, (lanes.count, lanes.channels))
    fresh = initial_sums(bias, read(bias_stride, INDEX), channel, is_channel, source)
    all_lanes = dst.images * lanes_in_image(dst, lanes)
    for first_lane in range(tl.program_id(1).to(INDEX) * lanes.count, all_lanes, tl.num_programs(1) * lanes.count):
        in_source, in_out = _places(tl.cast(first_lane, INDEX), channel, src, dst, stencil, lanes)
        window = _load_window(source, src, in_source, source_blocks, stencil, lanes)
        _store_own(
            out, _correlated(window, factors, fresh, stencil.columns.size, lanes), dst, in_out, out_blocks, lanes
        )


@inline
def _add_products(sums: tl.tuple, window: tl.tuple, own: tl.tuple, lanes: Lanes) -> tl.tuple:
    added: tl.tuple = ()
    for index in tl.static_range(len(sums)):
        total = sums[index]
        for step in tl.static_range(lanes.columns):
            total = tl.fma(window[lanes.reads[step * len(sums) + index]], own[step], total)
        added = added + (total,)
    return added


@inline
def _window_sum(window: tl.tuple, steps_left: tl.tensor, lanes: Lanes) -> tl.tensor:
    """Takes each source step once: a lane's own, and for a sequence's last lane those beyond them too."""
    own, beyond = tl.zeros_like(window[0]), tl.zeros_like(window[0])
    for index in tl.static_range(len(window)):
        if lanes.offsets[index] >= lanes.columns:
            beyond += window[index]
        elif lanes.offsets[index] >= 0:
            own += window[index]
    return tl.where(steps_left > lanes.columns, own, tl.where(steps_left > 0, own + beyond, 0.0))


@kernel
def sequence_filter_kernel(
    source: tl.tensor,
    walked: tl.tensor,
    parts: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    source_map: Map,
    walked_map: Map,
    dw_strides: tl.tuple,
    part_sizes: tl.tuple,
    stencil: Stencil,
    BIAS: tl.constexpr,
    dx_map: Map,
    weight_strides: tl.tuple,
    lanes: Lanes,
    source_blocks: Blocks,
    walked_blocks: Blocks,
    dx_blocks: Blocks,
    INDEX: tl.constexpr,
) -> None:
    """A program sums every tap of a block of filters over every so many blocks of lanes.

    The source is x, and the lanes walk along grad. With a `dx` it is the other way round, and one pass gives both.
    """
    src, dst = read_map(source_map, INDEX), read_map(walked_map, INDEX)
    first_channel = tl.program_id(0).to(INDEX) * lanes.channels
    channel = first_channel + tl.arange(0, lanes.channels)[None, :]
    zero = tl.full((lanes.count, lanes.channels), 0, parts.dtype.element_ty)
    sums, bias_sum = repeated(zero, stencil.columns.size), zero
    if dx is not None:
        factors = load_filters(weight, weight_strides, first_channel, source, dst, stencil, lanes, INDEX)
    all_lanes = dst.images * lanes_in_image(dst, lanes)
    for first_lane in range(tl.program_id(1).to(INDEX) * lanes.count, all_lanes, tl.num_programs(1) * lanes.count):
        in_source, in_walked = _places(tl.cast(first_lane, INDEX), channel, src, dst, stencil, lanes)
        window = _load_window(source, src, in_source, source_blocks, stencil, lanes)
        own = _load_own(walked, dst, in_walked, walked_blocks, lanes)
        sums = _add_products(sums, window, own, lanes)
        if dx is not None:
            results = _correlated(window, factors, zero, stencil.columns.size, lanes)
            _store_own(dx, results, read_map(dx_map, INDEX), in_walked, dx_blocks, lanes)
            bias_sum += _window_sum(window, dst.columns - in_walked.step, lanes)
        else:
            for step in tl.static_range(lanes.columns):
                bias_sum += own[step]
    share, bias_sums = Share(source, walked, src, dst, first_channel, channel, 0, 1), (bias_sum,) if BIAS else ()
    store_tap_sums(parts, part_sizes, dw_strides, sums, bias_sums, share, (), None, stencil, lanes, INDEX, True)
