"""Swaps the layers of an existing model for tilegrad's, and back.

Only a layer's `__class__` changes, which keeps its parameters, hooks and `state_dict` keys, and DDP's view of them.
"""

import importlib
from typing import Any, TypeVar

from torch import nn

from tilegrad.layers.convolution.modules import Conv2d
from tilegrad.layers.shuffle.modules import ChannelShuffle, PixelShuffle, PixelUnshuffle

Model = TypeVar("Model", bound=nn.Module)

REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Conv2d: Conv2d,
    nn.ChannelShuffle: ChannelShuffle,
    nn.PixelShuffle: PixelShuffle,
    nn.PixelUnshuffle: PixelUnshuffle,
}


def _replacement(kind: type) -> type[nn.Module] | None:
    if (kind.__module__, kind.__name__) == ("torchvision.models.shufflenetv2", "InvertedResidual"):
        return importlib.import_module("tilegrad.layers.conversion.shufflenet").ShuffleUnit
    return REPLACEMENTS.get(kind)


def original_class(layer: nn.Module) -> Any:
    """The class among a layer's own and its bases that tilegrad has a replacement for, or None."""
    return next((kind for kind in type(layer).__mro__ if _replacement(kind)), None)


def is_converted(layer: nn.Module) -> bool:
    return bool(vars(layer).get("converted")) and type(layer) is _replacement(original_class(layer) or object)


def why_left_alone(layer: nn.Module, double_backward: bool = False) -> str | None:
    """Why `convert` does not take a layer that has an `original_class`; None if it does."""
    if type(layer) is not original_class(layer):
        return f"{type(layer).__name__} is a subclass, and may compute something else"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if isinstance(layer, nn.Conv2d) and layer.groups == 1 and not double_backward:
        return "a dense convolution gains only with double_backward=True"
    return None


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def convert(model: Model, *, double_backward: bool = False) -> Model:
    """Makes the grouped convolutions, shuffles and ShuffleNetV2 units of `model` tilegrad's, in place.

    Under "auto" a converted layer calls PyTorch directly on inputs too small to gain. `double_backward=True` is for
    gradient penalties: it takes dense convolutions too, and no layer then steps aside.
    """
    check_model(model)
    for layer in model.modules():
        replacement = _replacement(type(layer))
        if replacement and not why_left_alone(layer, double_backward):
            layer.__class__ = replacement
            vars(layer).update(converted=True, may_step_aside=True)
        if double_backward and is_converted(layer):
            vars(layer).update(may_step_aside=False)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, for tools that look for PyTorch's exact classes: FX, `fuse_modules` and quantisation."""
    check_model(model)
    for layer in model.modules():
        if is_converted(layer):
            layer.__class__ = original_class(layer)
            del vars(layer)["converted"], vars(layer)["may_step_aside"]
    return model
