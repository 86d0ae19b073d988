"""Calls layers in turn, with one operator in place of each run among them. All of it is decided on each call."""

import types
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.conversion import members
from tilegrad.layers.conversion.members import CONVOLUTIONS, NORM_RANKS, OTHER
from tilegrad.layers.conversion.run_offer import is_worth_offering, take
from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.compat import is_called_plainly
from tilegrad.triton_kernels.normalization.run import NO_NORM, join_operands

# What a subclass of Sequential must have kept for its parent to read through it.
SEQUENTIAL_FORWARDS: set[Any] = {nn.Sequential.forward}
_ABSENT = NO_NORM, None


def is_eager_tensor(x: Any) -> bool:
    return not is_dynamo_compiling() and type(x) in compat.PLAIN_TYPES and not x.is_nested


def may_fuse(x: Tensor) -> bool:
    """Not under saved-tensor hooks: if only one of a checkpoint's passes fused, gradients could be silently wrong."""
    return routing.may_run_kernels(routing.current().backend, x.device) and not (
        compat.has_saved_tensor_hooks() or compat.has_global_hooks() or compat.is_recording()
    )


def block_may_fuse(x: Any, growth: int = 1) -> bool:
    """For a block whose maps are at most `growth` times the size of its input."""
    return is_eager_tensor(x) and is_worth_offering(x, growth) and may_fuse(x)


def unfused(kind: Any) -> Any:
    """A class's `forward` under another name, for a subclass to keep. TorchScript has no `super`."""
    return types.FunctionType(kind.forward.__code__, kind.forward.__globals__, "unfused_forward")


def _norm_at(layers: Sequence[nn.Module], index: int, rank: int) -> tuple[str | None, int]:
    """The activation of a norm that stands here, and where the two end; `index` if there is none."""
    if index < len(layers) and members.is_norm(norm := layers[index], rank) and is_called_plainly(norm):
        activation, end = members.own_activation(norm), index + 1
        while activation is None and end < len(layers) and (name := members.activation_of(layers[end])) is not OTHER:
            activation, end = name, end + 1
        if activation is not OTHER:
            return activation, end
    return None, index


def _run_at(layers: Sequence[nn.Module], index: int, x: Tensor) -> tuple[Tensor, int] | None:
    """Takes the longest run that starts here and pays. Returns its output and its end."""
    activation, middle = _norm_at(layers, index, x.dim())
    if middle < len(layers) and members.is_depthwise(layers[middle]) and x.dim() == 4:
        last_activation, end = _norm_at(layers, middle + 1, 4)
        if end < len(layers) and middle > index and members.is_depthwise(layers[end]):
            end = middle + 1  # That norm saves more as the start of the next run.
        if end > index + 1:
            before = members.read_norm(layers[index], activation) if middle > index else _ABSENT
            after = members.read_norm(layers[middle + 1], last_activation) if end > middle + 1 else _ABSENT
            parameters, settings = members.read_convolution(layers[middle])
            operands = join_operands(x, None, parameters, before[0], after[0])
            if (out := take(layers[index:end], (before[1], settings, after[1], False), operands)) is not None:
                return out, end
    if middle > index and (out := _lone(layers[index:middle], activation, x)) is not None:
        return out, middle
    return None


def _lone(
    layers: Sequence[nn.Module], activation: str | None, x: Tensor, residual: Any = None, is_saved: bool = False
) -> Tensor | None:
    tensors, settings = members.read_norm(layers[0], activation)
    return take(layers, (None, None, settings, is_saved), join_operands(x, residual, after=tensors))


def fused_norm(
    norm: nn.Module, activation: str | None, x: Tensor, residual: Any = None, is_saved: bool = False
) -> Tensor | None:
    """A norm by itself, whose hooks the caller has seen to. None if it is to be called as usual.

    `is_saved` says that another layer keeps the residual for its backward pass.
    """
    if activation is OTHER or not is_worth_offering(x) or not members.is_norm(norm, x.dim()):
        return None
    return _lone((norm,), activation, x, residual, is_saved)


def _flatten(layers: Iterable[Any], flat: list[nn.Module]) -> list[nn.Module]:
    for layer in layers:
        if isinstance(layer, nn.Sequential) and _is_only_a_sequence(type(layer)) and is_called_plainly(layer):
            _flatten(layer, flat)
        else:
            flat.append(layer)
    return flat


def _is_only_a_sequence(kind: type[nn.Sequential]) -> bool:
    is_stock = kind.__iter__ is nn.Sequential.__iter__ and kind.__call__ is nn.Module.__call__
    return is_stock and kind.forward in SEQUENTIAL_FORWARDS


def call_in_turn(layers: Iterable[nn.Module], x: Any) -> tuple[Any, bool]:
    """Their output, and whether a run was offered, or might be once a Sequential among them loses its hook."""
    flat, end, has_offered = _flatten(layers, []), 0, False
    for index, layer in enumerate(flat):
        if index >= end:
            starts_run = type(layer) in NORM_RANKS or (type(layer) in CONVOLUTIONS and layer.groups != 1)
            if starts_run and is_worth_offering(x):
                has_offered = True
                if found := _run_at(flat, index, x):
                    x, end = found
                    del found  # It would keep x alive for one more layer.
                    continue
            has_offered = has_offered or isinstance(layer, nn.Sequential)
            x = layer(x)
    return x, has_offered
