"""Channel shuffle, the pixel shuffles and cat + shuffle, as index maps for the assembly kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilegrad.triton_kernels.assembly.pieces import Piece, Target, covering, target_of
from tilegrad.triton_kernels.assembly.planning import assemble, check_windows
from tilegrad.triton_kernels.launch import Needs, Operand, Plan, Planner
from tilegrad.triton_kernels.layout import Ints, Layout, Span, cdiv, dense, format_order, memory_order, with_item

# Device time saved over PyTorch, in passes over the result: by the timing of a shuffle, and the pass that `cat` takes.
SHUFFLE_GAIN = 0.6
WEAVE_GAIN = SHUFFLE_GAIN + 1


class Shuffle(NamedTuple):
    """A channel shuffle with `factor` groups or, with `pixels`, a pixel shuffle. `inverse` undoes either."""

    factor: int
    channels_last: bool  # whether the channels are the last logical axis
    pixels: bool
    inverse: bool
    contiguous: bool = False  # makes the result so, whatever the format of the input


class Rearrangement(NamedTuple):
    """Input axes split into factors; the factors, in a new order, merge into the output axes."""

    splits: list[Ints]  # the sizes of each input axis's factors, outermost first
    merges: list[Ints]  # the numbers of each output axis's factors, outermost first

    def sizes(self) -> list[int]:
        return [size for split in self.splits for size in split]

    def out_shape(self) -> list[int]:
        sizes = self.sizes()
        return [math.prod([sizes[factor] for factor in merge]) for merge in self.merges]

    def factors_in(self, order: Ints) -> list[int]:
        return [factor for axis in order for factor in self.merges[axis]]


def rearrangement(shuffle: Shuffle, shape: Sequence[int]) -> Rearrangement:
    rank, factor = len(shape), shuffle.factor
    splits: list[Ints] = [(size,) for size in shape]
    parts = [[(axis, 0)] for axis in range(rank)]  # (input axis, factor within it)
    if not shuffle.pixels:
        channel = rank - 1 if shuffle.channels_last else 1
        splits[channel] = (shape[channel] // factor, factor) if shuffle.inverse else (factor, shape[channel] // factor)
        parts[channel] = [(channel, 1), (channel, 0)]
    else:
        channel, row, column = (rank - 1, rank - 3, rank - 2) if shuffle.channels_last else range(rank - 3, rank)
        if shuffle.inverse:
            splits[row], splits[column] = (shape[row] // factor, factor), (shape[column] // factor, factor)
            parts[channel] += [(row, 1), (column, 1)]
        else:
            splits[channel] = (shape[channel] // (factor * factor), factor, factor)
            parts[row].append((channel, 1))
            parts[column].append((channel, 2))
    firsts = [sum([len(split) for split in splits[:axis]]) for axis in range(rank)]
    return Rearrangement(splits, [tuple([firsts[axis] + within for axis, within in part]) for part in parts])


def result_order(shape: Sequence[int], strides: Sequence[int], channels_last: bool) -> Ints:
    """With channels first, results have one of PyTorch's memory formats, as those of its own shuffles do."""
    return memory_order(shape, strides) if channels_last else format_order(shape, strides)


def _order_of(shuffle: Shuffle, x: Layout) -> Ints:
    return tuple(range(len(x.shape))) if shuffle.contiguous else result_order(x.shape, x.strides, shuffle.channels_last)


def shuffle_layout(shuffle: Shuffle, x: Layout) -> Layout:
    return dense(rearrangement(shuffle, x.shape).out_shape(), _order_of(shuffle, x), x.dtype)


