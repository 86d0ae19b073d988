"""Offers a run of a converted model to the kernels. It is taken only where it gives the untouched model's result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilegrad.layers.convolution.checks import context
from tilegrad.layers.convolution.stock import stock_way
from tilegrad.layers.core import compat
from tilegrad.layers.core.arguments import check_beside
from tilegrad.layers.core.decision import notify, observers
from tilegrad.layers.core.entrance import Offer, Way
from tilegrad.layers.core.routing import is_host_free
from tilegrad.layers.core.savings import HostCost
from tilegrad.layers.normalization.functions import checked_norm, lone_norm_way, way_of
from tilegrad.layers.normalization.ops import savings_of
from tilegrad.triton_kernels.normalization.run import NormRun, is_fusable, split_operands

# By the number of layers that a run takes the place of.
HOST_COSTS = {1: HostCost(13, 35), 2: HostCost(7, 23), 3: HostCost(2, 17), 4: HostCost(1, 12), 5: HostCost(1, 5)}
# Where few runs fuse, each finds the host's caches cold and costs 200 us. On fewer elements none saves as much.
MIN_ELEMENTS = 10_000_000
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _stock_way(*arguments: Any) -> Way:
    """From a run's operands and settings. It refuses what PyTorch has rules of its own for."""
    (given, *tensors), (before, conv_settings, after, is_saved) = split_operands(arguments), arguments[-4:]
    x, residual = given.x, given.residual
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=_FORMATS.get(x.dim(), torch.contiguous_format))
    if not x.numel() or not (is_dense or (conv_settings and not before)):
        raise ValueError("the strides of the result would be PyTorch's choice")
    for its, settings in zip(tensors, (before, after), strict=True):
        if its.counter is not None:
            check_beside("counter", its.counter, "x", x)
        if (its.counter is not None and its.counter.shape) or (settings and settings[2] == 0):
            raise ValueError("PyTorch may refuse this")
    if not conv_settings:
        if residual is not None and getattr(residual, "dtype", None) != x.dtype:
            raise TypeError("the sum would be cast")
        return lone_norm_way(*arguments[:-4], *after, is_residual_saved=is_saved)
    way = stock_way(x, given.conv_weight, given.conv_bias, *conv_settings)
    if way.adapt or not is_fusable(way.attrs, x.shape[1], given.conv_weight.shape):
        raise ValueError("no kernel fuses this convolution")
    first = before and checked_norm(x, x.shape, tensors[0], before)
    last = after and checked_norm(x, way.attrs.out_shape(x.shape, given.conv_weight.shape), tensors[1], after)
    return way_of(NormRun(first, way.attrs, last), arguments)


def _cost(run: NormRun) -> HostCost:
    norms = [norm for norm in (run.before, run.after) if norm]
    return HOST_COSTS[(run.geometry is not None) + sum(2 if norm.activation else 1 for norm in norms)]


_offer = Offer(_stock_way, savings_of, _cost, context)
way_for = _offer.way_for


class Fused(NamedTuple):
    """Tells observers which layers the next verdict is on."""

    layers: Sequence[nn.Module]


def is_worth_offering(x: Any, growth: int = 1) -> bool:
    """For x, or for maps up to `growth` times its size."""
    return type(x) in compat.PLAIN_TYPES and (x.numel() * growth >= MIN_ELEMENTS or is_host_free(x))


def take(layers: Sequence[nn.Module], settings: tuple[Any, ...], operands: tuple[Any, ...]) -> Tensor | None:
    """None if the layers are to run.

    `settings` are those of the first norm, the convolution and the last norm, and whether the residual is saved.
    """
    if observers:
        notify(Fused(layers))
    results = _offer.take(True, settings, *operands)
    return results[0] if results else None
