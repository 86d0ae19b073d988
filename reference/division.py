"""Division and its derivatives, by the textbook formulas. Give them float64 for results that are nearly exact."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

Shape = Sequence[int]


def _placed(shape: Shape, rank: int, axis: int) -> tuple[int, ...]:
    """`shape` with ones around it, so that it starts at `axis` of `rank` axes; with -1, so that it ends with them."""
    start = rank - len(shape) if axis == -1 or len(shape) == rank else axis
    return ((1,) * start + tuple(shape) + (1,) * rank)[:rank]


def _aligned(axis: int, *arrays: Any) -> list[ndarray]:
    rank = max(map(np.ndim, arrays))
    return [np.reshape(array, _placed(np.shape(array), rank, axis)) for array in arrays]


def _summed(terms: ndarray, shape: Shape, axis: int) -> ndarray:
    broadcast = tuple(index for index, size in enumerate(_placed(shape, np.ndim(terms), axis)) if size == 1)
    return np.sum(terms, broadcast, dtype=terms.dtype).reshape(shape)


def _quotient(x: ndarray, y: ndarray) -> ndarray:
    """Integers truncate."""
    return (x - np.fmod(x, y)) // y if np.result_type(x, y).kind in "iu" else x / y


def divide(x: Any, y: Any, *, axis: int = -1, rounding_mode: str | None = None) -> ndarray:
    """The quotient.

    Args:
        x, y: arrays that broadcast, or numbers.
        others: as in `layers.functional.divide`.

    Example:
        >>> divide(np.array([-7]), 2, rounding_mode="trunc").tolist()
        [-3]
    """
    if np.ndim(x) and np.ndim(y):
        x, y = _aligned(axis, x, y)
    if rounding_mode == "trunc":
        quotient = _quotient(x, y)
        return np.asarray(quotient if quotient.dtype.kind in "iu" else np.trunc(quotient))
    return np.asarray({None: np.true_divide, "floor": np.floor_divide}[rounding_mode](x, y))


def divide_backward(x: Any, y: Any, grad: ndarray, *, axis: int = -1) -> tuple[ndarray, ndarray]:
    """The gradients for x and y.

    Args:
        grad: of the quotient's shape.
        others: as in `layers.functional.divide`.

    Example:
        >>> np.stack(divide_backward(6.0, 2.0, np.array(1.0))).tolist()
        [0.5, -1.5]
    """
    top, bottom = _aligned(axis, x, y)
    return _summed(grad / bottom, np.shape(x), axis), _summed(-grad * top / bottom**2, np.shape(y), axis)


def divide_double_backward(
    x: Any, y: Any, grad: ndarray, ddx: Any, ddy: Any, *, axis: int = -1
) -> tuple[ndarray, ndarray, ndarray]:
    """The second gradients, for x, y and grad.

    Args:
        grad, ddx, ddy: of the shapes of the quotient, x and y.
        others: as in `layers.functional.divide`.

    Example:
        >>> np.stack(divide_double_backward(6.0, 2.0, np.array(1.0), 0.0, 1.0)).tolist()
        [-0.25, 1.5, -1.5]
    """
    top, bottom, ddx, ddy = _aligned(axis, x, y, ddx, ddy)
    for_x = _summed(-grad * ddy / bottom**2, np.shape(x), axis)
    for_y = _summed(2 * grad * top * ddy / bottom**3 - grad * ddx / bottom**2, np.shape(y), axis)
    return for_x, for_y, ddx / bottom - top * ddy / bottom**2


def divide_grad(
    grad: ndarray, y: ndarray, out: ndarray, *, x_shape: Shape | None = None, axis: int = -1
) -> tuple[ndarray, ndarray]:
    """dx and dy from the quotient, as Paddle computes them.

    Args:
        grad, out: of the quotient's shape.
        others: as in `layers.functional.divide_grad`.

    Example:
        >>> np.stack(divide_grad(np.array([1.0]), np.array([2.0]), np.array([3.0]))).tolist()
        [[0.5], [-1.5]]
    """
    _, bottom = _aligned(axis, out, y)
    dx = _summed(_quotient(grad, bottom), out.shape if x_shape is None else x_shape, axis)
    return dx, _summed(_quotient(-grad * out, bottom), y.shape, axis)


def divide_grad_grad(
    y: ndarray, out: ndarray, dx: ndarray, ddx: ndarray | None = None, ddy: ndarray | None = None, *, axis: int = -1
) -> tuple[ndarray, ndarray, ndarray]:
    """Paddle's dy, dout and ddout.

    Args:
        out, dx: of the quotient's shape.
        others: as in `layers.functional.divide_grad_grad`.

    Example:
        >>> np.stack(divide_grad_grad(*np.array([[2.0], [3.0], [0.5]]), ddy=np.ones(1))).tolist()
        [[0.75], [-0.5], [-1.5]]
    """
    zero = np.zeros((), out.dtype)
    _, bottom, ddx, ddy = _aligned(axis, out, y, zero if ddx is None else ddx, zero if ddy is None else ddy)
    dy = _summed((out * ddy - ddx) * _quotient(dx, bottom), y.shape, axis)
    return dy, np.asarray(-dx * ddy), np.asarray(_quotient(ddx - out * ddy, bottom))
