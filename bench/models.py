"""Whole models, and one training step of one."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn


def _large_kernel_blocks() -> nn.Module:
    def block(channels: int, size: int) -> list[nn.Module]:
        depthwise = nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels, bias=False)
        return [nn.Conv2d(channels, channels, 1), nn.GELU(), depthwise, nn.BatchNorm2d(channels)]

    stages = nn.Conv2d(3, 128, 4, 4), *block(128, 31), *block(128, 31), nn.Conv2d(128, 256, 2, 2)
    return nn.Sequential(*stages, *block(256, 29), *block(256, 29))


def build(name: str) -> nn.Module:
    """A torchvision model by name, `timm/NAME`, `large_kernel_31`, or `MODULE:FUNCTION` for one of the user's."""
    if name == "large_kernel_31":
        return _large_kernel_blocks()
    if name.startswith("timm/"):
        return importlib.import_module("timm").create_model(name.removeprefix("timm/"))
    if ":" not in name:
        return importlib.import_module("torchvision.models").get_model(name)
    module, function = name.split(":", 1)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    factory = getattr(importlib.import_module(module), function, None)
    model = factory() if callable(factory) else None
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must be a function that takes no argument and returns an nn.Module")
    return model


def without_dropout(model: nn.Module) -> nn.Module:
    """Makes steps comparable between copies of a model."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout) or type(layer).__name__ == "StochasticDepth":
            layer.p = 0.0  # type: ignore[assignment]
    return model


def gradients(
    forward: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor, dtype: torch.dtype, penalty: bool
) -> list[Tensor]:
    """A training step without the optimiser, under autocast unless `x` has `dtype` already."""
    with contextlib.nullcontext() if x.dtype == dtype else torch.autocast(x.device.type, dtype, cache_enabled=False):
        loss = forward(x).float().square().mean()
    if penalty:
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [grad for grad in torch.autograd.grad(loss, parameters, allow_unused=True) if grad is not None]