@Planner
def plan_shuffle(plan: Plan, shuffle: Shuffle, needs: Needs, x: Operand) -> list[Operand]:
    moves, order = rearrangement(shuffle, x.shape), _order_of(shuffle, x.layout)
    out = plan.allocate(shuffle_layout(shuffle, x.layout))
    # One that changes the memory format too was never timed.
    gain = SHUFFLE_GAIN if order == result_order(x.shape, x.strides, shuffle.channels_last) else 0
    sizes, factors = moves.sizes(), moves.factors_in(order)
    strides = [
        stride * math.prod(split[within + 1 :])
        for split, stride in zip(moves.splits, x.strides, strict=True)
        for within in range(len(split))
    ]
    shape = tuple(sizes[factor] for factor in factors)
    piece = covering(x, shape, [strides[factor] for factor in factors])
    assemble(plan, "pixel_shuffle" if shuffle.pixels else "channel_shuffle", [Target(out, shape, (piece,))], gain=gain)
    return [out]


class Weave(NamedTuple):
    """Tensors of `channels` each, concatenated, shuffled and cut into `chunks`. `inverse` goes back from the chunks."""

    channels: Ints
    chunks: int
    channels_last: bool
    inverse: bool
    contiguous: bool = False

    def axis(self, rank: int) -> int:
        return rank - 1 if self.channels_last else 1

    def operand_channels(self) -> Ints:
        return (sum(self.channels) // self.chunks,) * self.chunks if self.inverse else self.channels

    def result_channels(self) -> Ints:
        return Weave(self.channels, self.chunks, self.channels_last, not self.inverse).operand_channels()


def weave_layouts(weave: Weave, operands: Sequence[Layout | None]) -> list[Layout]:
    """As with `torch.cat`, operands that disagree on the memory format give contiguous results."""
    given = [operand for operand in operands if operand is not None]
    shape, dtype = given[0].shape, given[0].dtype
    orders = [result_order(operand.shape, operand.strides, weave.channels_last) for operand in given]
    is_agreed = not weave.contiguous and all([other == orders[0] for other in orders])  # noqa: C419
    order = orders[0] if is_agreed else tuple(range(len(shape)))
    return [dense(with_item(shape, weave.axis(len(shape)), size), order, dtype) for size in weave.result_channels()]


def _strands(weave: Weave) -> Iterator[tuple[int, Span, int, Span]]:
    """Runs of channels that stay evenly spaced: the tensor, where in it, the chunk, and where in that."""
    groups, total = len(weave.channels), sum(weave.channels)
    group_size, chunk_size = total // groups, total // weave.chunks
    for tensor, (low, high) in enumerate(itertools.pairwise([0, *itertools.accumulate(weave.channels)])):
        channel = low
        while channel < high:
            group, member = divmod(channel, group_size)
            chunk, place = divmod(member * groups + group, chunk_size)
            length = min(high - channel, group_size - member, cdiv(chunk_size - place, groups))
            yield tensor, Span(channel - low, length), chunk, Span(place, length, groups)
            channel += length


@Planner
def plan_weave(plan: Plan, weave: Weave, needs: Needs, *operands: Operand | None) -> list[Operand | None]:
    check_windows(len(weave.channels) * weave.chunks, "tensors times chunks")
    layouts = weave_layouts(weave, [operand.layout if operand else None for operand in operands])
    axis = weave.axis(len(layouts[0].shape))
    pieces: list[list[Piece]] = [[] for _ in layouts]
    for tensor, in_tensor, chunk, in_chunk in _strands(weave):
        ends = [(tensor, in_tensor), (chunk, in_chunk)]
        (origin, taken), (result, placed) = ends[::-1] if weave.inverse else ends
        if source := operands[origin]:
            strides = with_item(source.strides, axis, source.strides[axis] * taken.step)
            piece = covering(source, source.shape, strides, taken.start * source.strides[axis])
            pieces[result].append(piece._replace(spans=with_item(piece.spans, axis, placed)))
    outs = [plan.allocate(layout) if need else None for layout, need in zip(layouts, needs, strict=True)]
    targets = [target_of(out, its_pieces) for out, its_pieces in zip(outs, pieces, strict=True) if out]
    assemble(plan, "cat_shuffle_grad" if weave.inverse else "cat_shuffle", targets, gain=WEAVE_GAIN)
    return outs
