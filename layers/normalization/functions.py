"""Batch norm with what follows it, as functions."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.convolution.checks import context, convolution_way
from tilegrad.layers.convolution.functions import Padding, Spacing
from tilegrad.layers.core import routing
from tilegrad.layers.core.arguments import check_beside, check_floats
from tilegrad.layers.core.entrance import Entrance, Way
from tilegrad.layers.normalization.formulas import activate
from tilegrad.layers.normalization.ops import RUN, outputs_needed
from tilegrad.triton_kernels.convolution.planning import check_limits
from tilegrad.triton_kernels.normalization.activations import ACTIVATIONS
from tilegrad.triton_kernels.normalization.run import (
    Norm,
    NormRun,
    NormTensors,
    is_fusable,
    join_operands,
    split_operands,
)
from tilegrad.triton_kernels.primitives import accumulator


def _check_vectors(x: Tensor, tensors: NormTensors) -> None:
    named = [(name, it) for name, it in zip(NormTensors._fields[:4], tensors[:4], strict=True) if it is not None]
    for name, vector in named:
        check_beside(name, vector, "x", x)
        if vector.shape != x.shape[1:2]:
            raise ValueError(
                f"{name} must have one value for each of the {x.shape[1]} channels of x, got {tuple(vector.shape)}"
            )
        if vector.dtype not in (x.dtype, accumulator(x.dtype)):
            raise TypeError(
                f"{name} must have the dtype of x, {x.dtype}, or float32 if that is half precision; got {vector.dtype}"
            )
        if vector.dtype != named[0][1].dtype:
            raise TypeError(f"{name} must have the dtype of {named[0][0]}, {named[0][1].dtype}, got {vector.dtype}")


def _check_statistics(tensors: NormTensors, training: bool) -> None:
    if (tensors.running_mean is None) != (tensors.running_var is None):
        raise ValueError("running_mean and running_var must both be given, or both be None")
    if tensors.running_mean is None:
        if not training:
            raise ValueError("running_mean and running_var are needed unless training=True")
        return
    for name, vector in (("running_mean", tensors.running_mean), ("running_var", tensors.running_var)):
        if vector.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} must not require a gradient: it gets none")
        if training and vector.numel() > 1 and vector.stride(0) == 0:
            raise ValueError(f"{name} must not be expanded: each of its elements is written")


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def checked_norm(x: Tensor, shape: Sequence[int], tensors: NormTensors, settings: Sequence[Any]) -> Norm:
    """For maps of `shape`, which have the channels, dtype and device of x. Only a counter lets momentum be None."""
    training, momentum, eps, activation = settings
    if not isinstance(activation, (str, type(None))) or activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    _check_vectors(x, tensors)
    _check_statistics(tensors, training)
    momentum = None if momentum is None and tensors.counter is not None else _number("momentum", momentum)
    if not (_number("eps", eps) > 0 if training else _number("eps", eps) >= 0):
        raise ValueError(f"eps must be positive, or in eval mode zero, got {eps}")
    if training and shape[0] * math.prod(shape[2:]) == 1:
        raise ValueError(f"training needs more than 1 value for each channel, got an input of shape {tuple(shape)}")
    return Norm(bool(training), momentum, float(eps), activation)


def way_of(run: NormRun, operands: Sequence[Any]) -> Way:
    return Way(RUN, run, outputs_needed(run, operands[:8]))


def lone_norm_way(*arguments: Any, is_residual_saved: bool = False) -> Way:
    """From a run's operands and the norm's settings.

    A ReLU's output will be saved by the next layer anyway. So it is kept, unless the residual is known to be saved too.
    """
    given, _, tensors = split_operands(arguments)
    x, residual = given.x, given.residual
    check_floats("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have at least 2 axes, images and channels, got shape {tuple(x.shape)}")
    norm = checked_norm(x, x.shape, tensors, arguments[-4:])
    if residual is not None:
        check_beside("residual", residual, "x", x)
        if residual.shape != x.shape:
            raise ValueError(f"residual must have the shape of x, {tuple(x.shape)}, got {tuple(residual.shape)}")
        norm = norm._replace(keeps_output=norm.activation == "relu" and not is_residual_saved)
    return way_of(NormRun(None, None, norm), arguments)


_lone_norm = Entrance(lone_norm_way)


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.batch_norm(...) + residual)` in three passes over memory, with no intermediate result stored.

    Args:
        x: (N, C, ...), of a floating-point dtype.
        running_mean, running_var: (C,). In training they are updated in place, and may be None.
        weight, bias: (C,). All four have the dtype of `x`, or float32 if that is half precision.
        training: whether to normalise by the batch's own statistics.
        momentum: the weight of this batch in the running statistics.
        eps: is added to the variance.
        activation: None, "relu", "relu6", "silu", "hardswish" or "gelu".
        residual: of the shape of `x`.

    Returns:
        A tensor of the shape and memory format of `x`.

    Example:
        >>> batch_norm_act(torch.tensor([[1.0], [3.0]]), None, None, training=True, activation="relu")
        tensor([[0.0000],
                [1.0000]])
    """
    vectors = weight, bias, running_mean, running_var
    if isinstance(residual, Tensor) and isinstance(x, Tensor) and residual.dtype != x.dtype:  # The sum is promoted.
        lone_norm_way(*join_operands(x, residual, after=NormTensors(*vectors)), training, momentum, eps, activation)
        return activate(batch_norm_act(x, *vectors[2:], *vectors[:2], training, momentum, eps) + residual, activation)
    return _lone_norm((training, momentum, eps, activation), *join_operands(x, residual, after=(*vectors, None)))[0]


