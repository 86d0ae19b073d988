"""The gather and the scatter, which are one kernel: a gather is a single piece that covers its whole output."""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.compat import inline, kernel, tl
from tilegrad.triton_kernels.primitives import Number, offset_of, read, store, unravel, widen


class Access(NamedTuple):
    """Where a tensor holds the elements of a job. Axes run from the innermost, and everything counts in vectors."""

    offset: Number
    strides: tuple[Number, ...]
    spans: tuple[tuple[Number, ...], ...]  # start, length and step; or just a start of 0, to cover the whole axis


class Job(NamedTuple):
    """One output, or a box inside it if `box` is given."""

    vectors: Number
    sizes: tuple[Number, ...]
    box: Access | None
    pieces: tuple[Access, ...]


@inline
def _locate(coordinates: tl.tuple, hit: tl.tensor, access: Access, INDEX: tl.constexpr) -> tl.tuple:
    """The offsets of the given output coordinates in a piece, and which of them it covers."""
    indices: tl.tuple = ()
    for axis in tl.static_range(len(coordinates)):
        index = coordinates[axis]
        if len(access.spans[axis]) > 1:
            distance, step = index - read(access.spans[axis][0], INDEX), read(access.spans[axis][2], INDEX)
            index = distance // step
            hit &= (distance >= 0) & (index * step == distance) & (index < read(access.spans[axis][1], INDEX))
        indices = indices + (index,)
    return read(access.offset, INDEX) + offset_of(indices, access.strides, INDEX), hit


@inline
def _write(
    out: tl.tensor,
    sources: tl.tuple,
    job: Job,
    vector: tl.tensor,
    ADD: tl.constexpr,
    INDEX: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    lane = tl.arange(0, VECTOR)[None, :]
    live = vector < read(job.vectors, INDEX)
    coordinates = unravel(vector, job.sizes, INDEX)
    value = tl.full((vector.shape[0], VECTOR), 0, tl.float32).to(out.dtype.element_ty)
    if ADD:
        value = widen(value)
    for piece in tl.static_range(len(job.pieces)):
        offset, hit = _locate(coordinates, live, job.pieces[piece], INDEX)
        if sources[piece] is None:
            found = tl.zeros_like(lane).to(tl.float32).to(value.dtype)
        else:
            found = tl.load(sources[piece] + offset[:, None] * VECTOR + lane, hit[:, None], 0)
        if ADD:
            value += widen(found)
        elif piece == 0:
            value = tl.broadcast_to(found, value.shape)
        else:
            value = tl.where(hit[:, None], found, value)
    if job.box is not None:
        vector, _ = _locate(coordinates, live, job.box, INDEX)
    store(out + vector[:, None] * VECTOR + lane, value, live[:, None])


@kernel
def assemble_kernel(
    outs: tl.tuple,
    sources: tl.tuple,
    jobs: tl.tuple,
    ADD: tl.constexpr,
    INDEX: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program writes BLOCK consecutive vectors of each output, once.

    An element is the sum of the pieces that cover it with ADD, and otherwise the last of them. If none does, it is 0.
    A piece with no source holds zeros.
    """
    vector = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    for job in tl.static_range(len(outs)):
        _write(outs[job], sources[job], jobs[job], vector, ADD, INDEX, VECTOR)
