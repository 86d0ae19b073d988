"""Adds up partial sums in a fixed order. With no atomics, results repeat bit for bit."""

from __future__ import annotations

from tilegrad.triton_kernels.compat import Config, kernel, tl
from tilegrad.triton_kernels.launch import Operand, Plan
from tilegrad.triton_kernels.layout import cdiv, dense
from tilegrad.triton_kernels.primitives import accumulator, read, runtime, store


@kernel
def finish_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    extra: tl.tensor,
    sizes: tl.tuple,
    INDEX: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """A program sums some columns of `parts`. The first columns belong to `out`, any others to `extra`."""
    splits, columns, out_columns = read(sizes[0], INDEX), read(sizes[1], INDEX), read(sizes[2], INDEX)
    column = tl.program_id(0).to(INDEX) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    totals = tl.full((BLOCK_SPLITS, BLOCK_COLUMNS), 0, parts.dtype.element_ty)
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)[:, None]
        totals += tl.load(parts + split * columns + column[None, :], (split < splits) & (column < columns)[None, :], 0)
    total = tl.sum(totals, 0)
    store(out + column, total, column < out_columns)
    if extra is not None:
        store(extra + (column - out_columns), total, (column >= out_columns) & (column < columns))


def allocate_parts(plan: Plan, splits: int, out: Operand, extra: Operand | None = None) -> Operand:
    """One row for each split: `out` as it lies in memory, then `extra`."""
    columns = out.numel + (extra.numel if extra else 0)
    return plan.allocate(dense((splits, columns), (0, 1), accumulator(out.dtype)))


def finish(plan: Plan, parts: Operand, out: Operand, extra: Operand | None = None) -> None:
    splits, columns = parts.shape
    block_splits = 4 if splits <= 4 else 32 if splits <= 32 else 256
    block_columns = 2048 // block_splits
    multiple = 4 if columns % 4 == 0 and out.numel % 4 == 0 else 1
    sizes = runtime(splits), runtime(columns, multiple), runtime(out.numel, multiple)
    scalars = sizes, plan.index_type(), block_splits, block_columns
    plan.launch(finish_kernel, (cdiv(columns, block_columns),), (parts, out, extra), scalars, Config({}))
