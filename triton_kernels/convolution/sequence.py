"""Tiles and launches of the sequence kernels. The first of each list of tiles is the rule's."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilegrad.triton_kernels.cards import Card
from tilegrad.triton_kernels.compat import Config, tl
from tilegrad.triton_kernels.convolution.geometry import (
    CHANNELS,
    COLUMNS,
    Stencil,
    Taps,
    filter_strides,
    map_of,
    vector_multiple,
)
from tilegrad.triton_kernels.convolution.lanes import Lanes, even_shares, lanes_of
from tilegrad.triton_kernels.convolution.problem import BothGradients, Correlation, FilterGradient, part_sizes
from tilegrad.triton_kernels.convolution.sequence_blocks import Blocks
from tilegrad.triton_kernels.convolution.sequence_kernels import sequence_filter_kernel, sequence_kernel
from tilegrad.triton_kernels.launch import MAX_PROGRAMS, Operand, Plan
from tilegrad.triton_kernels.layout import Ints, cdiv, next_power_of_2, span_of
from tilegrad.triton_kernels.primitives import VECTOR_BYTES
from tilegrad.triton_kernels.reduction import allocate_parts, finish

MAX_TAPS = 64  # each needs a register
MAX_STRIDE = 4
FEW_TAPS = 8  # With more, arithmetic and not memory sets the time.
THREADS = 128


def _is_planar(tensor: Operand) -> bool:
    return tensor.strides[COLUMNS] == 1


def _has_vectors(tensor: Operand, width: int) -> bool:
    """Whether each sequence is whole, aligned vectors of some steps."""
    return tensor.is_aligned and vector_multiple(tensor, COLUMNS) % width == 0


def _allows_skew(taps: Taps, *tensors: Operand) -> bool:
    """With many taps a shift costs more than it saves. No vector may reach past either end of a tensor."""
    is_plain = taps.size <= FEW_TAPS and taps.down == taps.up == taps.dilation == 1
    return is_plain and all(
        _is_planar(it) and it.is_aligned and span_of(it.shape, it.strides) * it.dtype.itemsize % VECTOR_BYTES == 0
        for it in tensors
    )


def _widths(taps: Taps, source: Operand, walked: Operand) -> list[int]:
    """Steps of a lane. They share the loads of its window, unless the taps lie far apart."""
    if taps.dilation > 1 and (taps.size - 1) * taps.dilation > MAX_TAPS // 2:
        return [1]
    is_planar = _is_planar(source) and _is_planar(walked)
    vector, has_few = VECTOR_BYTES // source.dtype.itemsize, taps.size <= FEW_TAPS
    widest = 16 if not has_few else vector if is_planar else 8
    widest //= next_power_of_2(max(taps.down, taps.up)) * (2 if source.dtype == torch.float64 else 1)
    # Blocks that are no vectors pass through shared memory, which costs more than loading a few taps singly.
    is_single = is_planar and has_few and not (_has_vectors(source, vector) or _allows_skew(taps, source, walked))
    return [1 if is_single else max(1, widest), max(1, widest if is_single else widest // 2)]


def _tile(taps: Taps, width: int, source: Operand, walked: Operand) -> dict[str, Any]:
    planar, has_few = _is_planar(source) + _is_planar(walked), taps.size <= FEW_TAPS
    has_pairs = not planar and has_few and source.dtype.itemsize == 2  # of channels
    if planar == 2:  # A warp for each channel, or for several short ones.
        channels = THREADS // min(32, max(4, next_power_of_2(cdiv(walked.shape[COLUMNS], width * taps.up))))
    else:
        channels = 64 if has_pairs else 32
    channels = min(channels, max(4, next_power_of_2(walked.shape[CHANNELS])))
    each_thread = (2 if has_pairs else 1) * (4 if width == taps.up == 1 and has_few else 1)
    return {"kernel": "sequence", "columns": width, "lanes": THREADS * each_thread // channels, "channels": channels}


def _candidates(stencil: Stencil, source: Operand, walked: Operand, card: Card, each: Ints) -> list[Config]:
    """`each` has counts of programs for each multiprocessor."""
    taps, most_taps = stencil.columns, MAX_TAPS // 2 if source.dtype == torch.float64 else MAX_TAPS
    if taps.size > most_taps or max(taps.down, taps.up) > MAX_STRIDE or stencil.fan_in > 1:
        return []
    return [
        Config(_tile(taps, width, source, walked) | {"programs": count * card.multiprocessors}, THREADS // 32, 1)
        for width in _widths(taps, source, walked)
        for count in each
    ]


def correlation_candidates(problem: Correlation) -> list[Config]:
    return _candidates(problem.stencil, problem.source, problem.out, problem.card, (32, 128))


def filter_candidates(problem: FilterGradient) -> list[Config]:
    is_depthwise = problem.dw.shape[1] == 1
    return _candidates(problem.stencil, problem.x, problem.grad, problem.card, (16, 48)) if is_depthwise else []


def both_gradients_candidates(problem: BothGradients) -> list[Config]:
    return _candidates(problem.stencil, problem.grad, problem.x, problem.card, (16, 48))


def _blocks(tensor: Operand, offsets: Sequence[int], advance: int, is_skewed: bool, least_shift: int) -> Blocks:
    """Blocks start at multiples of their width, so that none straddles the start of a sequence that has no skew."""
    width = advance & -advance if _is_planar(tensor) else 0
    shifts = range(0, width, least_shift) if is_skewed else range(1)
    starts = sorted({(offset + shift) // width * width for offset in offsets for shift in shifts}) if width else []
    places = [starts.index(offset // width * width) * width + offset % width for offset in offsets] if width else []
    constants = (tuple(map(tl.constexpr, numbers)) for numbers in (starts or [0], places or [0]))
    bits, shift_bits = (max(count.bit_length() - 1, 0) for count in (width, len(shifts)))
    return Blocks(*map(tl.constexpr, (width, bits, advance)), *constants, *map(tl.constexpr, (is_skewed, shift_bits)))


def _spacings(tensor: Operand) -> list[int]:
    """From one image, and from one channel, to the next."""
    return [step if size > 1 else 0 for size, step in zip(tensor.shape[:2], tensor.strides, strict=False)]


def _least_shift(one: Operand, other: Operand, width: int) -> int:
    """What the skews of like sequences in two tensors differ by a multiple of."""
    pairs = _spacings(one), _spacings(other)
    apart = map(operator.sub, *pairs) if one.shape[CHANNELS] == other.shape[CHANNELS] else itertools.chain(*pairs)
    return math.gcd(width, *apart)


def _lanes_and_blocks(
    stencil: Stencil, config: Config, source: Operand, *walked: Operand
) -> tuple[Lanes, list[Blocks]]:
    """The last tensor is written. The lanes take the skew of those that they walk along, if these agree on one."""
    lanes = lanes_of(stencil, config.kwargs, source, walked[0], in_one_image=True)
    window, own = [offset.value for offset in lanes.offsets], lanes.columns.value
    may_skew = _allows_skew(stencil.columns, source, *walked) and _least_shift(walked[0], walked[-1], own) == own
    is_skewed = may_skew and not all(_has_vectors(it, own) for it in (source, *walked[:-1]))
    max_skew = own - 1 if is_skewed and not _has_vectors(walked[0], own) else 0
    blocks = [_blocks(source, window, lanes.advance.value, is_skewed, _least_shift(source, walked[0], own))]
    blocks += [_blocks(it, range(own), own, max_skew > 0, own) for it in walked]
    return lanes._replace(max_skew=tl.constexpr(max_skew)), blocks


def _map(tensor: Operand) -> Any:
    return map_of(tensor, COLUMNS if _is_planar(tensor) else CHANNELS, fixed_pitch=True)


def _grid(tile: dict[str, Any], lanes: Lanes, walked: Operand) -> Ints:
    """Blocks of channels, and the programs that share each one's lanes evenly."""
    images, channels, _, steps = walked.shape
    channel_blocks = cdiv(channels, tile["channels"])
    lane_blocks = images * cdiv(steps + lanes.max_skew.value, lanes.columns.value * tile["lanes"])
    return channel_blocks, even_shares(lane_blocks, min(MAX_PROGRAMS, tile["programs"] // channel_blocks))


def _limited(config: Config, stencil: Stencil) -> Config:
    """With many taps ptxas may spill to stay within 128 registers. A limit of our own is raised where it does."""
    limit = 128 if stencil.taps > FEW_TAPS else None
    return Config(config.kwargs, config.num_warps, config.num_stages, maxnreg=limit)


def correlate(plan: Plan, problem: Correlation, config: Config) -> None:
    source, out = problem.source, problem.out
    lanes, blocks = _lanes_and_blocks(problem.stencil, config, source, out)
    scalars = _map(source), _map(out), *problem.scalars(CHANNELS, CHANNELS)[2:], lanes, *blocks
    grid = _grid(config.kwargs, lanes, out)
    plan.launch(
        sequence_kernel, grid, problem.tensors(), (*scalars, plan.index_type()), _limited(config, problem.stencil)
    )


def filter_gradient(plan: Plan, problem: FilterGradient, config: Config) -> None:
    _sum_taps(plan, problem, problem.x, problem.grad, None, None, config)


def both_gradients(plan: Plan, problem: BothGradients, config: Config) -> None:
    _sum_taps(plan, problem, problem.grad, problem.x, problem.weight, problem.dx, config)


def _sum_taps(
    plan: Plan,
    problem: Any,
    source: Operand,
    walked: Operand,
    weight: Operand | None,
    dx: Operand | None,
    config: Config,
) -> None:
    dw, dbias, stencil = problem.dw, problem.dbias, problem.stencil
    lanes, blocks = _lanes_and_blocks(stencil, config, source, walked, dx or walked)
    grid = _grid(config.kwargs, lanes, walked)
    parts = allocate_parts(plan, grid[1], dw, dbias)
    scalars: tuple[Any, ...] = (
        _map(source),
        _map(walked),
        filter_strides(dw, flipped=dx is not None),
        part_sizes(dw, dbias),
    )
    scalars += stencil.as_constants(), dbias is not None, _map(dx or walked), filter_strides(weight or dw, flipped=True)
    scalars += lanes, *blocks, plan.index_type()
    plan.launch(sequence_filter_kernel, grid, (source, walked, parts, weight, dx), scalars, _limited(config, stencil))
    finish(plan, parts, dw, dbias)
