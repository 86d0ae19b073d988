"""Calls layers in turn, with one operator in place of each run among them. All of it is decided on each call."""

import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.conversion import members
from tilegrad.layers.conversion.members import CONVOLUTIONS, NORM_RANKS, OTHER
from tilegrad.layers.convolution.functions import context
from tilegrad.layers.convolution.redirect import stock_way
from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.arguments import check_beside
from tilegrad.layers.core.compat import is_called_plainly
from tilegrad.layers.core.decision import notify, observers
from tilegrad.layers.core.entrance import Offer, Way
from tilegrad.layers.core.savings import HostCost
from tilegrad.layers.normalization.functions import checked_norm, lone_norm_way, way_of
from tilegrad.layers.normalization.ops import savings_of
from tilegrad.triton_kernels.normalization.run import NO_NORM, NormRun, is_fusable, join_operands, split_operands

MIN_ELEMENTS = 2**20  # Below it no run is even offered, which keeps a small batch's host time as it was.
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _stock_way(*arguments: Any) -> Way:
    """From a run's operands and the settings of its three parts. It refuses what PyTorch has rules of its own for."""
    (given, *tensors), (before, conv_settings, after) = split_operands(arguments), arguments[-3:]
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
        return lone_norm_way(*arguments[:-3], *after)
    way = stock_way(x, given.conv_weight, given.conv_bias, *conv_settings)
    if way.adapt or not is_fusable(way.attrs, x.shape[1], given.conv_weight.shape):
        raise ValueError("no kernel fuses this convolution")
    first = before and checked_norm(x, x.shape, tensors[0], before)
    last = after and checked_norm(x, way.attrs.out_shape(x.shape, given.conv_weight.shape), tensors[1], after)
    return way_of(NormRun(first, way.attrs, last), arguments)


_offer = Offer(_stock_way, savings_of, HostCost(1, 1), context)


class Fused(NamedTuple):
    """Tells observers which layers the next verdict is on."""

    layers: Sequence[nn.Module]


def _take(layers: Sequence[nn.Module], settings: tuple[Any, ...], operands: tuple[Any, ...]) -> Tensor | None:
    if observers:
        notify(Fused(layers))
    results = _offer.take(True, settings, *operands)
    return results[0] if results else None


def may_fuse(x: Any) -> bool:
    """Not under saved-tensor hooks: if only one of a checkpoint's passes fused, gradients could be silently wrong."""
    return (
        not is_dynamo_compiling()
        and type(x) in compat.PLAIN_TYPES
        and routing.may_run_kernels(routing.state.route.backend, x.device)
        and not (compat.has_saved_tensor_hooks() or compat.has_global_hooks() or compat.is_recording())
    )


def unfused(kind: Any) -> Any:
    """A class's `forward` under another name, for a subclass to keep. TorchScript has no `super`."""
    return types.FunctionType(kind.forward.__code__, kind.forward.__globals__, "unfused_forward")


def _is_worth_asking(x: Any) -> bool:
    return type(x) in compat.PLAIN_TYPES and (
        x.numel() >= MIN_ELEMENTS or routing.state.route.backend == "triton" or routing.is_capturing()
    )


class _Part(NamedTuple):
    """A norm with its activation, among some layers."""

    tensors: tuple[Any, ...]
    settings: tuple[Any, ...] | None
    end: int


def _norm_at(layers: Sequence[nn.Module], index: int, rank: int) -> _Part:
    """One with no settings if there is none."""
    if index < len(layers) and members.is_norm(norm := layers[index], rank) and is_called_plainly(norm):
        activation, end = members.own_activation(norm), index + 1
        while activation is None and end < len(layers) and (name := members.activation_of(layers[end])) is not OTHER:
            activation, end = name, end + 1
        if activation is not OTHER:
            return _Part(*members.read_norm(norm, activation), end)
    return _Part(NO_NORM, None, index)


def _run_at(layers: Sequence[nn.Module], index: int, x: Tensor) -> tuple[Tensor, int] | None:
    """Takes the longest run that starts here and pays. Returns its output and its end."""
    first = _norm_at(layers, index, x.dim())
    if first.end < len(layers) and members.is_depthwise(layers[first.end]) and x.dim() == 4:
        last = _norm_at(layers, first.end + 1, 4)
        if first.settings or last.settings:
            parameters, settings = members.read_convolution(layers[first.end])
            operands = join_operands(x, None, parameters, first.tensors, last.tensors)
            if (
                out := _take(layers[index : last.end], (first.settings, settings, last.settings), operands)
            ) is not None:
                return out, last.end
    if first.settings:
        out = _take(layers[index : first.end], (None, None, first.settings), join_operands(x, after=first.tensors))
        if out is not None:
            return out, first.end
    return None


def fused_norm(norm: nn.Module, activation: str | None, x: Tensor, residual: Any = None) -> Tensor | None:
    """A norm by itself, whose hooks the caller has seen to. None if it is to be called as usual."""
    if activation is OTHER or not _is_worth_asking(x) or not members.is_norm(norm, x.dim()):
        return None
    tensors, settings = members.read_norm(norm, activation)
    return _take((norm,), (None, None, settings), join_operands(x, residual, after=tensors))


# What a subclass of Sequential must have kept for its parent to read through it.
SEQUENTIAL_FORWARDS: set[Any] = {nn.Sequential.forward}


def _flatten(layers: Iterable[Any], flat: list[nn.Module]) -> list[nn.Module]:
    for layer in layers:
        kind = type(layer)
        is_sequence = getattr(kind, "forward", None) in SEQUENTIAL_FORWARDS and kind.__iter__ is nn.Sequential.__iter__
        if is_sequence and kind.__call__ is nn.Module.__call__ and is_called_plainly(layer):
            _flatten(layer, flat)
        else:
            flat.append(layer)
    return flat


def call_in_turn(layers: Iterable[nn.Module], x: Any) -> Any:
    flat, end = _flatten(layers, []), 0
    for index, layer in enumerate(flat):
        if index >= end:
            starts_run = type(layer) in NORM_RANKS or (type(layer) in CONVOLUTIONS and layer.groups != 1)
            if starts_run and _is_worth_asking(x) and (found := _run_at(flat, index, x)):
                x, end = found
                del found  # It would keep x alive for one more layer.
            else:
                x = layer(x)
    return x
