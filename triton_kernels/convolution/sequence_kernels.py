"""Depthwise filters along one axis. A lane is some adjacent steps of one sequence, each in a register."""

from __future__ import annotations

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.convolution.geometry import Map, Stencil, initial_sums, read_map
from tilegrad.triton_kernels.convolution.lanes import (
    SKIPPED,
    Lanes,
    lanes_in_image,
    load_filters,
    place_in_image,
    repeated,
    skew_of,
)
from tilegrad.triton_kernels.convolution.sequence_blocks import Blocks, Place, load_own, load_window, store_own
from tilegrad.triton_kernels.convolution.tap_sums import Share, store_tap_sums
from tilegrad.triton_kernels.primitives import read


@inline
def _first_block(dst: Map, lanes: Lanes, INDEX: tl.constexpr) -> tl.tuple:
    """A program's first block of lanes, as an image and a lane in it."""
    first_lane = tl.program_id(1).to(INDEX) * lanes.count
    return first_lane // lanes_in_image(dst, lanes), first_lane % lanes_in_image(dst, lanes)


@inline
def _next_block(image: tl.tensor, first: tl.tensor, dst: Map, lanes: Lanes) -> tl.tuple:
    """With no division that changes from turn to turn."""
    each_image, ahead = lanes_in_image(dst, lanes), tl.num_programs(1) * lanes.count
    image, first = image + ahead // each_image, first + ahead % each_image
    return tl.where(first < each_image, image, image + 1), tl.where(first < each_image, first, first - each_image)


@inline
def _places(
    image: tl.tensor, first: tl.tensor, channel: tl.tensor, src: Map, dst: Map, stencil: Stencil, lanes: Lanes
) -> tl.tuple:
    """In the source, and in what the lanes walk along."""
    number, skew = first + tl.arange(0, lanes.count)[:, None], skew_of(dst, image, channel, lanes)
    _image, source_step, own_step, in_source, in_own = place_in_image(image, number, channel, src, dst, lanes)
    source = Place(image, channel // stencil.fan_out, first, source_step, in_source, skew)
    return source, Place(image, channel, first, own_step, in_own, skew)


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
    image, first = _first_block(dst, lanes, INDEX)
    while image < dst.images:
        in_source, in_out = _places(image, first, channel, src, dst, stencil, lanes)
        image, first = _next_block(image, first, dst, lanes)
        window = load_window(source, src, in_source, source_blocks, stencil, lanes)
        store_own(out, _correlated(window, factors, fresh, stencil.columns.size, lanes), dst, in_out, out_blocks, lanes)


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
    image, first = _first_block(dst, lanes, INDEX)
    while image < dst.images:
        in_source, in_walked = _places(image, first, channel, src, dst, stencil, lanes)
        image, first = _next_block(image, first, dst, lanes)
        own = load_own(walked, dst, in_walked, walked_blocks, lanes)
        window = load_window(source, src, in_source, source_blocks, stencil, lanes)
        sums = _add_products(sums, window, own, lanes)
        if dx is not None:
            results = _correlated(window, factors, zero, stencil.columns.size, lanes)
            store_own(dx, results, read_map(dx_map, INDEX), in_walked, dx_blocks, lanes)
            bias_sum += _window_sum(window, dst.columns - in_walked.step, lanes)
        else:
            for step in tl.static_range(lanes.columns):
                bias_sum += own[step]
    share, bias_sums = Share(source, walked, src, dst, first_channel, channel, 0, 1), (bias_sum,) if BIAS else ()
    store_tap_sums(parts, part_sizes, dw_strides, sums, bias_sums, share, (), None, stencil, lanes, INDEX, True)
