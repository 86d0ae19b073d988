"""Convolutions and their derivatives, one filter tap at a time on a padded copy of the input."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

Shape = Sequence[int]


def _padding(padding: Any, x_shape: Shape, filter_shape: Shape, stride: Any, dilation: Any) -> list[tuple[int, int]]:
    """What `np.pad` takes, for the four axes of x."""
    sizes, stride = np.array(x_shape[2:]), np.broadcast_to(stride, 2)
    if isinstance(padding, str):
        reach = (np.ceil(sizes / stride).astype(int) - 1) * stride + (np.array(filter_shape[2:]) - 1) * dilation + 1
        totals = {"same": np.maximum(reach - sizes, 0), "valid": [0, 0]}[padding]
        padding = [side for total in totals for side in (total // 2, total - total // 2)]
    top, bottom, left, right = np.repeat(padding, 4 // np.size(padding))
    return [(0, 0), (0, 0), (top, bottom), (left, right)]


def _patches(padded: ndarray, filter_shape: Shape, stride: Any, dilation: Any) -> Iterator[tuple[int, int, ndarray]]:
    """For each tap, a view of the input pixels that it meets."""
    (down, across), (tall, wide) = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2)
    rows = padded.shape[-2] - tall * (filter_shape[2] - 1)
    columns = padded.shape[-1] - wide * (filter_shape[3] - 1)
    for r, s in np.ndindex(*filter_shape[2:]):
        yield r, s, padded[..., r * tall : r * tall + rows : down, s * wide : s * wide + columns : across]


def _grouped(array: ndarray, axis: int, groups: int) -> ndarray:
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def conv2d(
    x: ndarray,
    weight: ndarray,
    bias: ndarray | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> ndarray:
    """A convolution. It gives (N, K, rows, columns).

    Args:
        x, weight, bias: (N, C, H, W), (K, C / groups, height, width) and (K,).
        others: as in `layers.functional.conv2d`.

    Example:
        >>> conv2d(np.ones((1, 2, 5, 5)), np.ones((4, 2, 3, 3))).shape
        (1, 4, 3, 3)
    """
    if x.ndim == 3:
        return conv2d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    padded = _grouped(np.pad(x, _padding(padding, x.shape, weight.shape, stride, dilation)), 1, groups)
    filters = _grouped(weight, 0, groups)
    patches = _patches(padded, weight.shape, stride, dilation)
    out: Any = sum(np.einsum("ngcpq,gkc->ngkpq", patch, filters[..., r, s]) for r, s, patch in patches)
    out = out.reshape(len(x), len(weight), *out.shape[3:])
    return out if bias is None else out + bias[:, None, None]


def conv2d_grad_input(
    grad: ndarray,
    weight: ndarray,
    input_shape: Shape,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> ndarray:
    """The gradient for x.

    Args:
        grad, input_shape: (N, K, rows, columns) and (N, C, H, W).
        others: as in `conv2d`.

    Example:
        >>> conv2d_grad_input(np.ones((1, 1, 1, 2)), np.ones((1, 1, 1, 2)), (1, 1, 1, 3)).tolist()
        [[[[1.0, 2.0, 1.0]]]]
    """
    sides = _padding(padding, input_shape, weight.shape, stride, dilation)
    padded = np.zeros([size + sum(pair) for size, pair in zip(input_shape, sides, strict=True)], grad.dtype)
    for r, s, patch in _patches(_grouped(padded, 1, groups), weight.shape, stride, dilation):
        patch += np.einsum("ngkpq,gkc->ngcpq", _grouped(grad, 1, groups), _grouped(weight, 0, groups)[..., r, s])
    return padded[tuple(slice(before, before + size) for size, (before, _) in zip(input_shape, sides, strict=True))]


def conv2d_grad_filter_shape(filter_shape: Shape, filter_format: str = "KCHW") -> tuple[int, ...]:
    """The shape as (filters, height, width, channels).

    Args:
        filter_shape: four sizes, in `filter_format`, "KCHW" or "KHWC".

    Example:
        >>> conv2d_grad_filter_shape((8, 2, 3, 5))
        (8, 3, 5, 2)
    """
    order = {"CHW": (0, 2, 3, 1), "HWC": (0, 1, 2, 3)}[filter_format[1:]]
    return tuple(filter_shape[axis] for axis in order)


def conv2d_grad_filter(
    x: ndarray,
    *,
    grad: ndarray,
    filter_shape: Shape,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    filter_format: str = "KCHW",
) -> ndarray:
    """The gradient for the filter.

    Args:
        x, grad: (N, C, H, W) and (N, K, rows, columns), unless `data_format` says otherwise.
        others: as in `layers.functional.conv2d_grad_filter`.

    Example:
        >>> conv2d_grad_filter(np.ones((1, 1, 1, 3)), grad=np.ones((1, 1, 1, 2)), filter_shape=(1, 1, 1, 2)).tolist()
        [[[[2.0, 2.0]]]]
    """
    if data_format == "NHWC":
        x, grad = np.moveaxis(x, 3, 1), np.moveaxis(grad, 3, 1)
    filters, height, width, channels = conv2d_grad_filter_shape(filter_shape, filter_format)
    dw = np.zeros((filters, channels, height, width), x.dtype)
    padded = _grouped(np.pad(x, _padding(padding, x.shape, dw.shape, stride, dilation)), 1, groups)
    for r, s, patch in _patches(padded, dw.shape, stride, dilation):
        dw[..., r, s] = np.einsum("ngkpq,ngcpq->gkc", _grouped(grad, 1, groups), patch).reshape(filters, channels)
    return np.moveaxis(dw, 1, 3) if filter_format.endswith("HWC") else dw


def conv2d_backward(x: ndarray, weight: ndarray, grad: ndarray, **geometry: Any) -> tuple[ndarray, ndarray, ndarray]:
    """The gradients for x, the weight and the bias.

    Args:
        grad: (N, K, rows, columns).
        others: as in `conv2d`.

    Example:
        >>> x, weight, grad = np.ones((1, 2, 5, 5)), np.ones((4, 2, 3, 3)), np.ones((1, 4, 3, 3))
        >>> conv2d_backward(x, weight, grad)[1].shape
        (4, 2, 3, 3)
    """
    dx = conv2d_grad_input(grad, weight, x.shape, **geometry)
    return dx, conv2d_grad_filter(x, grad=grad, filter_shape=weight.shape, **geometry), grad.sum((0, 2, 3))


def _double_backward(
    forward: Any, backward: Any, *arrays: Any, **geometry: Any
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Every convolution is linear in x, and linear in its filter."""
    x, weight, grad, ddx, ddw, ddbias = arrays
    for_x, for_weight, dbias = backward(ddx, ddw, grad, **geometry)
    for_grad = forward(ddx, weight, ddbias, **geometry) + forward(x, ddw, **geometry)
    return for_x, for_weight, np.zeros_like(dbias), for_grad


