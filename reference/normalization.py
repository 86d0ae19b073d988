"""Batch norm, its activations, and a convolution after them. Nothing is updated in place."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tilegrad.reference.convolution import conv2d, conv2d_backward


class Activation(NamedTuple):
    value: Callable[[ndarray], ndarray]
    slope: Callable[[ndarray], ndarray]
    knees: tuple[float, ...] = ()  # where the slope jumps


def _sigmoid(z: ndarray) -> ndarray:
    return np.exp(-np.logaddexp(0, -z))


def _normal_cdf(z: ndarray) -> ndarray:
    return np.vectorize(math.erfc, [float])(-z / math.sqrt(2)) / 2


ACTIVATIONS = {
    None: Activation(lambda z: z, np.ones_like),
    "relu": Activation(lambda z: np.maximum(z, 0), lambda z: 1.0 * (z > 0), (0,)),
    "relu6": Activation(lambda z: np.clip(z, 0, 6), lambda z: 1.0 * ((z > 0) & (z < 6)), (0, 6)),
    "silu": Activation(lambda z: z * _sigmoid(z), lambda z: _sigmoid(z) * (1 + z * _sigmoid(-z))),
    "hardswish": Activation(
        lambda z: z * np.clip(z + 3, 0, 6) / 6, lambda z: np.select([z <= -3, z < 3], [0, z / 3 + 0.5], 1), (-3, 3)
    ),
    "gelu": Activation(
        lambda z: z * _normal_cdf(z), lambda z: _normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    ),
}


def _others(x: ndarray) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _along_channels(vector: Any, x: ndarray, absent: float = 0) -> Any:
    return absent if vector is None else np.reshape(vector, (-1, *[1] * (x.ndim - 2)))


def _standardized(x: ndarray, mean: Any, variance: Any, training: bool, eps: float) -> tuple[ndarray, ndarray]:
    """x with mean 0 and variance 1, and the deviation that it was divided by."""
    if training and x.size:
        mean, variance = x.mean(_others(x)), x.var(_others(x))
    deviation = np.sqrt(_along_channels(variance, x) + eps)
    return (x - _along_channels(mean, x)) / deviation, deviation


def running_statistics(
    x: ndarray, running_mean: ndarray, running_var: ndarray, momentum: float = 0.1
) -> tuple[ndarray, ndarray]:
    """The running mean and variance after a training step.

    Args:
        x: (N, C, ...).
        running_mean, running_var: (C,).
        momentum: the weight of this batch.

    Example:
        >>> np.stack(running_statistics(np.array([[1.0], [3.0]]), np.zeros(1), np.ones(1))).tolist()
        [[0.2], [1.1]]
    """
    if not x.size:
        return running_mean, running_var
    mean, variance = x.mean(_others(x)), x.var(_others(x), ddof=1)
    return running_mean + momentum * (mean - running_mean), running_var + momentum * (variance - running_var)


def batch_norm_act(
    x: ndarray,
    running_mean: ndarray | None,
    running_var: ndarray | None,
    weight: ndarray | None = None,
    bias: ndarray | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    residual: ndarray | None = None,
) -> ndarray:
    """activation(norm(x) + residual).

    Args:
        x, residual: (N, C, ...), as is the result.
        others: as in `layers.functional.batch_norm_act`.

    Example:
        >>> batch_norm_act(np.array([[1.0], [3.0]]), None, None, training=True, eps=0, activation="relu").tolist()
        [[0.0], [1.0]]
    """
    z = _standardized(x, running_mean, running_var, training, eps)[0] * _along_channels(weight, x, 1)
    return ACTIVATIONS[activation].value(z + _along_channels(bias, x) + (0 if residual is None else residual))


def batch_norm_act_backward(
    x: ndarray,
    running_mean: ndarray | None,
    running_var: ndarray | None,
    weight: ndarray | None,
    bias: ndarray | None,
    grad: ndarray,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    residual: ndarray | None = None,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The gradients for x, the weight, the bias and the residual.

    Args:
        x, grad: (N, C, ...).
        others: as in `layers.functional.batch_norm_act`.

    Example:
        >>> x = np.ones((2, 3))
        >>> [it.shape for it in batch_norm_act_backward(x, None, None, None, None, x, training=True)]
        [(2, 3), (3,), (3,), (2, 3)]
    """
    z = batch_norm_act(x, running_mean, running_var, weight, bias, training, eps=eps, residual=residual)
    standard, deviation = _standardized(x, running_mean, running_var, training, eps)
    dz = dx = grad * ACTIVATIONS[activation].slope(z)
    if training and x.size:  # A shift or a stretch of the batch changes nothing, so those two directions drop out.
        dx = dz - dz.mean(_others(x), keepdims=True) - standard * (dz * standard).mean(_others(x), keepdims=True)
    return dx * _along_channels(weight, x, 1) / deviation, (dz * standard).sum(_others(x)), dz.sum(_others(x)), dz


def _split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The norm's and the convolution's."""
    geometry: dict[str, Any] = {
        name: options[name] for name in ("stride", "padding", "dilation", "groups") if name in options
    }
    return {name: value for name, value in options.items() if name not in geometry}, geometry


def batch_norm_act_conv2d(
    *arguments: Any, conv_weight: ndarray, conv_bias: ndarray | None = None, **options: Any
) -> ndarray:
    """`conv2d` of `batch_norm_act`.

    Args:
        arguments, options: those of both, with x (N, C, H, W).
        conv_weight, conv_bias: (K, C / groups, height, width) and (K,).

    Example:
        >>> x, filters = np.ones((2, 3, 5, 5)), np.ones((4, 3, 3, 3))
        >>> batch_norm_act_conv2d(x, None, None, training=True, conv_weight=filters).shape
        (2, 4, 3, 3)
    """
    settings, geometry = _split(options)
    return conv2d(batch_norm_act(*arguments, **settings), conv_weight, conv_bias, **geometry)


def batch_norm_act_conv2d_backward(*arguments: Any, conv_weight: ndarray, **options: Any) -> tuple[ndarray, ...]:
    """The gradients for x, the weight, the bias, and the convolution's two.

    Args:
        arguments, options: those of `batch_norm_act_backward` and `conv2d`, with grad (N, K, rows, columns).
        conv_weight: (K, C / groups, height, width).

    Example:
        >>> x, filters = np.ones((2, 3, 5, 5)), np.ones((3, 3, 1, 1))
        >>> len(batch_norm_act_conv2d_backward(x, None, None, None, None, x, training=True, conv_weight=filters))
        5
    """
    settings, geometry = _split(options)
    activated = batch_norm_act(*arguments[:5], *arguments[6:], **settings)
    grad, *for_convolution = conv2d_backward(activated, conv_weight, arguments[5], **geometry)
    inner: Any = (*arguments[:5], grad, *arguments[6:])
    return *batch_norm_act_backward(*inner, **settings)[:3], *for_convolution
