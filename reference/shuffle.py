"""The shuffles, as look-ups by index. The gradient of each is its inverse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray


def _channel_axis(data_format: str) -> int:
    return {"NCHW": 1, "NHWC": -1}[data_format]


def _sources(channels: int, groups: int) -> ndarray:
    channel = np.arange(channels)
    return channel % groups * (channels // groups) + channel // groups


def channel_shuffle(x: ndarray, groups: int, data_format: str = "NCHW") -> ndarray:
    """Interleaves `groups` groups of channels.

    Args:
        x: (N, C, ...), as is the result.
        others: as in `layers.functional.channel_shuffle`.

    Example:
        >>> channel_shuffle(np.arange(6)[None], 2).tolist()
        [[0, 3, 1, 4, 2, 5]]
    """
    axis = _channel_axis(data_format)
    return np.take(x, _sources(x.shape[axis], groups), axis)


def channel_shuffle_grad(grad: ndarray, groups: int, data_format: str = "NCHW") -> ndarray:
    """The inverse of `channel_shuffle`.

    Args:
        grad: (N, C, ...), as is the result.
        others: as in `layers.functional.channel_shuffle`.

    Example:
        >>> channel_shuffle_grad(np.arange(6)[None], 2).tolist()
        [[0, 2, 4, 1, 3, 5]]
    """
    axis = _channel_axis(data_format)
    return np.take(grad, np.argsort(_sources(grad.shape[axis], groups)), axis)


def cat_shuffle(tensors: Sequence[ndarray], chunks: int = 1, data_format: str = "NCHW") -> Any:
    """Joins n arrays along their channels, and shuffles them in n groups.

    Args:
        tensors: each (N, C, ...).
        others: as in `layers.functional.cat_shuffle`.

    Example:
        >>> cat_shuffle([np.array([[1, 2]]), np.array([[3, 4]])]).tolist()
        [[1, 3, 2, 4]]
    """
    axis = _channel_axis(data_format)
    whole = channel_shuffle(np.concatenate(tensors, axis), len(tensors), data_format)
    return whole if chunks == 1 else tuple(np.split(whole, chunks, axis))


def cat_shuffle_backward(grads: Sequence[ndarray], channels: Sequence[int], data_format: str = "NCHW") -> list[ndarray]:
    """The gradient of each array that `cat_shuffle` joined.

    Args:
        grads: one for each chunk, (N, C, ...).
        channels: of each array.

    Example:
        >>> [it.tolist() for it in cat_shuffle_backward([np.array([[1, 3, 2, 4]])], [2, 2])]
        [[[1, 2]], [[3, 4]]]
    """
    axis = _channel_axis(data_format)
    whole = channel_shuffle_grad(np.concatenate(grads, axis), len(channels), data_format)
    return np.split(whole, np.cumsum(channels)[:-1], axis)


def pixel_shuffle(x: ndarray, factor: int, data_format: str = "NCHW") -> ndarray:
    """Moves channels into blocks of `factor` by `factor` pixels.

    Args:
        x: (..., C * factor * factor, H, W).
        others: as in `layers.functional.pixel_shuffle`.

    Example:
        >>> pixel_shuffle(np.arange(4).reshape(4, 1, 1), 2).tolist()
        [[[0, 1], [2, 3]]]
    """
    if data_format == "NHWC":
        return np.moveaxis(pixel_shuffle(np.moveaxis(x, -1, -3), factor), -3, -1)
    channel, row, column = np.indices((x.shape[-3] // factor**2, x.shape[-2] * factor, x.shape[-1] * factor))
    return x[..., (channel * factor + row % factor) * factor + column % factor, row // factor, column // factor]


def pixel_unshuffle(x: ndarray, factor: int, data_format: str = "NCHW") -> ndarray:
    """The inverse of `pixel_shuffle`.

    Args:
        x: (..., C, H * factor, W * factor).
        others: as in `layers.functional.pixel_unshuffle`.

    Example:
        >>> pixel_unshuffle(np.ones((1, 4, 6)), 2).shape
        (4, 2, 3)
    """
    if data_format == "NHWC":
        return np.moveaxis(pixel_unshuffle(np.moveaxis(x, -1, -3), factor), -3, -1)
    channel, row, column = np.indices((x.shape[-3] * factor**2, x.shape[-2] // factor, x.shape[-1] // factor))
    return x[..., channel // factor**2, row * factor + channel // factor % factor, column * factor + channel % factor]
