"""Grouped convolutions, whoever calls them: with a zero `F.pad` in front, with a causal crop behind, or transposed."""

import operator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from tilegrad.layers.compiler.nodes import arguments_of, example_of, is_in_place, is_tensor, name_of, value_of
from tilegrad.layers.compiler.patterns.activations import activation_called
from tilegrad.layers.compiler.search import NOT_TAKEN, Search, Target, why_no_kernels, why_unseen
from tilegrad.layers.convolution import ops, stock, transposed
from tilegrad.layers.core import compiler_compat, routing
from tilegrad.layers.core.entrance import Offer, Reminder
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.layout import is_channels_last

_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


class Convolution(NamedTuple):
    nodes: list[Node]  # any padding, the call, and any crop
    x: Node
    weight: Node
    bias: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    sides: Any = ()  # of an `F.pad` in front
    axes: int = 2
    crop: int = 0  # steps that a slice takes off the end of a sequence

    @property
    def settings(self) -> tuple[Any, ...]:
        return self[4:]


def _stock_call(node: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The function of PyTorch's that computes the same as one of our operators, with its settings."""
    (x, _, _), geometry = node.args[0], ops.unpack_geometry(node.args[1])
    strides, padding, dilations = geometry.strides, (geometry.top, geometry.left), geometry.dilations
    if node.target is transposed.REGISTERED.either:
        return F.conv_transpose2d, (strides, padding, geometry.output_padding, geometry.groups, dilations)
    if padding != (geometry.bottom, geometry.right):
        return None
    if value_of(x).dim() == 4:
        return F.conv2d, (strides, padding, dilations, geometry.groups)
    settings = geometry.column_stride, geometry.left, geometry.column_dilation, geometry.groups
    return None if geometry.channels_last else (F.conv1d, settings)


def respell_ours(node: Any) -> None:
    """A converted layer reaches the graph as an operator. As PyTorch's call again, it can join a longer match."""
    if node.target not in (ops.REGISTERED.either, transposed.REGISTERED.either):
        return
    operands, numbers, _, backend = node.args[:4]
    is_plain = backend == routing.state.route.backend and not any(isinstance(number, Node) for number in numbers)
    if not is_plain or any(it.target is not operator.getitem for it in node.users) or not (found := _stock_call(node)):
        return
    with node.graph.inserting_before(node):
        call = node.graph.call_function(found[0], (*operands, *found[1]))
    for user in list(node.users):
        call.meta = dict(user.meta)
        user.replace_all_uses_with(call)
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def zero_padding(node: Any) -> tuple[Any, Any] | None:
    """Its input and its sides, if a node pads the last axis or two with zeros."""
    if not isinstance(node, Node) or name_of(node) != "pad":
        return None
    x, sides, mode, fill = arguments_of(node, "input", "pad", mode="constant", value=None) or (None,) * 4
    is_zero = mode == "constant" and not isinstance(fill, Node) and not fill
    return (x, sides) if is_zero and isinstance(sides, (list, tuple)) and len(sides) in (2, 4) else None


def _with_padding(convolution: Convolution, search: Search) -> Convolution:
    node, source = convolution.nodes[0], convolution.x
    padding = zero_padding(source)
    if not padding or isinstance(convolution.padding, str) or len(padding[1]) > 2 * convolution.axes:
        return convolution
    is_alone = search.only_user(source) is node and source not in convolution[2:4]
    # The backward pass would need x, where PyTorch keeps the padded copy.
    if not is_alone or search.obstacle([source, node]) or search.order.is_edited_after(padding[0], node):
        return convolution
    return convolution._replace(nodes=[source, node], x=padding[0], sides=padding[1])


def _steps_cropped(node: Node, user: Node) -> int | None:
    """How many steps `user` takes off the end of a sequence, if it does only that, and as many from every input."""
    index: Any = user.args[1] if user.target is operator.getitem else None
    if not isinstance(index, tuple) or index[:-1] not in ((...,), (slice(None),) * 2):
        return None
    if not isinstance(index[-1], slice) or index[-1].start is not None or index[-1].step is not None:
        return None
    crop = value_of(node).shape[2] - value_of(user).shape[2]
    known = example_of(crop)
    return known if known is not None and compiler_compat.is_always(crop == known) else None


def _with_crop(convolution: Convolution, search: Search) -> Convolution:
    """As in Mamba's `silu(conv(x)[..., :length])`. Only an activation is sure not to mind that the crop comes dense."""
    user, (padding, _) = search.only_user(convolution.nodes[-1]), _as_pair(convolution.padding)
    if user is None or _as_pair(convolution.stride) != (1, 1) or type(padding) is not int:
        return convolution
    crop, nodes = _steps_cropped(convolution.nodes[-1], user), [*convolution.nodes, user]
    is_activated = all(activation_called(it) and not is_in_place(it) for it in user.users)
    if crop is None or crop > padding or not is_activated or search.obstacle(nodes):
        return convolution
    return convolution._replace(nodes=nodes, crop=crop)


def convolution_at(node: Node, search: Search, axes: int = 2) -> Convolution | None:
    is_one = node.target is (F.conv2d if axes == 2 else F.conv1d)
    found = arguments_of(node, "input", "weight", **_DEFAULTS) if is_one else None
    if not found or not is_tensor(found[0]) or value_of(found[0]).dim() != axes + 2:
        return None
    convolution = _with_padding(Convolution([node], *found)._replace(axes=axes), search)
    return convolution if axes == 2 else _with_crop(convolution, search)


def _as_pair(value: Any) -> tuple[Any, Any]:
    return (value[0], value[-1]) if isinstance(value, (list, tuple)) else (value, value)


def plain_settings(stride: Any, padding: Any, dilation: Any, groups: Any, sides: Any, axes: int, crop: int) -> Any:
    """As `stock_way` takes them. A negative side of an `F.pad` crops the input, which it refuses."""
    if sides or crop:
        (rows, columns), (left, right, top, bottom) = _as_pair(padding), (*sides, 0, 0, 0, 0)[:4]
        is_cropped = left < 0 or right < 0 or top < 0 or bottom < 0
        padding = (
            (-1,) if is_cropped else (top + rows, bottom + rows, left + columns, right + columns - crop)[-2 * axes :]
        )
    return stride, padding, dilation, groups, axes


def in_format_of(out: Tensor, example: Tensor) -> Tensor:
    """Later nodes were traced for the example's strides, and may view them."""
    is_last = is_channels_last(example_of(example.shape), example_of(example.stride()))
    return out.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _attempt_eagerly(target: Target, offer: Offer, reminder: Reminder, operands: Any, settings: Any) -> Any:
    if reason := why_unseen(target, *operands) if target.double_backward else why_no_kernels(target, *operands):
        return reason
    results = offer.take_with(reminder, not target.double_backward, _settings_for(offer, settings), *operands)
    return results[0] if results else NOT_TAKEN


def _attempt_traced(target: Target, offer: Offer, example: Tensor, operands: Any, settings: Any) -> Any:
    if reason := why_no_kernels(target, *operands):
        return reason
    if (way := offer.way_for(_settings_for(offer, settings), operands)) is None:
        return NOT_TAKEN
    backend, registered = routing.state.route.backend, (transposed if offer is stock.TRANSPOSED else ops).REGISTERED
    if not registered.pays(way.attrs, way.adapt(*operands) if way.adapt else operands, backend, target.has_cuda_graphs):
        return NOT_TAKEN
    return in_format_of(way.go(Route(backend, registered=True), *operands)[0], example)


def _settings_for(offer: Offer, settings: Any) -> tuple[Any, ...]:
    return tuple(settings) if offer is stock.TRANSPOSED else plain_settings(*settings)


def _claim(search: Search, name: str, offer: Offer, nodes: list[Node], groups: Any, *arguments: Any) -> None:
    target = search.target
    if example_of(groups) != 1 or target.double_backward:
        attempt = (
            partial(_attempt_traced, target, offer, value_of(nodes[-1]))
            if target.is_inductor
            else partial(_attempt_eagerly, target, offer, Reminder())
        )
        search.claim(name, nodes, attempt, *arguments)


def find(node: Node, search: Search) -> None:
    if found := convolution_at(node, search) or convolution_at(node, search, axes=1):
        name = "pad, " * bool(found.sides) + "convolution" + ", crop" * bool(found.crop)
        _claim(search, name, stock.OF_A_CALL, found.nodes, found.groups, found[1:4], found.settings)
    elif node.target is F.conv_transpose2d:
        given = arguments_of(node, "input", "weight", **_TRANSPOSED_DEFAULTS)
        if given and is_tensor(given[0]) and value_of(given[0]).dim() == 4:
            _claim(
                search, "transposed convolution", stock.TRANSPOSED, [node], given[6], tuple(given[:3]), tuple(given[3:])
            )
