"""Windows of a tensor: taking them, scattering their gradients, and replacing one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilegrad.triton_kernels.assembly.pieces import Piece, covering, target_of
from tilegrad.triton_kernels.assembly.planning import assemble, check_windows
from tilegrad.triton_kernels.launch import Needs, Operand, Plan, Planner
from tilegrad.triton_kernels.layout import Ints, Layout, Span, dense, inner_product, with_item

NEW_AXIS = -1


class Window(NamedTuple):
    spans: tuple[Span, ...]  # one for each axis of the tensor
    axes: Ints  # for each axis of the result, the tensor's axis or NEW_AXIS; an axis left out has length 1

    def shape(self) -> Ints:
        return tuple([1 if axis == NEW_AXIS else self.spans[axis].length for axis in self.axes])

    def result_order(self, order: Ints) -> Ints:
        """The result's axes in the order that they have in the tensor."""
        moved = iter([self.axes.index(axis) for axis in order if axis in self.axes])
        return tuple([place if axis == NEW_AXIS else next(moved) for place, axis in enumerate(self.axes)])


class Windows(NamedTuple):
    """Windows of a tensor with `shape`, whose axes lie in memory in `order`."""

    shape: Ints
    order: Ints
    windows: tuple[Window, ...]
    cat_dim: int | None = None  # joins the windows into one tensor
    view: bool = False

    def whole(self, dtype: torch.dtype) -> Layout:
        return dense(self.shape, self.order, dtype)

    def cat_starts(self) -> list[int]:
        """Where each window starts along `cat_dim`, and last where they end."""
        starts = [0]
        for window in self.windows:
            starts.append(starts[-1] + window.shape()[self.cat_dim or 0])
        return starts


def _taken(x: Operand, window: Window) -> Piece:
    """The window of `x`, in the axes of the result."""
    strides = [0 if axis == NEW_AXIS else x.strides[axis] * window.spans[axis].step for axis in window.axes]
    return covering(x, window.shape(), strides, inner_product([span.start for span in window.spans], x.strides))


def _placed(source: Operand, window: Window, offset: int = 0) -> Piece:
    """A window's values, in the axes of the whole tensor."""
    strides = dict(zip(window.axes, source.strides, strict=True))
    return Piece(source, offset, tuple(strides.get(axis, 0) for axis in range(len(window.spans))), window.spans)


@Planner
def plan_take(plan: Plan, windows: Windows, needs: Needs, x: Operand) -> Sequence[Operand | None]:
    check_windows(len(windows.windows), "windows")

    def allocate(window: Window, shape: Ints) -> Operand:
        return plan.allocate(dense(shape, window.result_order(windows.order), x.dtype))

    if (axis := windows.cat_dim) is None:
        outs = [allocate(w, w.shape()) if need else None for w, need in zip(windows.windows, needs, strict=True)]
        targets = [target_of(out, [_taken(x, w)]) for out, w in zip(outs, windows.windows, strict=True) if out]
    else:
        starts, first, pieces = windows.cat_starts(), windows.windows[0], []
        for window, start in zip(windows.windows, starts, strict=False):
            piece = _taken(x, window)
            pieces.append(piece._replace(spans=with_item(piece.spans, axis, Span(start, piece.spans[axis].length))))
        out = allocate(first, with_item(first.shape(), axis, starts[-1]))
        outs, targets = [out], [target_of(out, pieces)]
    assemble(plan, "slice", targets)
    return outs


@Planner
def plan_scatter(plan: Plan, windows: Windows, needs: Needs, *grads: Operand | None) -> list[Operand]:
    check_windows(len(windows.windows), "windows")
    given = next(grad for grad in grads if grad)
    if windows.cat_dim is None:
        pieces = [_placed(grad, window) for grad, window in zip(grads, windows.windows, strict=True) if grad]
    else:
        offsets = [start * given.strides[windows.cat_dim] for start in windows.cat_starts()]
        pieces = [_placed(given, window, offset) for window, offset in zip(windows.windows, offsets, strict=False)]
    out = plan.allocate(windows.whole(given.dtype))
    assemble(plan, "slice_grad", [target_of(out, pieces)], add=True)
    return [out]


@Planner
def plan_replace(plan: Plan, windows: Windows, needs: Needs, x: Operand, src: Operand | None) -> list[Operand]:
    """A copy of `x` with `src`, or else zeros, in the window."""
    [window] = windows.windows
    inside = _placed(src, window) if src else Piece(None, 0, (0,) * len(x.shape), window.spans)
    out = plan.allocate(windows.whole(x.dtype))
    assemble(plan, "slice_scatter", [target_of(out, [covering(x, x.shape, x.strides), inside])])
    return [out]
