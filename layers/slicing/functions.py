"""Slices, their one-pass gradient, and slice_scatter, as functions.

An operator's windows fit one shape. So what a trace or an export records goes straight to the formulas.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.arguments import check_beside, check_tensor, integer, integers, shape_of
from tilegrad.layers.core.entrance import Entrance, Way
from tilegrad.layers.core.operator import THE_RESULT, every
from tilegrad.layers.slicing import formulas
from tilegrad.layers.slicing.ops import REPLACE, SCATTER, TAKE
from tilegrad.layers.slicing.windows import (
    Index,
    bounds_of,
    check_view_of,
    indices_of,
    many_windows,
    one_window,
    window_of_gradient,
)
from tilegrad.triton_kernels.assembly.planning import check_windows


def _let_dynamo_read_numpys_indices() -> None:
    """`np.s_[:, 1:]` is how indices are written, and Dynamo would not trace it."""

    def index(self: Any, item: Any) -> Any:
        return (item,) if self.maketuple and not isinstance(item, tuple) else item

    torch.compiler.substitute_in_graph(type(np.s_).__getitem__)(index)


compat.once_dynamo_is_imported(_let_dynamo_read_numpys_indices)


def _steps(*window: Any) -> list[formulas.Step]:
    return [formulas.slice_step(*bound) for bound in bounds_of(*window)]


@Entrance
def _slice(x: Tensor, window: Any, decrease_axes: Any, view: bool) -> Way:
    check_tensor("x", x)
    axes, starts, ends, steps = window
    bounds, decreased = bounds_of(axes, starts, ends, steps, view), integers("decrease_axes", decrease_axes)
    return Way(TAKE, one_window(x.shape, x.stride(), bounds, decreased, view), THE_RESULT)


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
    """`x[start:end:step]` along each of `axes`, by Python's rules. The backward pass is one launch.

    Args:
        x: of any shape and dtype.
        axes: the axes to cut, each named once.
        starts, ends, steps: one for each of `axes`. Bounds may be None, negative or out of range, and steps negative.
        decrease_axes: axes of length 1 to drop from the result.
        view: returns a view of `x`, which needs positive steps.

    Returns:
        The window, as a new tensor in the memory format of `x` unless `view` is set.

    Example:
        >>> slice(torch.arange(5), axes=[0], starts=[-1], ends=[0], steps=[-2])
        tensor([4, 2])
    """
    if compat.is_recording():
        decreased = list(integers("decrease_axes", decrease_axes))
        return formulas.one_window(x, _steps(axes, starts, ends, steps, view), decreased, bool(view))
    return _slice(((axes, starts, ends, steps), decrease_axes, bool(view)), x)[0]


@Entrance
def _slices(x: Tensor, indices: tuple[Index, ...], cat_dim: int | None, view: bool) -> Way:
    check_tensor("x", x)
    windows = many_windows(x.shape, x.stride(), indices, cat_dim, view)
    return Way(TAKE, windows, every(len(indices)) if cat_dim is None else THE_RESULT)


def slices(x: Tensor, indices: Sequence[Any], *, cat_dim: int | None = None, view: bool = False) -> Any:
    """`x[index]` for each index. The backward pass writes the gradient of `x` once, however many there are.

    Args:
        x: of any shape and dtype.
        indices: a list. Each index holds slices, integers, None and `...`, and windows may overlap.
        cat_dim: joins the windows along this axis.
        view: returns views of `x`, which needs positive steps and no `cat_dim`.

    Returns:
        A tuple of the windows or, with `cat_dim`, one tensor.

    Example:
        >>> slices(torch.arange(4), [np.s_[::2], np.s_[1::2]], cat_dim=0)
        tensor([0, 2, 1, 3])
    """
    if routing.state.route.backend == "triton" and isinstance(indices, (list, tuple, range)):
        check_windows(len(indices), "windows")
    checked, cat_dim = indices_of(indices), None if cat_dim is None else integer("cat_dim", cat_dim)
    check_view_of(checked, cat_dim, view)
    return take_slices(x, checked, cat_dim, bool(view))


def take_slices(x: Tensor, indices: tuple[Index, ...], cat_dim: int | None, view: bool) -> Any:
    """`slices`, for arguments that have been checked as far as they can be without `x`."""
    if compat.is_recording():
        parts = formulas.many_windows(x, [formulas.steps_of(index) for index in indices], view or cat_dim is not None)
        return tuple(parts) if cat_dim is None else torch.cat(parts, cat_dim)
    if not indices and cat_dim is None:
        check_tensor("x", x)
        return ()
    results = _slices((indices, cat_dim, view), x)
    return results if cat_dim is None else results[0]


@Entrance
def _slice_grad(grad: Tensor, input_shape: Any, window: Any) -> Way:
    check_tensor("grad", grad)
    windows = window_of_gradient(shape_of("input_shape", input_shape), bounds_of(*window), grad.shape, grad.stride())
    return Way(SCATTER, windows, THE_RESULT)


def slice_grad(
    grad: Tensor,
    input_shape: Sequence[int],
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    steps: Sequence[int] | None = None,
) -> Tensor:
    """The gradient of `slice`.

    Args:
        grad: in the window's shape, less any axes of length 1.
        input_shape: that of the tensor that was sliced.
        axes, starts, ends, steps: as in `slice`.

    Returns:
        Zeros of `input_shape`, with `grad` in the window.

    Example:
        >>> slice_grad(torch.tensor([1, 2]), [5], axes=[0], starts=[1], ends=[None], steps=[2])
        tensor([0, 1, 0, 2, 0])
    """
    shape = tuple(input_shape) if isinstance(input_shape, torch.Size) else input_shape
    if compat.is_recording():
        like = grad.new_zeros(()).expand(shape_of("input_shape", shape))
        return formulas.place(like, grad, _steps(axes, starts, ends, steps))
    return _slice_grad((shape, (axes, starts, ends, steps)), grad)[0]


@Entrance
def _slice_scatter(x: Tensor, src: Tensor, window: Any) -> Way:
    check_tensor("x", x)
    check_beside("src", src, "x", x)
    windows = one_window(x.shape, x.stride(), bounds_of(*window), (), False)
    if src.shape != windows.windows[0].shape():
        raise ValueError(f"src must have the window's shape {windows.windows[0].shape()}, got {tuple(src.shape)}")
    return Way(REPLACE, windows, THE_RESULT, None if src.dtype == x.dtype else lambda x, src: (x, src.to(x.dtype)))


def slice_scatter(
    x: Tensor,
    src: Tensor,
    axes: Sequence[int],
    starts: Sequence[int | None],
    ends: Sequence[int | None],
    steps: Sequence[int] | None = None,
) -> Tensor:
    """A copy of `x` with one window replaced.

    Args:
        x: of any shape and dtype.
        src: in the window's shape. It is cast to the dtype of `x`.
        axes, starts, ends, steps: as in `slice`.

    Returns:
        A new tensor with the shape and memory format of `x`.

    Example:
        >>> slice_scatter(torch.arange(4), torch.tensor([8, 9]), axes=[0], starts=[1], ends=[3])
        tensor([0, 8, 9, 3])
    """
    if compat.is_recording():
        return formulas.replace(x, src.to(x.dtype), _steps(axes, starts, ends, steps))
    return _slice_scatter(((axes, starts, ends, steps),), x, src)[0]
