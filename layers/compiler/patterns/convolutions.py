"""Grouped convolutions, whoever calls them, with a zero `F.pad` in front."""

import operator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from tilegrad.layers.compiler.nodes import arguments_of, example_of, is_tensor, name_of, value_of
from tilegrad.layers.compiler.search import NOT_TAKEN, Search, Target, why_no_kernels, why_unseen
from tilegrad.layers.convolution import redirect
from tilegrad.layers.convolution.functions import context
from tilegrad.layers.convolution.ops import REGISTERED, unpack_geometry
from tilegrad.layers.core import routing
from tilegrad.layers.core.entrance import Offer, Reminder
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.layout import is_channels_last

_offer = Offer(redirect.stock_way, redirect.weigh, redirect.HOST_COST, context)


class Convolution(NamedTuple):
    nodes: list[Node]  # any padding, and the call
    x: Node
    weight: Node
    bias: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    sides: Any = ()  # of an `F.pad` in front

    @property
    def settings(self) -> tuple[Any, ...]:
        return self[4:]


def respell_ours(node: Any) -> None:
    """A converted layer reaches the graph as an operator. As PyTorch's call again, it can join a run."""
    if node.target is not REGISTERED.either or node.args[3] != routing.state.route.backend:
        return
    operands, numbers = node.args[:2]
    if any(isinstance(number, Node) for number in numbers) or any(
        it.target is not operator.getitem for it in node.users
    ):
        return
    (x, weight, bias), geometry, graph = operands, unpack_geometry(numbers), node.graph
    if (geometry.top, geometry.left) != (geometry.bottom, geometry.right):
        return
    with graph.inserting_before(node):
        settings = geometry.strides, (geometry.top, geometry.left), geometry.dilations, geometry.groups
        call = graph.call_function(torch.conv2d, (x, weight, bias, *settings))
    for user in list(node.users):
        call.meta = dict(user.meta)
        user.replace_all_uses_with(call)
        graph.erase_node(user)
    graph.erase_node(node)


def zero_padding(node: Any) -> tuple[Any, Any] | None:
    """Its input and its sides, if a node pads the last axis or two with zeros."""
    if not isinstance(node, Node) or name_of(node) != "pad":
        return None
    x, sides, mode, fill = arguments_of(node, "input", "pad", mode="constant", value=None) or (None,) * 4
    is_zero = mode == "constant" and not isinstance(fill, Node) and not fill
    return (x, sides) if is_zero and isinstance(sides, (list, tuple)) and len(sides) in (2, 4) else None


def convolution_at(node: Node, search: Search) -> Convolution | None:
    defaults = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    found = arguments_of(node, "input", "weight", **defaults) if node.target is F.conv2d else None
    if not found or not is_tensor(found[0]) or value_of(found[0]).dim() != 4:
        return None
    convolution = Convolution([node], *found)
    if (padding := zero_padding(found[0])) and not isinstance(convolution.padding, str):
        is_alone = search.only_user(found[0]) is node and found[0] not in found[1:]
        # The backward pass would need x, where PyTorch keeps the padded copy.
        if is_alone and not (search.obstacle([found[0], node]) or search.order.is_edited_after(padding[0], node)):
            return convolution._replace(nodes=[found[0], node], x=padding[0], sides=padding[1])
    return convolution


def plain_settings(stride: Any, padding: Any, dilation: Any, groups: Any, sides: Any) -> tuple[Any, ...]:
    """As `conv2d` takes them. A negative side crops, which it refuses."""
    if sides:
        pair = padding if isinstance(padding, (list, tuple)) else (padding,)
        left, right, top, bottom = (*sides, 0, 0)[:4]
        is_cropped = left < 0 or right < 0 or top < 0 or bottom < 0
        padding = (-1,) if is_cropped else (top + pair[0], bottom + pair[0], left + pair[-1], right + pair[-1])
    return stride, padding, dilation, groups


def in_format_of(out: Tensor, example: Tensor) -> Tensor:
    """Later nodes were traced for the example's strides, and may view them."""
    is_last = is_channels_last(example_of(example.shape), example_of(example.stride()))
    return out.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def _attempt_eagerly(target: Target, reminder: Reminder, operands: Any, settings: Any) -> Any:
    if reason := why_unseen(target, *operands) if target.double_backward else why_no_kernels(target, *operands):
        return reason
    results = _offer.take_with(reminder, not target.double_backward, plain_settings(*settings), *operands)
    return results[0] if results else NOT_TAKEN


def _attempt_traced(target: Target, example: Tensor, operands: Any, settings: Any) -> Any:
    if reason := why_no_kernels(target, *operands):
        return reason
    if (way := _offer.way_for(plain_settings(*settings), operands)) is None:
        return NOT_TAKEN
    backend = routing.state.route.backend
    if not REGISTERED.pays(way.attrs, way.adapt(*operands) if way.adapt else operands, backend, target.has_cuda_graphs):
        return NOT_TAKEN
    return in_format_of(way.go(Route(backend, registered=True), *operands)[0], example)


def find(node: Node, search: Search) -> None:
    convolution, target = convolution_at(node, search), search.target
    if convolution and (example_of(convolution.groups) != 1 or target.double_backward):
        attempt = (
            partial(_attempt_traced, target, value_of(node))
            if target.is_inductor
            else partial(_attempt_eagerly, target, Reminder())
        )
        name = "pad, " * bool(convolution.sides) + "convolution"
        search.claim(name, convolution.nodes, attempt, convolution[1:4], convolution.settings)
