"""Outputs described as strided pieces of other tensors, and the rewrites that make such a description cheap to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import Ints, Span, dense, inner_product, memory_order, permuted, with_item
from tilegrad.triton_kernels.primitives import VECTOR_BYTES


class Piece(NamedTuple):
    """The output positions `spans` hold the elements of `source` from `offset` on, by `strides`. No source: zeros."""

    source: Operand | None
    offset: int
    strides: Ints
    spans: tuple[Span, ...]


class Target(NamedTuple):
    """An output, seen as `shape` with the outermost axis first. It is dense unless `box` says where it lies."""

    out: Operand
    shape: Ints
    pieces: tuple[Piece, ...]
    box: Piece | None = None

    @property
    def accesses(self) -> tuple[Piece, ...]:
        return (*self.pieces, self.box) if self.box else self.pieces

    def rewritten(self, shape: Ints, rewrite: Callable[[Piece], Piece]) -> Target:
        return Target(self.out, shape, tuple(map(rewrite, self.pieces)), rewrite(self.box) if self.box else None)


def covering(source: Operand | None, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Piece:
    """A piece that fills all of `shape`."""
    return Piece(source, offset, tuple(strides), tuple(Span(0, size) for size in shape))


def target_of(out: Operand, pieces: Sequence[Piece]) -> Target:
    """The target for pieces that are given in the logical axes of `out`."""
    order = memory_order(out.shape, out.strides)
    return Target(out, out.shape, tuple(pieces)).rewritten(
        permuted(out.shape, order),
        lambda piece: piece._replace(strides=permuted(piece.strides, order), spans=permuted(piece.spans, order)),
    )


def normalized(target: Target) -> Target:
    """The same target with no empty piece, positive steps only, and a dtype that Triton can load."""

    def ascending(piece: Piece) -> Piece:
        offset, strides, spans = piece.offset, [], []
        for stride, span in zip(piece.strides, piece.spans, strict=True):
            if span.step < 0:
                offset, stride = offset + (span.length - 1) * stride, -stride
            strides.append(stride)
            spans.append(span.ascending() if span.length > 1 else Span(span.start, 1))
        return Piece(piece.source, offset, tuple(strides), tuple(spans))

    pieces = tuple(piece for piece in target.pieces if all(span.length for span in piece.spans))
    target = target._replace(pieces=pieces).rewritten(target.shape, ascending)
    dtype = target.out.dtype
    if dtype.is_complex:
        return _reinterpreted(target, dtype.to_real(), 2, torch.view_as_real)
    if dtype.itemsize == 1 and dtype != torch.uint8:
        return _reinterpreted(target, torch.uint8, 1, lambda tensor: tensor.view(torch.uint8))
    return target


def _reinterpreted(target: Target, dtype: torch.dtype, parts: int, view: Callable[..., torch.Tensor]) -> Target:
    """Each element as `parts` elements of another dtype, along a new innermost axis."""

    def rewrite(piece: Piece) -> Piece:
        source = piece.source.through(view)._replace(dtype=dtype) if piece.source else None
        strides = (*(stride * parts for stride in piece.strides), 1)
        return Piece(source, piece.offset * parts, strides, (*piece.spans, Span(0, parts)))

    out = target.out.through(view)._replace(dtype=dtype)
    return target._replace(out=out).rewritten((*target.shape, parts), rewrite)


def merged(target: Target) -> Target:
    """Drops axes of length 1, and joins neighbours that every piece walks as one axis."""
    kept = [axis for axis, size in enumerate(target.shape) if size > 1]
    if not kept:
        return target.rewritten((1,), lambda piece: covering(piece.source, (1,), (1,), piece.offset))
    target = target.rewritten(
        permuted(target.shape, kept),
        lambda piece: piece._replace(strides=permuted(piece.strides, kept), spans=permuted(piece.spans, kept)),
    )
    for outer in reversed(range(len(kept) - 1)):
        if all(_walks_as_one(piece, outer, target.shape[outer + 1]) for piece in target.accesses):
            target = _joined(target, outer)
    return target


def _walks_as_one(piece: Piece, outer: int, inner_size: int) -> bool:
    span = piece.spans[outer]
    adjacent = span.length == 1 or (span.step == 1 and piece.strides[outer] == piece.strides[outer + 1] * inner_size)
    return piece.spans[outer + 1].length == inner_size and (adjacent or (piece.source is None and span.step == 1))


def _joined(target: Target, outer: int) -> Target:
    inner_size = target.shape[outer + 1]

    def rewrite(piece: Piece) -> Piece:
        span = Span(piece.spans[outer].start * inner_size, piece.spans[outer].length * inner_size)
        strides = piece.strides[:outer] + piece.strides[outer + 1 :]
        return piece._replace(strides=strides, spans=(*piece.spans[:outer], span, *piece.spans[outer + 2 :]))

    shape = (*target.shape[:outer], target.shape[outer] * inner_size, *target.shape[outer + 2 :])
    return target.rewritten(shape, rewrite)


def vector_width(target: Target) -> int:
    """How many elements, up to 16 bytes, every access can move together."""
    width = math.gcd(VECTOR_BYTES // target.out.dtype.itemsize, target.shape[-1])
    for piece in target.accesses:
        span = piece.spans[-1]
        if span.step != 1 or (piece.source and piece.strides[-1] != 1):
            return 1
        width = math.gcd(width, span.start, span.length, piece.offset, *piece.strides[:-1])
    return width


def in_vectors(target: Target, width: int) -> Target:
    def rewrite(piece: Piece) -> Piece:
        span = piece.spans[-1]
        strides = (*(stride // width for stride in piece.strides[:-1]), piece.strides[-1])
        spans = (*piece.spans[:-1], Span(span.start // width, span.length // width, span.step))
        return Piece(piece.source, piece.offset // width, strides, spans)

    return target.rewritten(with_item(target.shape, len(target.shape) - 1, target.shape[-1] // width), rewrite)


def may_overlap(target: Target) -> bool:
    """False only if no element lies in two pieces."""
    if len(target.pieces) < 2 or not target.shape:
        return len(target.pieces) > 1
    spans = np.array([[(span.start, span.last, span.step) for span in piece.spans] for piece in target.pieces])
    for index, (start, last, step) in enumerate(spans.transpose(0, 2, 1)[:-1]):
        starts, lasts, steps = spans[index + 1 :].transpose(2, 0, 1)
        meet = (starts <= last) & (start <= lasts) & ((starts - start) % np.gcd(steps, step) == 0)
        if meet.all(axis=1).any():
            return True
    return False


def update_of(target: Target, pieces: Sequence[Piece]) -> Target:
    """A target that lays `pieces` over what the output already holds, inside their bounding box only."""
    by_axis = list(zip(*(piece.spans for piece in pieces), strict=True))
    corner = [min(span.start for span in spans) for spans in by_axis]
    shape = tuple(max(span.last for span in spans) + 1 - low for spans, low in zip(by_axis, corner, strict=True))
    strides = dense(target.shape, range(len(shape)), target.out.dtype).strides
    box = covering(target.out, shape, strides, inner_product(corner, strides))

    def moved(piece: Piece) -> Piece:
        spans = (span._replace(start=span.start - low) for span, low in zip(piece.spans, corner, strict=True))
        return piece._replace(spans=tuple(spans))

    return Target(target.out, shape, (box, *map(moved, pieces)), box)
