"""Whole models, and one training step of one."""

import contextlib
import copy
import importlib
import os
import random
import sys
from collections.abc import Callable, Sequence

import numpy as np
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


def check_input(model: nn.Module, shape: Sequence[int]) -> None:
    """Raises what the model raises on an input of this shape. Two images on the CPU are enough to find out."""
    with torch.no_grad():
        out = model.cpu().float().eval()(torch.zeros(min(shape[0], 2), *shape[1:]))
    if not isinstance(out, Tensor):
        raise TypeError(f"the model must return one tensor, got {type(out).__name__}")


def loss_of(forward: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype) -> Tensor:
    """Under autocast, unless `x` has `dtype` already."""
    with contextlib.nullcontext() if x.dtype == dtype else torch.autocast(x.device.type, dtype, cache_enabled=False):
        return forward(x).to(x.dtype).square().mean()


def gradients(
    forward: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor, dtype: torch.dtype, penalty: bool
) -> list[Tensor]:
    """A training step without the optimiser."""
    loss = loss_of(forward, x, dtype)
    if penalty:
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [grad for grad in torch.autograd.grad(loss, parameters, allow_unused=True) if grad is not None]


def repeatable_gradients(model: nn.Module, x: Tensor, penalty: bool) -> Tensor:
    """All gradients of a copy in the dtype of `x`. Only layers with statistics train, so that nothing is dropped."""
    model = copy.deepcopy(model).to(x.dtype)
    for layer in model.modules():
        layer.training = layer.training and hasattr(layer, "running_mean")
    for seed in (torch.manual_seed, random.seed, np.random.seed):  # for what draws in any mode
        seed(0)
    return torch.cat([grad.flatten() for grad in gradients(model, model, x, x.dtype, penalty)])
