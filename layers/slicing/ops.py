"""The slicing operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core.operator import ONE, Operator, Results, allocate, present, wanted
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.launch import Needs
from tilegrad.triton_kernels.layout import Ints, with_item
from tilegrad.triton_kernels.primitives import accumulator
from tilegrad.triton_kernels.slicing import NEW_AXIS, Window, Windows, plan_replace, plan_scatter, plan_take

aten = torch.ops.aten


def _cuts(window: Window, shape: Ints) -> list[tuple[int, int, int, int]]:
    """Axis, start, end and positive step, for the axes that a window does not cover."""
    spans = [(axis, span.ascending()) for axis, span in enumerate(window.spans) if span.length != shape[axis]]
    return [(axis, span.start, span.last + 1, span.step) for axis, span in spans]


def _region(x: Tensor, window: Window) -> Tensor:
    """A view of the window that keeps every axis of `x`, each in ascending order."""
    for cut in _cuts(window, x.shape):
        x = aten.slice(x, *cut)
    return x


def _flipped(values: Tensor, window: Window) -> Tensor:
    axes = [axis for axis, span in enumerate(window.spans) if span.step < 0]
    return values.flip(axes) if axes else values


def _values_of(x: Tensor, window: Window) -> Tensor:
    """The window in its own shape; a view unless a step is negative."""
    values = _flipped(_region(x, window), window)
    for axis in reversed(range(x.dim())):
        if axis not in window.axes:
            values = values.squeeze(axis)
    for place, axis in enumerate(window.axes):
        if axis == NEW_AXIS:
            values = values.unsqueeze(place)
    return values


def _as_region(values: Tensor, window: Window) -> Tensor:
    """The reverse: a window's values, arranged as its `_region`."""
    return _flipped(values.reshape([span.length for span in window.spans]), window)


class Take(Operator):
    planner = plan_take

    def formula(self, windows: Windows, needs: Needs, x: Tensor) -> Results:  # type: ignore[override]
        if windows.cat_dim is not None:
            return (torch.cat([_values_of(x, window) for window in windows.windows], windows.cat_dim),)
        values = [_values_of(x, window) if need else None for window, need in zip(windows.windows, needs, strict=True)]
        return tuple([v if v is None else v.view_as(v) if windows.view else v.clone() for v in values])

    def run(self, route: Route, windows: Windows, needs: Needs, operands: tuple[Any, ...]) -> Results:
        return self.formula(windows, needs, *operands) if windows.view else super().run(route, windows, needs, operands)

    def backward(self, ctx: Any, *grads: Tensor | None) -> Results:
        windows = ctx.attrs
        return SCATTER(ctx.route, windows._replace(view=False) if windows.view else windows, ONE, *grads)


def _regions_of(windows: Windows, grads: Sequence[Tensor | None]) -> list[tuple[Window, Tensor]]:
    if windows.cat_dim is not None:
        grads = present(grads)[0].tensor_split(windows.cat_starts()[1:-1], windows.cat_dim)
    return [(w, _as_region(grad, w)) for w, grad in zip(windows.windows, grads, strict=True) if grad is not None]


class Scatter(Operator):
    planner = plan_scatter

    def formula(self, windows: Windows, needs: Needs, *grads: Tensor | None) -> Results:  # type: ignore[override]
        regions, dtype, total = _regions_of(windows, grads), present(grads)[0].dtype, None
        for window, values in regions:
            values = values.to(accumulator(dtype) if len(regions) > 1 else dtype, copy=True)
            for axis, start, end, step in _cuts(window, windows.shape):
                values = aten.slice_backward(
                    values, with_item(values.shape, axis, windows.shape[axis]), axis, start, end, step
                )
            total = values if total is None else total + values
        assert total is not None
        return (total.to(dtype),)

    def with_torch(self, windows: Windows, needs: Needs, *grads: Tensor | None) -> Results:  # type: ignore[override]
        (first, values), *others = _regions_of(windows, grads)
        total = allocate(windows.whole(accumulator(values.dtype) if others else values.dtype), values).zero_()
        _region(total, first).copy_(values)
        for window, more in others:
            _region(total, window).add_(more)
        return (total.to(values.dtype),)

    def backward(self, ctx: Any, grad: Tensor) -> Results:  # type: ignore[override]
        return TAKE(ctx.route, ctx.attrs, wanted(ctx), grad)


class Replace(Operator):
    """A copy of x with `src` in the window; without `src`, with zeros there."""

    planner = plan_replace

    def formula(self, windows: Windows, needs: Needs, x: Tensor, src: Tensor | None) -> Results:  # type: ignore[override]
        [window] = windows.windows
        cuts, nested = _cuts(window, windows.shape), [x.clone()]
        for cut in cuts:
            nested.append(aten.slice(nested[-1], *cut).clone())
        values = torch.zeros_like(nested[-1]) if src is None else _as_region(src, window).clone()
        for outer, cut in reversed(list(zip(nested, cuts, strict=False))):
            values = torch.slice_scatter(outer, values, *cut)
        return (values,)

    def with_torch(self, windows: Windows, needs: Needs, x: Tensor, src: Tensor | None) -> Results:  # type: ignore[override]
        [window] = windows.windows
        out = allocate(windows.whole(x.dtype), x).copy_(x)
        if src is None:
            _region(out, window).zero_()
        else:
            _region(out, window).copy_(_as_region(src, window))
        return (out,)

    def backward(self, ctx: Any, grad: Tensor) -> Results:  # type: ignore[override]
        needs_x, needs_src = wanted(ctx)
        return (
            self(ctx.route, ctx.attrs, ONE, grad, None)[0] if needs_x else None,
            TAKE(ctx.route, ctx.attrs, ONE, grad)[0] if needs_src else None,
        )


TAKE, SCATTER, REPLACE = Take(), Scatter(), Replace()