def conv2d_double_backward(
    x: ndarray, weight: ndarray, grad: ndarray, ddx: ndarray, ddw: ndarray, ddbias: ndarray | None, **geometry: Any
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The second gradients, for x, the weight, the bias and grad.

    Args:
        ddx, ddw, ddbias: of the shapes of x, the weight and the bias.
        others: as in `conv2d_backward`.

    Example:
        >>> x, weight, grad = np.ones((1, 2, 5, 5)), np.ones((4, 2, 3, 3)), np.ones((1, 4, 3, 3))
        >>> conv2d_double_backward(x, weight, grad, x, weight, None)[3].shape
        (1, 4, 3, 3)
    """
    return _double_backward(conv2d, conv2d_backward, x, weight, grad, ddx, ddw, ddbias, **geometry)


def _as_a_row(weight: ndarray, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> dict[str, Any]:
    """A sequence's settings, for a map of one row."""
    [stride], [dilation] = np.ravel(stride), np.ravel(dilation)
    if not isinstance(padding, str):
        padding = (0, 0, *np.broadcast_to(padding, 2))
    elif padding == "causal":
        padding = 0, 0, dilation * (weight.shape[2] - 1), 0
    return {"stride": (1, stride), "padding": padding, "dilation": (1, dilation), "groups": groups}


def conv1d(
    x: ndarray,
    weight: ndarray,
    bias: ndarray | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> ndarray:
    """A convolution of sequences, as maps of one row. It gives (N, K, steps).

    Args:
        x, weight, bias: (N, C, L), (K, C / groups, taps) and (K,).
        others: as in `layers.functional.conv1d`.

    Example:
        >>> conv1d(np.ones((1, 2, 5)), np.ones((4, 2, 3))).shape
        (1, 4, 3)
    """
    geometry = _as_a_row(weight, stride, padding, dilation, groups)
    return conv2d(x[..., None, :], weight[:, :, None], bias, **geometry)[..., 0, :]


def conv1d_backward(x: ndarray, weight: ndarray, grad: ndarray, **geometry: Any) -> tuple[ndarray, ndarray, ndarray]:
    """The gradients for x, the weight and the bias.

    Args:
        grad: (N, K, steps).
        others: as in `conv1d`.

    Example:
        >>> x, weight, grad = np.ones((1, 2, 5)), np.ones((4, 2, 3)), np.ones((1, 4, 3))
        >>> conv1d_backward(x, weight, grad)[1].shape
        (4, 2, 3)
    """
    dx, dw, dbias = conv2d_backward(*(it[:, :, None] for it in (x, weight, grad)), **_as_a_row(weight, **geometry))
    return dx[:, :, 0], dw[:, :, 0], dbias


def conv1d_double_backward(
    x: ndarray, weight: ndarray, grad: ndarray, ddx: ndarray, ddw: ndarray, ddbias: ndarray | None, **geometry: Any
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The second gradients, for x, the weight, the bias and grad.

    Args:
        ddx, ddw, ddbias: of the shapes of x, the weight and the bias.
        others: as in `conv1d_backward`.

    Example:
        >>> x, weight, grad = np.ones((1, 2, 5)), np.ones((4, 2, 3)), np.ones((1, 4, 3))
        >>> conv1d_double_backward(x, weight, grad, x, weight, None)[3].shape
        (1, 4, 3)
    """
    return _double_backward(conv1d, conv1d_backward, x, weight, grad, ddx, ddw, ddbias, **geometry)


def _spread_shape(x: ndarray, weight: ndarray, stride: Any, dilation: Any, groups: int) -> tuple[int, ...]:
    """Of all that the filters reach from x."""
    sizes = (np.array(x.shape[2:]) - 1) * stride + (np.array(weight.shape[2:]) - 1) * dilation + 1
    return len(x), weight.shape[1] * groups, *sizes


def conv_transpose2d(
    x: ndarray,
    weight: ndarray,
    bias: ndarray | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> ndarray:
    """Each pixel adds its filter to the output, which is then extended with zeros and cropped.

    Args:
        x, weight, bias: (N, C, H, W), (C, K / groups, height, width) and (K,).
        others: as in `layers.functional.conv_transpose2d`.

    Example:
        >>> conv_transpose2d(np.ones((1, 2, 5, 5)), np.ones((2, 4, 3, 3))).shape
        (1, 4, 7, 7)
    """
    if x.ndim == 3:
        return conv_transpose2d(x[None], weight, bias, stride, padding, output_padding, groups, dilation)[0]
    (top, left), (below, beside) = np.broadcast_to(padding, 2), np.broadcast_to(output_padding, 2)
    out = conv2d_grad_input(x, weight, _spread_shape(x, weight, stride, dilation, groups), stride, 0, dilation, groups)
    out = np.pad(out, [(0, 0), (0, 0), (0, below), (0, beside)])
    out = out[:, :, top : out.shape[2] - top, left : out.shape[3] - left]
    return out if bias is None else out + bias[:, None, None]


def conv_transpose2d_backward(
    x: ndarray,
    weight: ndarray,
    grad: ndarray,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> tuple[ndarray, ndarray, ndarray]:
    """The gradients for x, the weight and the bias.

    Args:
        grad: (N, K, rows, columns).
        others: as in `conv_transpose2d`.

    Example:
        >>> x, weight, grad = np.ones((1, 2, 5, 5)), np.ones((2, 4, 3, 3)), np.ones((1, 4, 7, 7))
        >>> conv_transpose2d_backward(x, weight, grad)[1].shape
        (2, 4, 3, 3)
    """
    (top, left), (_, _, rows, columns) = np.broadcast_to(padding, 2), _spread_shape(x, weight, stride, dilation, groups)
    spread = np.pad(grad, [(0, 0), (0, 0), (top, top), (left, left)])[:, :, :rows, :columns]
    geometry = {"stride": stride, "dilation": dilation, "groups": groups}
    dw = conv2d_grad_filter(spread, grad=x, filter_shape=weight.shape, **geometry)
    return conv2d(spread, weight, **geometry), dw, grad.sum((0, 2, 3))


def conv_transpose2d_double_backward(
    x: ndarray, weight: ndarray, grad: ndarray, ddx: ndarray, ddw: ndarray, ddbias: ndarray | None, **geometry: Any
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The second gradients, for x, the weight, the bias and grad.

    Args:
        ddx, ddw, ddbias: of the shapes of x, the weight and the bias.
        others: as in `conv_transpose2d_backward`.

    Example:
        >>> x, weight, grad = np.ones((1, 2, 5, 5)), np.ones((2, 4, 3, 3)), np.ones((1, 4, 7, 7))
        >>> conv_transpose2d_double_backward(x, weight, grad, x, weight, None)[3].shape
        (1, 4, 7, 7)
    """
    return _double_backward(conv_transpose2d, conv_transpose2d_backward, x, weight, grad, ddx, ddw, ddbias, **geometry)
