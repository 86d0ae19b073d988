"""Sorts the axes of a broadcast into the four groups of the division kernel, and picks a tile for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.layout import Ints, next_power_of_2

SMALL = 2**16  # Below this many elements a launch costs more than any tile can save.
FEW, MANY = 8, 32  # programs for each multiprocessor


class Axis(NamedTuple):
    size: int
    strides: Ints  # one for each tensor


class Groups(NamedTuple):
    """The axes in each dimension of a tile, innermost first."""

    outer: list[Axis]
    kept: list[Axis]
    cross: list[Axis]
    inner: list[Axis]

    def extents(self) -> Ints:
        return tuple(math.prod(axis.size for axis in group) for group in self)


def group_axes(shape: Ints, order: Ints, strides: Sequence[Ints], first: Ints, second: Ints) -> tuple[Groups, Axis]:
    """The groups, and the innermost axis of all. `first` and `second` are the shapes that results are summed to."""
    groups = Groups([], [], [], [])
    innermost: list[Axis] = []
    for position in reversed(order):
        if shape[position] == 1:
            continue
        axis = Axis(shape[position], tuple(its_strides[position] for its_strides in strides))
        if first[position] == 1:
            group = groups.outer if groups.kept or groups.cross else groups.inner
        else:
            group = groups.cross if second[position] == 1 else groups.kept
        if group and axis.strides == tuple(stride * group[-1].size for stride in group[-1].strides):
            group[-1] = group[-1]._replace(size=group[-1].size * axis.size)
        else:
            group.append(axis)
        innermost = innermost or group
    return groups, innermost[0] if innermost else Axis(1, (0,) * len(strides))


def blocks_of(extents: Ints, config: Config) -> Ints:
    """Fills the tile from the innermost group outwards."""
    outer, kept, cross, inner = extents
    room, narrow = config.kwargs["block"], config.kwargs["narrow"]  # Narrow rows waste less on lengths like 784.

    def take(extent: int, most: int) -> int:
        nonlocal room
        block = next_power_of_2(extent)
        if math.prod(extents) < SMALL and extent > 1:  # Few tile shapes mean few compiles.
            block = 16 if extent <= 16 else 256
        block = min(block, most, room)
        room //= block
        return block

    cross_block = take(cross, 32)
    inner_block = take(inner, 64 if narrow else room)
    kept_block = take(kept, 64 if narrow else 256)
    outer_block = room if kept <= kept_block and outer > 1 else take(outer, room)
    return outer_block, kept_block * room if kept > kept_block else kept_block, cross_block, inner_block


def candidates(extents: Ints, itemsize: int, second_order: bool, multiprocessors: int) -> list[Config]:
    """The rule's tile, from the fastest measured on an H100 for each pattern of broadcast, then the others to try."""
    outer, kept, _, inner = extents
    half = itemsize <= 2
    if itemsize == 8 or math.prod(extents) < SMALL:
        rule = 512 if itemsize == 8 else 1024, MANY
    elif outer == inner == 1:  # no sum
        rule = 1024 if half and not second_order else 512, MANY
    elif outer == 1:  # a divisor for each row
        rule = 2048 if half or inner > 64 else 512, MANY
    elif not half:
        rule = 2048, MANY
    elif inner > 1:  # for each channel
        rule = 1024, FEW if second_order else MANY
    elif kept % 256:  # for each column, in blocks that are not full
        rule = 512, MANY
    else:
        rule = 2048 if second_order else 1024, FEW
    tiles = [rule, *((block, programs) for block in (512, 1024, 2048) for programs in (FEW, MANY))]
    return [
        Config({"block": block, "programs": programs * multiprocessors, "narrow": narrow})
        for narrow in ((False, True) if outer > 1 else (False,))
        for block, programs in tiles
    ]
