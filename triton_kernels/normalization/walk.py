"""How the norm's kernels divide a tensor among their programs.

The tensor is a matrix whose rows lie a *pitch* apart. In channels_last a row is a pixel, or so many pixels that tiles
fill it exactly: 32 of them for 58 channels. A program walks down a block of columns, each of which keeps its channel.
Where channels are planes, a program has one channel, and the rows of its tiles are that channel's vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilegrad.triton_kernels.cards import Card
from tilegrad.triton_kernels.compat import Config, inline, tl
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import Layout, cdiv
from tilegrad.triton_kernels.primitives import VECTOR_BYTES, Number, constant, read, runtime

THREADS = 128
MIN_STEPS = 2  # of a program, to repay its coefficients and its sums
MAP_PROGRAMS = 4  # Kernels that sum nothing have this many times the programs.


def _axes(layout: Layout) -> tuple[list[int], list[int]]:
    """Of a dense layout's axes but the channels': those outside them in memory, and those inside, outermost first."""
    others = [axis for axis, size in enumerate(layout.shape) if axis != 1 and size > 1]
    others.sort(key=lambda axis: -layout.strides[axis])
    if layout.shape[1] == 1:
        return [], others
    outside = [axis for axis in others if layout.strides[axis] > layout.strides[1]]
    return outside, others[len(outside) :]


def _outer_and_plane(layout: Layout) -> tuple[int, int]:
    outer, plane = (math.prod(layout.shape[axis] for axis in axes) for axes in _axes(layout))
    return outer, plane


def _is_planar(layout: Layout) -> bool:
    """Planes that split no vector evenly go side by side in columns, if there are images enough to walk down.

    Each column then has sums of its own, which a larger plane repays only in half precision and over more images.
    """
    outer, plane = _outer_and_plane(layout)
    is_repaid = (plane < 128 and outer >= 32) or (plane <= 2048 and outer >= 128 and layout.dtype.itemsize == 2)
    return plane > 1 and not (plane % 4 and is_repaid)


def lacks_vectors(layout: Layout) -> bool:
    """Whether planes are walked fewer than four elements at a time."""
    return _is_planar(layout) and _outer_and_plane(layout)[1] % 4 != 0


def pitch_of(strides: Sequence[int], layout: Layout) -> int | None:
    """Of a tensor that lies as the dense `layout` does but for gaps between its rows, such as a slice of channels."""
    (outside, inside), shape = _axes(layout), layout.shape
    width = shape[1] * math.prod(shape[axis] for axis in inside)
    pitch = strides[outside[-1]] if outside else width
    is_alike = all(strides[axis] == layout.strides[axis] for axis in (1, *inside) if shape[axis] > 1)
    return (
        pitch if is_alike and all(strides[axis] * width == layout.strides[axis] * pitch for axis in outside) else None
    )


def candidates(card: Card) -> list[Config]:
    """`loads` tiles are in flight at once. `programs` is the most that a kernel which sums may have."""
    tiles = [(128, 4, 8), (128, 4, 4), (128, 2, 8), (128, 2, 16), (256, 4, 4), (512, 4, 4)]
    return [
        Config({"row_bytes": row_bytes, "loads": loads, "programs": each * card.multiprocessors}, THREADS // 32, 1)
        for row_bytes, loads, each in tiles
    ]


class Sizes(NamedTuple):
    """`Number`s on the way to a kernel, and integers after `share_of`."""

    rows: Any
    width: Any
    last_width: Any  # of the last row
    channels: Any
    plane: Any  # neighbours in a row that share a channel
    span: Any  # the rows of a program
    parts: Any  # of each channel's sums


class Tile(NamedTuple):
    rows: tl.constexpr
    columns: tl.constexpr
    loads: tl.constexpr
    is_planar: tl.constexpr


class Walk(NamedTuple):
    programs: int
    parts: int
    scalars: tuple[Sizes, tuple[Number, ...], Tile]


def walk_of(layout: Layout, maps: Sequence[Operand | None], tile: dict[str, int], sums: bool) -> Walk:
    """For tensors that lie as `layout` does, each with a pitch of its own."""
    (outer, plane), is_planar = _outer_and_plane(layout), _is_planar(layout)
    channels, vector = layout.shape[1], VECTOR_BYTES // layout.dtype.itemsize
    width = last_width = channels * plane
    pitches: list[Any] = [pitch_of(it.strides, layout) if it else width for it in maps]
    if is_planar:
        multiple = columns = math.gcd(vector, plane, *pitches)
        rows, blocks, fold = outer * plane // columns, channels, 1
    else:
        columns = tile["row_bytes"] // layout.dtype.itemsize
        folds = [it // math.gcd(it, width) for it in (columns, vector) if set(pitches) == {width}]
        fold = next((it for it in folds if it * THREADS * vector // columns <= outer), 1)
        rows, last_width = cdiv(outer, fold), ((outer - 1) % fold + 1) * width
        width, pitches = width * fold, [pitch * fold for pitch in pitches]
        multiple, blocks = math.gcd(vector, width, last_width, *pitches), cdiv(width, columns)
    tile_rows = THREADS * (max(columns, vector // 2) if is_planar else vector) // columns
    step = tile_rows * tile["loads"]
    splits = max(1, tile["programs"] * (1 if sums else MAP_PROGRAMS) // blocks)
    span = step * max(MIN_STEPS, cdiv(cdiv(rows, step), splits))
    splits = cdiv(rows, span)
    parts = splits * (1 if is_planar else fold * plane)
    sizes = Sizes(
        runtime(rows),
        runtime(width, multiple),
        runtime(last_width, multiple),
        runtime(channels, math.gcd(channels, multiple) if plane == 1 else 1),
        runtime(plane, columns if is_planar else 1) if plane > 1 else constant(1),
        runtime(span),
        runtime(parts),
    )
    shape = Tile(*map(tl.constexpr, (tile_rows, columns, tile["loads"], is_planar)))
    return Walk(blocks * splits, parts, (sizes, tuple(runtime(pitch, multiple) for pitch in pitches), shape))


class Share(NamedTuple):
    """What one program has."""

    sizes: Sizes
    first: tl.tensor  # row
    end: tl.tensor
    column: tl.tensor
    channel: tl.tensor  # of each column; past the last channel for one that does not exist
    part: tl.tensor


@inline
def share_of(numbers: Sizes, tile: Tile, INDEX: tl.constexpr) -> Share:
    rows, width, channels = read(numbers.rows, INDEX), read(numbers.width, INDEX), read(numbers.channels, INDEX)
    plane, span, program = read(numbers.plane, INDEX), read(numbers.span, INDEX), tl.program_id(0).to(INDEX)
    sizes = Sizes(rows, width, read(numbers.last_width, INDEX), channels, plane, span, read(numbers.parts, INDEX))
    if tile.is_planar:
        split = program // channels
        channel, part = program % channels, split
        column = channel * plane + tl.arange(0, tile.columns)[None, :]
    else:
        blocks = (width + (tile.columns - 1)) // tile.columns
        split = program // blocks
        column = program % blocks * tile.columns + tl.arange(0, tile.columns)[None, :]
        which = column if len(numbers.plane) == 1 else column // plane
        channel = which % channels + tl.where(column < width, 0, channels)
        part = split * (width // channels) + which // channels * plane + column % plane
    return Share(sizes, split * span, tl.minimum(split * span + span, rows), column, channel, part)


@inline
def place(share: Share, first_row: tl.tensor, tile: Tile, INDEX: tl.constexpr) -> tl.tuple:
    """Of a tile's elements: the count of pitches before each, its offset after those, and whether it exists."""
    row, sizes = tl.cast(first_row, INDEX) + tl.arange(0, tile.rows)[:, None], share.sizes
    if tile.is_planar:
        vectors = sizes.plane // tile.columns
        outer, offset, exists = row // vectors, row % vectors * tile.columns + share.column, row < share.end
    else:
        is_there = (share.column < sizes.last_width) | ((row < sizes.rows - 1) & (share.column < sizes.width))
        outer, offset, exists = row, share.column, (row < share.end) & is_there
    return outer, offset, exists


@inline
def visits(share: Share, tile: Tile) -> tl.tensor:
    """How many values each element of a tile meets on the program's walk."""
    end = share.end
    if not tile.is_planar:
        end = tl.minimum(end, tl.where(share.column < share.sizes.last_width, end, share.sizes.rows - 1))
        end = tl.where(share.column < share.sizes.width, end, share.first)
    return (end - share.first + (tile.rows - 1) - tl.arange(0, tile.rows)[:, None]) // tile.rows
