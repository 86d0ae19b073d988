"""Makes the layers of an existing model tilegrad's, and undoes that.

Parameters, hooks and `state_dict` keys stay as they are. `Conv1d` and `Conv2d` keep their class, and other layers get a
subclass of the same name.
"""

import importlib
import types
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrize import type_before_parametrizations as own_class

from tilegrad.layers.convolution import redirect
from tilegrad.layers.convolution.modules import Conv1d, Conv2d, ConvTranspose2d
from tilegrad.layers.shuffle.modules import ChannelShuffle, PixelShuffle, PixelUnshuffle

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type[nn.Module]] = {
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ChannelShuffle: ChannelShuffle,
    nn.PixelShuffle: PixelShuffle,
    nn.PixelUnshuffle: PixelUnshuffle,
}
_FUSING = {  # by the stock class's name, since importing its library is slow
    "torch.nn.modules.container.Sequential": "sequential",
    "torchvision.models.resnet.BasicBlock": "resnet",
    "torchvision.models.resnet.Bottleneck": "resnet",
    "timm.layers.norm_act.BatchNormAct2d": "timm_norm",
}
_MODULES = _FUSING | {"torchvision.models.shufflenetv2.InvertedResidual": "shufflenet"}
_PINNED = "forward", "_old_forward"  # Accelerate keeps the bound method on the layer, during a hook and after it.


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _replacement(kind: type) -> type[nn.Module] | None:
    if module := _MODULES.get(_name(kind)):
        return getattr(importlib.import_module(f"tilegrad.layers.conversion.{module}"), kind.__name__)
    return _REPLACEMENTS.get(kind)


def _stock_class(layer: nn.Module) -> Any:
    """The class among a layer's own and its bases that tilegrad has a replacement for, or None."""
    return next((kind for kind in type(layer).__mro__ if _replacement(kind)), None)


def is_of_a_known_kind(layer: nn.Module) -> bool:
    return isinstance(layer, redirect.Layer) or _stock_class(layer) is not None


def is_for_fusing(layer: nn.Module) -> bool:
    return any(_name(kind) in _FUSING for kind in type(layer).__mro__)


def is_converted(layer: nn.Module) -> bool:
    return redirect.is_redirected(layer) or (vars(layer).get("converted") is True and _stock_class(layer) is not None)


def _pinned(layer: nn.Module, kind: Any) -> list[str]:
    """The layer's attributes that hold the `forward` of a class, bound to it."""
    return [name for name in _PINNED if vars(layer).get(name) == types.MethodType(kind.forward, layer)]


def why_left_alone(layer: nn.Module, double_backward: bool = False) -> str | None:
    """Why `convert` does not take a layer of a known kind; None if it does."""
    if isinstance(layer, (Conv1d, Conv2d, ConvTranspose2d)):
        return "it is tilegrad's already"
    if isinstance(layer, redirect.Layer):
        if not redirect.has_stock_method(layer):
            return "its _conv_forward is not PyTorch's own"
    elif own_class(layer) is not _stock_class(layer):
        return f"{type(layer).__name__} is a subclass, and may compute something else"
    elif "forward" in vars(layer) and not _pinned(layer, type(layer)):
        return "its forward has been replaced"
    is_dense = isinstance(layer, (redirect.Layer, nn.ConvTranspose2d)) and layer.groups == 1
    return "a dense convolution gains only with double_backward=True" if is_dense and not double_backward else None


def _change_class(layer: nn.Module, kind: Any) -> None:
    """A parametrized layer's class is made for it, and shared with its copies. So it gets a new one."""
    if parametrize.is_parametrized(layer):
        kind = type(type(layer).__name__, (kind,), dict(vars(type(layer))))
    vars(layer).update(dict.fromkeys(_pinned(layer, type(layer)), types.MethodType(kind.forward, layer)))
    layer.__class__ = kind


def _restore_class(layer: nn.Module) -> None:
    if is_converted(layer):
        del vars(layer)["converted"], vars(layer)["may_step_aside"]
        vars(layer).pop("too_small", None)
        if own_class(layer) is _replacement(_stock_class(layer)):  # A wrapper may have made a subclass of it since.
            _change_class(layer, _stock_class(layer))


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def convert(model: Model, *, double_backward: bool = False, fuse: bool = True) -> Model:
    """Makes the grouped convolutions and shuffles of a model tilegrad's, and fuses its batch norms, in place.

    The model stays the same model: its results within rounding, their strides, its errors, parameters and hooks. On an
    input too small to gain, a converted layer *steps aside* and calls PyTorch directly.

    Args:
        model: any `nn.Module`.
        double_backward: for gradient penalties. It takes dense convolutions too, no layer then steps aside, and no norm
            is fused.
        fuse: whether Sequentials, ResNet blocks and timm's `BatchNormAct2d` fuse norms with what surrounds them.

    Returns:
        `model`.

    Example:
        >>> model = convert(nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.ReLU()))
    """
    check_model(model)
    for layer in model.modules():
        if is_for_fusing(layer) and (double_backward or not fuse):
            if double_backward:  # A fused run would be computed again for its second derivative.
                _restore_class(layer)
            continue
        if is_converted(layer):
            if not double_backward:
                continue
        elif not is_of_a_known_kind(layer) or why_left_alone(layer, double_backward):
            continue
        if isinstance(layer, redirect.Layer):
            redirect.redirect(layer, may_step_aside=not double_backward)
        else:
            if own_class(layer) is _stock_class(layer):
                _change_class(layer, _replacement(own_class(layer)))
            vars(layer).update(converted=True, may_step_aside=not double_backward)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place. Layers of tilegrad's that you built yourself stay.

    Args:
        model: any `nn.Module`.

    Returns:
        `model`, which can now be pickled for a machine that has no tilegrad.

    Example:
        >>> model = revert(convert(nn.ChannelShuffle(2)))
    """
    check_model(model)
    for layer in model.modules():
        if isinstance(layer, redirect.Layer):
            redirect.restore(layer)
        else:
            _restore_class(layer)
    return model
