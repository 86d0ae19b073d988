"""A converted convolution. It keeps its class, and only its `_conv_forward` is ours.

Every way to a weight ends there: parametrizations, pruning, quantisation-aware training, and subclasses.
"""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tilegrad.layers.convolution.stock import OF_A_LAYER, offer_layer
from tilegrad.layers.core import compat
from tilegrad.layers.core.entrance import Reminder

Layer = nn.Conv1d | nn.Conv2d
_ATTRIBUTES = "_conv_forward", "__reduce_ex__"


def _converted(
    layer: Any, may_step_aside: bool, reminder: Reminder, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    padding, axes = layer.padding, 2 if isinstance(layer, nn.Conv2d) else 1
    if layer.padding_mode != "zeros":
        x, padding = F.pad(x, compat.explicit_padding(layer), mode=layer.padding_mode), (0,) * axes
    settings = layer.stride, padding, layer.dilation, layer.groups
    out = offer_layer(OF_A_LAYER, reminder, may_step_aside, (*settings, axes), x, weight, bias, axes)
    return (F.conv2d if axes == 2 else F.conv1d)(x, weight, bias, *settings) if out is None else out


def _reduce(layer: Layer, protocol: int) -> tuple[Any, ...]:
    """Copies and pickles leave our attributes out, and bind new ones: a shallow copy's would hold the original."""
    kind: Any = type(layer)
    make, arguments, state, *others = kind.__reduce_ex__(layer, protocol)
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name not in _ATTRIBUTES}
    return rebuild, (make, arguments, may_step_aside(layer)), state, *others


def rebuild(make: Any, arguments: tuple[Any, ...], may_step_aside: bool) -> Layer:
    """Pickled models name this function."""
    layer = make(*arguments)
    redirect(layer, may_step_aside)
    return layer


def redirect(layer: Layer, may_step_aside: bool) -> None:
    partials = functools.partial(_converted, layer, may_step_aside, Reminder()), functools.partial(_reduce, layer)
    vars(layer).update(zip(_ATTRIBUTES, partials, strict=True))


def restore(layer: nn.Module) -> None:
    if is_redirected(layer):
        del vars(layer)["_conv_forward"]
    if getattr(vars(layer).get("__reduce_ex__"), "func", None) is _reduce:
        del vars(layer)["__reduce_ex__"]


def is_redirected(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("_conv_forward"), "func", None) is _converted


def may_step_aside(layer: nn.Module) -> bool:
    return vars(layer)["_conv_forward"].args[1]


def has_stock_method(layer: Layer) -> bool:
    method, kind = layer._conv_forward, nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Conv1d
    return getattr(method, "__func__", None) is kind._conv_forward and method.__self__ is layer  # type: ignore[attr-defined]
