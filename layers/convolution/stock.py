"""Offers a call of one of PyTorch's convolutions to the kernels. It is taken only where it gives PyTorch's result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.convolution import ops, transposed
from tilegrad.layers.convolution.checks import computed_in, context, convolution_way, transposed_way
from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.entrance import Offer, Reminder, Way
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import HostCost, Savings
from tilegrad.triton_kernels.convolution.geometry import Geometry
from tilegrad.triton_kernels.layout import layout_of

HOST_COST = HostCost(4, 31)
TRANSPOSED_COST = HostCost(4, 80)  # Its backward pass is two operators.


def _in_stock_format(way: Way, x: Tensor, weight: Tensor, *settings: Any) -> Way:
    """Refuses what PyTorch has rules of its own for, and gives the result the memory format that PyTorch would."""
    geometry = way.attrs
    if geometry.padding_follows_size or not x.numel():
        raise ValueError("PyTorch has its own rules for this")
    if x.dim() == 3:  # PyTorch makes x contiguous, so only the filter can give another result.
        if weight.stride(1) < weight.stride(2) + (weight.shape[2] > 1):
            raise ValueError("PyTorch may take this filter as channels_last")
        channels_last = False
    elif is_dynamo_compiling() or not compat.is_plain_type(x):  # A trace has no backend to ask.
        return way
    else:
        padding = max(geometry.top, geometry.bottom), max(geometry.left, geometry.right)
        settings = geometry.strides, padding, geometry.dilations, *settings, geometry.groups
        channels_last = compat.is_convolution_channels_last(x, weight, computed_in(x), *settings)
    return way._replace(attrs=geometry._replace(channels_last=channels_last))


def stock_way(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Way:
    """Its padding may have each side, as after an `F.pad`."""
    return _in_stock_format(convolution_way(x, weight, bias, *settings), x, weight, False, (0, 0))


def has_stock_padding(padding: Any, axes: int = 2) -> bool:
    return padding != "causal" if isinstance(padding, (str, int)) else len(padding) <= axes


def _layer_way(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Way:
    if not has_stock_padding(settings[1], settings[-1]):
        raise ValueError("PyTorch refuses this padding")
    return stock_way(x, weight, bias, *settings)


def _transposed_way(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Way:
    way = transposed_way(x, weight, bias, *settings)
    return _in_stock_format(way, x, weight, True, way.attrs.output_padding)


def _weigh(
    savings_of: Callable[..., Savings], route: Route, geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Savings:
    layouts = [
        layout_of(x)._replace(dtype=computed_in(x)),
        layout_of(weight),
        None if bias is None else layout_of(bias),
    ]
    return savings_of(route, geometry, layouts, x.device)


OF_A_CALL = Offer(stock_way, partial(_weigh, ops.savings_of), HOST_COST, context)
OF_A_LAYER = Offer(_layer_way, OF_A_CALL.weigh, HOST_COST, context)
TRANSPOSED = Offer(_transposed_way, partial(_weigh, transposed.savings_of), TRANSPOSED_COST, context)


def offer_layer(
    offer: Offer,
    reminder: Reminder | None,
    may_step_aside: bool,
    settings: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    axes: int = 2,
) -> Tensor | None:
    """For a converted layer, eager or compiled. None where it is to call PyTorch."""
    if type(x) not in compat.PLAIN_TYPES:
        return None
    is_unbatched = x.dim() == axes + 1
    batch = x.unsqueeze(0) if is_unbatched else x
    if not is_dynamo_compiling():
        call = may_step_aside, settings, batch, weight, bias
        results = offer.take_with(reminder, *call) if reminder else offer.take(*call)
    elif compat.is_exporting() or not routing.may_run_kernels(routing.state.route.backend, x.device):
        results = None
    else:
        way = offer.way_for(settings, (batch, weight, bias))
        results = None if way is None else way.go(routing.state.route, batch, weight, bias)
    return None if results is None else results[0].squeeze(0) if is_unbatched else results[0]
