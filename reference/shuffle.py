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
    axis = _channel_axis(data_format)
    return np.take(x, _sources(x.shape[axis], groups), axis)


def channel_shuffle_grad(grad: ndarray, groups: int, data_format: str = "NCHW") -> ndarray:
    axis = _channel_axis(data_format)
    return np.take(grad, np.argsort(_sources(grad.shape[axis], groups)), axis)


def cat_shuffle(tensors: Sequence[ndarray], chunks: int = 1, data_format: str = "NCHW") -> Any:
    axis = _channel_axis(data_format)
    whole = channel_shuffle(np.concatenate(tensors, axis), len(tensors), data_format)
    return whole if chunks == 1 else tuple(np.split(whole, chunks, axis))


def cat_shuffle_backward(grads: Sequence[ndarray], channels: Sequence[int], data_format: str = "NCHW") -> list[ndarray]:
    """From the gradient of each chunk, those of tensors with `channels` each."""
    axis = _channel_axis(data_format)
    whole = channel_shuffle_grad(np.concatenate(grads, axis), len(channels), data_format)
    return np.split(whole, np.cumsum(channels)[:-1], axis)


def pixel_shuffle(x: ndarray, factor: int, data_format: str = "NCHW") -> ndarray:
    if data_format == "NHWC":
        return np.moveaxis(pixel_shuffle(np.moveaxis(x, -1, -3), factor), -3, -1)
    channel, row, column = np.indices((x.shape[-3] // factor**2, x.shape[-2] * factor, x.shape[-1] * factor))
    return x[..., (channel * factor + row % factor) * factor + column % factor, row // factor, column // factor]


def pixel_unshuffle(x: ndarray, factor: int, data_format: str = "NCHW") -> ndarray:
    if data_format == "NHWC":
        return np.moveaxis(pixel_unshuffle(np.moveaxis(x, -1, -3), factor), -3, -1)
    channel, row, column = np.indices((x.shape[-3] * factor**2, x.shape[-2] // factor, x.shape[-1] // factor))
    return x[..., channel // factor**2, row * factor + channel // factor % factor, column * factor + channel % factor]
