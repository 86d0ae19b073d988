"""A converted convolution. It keeps its class, and only its `_conv_forward` is ours.

Every way to a weight ends there: parametrizations, pruning, quantisation-aware training, and subclasses.
"""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.convolution.functions import computed_in, context, convolution_way
from tilegrad.layers.convolution.ops import savings_of
from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.entrance import Offer, Reminder, Way
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import HostCost, Savings
from tilegrad.triton_kernels.convolution.geometry import Geometry
from tilegrad.triton_kernels.layout import layout_of

HOST_COST = HostCost(4, 31)
_ATTRIBUTES = "_conv_forward", "__reduce_ex__"


def stock_way(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *others: Any) -> Way:
    """Refuses what PyTorch has rules of its own for, and gives the result the memory format that PyTorch would."""
    way = convolution_way(x, weight, bias, stride, padding, *others)
    geometry = way.attrs
    if geometry.padding_follows_size or not x.numel():
        raise ValueError("PyTorch has its own rules for this")
    if is_dynamo_compiling() or not compat.is_plain_type(x):  # A trace has no backend to ask.
        return way
    padded = max(geometry.top, geometry.bottom), max(geometry.left, geometry.right)
    settings = geometry.strides, padded, geometry.dilations, geometry.groups
    channels_last = compat.is_convolution_channels_last(x, weight, computed_in(x), *settings)
    return way._replace(attrs=geometry._replace(channels_last=channels_last))


def has_stock_padding(padding: Any) -> bool:
    """Only tilegrad takes four sides."""
    return isinstance(padding, (str, int)) or len(padding) <= 2


def _layer_way(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *others: Any) -> Way:
    if not has_stock_padding(padding):
        raise ValueError("PyTorch refuses this padding")
    return stock_way(x, weight, bias, stride, padding, *others)


def weigh(route: Route, geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Savings:
    layouts = [
        layout_of(x)._replace(dtype=computed_in(x)),
        layout_of(weight),
        None if bias is None else layout_of(bias),
    ]
    return savings_of(route, geometry, layouts, x.device)


_offer = Offer(_layer_way, weigh, HOST_COST, context)


def _converted(
    layer: Any, may_step_aside: bool, reminder: Reminder, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = F.pad(x, compat.explicit_padding(layer), mode=layer.padding_mode), (0, 0)
    settings = layer.stride, padding, layer.dilation, layer.groups
    if type(x) in compat.PLAIN_TYPES:
        is_one_image = x.dim() == 3
        batch = x.unsqueeze(0) if is_one_image else x
        if not is_dynamo_compiling():
            results = _offer.take_with(reminder, may_step_aside, settings, batch, weight, bias)
        elif compat.is_exporting() or not routing.may_run_kernels(routing.state.route.backend, x.device):
            results = None
        else:
            way = _offer.way_for(settings, (batch, weight, bias))
            results = None if way is None else way.go(routing.state.route, batch, weight, bias)
        if results is not None:
            return results[0].squeeze(0) if is_one_image else results[0]
    return F.conv2d(x, weight, bias, *settings)


def _reduce(layer: nn.Conv2d, protocol: int) -> tuple[Any, ...]:
    """Copies and pickles leave our attributes out, and bind new ones: a shallow copy's would hold the original."""
    kind: Any = type(layer)
    make, arguments, state, *others = kind.__reduce_ex__(layer, protocol)
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name not in _ATTRIBUTES}
    return rebuild, (make, arguments, may_step_aside(layer)), state, *others


def rebuild(make: Any, arguments: tuple[Any, ...], may_step_aside: bool) -> nn.Conv2d:
    """Pickled models name this function."""
    layer = make(*arguments)
    redirect(layer, may_step_aside)
    return layer


def redirect(layer: nn.Conv2d, may_step_aside: bool) -> None:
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


def has_stock_method(layer: nn.Conv2d) -> bool:
    method = layer._conv_forward
    return getattr(method, "__func__", None) is nn.Conv2d._conv_forward and method.__self__ is layer  # type: ignore[attr-defined]
