"""Taking windows, scattering their gradients and replacing one, as operators on windows that fit one shape."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core import routing
from tilegrad.layers.core.caches import Memo
from tilegrad.layers.core.decision import Decision, Results
from tilegrad.layers.core.operator import THE_RESULT, Operator, allocate, present, wanted
from tilegrad.layers.core.routing import Route
from tilegrad.layers.slicing import formulas
from tilegrad.layers.slicing.formulas import NEW, SELECT, SLICE, Step
from tilegrad.triton_kernels.launch import Needs, Signature, device_of
from tilegrad.triton_kernels.layout import Ints
from tilegrad.triton_kernels.slicing import NEW_AXIS, Window, Windows, plan_replace, plan_scatter, plan_take

# Planning costs milliseconds. So beyond the first few on one shape, windows get a plan only when they come again soon.
FREE_PLANS = 8
RECENT_WINDOWS = 64


def _cuts(window: Window, shape: Ints) -> list[Step]:
    """The steps to a view of the window that keeps every axis, each in ascending order."""
    spans = [(axis, span.ascending()) for axis, span in enumerate(window.spans) if span.length != shape[axis]]
    return [(axis, SLICE, span.start, span.last + 1, span.step) for axis, span in spans]


def _flips(window: Window) -> list[Step]:
    return [formulas.slice_step(axis, None, None, -1) for axis, span in enumerate(window.spans) if span.step < 0]


def _steps(window: Window, shape: Ints) -> list[Step]:
    dropped = [(axis, SELECT, 0, 0, 0) for axis in reversed(range(len(shape))) if axis not in window.axes]
    added = [(place, NEW, 0, 0, 0) for place, axis in enumerate(window.axes) if axis == NEW_AXIS]
    return _cuts(window, shape) + _flips(window) + dropped + added


def _region(x: Tensor, window: Window) -> Tensor:
    return formulas.take(x, _cuts(window, x.shape), True)


def _as_region(values: Tensor, window: Window) -> Tensor:
    """A window's values, arranged as its `_region`."""
    return formulas.take(values.reshape([span.length for span in window.spans]), _flips(window), True)


class _WindowOperator(Operator):
    def __init__(self) -> None:
        super().__init__()
        self._recent = Memo()

    def _is_fleeting(self, windows: Windows) -> bool:
        """Whether these look like random crops, which will not come again."""
        kind = windows.shape, len(windows.windows)
        if (recent := self._recent.get(kind)) is None:
            recent = collections.deque[Hashable](maxlen=RECENT_WINDOWS)
            self._recent.keep(kind, recent, 1)
        if hash(windows) in list(recent):
            return False
        recent.append(hash(windows))
        return len(recent) > FREE_PLANS

    def decide(self, route: Route, windows: Windows, needs: Needs, signature: Signature) -> Decision:
        weight = 1 + len(windows.windows) // 2
        if windows.view:
            return self.declined(route, windows, needs, signature, "it returns views")._replace(weight=weight)
        if route.backend == "auto" and routing.on_gpu(device_of(signature)) and self._is_fleeting(windows):
            return self.declined(route, windows, needs, signature, "its windows keep changing")._replace(weight=0)
        return super().decide(route, windows, needs, signature)._replace(weight=weight)


class Take(_WindowOperator):
    planner = plan_take

    def formula(self, windows: Windows, needs: Needs, x: Tensor) -> Results:
        if windows.cat_dim is not None:
            parts = [formulas.take(x, _steps(window, x.shape), True) for window in windows.windows]
            return (torch.cat(parts, windows.cat_dim),)
        pairs = zip(windows.windows, needs, strict=True)
        taken = [formulas.take(x, _steps(window, x.shape), windows.view) if need else None for window, need in pairs]
        return tuple([x.view_as(x) if part is x else part for part in taken])

    def decide(self, route: Route, windows: Windows, needs: Needs, signature: Signature) -> Decision:
        decision = super().decide(route, windows, needs, signature)
        if windows.view:  # A `Part` would make tensors in their own right of them.
            return decision._replace(run=lambda operands: self.formula(windows, needs, *operands))
        return decision

    def backward(self, ctx: Any, *grads: Tensor | None) -> Results:
        windows = ctx.attrs
        return SCATTER(ctx.route, windows._replace(view=False) if windows.view else windows, THE_RESULT, *grads)


def _given(windows: Windows, grads: Sequence[Tensor | None]) -> tuple[list[tuple[Window, Tensor]], torch.dtype]:
    """The windows that have a gradient, each with its `_as_region`; and the dtype to sum those in."""
    dtype = present(grads)[0].dtype
    if windows.cat_dim is not None:
        grads = present(grads)[0].tensor_split(windows.cat_starts()[1:-1], windows.cat_dim)
    regions = [(w, _as_region(grad, w)) for w, grad in zip(windows.windows, grads, strict=True) if grad is not None]
    return regions, torch.float32 if len(regions) > 1 and dtype.is_floating_point and dtype.itemsize < 4 else dtype


class Scatter(_WindowOperator):
    planner = plan_scatter

    def formula(self, windows: Windows, needs: Needs, *grads: Tensor | None) -> Results:
        regions, summed_in = _given(windows, grads)
        like = regions[0][1].new_empty(()).expand(windows.shape)
        total, *others = [formulas.place(like, values.to(summed_in), _cuts(w, windows.shape)) for w, values in regions]
        for other in others:
            total = total + other
        return (total.to(like.dtype),)

    def with_torch(self, windows: Windows, needs: Needs, *grads: Tensor | None) -> Results:
        ((first, values), *others), summed_in = _given(windows, grads)
        total = allocate(windows.whole(summed_in), values).zero_()
        _region(total, first).copy_(values)
        for window, more in others:
            _region(total, window).add_(more if more.itemsize > 1 else more.to(summed_in))
        return (total.to(values.dtype),)

    def backward(self, ctx: Any, grad: Tensor) -> Results:
        return TAKE(ctx.route, ctx.attrs, wanted(ctx), grad)


class Replace(_WindowOperator):
    """A copy of x with `src` in the window; without `src`, with zeros there."""

    planner = plan_replace

    def formula(self, windows: Windows, needs: Needs, x: Tensor, src: Tensor | None) -> Results:
        [window] = windows.windows
        return (formulas.replace(x, None if src is None else _as_region(src, window), _cuts(window, windows.shape)),)

    def with_torch(self, windows: Windows, needs: Needs, x: Tensor, src: Tensor | None) -> Results:
        [window] = windows.windows
        out = allocate(windows.whole(x.dtype), x).copy_(x)
        if src is None:
            _region(out, window).zero_()
        else:
            _region(out, window).copy_(_as_region(src, window))
        return (out,)

    def backward(self, ctx: Any, grad: Tensor) -> Results:
        needs_x, needs_src = wanted(ctx)
        return (
            self(ctx.route, ctx.attrs, THE_RESULT, grad, None)[0] if needs_x else None,
            TAKE(ctx.route, ctx.attrs, THE_RESULT, grad)[0] if needs_src else None,
        )


TAKE, SCATTER, REPLACE = Take(), Scatter(), Replace()
