"""Slices, their one-pass gradient, and slice_scatter, as functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core import scripted
from tilegrad.layers.core.arguments import check_beside, check_tensor, integer, integers, shape_of
from tilegrad.layers.core.operator import ONE
from tilegrad.layers.core.routing import state
from tilegrad.layers.slicing.ops import REPLACE, SCATTER, TAKE
from tilegrad.layers.slicing.windows import (
    Bounds,
    Index,
    bounds_of,
    indices_of,
    many_windows,
    one_window,
    window_of_gradient,
)
from tilegrad.triton_kernels.layout import Ints


def slice(
    x: Tensor,
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    steps: Sequence[int] | None = None,
    *,
    decrease_axes: Sequence[int] = (),
    view: bool = False,
) -> Tensor:
    """`x[start:end:step]` along each of `axes`, by Python's rules, as a new tensor unless `view` is set."""
    return take_slice(x, bounds_of(axes, starts, ends, steps), integers("decrease_axes", decrease_axes), bool(view))


def take_slice(x: Tensor, bounds: Bounds, decrease_axes: Ints, view: bool) -> Tensor:
    """`slice`, for bounds that `bounds_of` has already checked."""
    check_tensor("x", x)
    windows = one_window(x.shape, x.stride(), bounds, decrease_axes, view)
    if torch.jit.is_tracing():
        return scripted.one_window(x, [scripted.slice_step(*bound) for bound in bounds], list(decrease_axes), view)
    return TAKE(state.route, windows, ONE, x)[0]


def slices(x: Tensor, indices: Sequence[Any], *, cat_dim: int | None = None, view: bool = False) -> Any:
    """`x[index]` for each index, as a tuple or joined along `cat_dim`. The backward pass writes x's gradient once."""
    return take_slices(x, indices_of(indices), None if cat_dim is None else integer("cat_dim", cat_dim), bool(view))


def take_slices(x: Tensor, indices: tuple[Index, ...], cat_dim: int | None, view: bool) -> Any:
    """`slices`, for indices that `indices_of` has already checked."""
    check_tensor("x", x)
    windows = many_windows(x.shape, x.stride(), indices, cat_dim, view)
    if torch.jit.is_tracing():
        steps = [scripted.steps_of(index) for index in indices]
        if cat_dim is not None:
            return scripted.joined_windows(x, steps, cat_dim)
        return tuple([scripted.index(x, its_steps, view) for its_steps in steps])
    if cat_dim is not None:
        return TAKE(state.route, windows, ONE, x)[0]
    return TAKE(state.route, windows, ONE * len(indices), x) if indices else ()


def slice_grad(
    grad: Tensor,
    input_shape: Sequence[int],
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    steps: Sequence[int] | None = None,
) -> Tensor:
    """The gradient of `slice`: zeros of `input_shape` with `grad` in the window. `grad` may lack decreased axes."""
    check_tensor("grad", grad)
    shape, bounds = shape_of("input_shape", input_shape), bounds_of(axes, starts, ends, steps)
    return SCATTER(state.route, window_of_gradient(shape, bounds, grad.shape, grad.stride()), ONE, grad)[0]


def slice_scatter(
    x: Tensor,
    src: Tensor,
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    steps: Sequence[int] | None = None,
) -> Tensor:
    """A copy of `x` with the window replaced by `src`, which is cast to the dtype of `x`."""
    check_tensor("x", x)
    check_beside("src", src, "x", x)
    bounds = bounds_of(axes, starts, ends, steps)
    windows = one_window(x.shape, x.stride(), bounds, (), False)
    if src.shape != windows.windows[0].shape():
        raise ValueError(f"src must have the window's shape {windows.windows[0].shape()}, got {tuple(src.shape)}")
    if torch.jit.is_tracing():
        return scripted.replace(x, src.to(x.dtype), [scripted.slice_step(*bound) for bound in bounds])
    return REPLACE(state.route, windows, ONE, x, src.to(x.dtype))[0]