def _with_convolution_way(*arguments: Any) -> Way:
    """From a run's operands, the norm's settings and the convolution's. What cannot fuse is done in two steps."""
    (given, tensors, _), (settings, conv_settings) = split_operands(arguments), arguments[-2:]
    x = given.x
    way = convolution_way(x, given.conv_weight, given.conv_bias, *conv_settings)
    norm = checked_norm(x, x.shape, tensors, settings)
    if way.adapt is None and x.numel() and is_fusable(way.attrs, x.shape[1], given.conv_weight.shape):
        return way_of(NormRun(norm, way.attrs, None), arguments)

    def adapt(*operands: Any) -> tuple[Any, ...]:
        given, tensors, _ = split_operands(operands)
        if routing.state.route.backend == "triton" and given.conv_weight.shape[1] == 1:
            check_limits(way.attrs, tuple(given.conv_weight.shape))  # before the norm moves its statistics
        conv_operands = _lone_norm(norm[:4], *join_operands(given.x, after=tensors))[0], *given[2:4]
        return way.adapt(*conv_operands) if way.adapt else conv_operands

    return way._replace(adapt=adapt)


_with_convolution = Entrance(_with_convolution_way, context)


def batch_norm_act_conv2d(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    stride: Spacing = 1,
    padding: Padding = 0,
    dilation: Spacing = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d(batch_norm_act(...), ...)`. For a depthwise 3x3 or 5x5 filter at stride 1 or 2, the activated tensor is
    never stored, and one backward kernel gives both of the convolution's gradients.

    Args:
        x: (N, C, H, W).
        running_mean, running_var, weight, bias, training, momentum, eps, activation: as in `batch_norm_act`.
        conv_weight: (K, C / groups, height, width).
        conv_bias: (K,).
        stride, padding, dilation, groups: as in `conv2d`. Padding is zero after the activation.

    Returns:
        (N, K, rows, columns), in channels_last if `x` or `conv_weight` is.

    Example:
        >>> x, filters = torch.rand(2, 8, 9, 9), torch.rand(8, 1, 3, 3)
        >>> batch_norm_act_conv2d(x, None, None, training=True, activation="relu6", conv_weight=filters, groups=8).shape
        torch.Size([2, 8, 7, 7])
    """
    operands = join_operands(x, None, (conv_weight, conv_bias), (weight, bias, running_mean, running_var, None))
    return _with_convolution(((training, momentum, eps, activation), (stride, padding, dilation, groups)), *operands)[0]
