"""Slices, by NumPy's own indexing."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

Ints = Sequence[int]


def _index(rank: int, axes: Ints, starts: Ints, ends: Ints, steps: Ints | None) -> tuple[Any, ...]:
    index = [builtins.slice(None)] * rank
    for axis, start, end, step in zip(axes, starts, ends, [1] * len(axes) if steps is None else steps, strict=True):
        index[axis] = builtins.slice(start, end, step)
    return (*index, ...)


def slice(
    x: ndarray,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    steps: Ints | None = None,
    *,
    decrease_axes: Ints = (),
    view: bool = False,
) -> ndarray:
    """One window.

    Args:
        x: of any shape.
        others: as in `layers.functional.slice`.

    Example:
        >>> slice(np.arange(5), [0], [4], [0], [-2]).tolist()
        [4, 2]
    """
    window = x[_index(x.ndim, axes, starts, ends, steps)].squeeze(tuple(decrease_axes))
    return window if view else window.copy()


def slice_scatter(x: ndarray, src: ndarray, axes: Ints, starts: Ints, ends: Ints, steps: Ints | None = None) -> ndarray:
    """A copy of x, with src in the window.

    Args:
        x, src: of any shape, and of the window's.
        others: as in `layers.functional.slice_scatter`.

    Example:
        >>> slice_scatter(np.arange(4), np.array([7, 8]), [0], [1], [3]).tolist()
        [0, 7, 8, 3]
    """
    out = x.copy()
    window = out[_index(x.ndim, axes, starts, ends, steps)]
    window[...] = src.reshape(window.shape)
    return out


def slice_grad(
    grad: ndarray, input_shape: Ints, axes: Ints, starts: Ints, ends: Ints, steps: Ints | None = None
) -> ndarray:
    """Zeros of `input_shape`, with grad in the window.

    Args:
        grad: of the window's shape.
        others: as in `layers.functional.slice_grad`.

    Example:
        >>> slice_grad(np.array([7, 8]), [4], [0], [1], [3]).tolist()
        [0, 7, 8, 0]
    """
    return slice_scatter(np.zeros(input_shape, grad.dtype), grad, axes, starts, ends, steps)


def slice_scatter_backward(
    grad: ndarray, axes: Ints, starts: Ints, ends: Ints, steps: Ints | None = None
) -> tuple[ndarray, ndarray]:
    """The gradients for x and src.

    Args:
        grad: of the shape of x.
        others: as in `layers.functional.slice_scatter`.

    Example:
        >>> [it.tolist() for it in slice_scatter_backward(np.array([1, 2, 3]), [0], [1], [2])]
        [[1, 0, 3], [2]]
    """
    for_src = slice(grad, axes, starts, ends, steps)
    return slice_scatter(grad, np.zeros_like(for_src), axes, starts, ends, steps), for_src


def slices(x: ndarray, indices: Sequence[Any], *, cat_dim: int | None = None, view: bool = False) -> Any:
    """A tuple of windows, or with `cat_dim` one array.

    Args:
        x: of any shape.
        others: as in `layers.functional.slices`.

    Example:
        >>> slices(np.arange(4), [np.s_[::2], np.s_[1::2]], cat_dim=0).tolist()
        [0, 2, 1, 3]
    """
    windows = tuple(np.array(x[index], copy=True) if not view else np.asarray(x[index]) for index in indices)
    return windows if cat_dim is None else np.concatenate(windows, cat_dim)


def slices_backward(
    grads: Sequence[ndarray], input_shape: Ints, indices: Sequence[Any], cat_dim: int | None = None
) -> ndarray:
    """The gradient for x, in which overlapping windows add up.

    Args:
        grads: one for each index, or a single one with `cat_dim`.
        others: as in `layers.functional.slices`.

    Example:
        >>> slices_backward([np.ones(2), np.ones(2)], [3], [np.s_[:2], np.s_[1:]]).tolist()
        [1.0, 2.0, 1.0]
    """
    total = np.zeros(input_shape, grads[0].dtype)
    if cat_dim is not None:
        grads = np.split(grads[0], np.cumsum([total[index].shape[cat_dim] for index in indices])[:-1], cat_dim)
    for grad, index in zip(grads, indices, strict=True):
        total[index] += grad
    return total
