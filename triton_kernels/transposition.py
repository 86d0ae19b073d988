"""Copies feature maps from one memory format to the other, through tiles, so that both sides move whole sectors."""

from __future__ import annotations

import math

from tilegrad.triton_kernels.assembly.pieces import covering, target_of
from tilegrad.triton_kernels.assembly.planning import copy
from tilegrad.triton_kernels.compat import Config, kernel, tl
from tilegrad.triton_kernels.launch import Operand, Plan
from tilegrad.triton_kernels.layout import cdiv, next_power_of_2
from tilegrad.triton_kernels.primitives import read, runtime

TILE_BYTES = 8192


@kernel
def transpose_kernel(
    source: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    source_strides: tl.tuple,
    out_strides: tl.tuple,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """A program moves one tile of one matrix. Rows are contiguous in `source`, and columns in `out`."""
    rows, columns = read(sizes[0], INDEX), read(sizes[1], INDEX)
    row_blocks, column_blocks = (
        (rows + (BLOCK_ROWS - 1)) // BLOCK_ROWS,
        (columns + (BLOCK_COLUMNS - 1)) // BLOCK_COLUMNS,
    )
    program = tl.program_id(0).to(INDEX)
    matrix = program // column_blocks // row_blocks
    row = program // column_blocks % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = program % column_blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    live = (row < rows) & (column < columns)
    tile = tl.load(
        source + matrix * read(source_strides[0], INDEX) + row * read(source_strides[1], INDEX) + column, live
    )
    tl.store(out + matrix * read(out_strides[0], INDEX) + column * read(out_strides[1], INDEX) + row, tile, live)


def _pixel_stride(maps: Operand) -> int | None:
    """The distance between pixels, if they are evenly spaced from the first row to the last."""
    (_, _, rows, columns), (_, _, row_stride, column_stride) = maps.shape, maps.strides
    if columns == 1:
        return row_stride
    return column_stride if rows == 1 or row_stride == columns * column_stride else None


def change_format(plan: Plan, source: Operand, out: Operand) -> None:
    """Copies `source` to `out`, which has its shape. Maps with gaps between their rows go element by element."""
    images, channels, pixels = *source.shape[:2], math.prod(source.shape[2:])
    source_pixel, out_pixel = _pixel_stride(source), _pixel_stride(out)
    if source.strides[1] == out_pixel == 1 and source_pixel is not None:
        rows, columns, source_row, out_column = pixels, channels, source_pixel, out.strides[1]
    elif out.strides[1] == source_pixel == 1 and out_pixel is not None:
        rows, columns, source_row, out_column = channels, pixels, source.strides[1], out_pixel
    else:
        copy(plan, target_of(out, [covering(source, source.shape, source.strides)]))
        return
    room = TILE_BYTES // source.dtype.itemsize
    block_columns = min(max(8, next_power_of_2(columns)), max(64, room // max(8, next_power_of_2(rows))))
    source_multiple = math.gcd(8, columns, source_row, source.strides[0])
    out_multiple = math.gcd(8, rows, out_column, out.strides[0])
    scalars = (
        (runtime(rows, out_multiple), runtime(columns, source_multiple)),
        (runtime(source.strides[0], source_multiple), runtime(source_row, source_multiple)),
        (runtime(out.strides[0], out_multiple), runtime(out_column, out_multiple)),
        plan.index_type(),
        room // block_columns,
        block_columns,
    )
    grid = (images * cdiv(rows, room // block_columns) * cdiv(columns, block_columns),)
    plan.launch(transpose_kernel, grid, (source, out), scalars, Config({}))
