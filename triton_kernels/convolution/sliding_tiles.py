"""The tiles that the sliding kernels may use. The first of each list is the rule's.

A lane of one column is the design that was timed on an H100. In channels_last it is bound by instructions and latency,
so there lanes are wide wherever that leaves enough programs to fill the GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from tilegrad.triton_kernels.cards import Card
from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.convolution.geometry import CHANNELS, COLUMNS, Stencil
from tilegrad.triton_kernels.convolution.lanes import has_pairs
from tilegrad.triton_kernels.convolution.problem import BothGradients, Correlation, FilterGradient
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import cdiv, is_channels_last, next_power_of_2

MAX_TAPS = 49  # each needs a register
MAX_SIDE = 15
MAX_STRIDE = 4
SECTOR_BYTES = 32
WIDE_COLUMNS = (7, 4, 2)  # Most maps are a multiple of 7 or of 4 wide.
WIDE_THREADS = 128
MAX_WIDE_REGISTERS = 168  # three programs on a multiprocessor
BACKWARD_SPARE = 14  # registers for each channel that ptxas was seen to need beyond the count
MIN_WIDE_PROGRAMS = 2.5  # for each multiprocessor


def fits(stencil: Stencil) -> bool:
    rows, columns = stencil.in_phases().rows, stencil.columns
    is_small = stencil.taps <= MAX_TAPS and max(rows.size, columns.size) <= MAX_SIDE
    is_undilated = rows.dilation == 1 or rows.size == 1
    return is_small and is_undilated and max(rows.down, rows.up) <= MAX_STRIDE and stencil.fan_in == 1


def open_rows(stencil: Stencil) -> int:
    """Unrolling a narrow lane by this removes the register moves between steps: up to 1.5x on an H100."""
    return cdiv(stencil.rows.size, stencil.rows.down)


def _narrow(lanes: int, block_channels: int, out: Operand, warps: int = 4, **settings: int) -> Config:
    """Lanes take the place of the channels that a narrow layer lacks, and channels that of lanes in a tiny batch."""
    images, channels, _, columns = out.shape
    fitted = min(block_channels, max(8, next_power_of_2(channels)))
    if block_channels == 1 and images * columns <= 32:
        fitted = 8
    tile = {"lanes": lanes * block_channels // fitted, "channels": fitted}
    return Config({"kernel": "sliding", **tile, **settings}, warps, num_stages=1)


def _source_columns(stencil: Stencil, columns: int) -> int:
    across = stencil.columns
    reach = (columns * across.up - 1) * across.down + (across.size - 1) * across.dilation + 1
    return min(cdiv(reach, across.up), columns * across.size)


def held_forward(stencil: Stencil, columns: int) -> int:
    """What a lane holds for each channel: taps, open rows, and one step's source rows."""
    rows, open_values = stencil.rows, max(open_rows(stencil), stencil.rows.up) * columns * stencil.columns.up
    return stencil.taps + open_values + min(rows.down, rows.size) * _source_columns(stencil, columns)


def held_backward(stencil: Stencil, columns: int) -> int:
    """And for both gradients: taps and their sums, rows of grad, and two steps' rows of x."""
    up = stencil.rows.up
    rows = cdiv(stencil.rows.size, up) * _source_columns(stencil, columns) + 2 * up * up * columns
    return 2 * stencil.taps + rows


def registers_of(held: int, thread_channels: int) -> int:
    """A few go to addresses."""
    return thread_channels * held + 16


def _block_channels(channels: int, itemsize: int) -> int:
    """The block that leaves the fewest threads idle. One of 16 fills its sectors only if pixels start on one."""
    if channels <= 16:
        return max(8, next_power_of_2(channels))
    return min((32, 16) if channels * itemsize % 32 == 0 else (32,), key=lambda block: cdiv(channels, block) * block)


