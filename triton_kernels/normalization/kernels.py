"""The passes of a norm over its tensors. Each program walks its share (walk.py) with a few tiles in flight."""

from __future__ import annotations

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.normalization.activations import activate, through_activation
from tilegrad.triton_kernels.normalization.channels import (
    Moments,
    add_value,
    count_batch,
    load_coefficients,
    merge_tile,
    normalized,
    store_fields,
    sum_tiles,
)
from tilegrad.triton_kernels.normalization.walk import Share, Sizes, Tile, place, share_of, visits
from tilegrad.triton_kernels.primitives import read, store, widen


@inline
def _places(share: Share, first_row: tl.tensor, tile: Tile, INDEX: tl.constexpr) -> tl.tuple:
    places: tl.tuple = ()
    for index in tl.static_range(tile.loads):
        places = places + (place(share, first_row + index * tile.rows, tile, INDEX),)
    return places


@inline
def _load(maps: tl.tensor, pitch: tl.tuple, places: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """All of a step's tiles at once: the compiler would move no load above a store."""
    tiles: tl.tuple = ()
    if maps is not None:
        for index in tl.static_range(len(places)):
            outer, offset, exists = places[index]
            tiles = tiles + (tl.load(maps + (outer * read(pitch, INDEX) + offset), exists, 0),)
    return tiles


@inline
def _store(maps: tl.tensor, pitch: tl.tuple, where: tl.tuple, value: tl.tensor, INDEX: tl.constexpr) -> None:
    outer, offset, exists = where
    store(maps + (outer * read(pitch, INDEX) + offset), value, exists)


@kernel
def moments_kernel(
    x: tl.tensor, parts: tl.tensor, counter: tl.tensor, sizes: Sizes, pitches: tl.tuple, tile: Tile, INDEX: tl.constexpr
) -> None:
    """A program writes the count, mean and squared distances of its share, for each of its columns or its channel."""
    share = share_of(sizes, tile, INDEX)
    pivot = widen(_load(x, pitches[0], (place(share, share.first, tile, INDEX),), INDEX)[0])
    moments = Moments(pivot, tl.zeros_like(pivot), tl.zeros_like(pivot))
    for first_row in tl.range(share.first, share.end, tile.loads * tile.rows, loop_unroll_factor=1):
        places = _places(share, first_row, tile, INDEX)
        values = _load(x, pitches[0], places, INDEX)
        for index in tl.static_range(tile.loads):
            moments = add_value(moments, widen(values[index]), places[index][2])
    fields = merge_tile(moments, visits(share, tile), tile.is_planar)
    store_fields(parts, fields, share.channel, share.part, share.sizes.channels, share.sizes.parts)
    count_batch(counter)


@kernel
def norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    sizes: Sizes,
    pitches: tl.tuple,
    tile: Tile,
    INDEX: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A program normalises its share, adds the residual, and activates. `out` may be `x`."""
    share = share_of(sizes, tile, INDEX)
    coefficients = load_coefficients(table, share.channel, share.sizes.channels)
    for first_row in tl.range(share.first, share.end, tile.loads * tile.rows, loop_unroll_factor=1):
        places = _places(share, first_row, tile, INDEX)
        values, residuals = _load(x, pitches[0], places, INDEX), _load(residual, pitches[1], places, INDEX)
        for index in tl.static_range(tile.loads):
            z = normalized(widen(values[index]), coefficients)
            if residual is not None:
                z += widen(residuals[index])
            _store(out, pitches[2], places[index], activate(z, ACTIVATION), INDEX)


@kernel
def norm_gradient_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    dz: tl.tensor,
    dx: tl.tensor,
    table: tl.tensor,
    corrections: tl.tensor,
    parts: tl.tensor,
    sizes: Sizes,
    pitches: tl.tuple,
    tile: Tile,
    INDEX: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATE_IS_OUTPUT: tl.constexpr,
) -> None:
    """A program takes its share of `grad` back through the activation, and writes whichever it is given of `dz`, the
    sums in `parts`, and `dx`. With batch statistics `dx` needs `corrections` from those sums, and so a second launch.

    With a residual and an activation, `gate` is that residual or a ReLU's output. `dx` may be `grad`.
    """
    share = share_of(sizes, tile, INDEX)
    channel, channels = share.channel, share.sizes.channels
    coefficients = load_coefficients(table, channel, channels)
    if corrections is not None:
        offset = tl.load(corrections + channel, channel < channels, 0)
        slope = tl.load(corrections + channels + channel, channel < channels, 0)
    total = tl.full((tile.rows, tile.columns), 0, table.dtype.element_ty)
    moment = total
    for first_row in tl.range(share.first, share.end, tile.loads * tile.rows, loop_unroll_factor=1):
        places = _places(share, first_row, tile, INDEX)
        grads, values = _load(grad, pitches[0], places, INDEX), _load(x, pitches[1], places, INDEX)
        gates = _load(gate, pitches[2], places, INDEX)
        for index in tl.static_range(tile.loads):
            value = widen(values[index])
            z = normalized(value, coefficients)
            if gate is not None:
                z = widen(gates[index]) if GATE_IS_OUTPUT else z + widen(gates[index])
            inner = through_activation(widen(grads[index]), z, ACTIVATION)
            if dz is not None:
                _store(dz, pitches[3], places[index], inner, INDEX)
            if parts is not None:
                inner = tl.where(places[index][2], inner, 0.0)
                total, moment = total + inner, moment + inner * (value - coefficients.mean)
            if dx is not None:
                if corrections is not None:
                    inner -= offset + slope * (value - coefficients.mean)
                _store(dx, pitches[3], places[index], inner * coefficients.scale, INDEX)
    if parts is not None:
        store_fields(parts, sum_tiles(total, moment, tile.is_planar), channel, share.part, channels, share.sizes.parts)
