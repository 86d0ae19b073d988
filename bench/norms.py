"""The fused batch norms, as the benchmark calls them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilegrad import layers
from tilegrad.bench.operation import Function, Operation
from tilegrad.layers import functional as TF
from tilegrad.layers.normalization.formulas import activate
from tilegrad.triton_kernels.layout import Ints

_ACTIVATIONS = {"relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "hardswish": nn.Hardswish, "gelu": nn.GELU}


def _norm_parts(
    channels: int, activation: str
) -> tuple[Callable[[Tensor], tuple[Tensor, Tensor]], Callable[..., list[nn.Module]]]:
    """What gives running statistics to go with a weight, and what makes the layers from the parameters."""
    if activation != "none" and activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of none, {', '.join(_ACTIVATIONS)}, got {activation!r}")
    known: dict[Any, tuple[Tensor, Tensor]] = {}

    def statistics(weight: Tensor) -> tuple[Tensor, Tensor]:
        if (key := (weight.device, weight.dtype)) not in known:
            known[key] = torch.zeros_like(weight), torch.ones_like(weight)
        return known[key]

    def modules(weight: nn.Parameter, bias: nn.Parameter) -> list[nn.Module]:
        norm = nn.BatchNorm2d(channels, device=weight.device, dtype=weight.dtype)
        norm.weight, norm.bias = weight, bias
        return [norm, _ACTIVATIONS.get(activation, nn.Identity)()]

    return statistics, modules


def batch_norm_act(
    shape: Ints, activation: str = "relu6", residual: int = 0, training: int = 1, autocast: int = 1
) -> Operation:
    statistics, modules = _norm_parts(shape[1], activation)
    name = None if activation == "none" else activation

    def function(x: Tensor, *others: Tensor) -> Tensor:
        *shortcut, weight, bias = others
        options: dict[str, Any] = {"activation": name, "residual": shortcut[0] if shortcut else None}
        return TF.batch_norm_act(x, *statistics(weight), weight, bias, bool(training), **options)

    def eager(x: Tensor, *others: Tensor) -> Tensor:
        *shortcut, weight, bias = others
        z = F.batch_norm(x, *statistics(weight), weight, bias, bool(training))
        return activate(z.add_(*shortcut) if shortcut else z, name, in_place=name == "relu")

    def module(x: Tensor, *parameters: nn.Parameter) -> Function:
        block = layers.Sequential(*modules(*parameters)).train(bool(training))
        return lambda x, *_: block(x)

    shapes, maps = [shape] * (1 + bool(residual)) + [shape[1:2]] * 2, 1 + bool(residual)
    has_module = len(shape) == 4 and not residual
    return Operation(shapes, function, eager, module if has_module else None, autocast=bool(autocast), maps=maps)


def batch_norm_act_conv2d(
    shape: Ints, activation: str = "relu6", filter: int = 3, stride: int = 1, autocast: int = 1
) -> Operation:
    """In training, with a depthwise filter."""
    channels, norm, name = shape[1], batch_norm_act(shape, activation), None if activation == "none" else activation
    statistics, modules = _norm_parts(channels, activation)
    options: dict[str, Any] = {"stride": stride, "padding": filter // 2, "groups": channels}

    def function(x: Tensor, weight: Tensor, bias: Tensor, filters: Tensor) -> Tensor:
        arguments = x, *statistics(weight), weight, bias, True
        return TF.batch_norm_act_conv2d(*arguments, activation=name, conv_weight=filters, **options)

    def eager(x: Tensor, weight: Tensor, bias: Tensor, filters: Tensor) -> Tensor:
        return F.conv2d(norm.eager(x, weight, bias), filters, **options)

    def module(x: Tensor, weight: nn.Parameter, bias: nn.Parameter, filters: nn.Parameter) -> Function:
        layer = nn.Conv2d(channels, channels, filter, bias=False, device="meta", **options)
        layer.weight = filters
        block = layers.convert(nn.Sequential(*modules(weight, bias), layer))
        return lambda x, *_: block(x)

    return Operation([*norm.shapes, (channels, 1, filter, filter)], function, eager, module, autocast=bool(autocast))
