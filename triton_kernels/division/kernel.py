"""One pass over broadcast operands that writes full-size results and sums the others."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.primitives import Number, cast_to, offset_of, read, store, unravel

# A tile has four dimensions, each a group of the tensors' axes. The first summed result is summed over OUTER and
# INNER, where INNER holds such axes that lie innermost in memory. If there is a second, it is summed over CROSS.
OUTER, KEPT, CROSS, INNER = (tl.constexpr(group) for group in range(4))
STORED, SUMMED_IN_LOOP, SUMMED_IN_TILE = (tl.constexpr(role) for role in range(3))

# A tensor's strides in each group, innermost first; None where it is the same all along the group.
Strides = tuple[tuple[Number, ...] | None, ...]


class Group(NamedTuple):
    extent: Number
    sizes: tuple[Number, ...]
    block: tl.constexpr


class Output(NamedTuple):
    role: tl.constexpr
    strides: Strides
    split_stride: Number


@inline
def _blocks(group: Group, INDEX: tl.constexpr) -> tl.tensor:
    return (read(group.extent, INDEX) + (group.block - 1)) // group.block


@inline
def _positions(groups: tl.tuple, block: tl.tensor, GROUP: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """The coordinates of one block of a group, laid along that dimension of the tile, and which are in range."""
    index = block * groups[GROUP].block + tl.arange(0, groups[GROUP].block)
    for dimension in tl.static_range(4):
        if dimension != GROUP:
            index = tl.expand_dims(index, dimension)
    return unravel(index, groups[GROUP].sizes, INDEX), index < read(groups[GROUP].extent, INDEX)


@inline
def _address(pointer: tl.tensor, strides: tl.tuple, tile: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """Pointers and mask, of length 1 in the dimensions along which the tensor does not vary."""
    offset, mask = tl.full((1, 1, 1, 1), 0, INDEX), tl.full((1, 1, 1, 1), 1, tl.int1)
    for group in tl.static_range(4):
        if strides[group] is not None:
            offset = offset + offset_of(tile[group][0], strides[group], INDEX)
            mask = mask & tile[group][1]
    return pointer + offset, mask


@inline
def _load(
    operands: tl.tuple, strides: tl.tuple, tile: tl.tuple, values: tl.tuple, IN_LOOP: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """Replaces `values` of the operands that change from tile to tile, or with IN_LOOP false, of the others."""
    loaded: tl.tuple = ()
    for slot in tl.static_range(len(values)):
        value = values[slot]
        if operands[slot] is not None:
            if (strides[slot][OUTER] is not None or strides[slot][INNER] is not None) == IN_LOOP:
                pointers, mask = _address(operands[slot], strides[slot], tile, INDEX)
                value = cast_to(tl.load(pointers, mask, 1.0), value.dtype)
        loaded = loaded + (value,)
    return loaded


@functools.partial(kernel, do_not_specialize=("number",))
def division_kernel(
    operands: tl.tuple,
    results: tl.tuple,
    number: tl.int64,
    groups: tl.tuple,
    strides: tl.tuple,
    outputs: tl.tuple,
    TERMS: tl.constexpr,
    SLOTS: tl.constexpr,
    NUMBER_SLOT: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program owns one block of KEPT and CROSS, and walks its share of the tiles of OUTER and INNER.

    SLOTS counts the operands: Triton 3.6 cannot take the length of a tuple that holds None. A Python number stands
    in for the operand in NUMBER_SLOT; it arrives as the bits of a float64 or an int64.
    """
    program, split = tl.program_id(0).to(INDEX), tl.program_id(1).to(INDEX)
    cross_block = program % _blocks(groups[CROSS], INDEX)
    kept = _positions(groups, program // _blocks(groups[CROSS], INDEX), KEPT, INDEX)
    cross = _positions(groups, cross_block, CROSS, INDEX)

    scalar = tl.cast(number, tl.int64)
    if COMPUTE.is_floating():
        scalar = scalar.to(tl.float64, bitcast=True)
    zero = tl.full((1, 1, 1, 1), 0, COMPUTE)
    fixed: tl.tuple = ()
    for slot in tl.static_range(SLOTS):
        fixed = fixed + (tl.broadcast_to(scalar.to(COMPUTE), zero.shape) if slot == NUMBER_SLOT else zero,)
    fixed = _load(operands, strides, (kept, kept, cross, kept), fixed, False, INDEX)

    total = tl.full((groups[OUTER].block, groups[KEPT].block, groups[CROSS].block, groups[INNER].block), 0, COMPUTE)
    inner_blocks = _blocks(groups[INNER], INDEX)
    for step in range(split, _blocks(groups[OUTER], INDEX) * inner_blocks, tl.num_programs(1)):
        outer = _positions(groups, step // inner_blocks, OUTER, INDEX)
        inner = _positions(groups, step % inner_blocks, INNER, INDEX)
        tile, live = (outer, kept, cross, inner), outer[1] & kept[1] & cross[1] & inner[1]
        terms = TERMS(_load(operands, strides, tile, fixed, True, INDEX), operands, results)
        for slot in tl.static_range(3):
            if results[slot] is not None:
                if outputs[slot].role == SUMMED_IN_LOOP:
                    total += tl.where(live, terms[slot], 0)
                else:
                    term = terms[slot]
                    if outputs[slot].role == SUMMED_IN_TILE:
                        term = tl.sum(tl.where(live, term, 0), CROSS, keep_dims=True)
                    pointers, mask = _address(results[slot], outputs[slot].strides, tile, INDEX)
                    store(pointers + cross_block * read(outputs[slot].split_stride, INDEX), term, mask)

    for slot in tl.static_range(3):
        if results[slot] is not None:
            if outputs[slot].role == SUMMED_IN_LOOP:
                sums = tl.sum(tl.sum(total, INNER, keep_dims=True), OUTER, keep_dims=True)
                places, wanted = _address(results[slot], outputs[slot].strides, (kept, kept, cross, kept), INDEX)
                store(places + split * read(outputs[slot].split_stride, INDEX), sums, wanted)