def _wide(
    stencil: Stencil, source: Operand, out: Operand, card: Card, held: Callable[[int], int], **settings: int
) -> tuple[list[Config], list[Config]]:
    """The wide tiles that fill the GPU and their sectors, the one with the least work first; and the others."""
    images, channels, rows, out_columns = out.shape
    if out.dtype == torch.float64 or stencil.fan_out > 1 or source.strides[1] != 1:
        return [], []
    block, columns = _block_channels(channels, out.dtype.itemsize), cdiv(out_columns, stencil.columns.up)
    thread_channels = 2 if stencil.taps <= 25 and has_pairs(source, CHANNELS) and has_pairs(out, CHANNELS) else 1

    fills_sectors = channels * out.dtype.itemsize >= SECTOR_BYTES  # A wide lane loads one pixel at a time.

    def channels_at(width: int) -> int:
        """Of a thread; 0 if not even one fits."""
        return next((n for n in (thread_channels, 1) if registers_of(held(width), n) <= MAX_WIDE_REGISTERS), 0)

    def work(width: int) -> float:
        """A lane's edges and its loop cost about one more column. With few taps, single accesses count too."""
        is_single = channels_at(width) < thread_channels and stencil.taps <= 9
        return cdiv(columns, width) * (width + 1) * (1.15 if is_single else 1)

    filling, sparse = list[Config](), list[Config]()
    for width in sorted(WIDE_COLUMNS, key=work):
        if channels_at(width) and width <= columns:
            lanes = WIDE_THREADS * channels_at(width) // block
            tile = {"kernel": "sliding", "columns": width, "lanes": lanes, "channels": block, **settings}
            programs = (
                cdiv(images * cdiv(columns, width), lanes) * cdiv(channels, block) * most_strips(stencil, rows, True)
            )
            pays = fills_sectors and (width > 2 or stencil.taps > 9)
            is_filling = pays and programs >= MIN_WIDE_PROGRAMS * card.multiprocessors
            (filling if is_filling else sparse).append(Config(tile, WIDE_THREADS // 32, num_stages=1))
    return filling, sparse


def _paired(stencil: Stencil, source: Operand, out: Operand, **settings: int) -> list[Config]:
    """In NCHW a fused kernel halves its loads, and the work that it does on each, with lanes of two columns."""
    is_plain = stencil.columns.down == stencil.columns.up == 1 and out.dtype != torch.float64
    if not (is_plain and has_pairs(source, COLUMNS) and has_pairs(out, COLUMNS) and out.shape[0] * out.shape[3] > 128):
        return []
    tile = {"kernel": "sliding", "columns": 2, "lanes": WIDE_THREADS, "channels": 1, **settings}
    return [Config(tile, WIDE_THREADS // 32, num_stages=1)]


def most_strips(stencil: Stencil, rows: int, is_wide: bool) -> int:
    """Tall maps in a small batch are cut into strips of rows. Each reads its neighbours' edge rows again."""
    return max(1, rows // (max(14, 4 * stencil.rows.size) if is_wide else 32))


def _with_fusion(held: Callable[[Stencil, int], int], problem: Correlation | BothGradients, columns: int) -> int:
    return held(problem.stencil, columns) + problem.fusion.registers


def correlation_candidates(problem: Correlation) -> list[Config]:
    if not fits(problem.stencil):
        return []
    stencil, columns, dtype = problem.stencil, problem.out.shape[3], problem.out.dtype
    span, taps = open_rows(stencil), stencil.taps
    filling, sparse = list[Config](), list[Config]()
    all_lanes: tuple[int, ...]
    if problem.channels_last:
        held = partial(_with_fusion, held_forward, problem)
        filling, sparse = _wide(stencil, problem.source, problem.out, problem.card, held, unroll=1)
        block_channels, all_lanes = 32, (4, 8, 16)
        rule = 16 if 9 < taps <= 25 else 8, span if taps <= 9 else 1
    else:
        filling = _paired(stencil, problem.source, problem.out, unroll=1) if problem.fusion.registers else []
        block_channels, all_lanes = 1, (128, 256, 512)
        if columns > 32 and dtype == torch.float32:
            rule = 512, 1 if taps <= 9 else span
        else:
            rule = (128, 1) if taps <= 9 and columns <= 32 else (256, span)
    # Where a lane spans a stride, or each tap needs two registers, a thread has room for one lane only.
    if (stencil.columns.up > 1 and taps > 9) or dtype == torch.float64:
        rule, all_lanes = (all_lanes[0], rule[1]), all_lanes[:1]
    tiles = [rule, *((lanes, unroll) for lanes in all_lanes for unroll in (1, span))]
    if problem.fusion.registers:
        tiles = [(lanes, 1) for lanes in reversed(all_lanes[: 2 if taps <= 9 else 1])]
    return [*filling, *(_narrow(lanes, block_channels, problem.out, unroll=unroll) for lanes, unroll in tiles), *sparse]


def filter_candidates(problem: FilterGradient) -> list[Config]:
    """`programs` is the most that a launch may have. Each walks as many blocks of lanes as that leaves it."""
    if problem.dw.shape[1] != 1 or not fits(problem.stencil):
        return []
    stencil, (_, channels, _, columns), dtype = problem.stencil, problem.grad.shape, problem.x.dtype
    is_3x3, count = stencil.taps <= 9, problem.card.multiprocessors
    wide = []
    if problem.channels_last:
        held = partial(held_forward, stencil)
        wide = [_wide(stencil, problem.x, problem.grad, problem.card, held, programs=each * count) for each in (16, 4)]
        block_channels, tiles = 32, [(8, 4), (4, 4), *([(16, 4), (4, 1)] if is_3x3 else [])]
        is_long = is_3x3 and dtype.itemsize == 2 and (channels % 8 == 0 or stencil.rows.down > 1)
        rule = (16 if is_long else 8 if stencil.taps <= 25 else 4), 4, 16 if is_3x3 and not is_long else 4
    else:
        block_channels, tiles = 1, [(256, 4), (128, 1) if is_3x3 else (64, 1)]
        is_short = columns <= 8 or (stencil.rows.down > 1 and columns <= 32)
        rule = (64, 1, 64) if not is_3x3 else (128, 1, 16) if is_short else (256, 4, 16)
    if dtype == torch.float64:
        tiles = [(128 // block_channels, 4)]
        rule = *tiles[0], 4
    options = [rule, *((lanes, warps, each * 4 // warps) for lanes, warps in tiles for each in (4, 16))]
    narrow = [
        _narrow(lanes, block_channels, problem.grad, warps, programs=each * count) for lanes, warps, each in options
    ]
    return [
        *(tile for filling, _ in wide for tile in filling),
        *narrow,
        *(tile for _, sparse in wide[:1] for tile in sparse),
    ]


def both_gradients_candidates(problem: BothGradients) -> list[Config]:
    stencil, x, count = problem.stencil, problem.x, problem.card.multiprocessors
    block_channels, sparse = 1, list[Config]()
    filling = [tile for each in (16, 4) for tile in _paired(stencil, problem.grad, x, programs=each * count)]
    if is_channels_last(x.shape, x.strides):
        held = partial(_with_fusion, lambda *lane: held_backward(*lane) + BACKWARD_SPARE, problem)
        wide = [_wide(stencil, problem.grad, x, problem.card, held, programs=each * count) for each in (16, 4)]
        block_channels, filling, sparse = 32, [tile for tiles, _ in wide for tile in tiles], wide[0][1]
    narrow = [_narrow(WIDE_THREADS // block_channels, block_channels, x, programs=each * count) for each in (16, 4)]
    return [*filling, *narrow, *sparse]
