"""Runs: a batch norm with any residual and activation, and a depthwise convolution with such norms round it."""

from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from tilegrad.layers.compiler.effects import BatchNormCall, batch_norm_call, is_count
from tilegrad.layers.compiler.nodes import arguments_of, example_of, have_same_sizes, is_tensor, name_of, value_of
from tilegrad.layers.compiler.patterns import convolutions
from tilegrad.layers.compiler.patterns.activations import RELU6_BOUNDS, activation_at
from tilegrad.layers.compiler.patterns.convolutions import Convolution, convolution_at, plain_settings, zero_padding
from tilegrad.layers.compiler.search import NOT_TAKEN, Search, Target, why_no_kernels
from tilegrad.layers.conversion import run_offer
from tilegrad.layers.core import routing
from tilegrad.layers.core.entrance import TOO_SMALL
from tilegrad.layers.normalization import traced
from tilegrad.triton_kernels.normalization.run import NO_NORM, fusable_filter, join_operands


class Stage(NamedTuple):
    """A norm and what follows it."""

    nodes: list[Node]
    call: BatchNormCall
    counter: Any = None
    residual: Any = None
    is_residual_first: bool = False  # in the sum, whose layout it then decides
    activation: str | None = None
    bounds: Any = RELU6_BOUNDS

    @property
    def names(self) -> list[str]:
        return ["norm", *["add"] * (self.residual is not None), *filter(None, [self.activation])]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return *self.call[3:5], *self.call[1:3], self.counter

    @property
    def settings(self) -> tuple[Any, ...]:
        return *self.call[5:], self.activation


def _with_residual(stage: Stage, node: Node, search: Search) -> Stage | None:
    """`other += norm` edits `other`, so nobody else may hold that."""
    own = stage.nodes[-1]
    sides = arguments_of(node, "input", "other") if name_of(node) in ("add", "add_") else None
    if not sides or not is_tensor(other := sides[sides[0] is own]):
        return None
    if name_of(node) == "add_" and sides[0] is other and not search.is_held_only_by(node, other):
        return None
    ours, theirs = value_of(own), value_of(other)
    if other is own or ours.dtype != theirs.dtype or not have_same_sizes(ours.shape, theirs.shape):
        return None
    return stage._replace(nodes=[*stage.nodes, node], residual=other, is_residual_first=sides[0] is other)


def _with_activation(stage: Stage, node: Node, search: Search) -> Stage | None:
    found = activation_at(node, stage.nodes[-1], search)
    return found and stage._replace(nodes=[*stage.nodes, *found.nodes], activation=found.name, bounds=found.bounds)


def _stage_at(node: Node, search: Search, earlier: list[Node]) -> Stage | None:
    """As long as it can be. After `earlier` members of a run, it takes no residual."""
    if not (call := batch_norm_call(node)) or not is_tensor(call.x):
        return None
    stage = Stage([node], call)
    for extend in (_with_activation,) if earlier else (_with_residual, _with_activation):
        users = search.users(stage.nodes[-1])
        if longer := next(filter(None, (extend(stage, user, search) for user in users)), None):
            reason = search.obstacle([*earlier, *longer.nodes])
            if not reason and longer.activation not in (None, "relu") and longer.residual is not None:
                is_edited = search.order.is_edited_after(longer.residual, longer.nodes[-1])
                reason = "its residual is edited later, and the backward pass would need it" if is_edited else None
            if not reason:
                stage = longer
            elif not (search.claimed & set(longer.nodes)):
                search.miss(", ".join(longer.names), node, reason)
    return stage


def _with_counter(stage: Stage | None, search: Search, members: list[Node]) -> Stage | None:
    """Takes in the count that a module makes just before its norm. Inductor fuses that with the other updates."""
    if stage is None or search.target.is_inductor or stage.call.training is not True or stage.call.running_mean is None:
        return stage
    count = stage.nodes[0].prev
    while count.op in ("placeholder", "get_attr") or name_of(count) == "item":
        count = count.prev
    if is_count(count) and not count.users and not search.obstacle([*members, count]):
        members.append(count)
        return stage._replace(counter=count.args[0])
    return stage


def _depthwise(node: Node | None, search: Search) -> Convolution | None:
    convolution = convolution_at(node, search) if node else None
    if convolution is None or example_of(convolution.groups) == 1:
        return None
    channels, filter_shape = (
        example_of(value_of(convolution.x).shape[1]),
        example_of(value_of(convolution.weight).shape),
    )
    strides, dilations = (
        it if isinstance(it, tuple) else (it,) for it in example_of([convolution.stride, convolution.dilation])
    )
    is_fusable = fusable_filter(channels, filter_shape, (strides[0], strides[-1]), (dilations[0], dilations[-1]))
    return convolution if is_fusable else None


def _convolution_after(stage: Stage, search: Search) -> Convolution | None:
    source = stage.nodes[-1]
    for user in search.users(source) if stage.residual is None else ():
        convolution = _depthwise(search.only_user(user) if zero_padding(user) else user, search)
        if convolution and convolution.x is source and source not in convolution[2:4]:
            if not (reason := search.obstacle([*stage.nodes, *convolution.nodes])):
                return convolution
            search.miss(", ".join([*stage.names, "convolution"]), stage.nodes[0], reason)
            break
    return None


def _stage_after(convolution: Convolution, search: Search, earlier: list[Node]) -> Stage | None:
    """Inductor fuses a norm with whatever follows it, unless that is a convolution."""
    norm = search.only_user(convolution.nodes[-1])
    if (
        norm is None
        or not (call := batch_norm_call(norm))
        or convolution.nodes[-1] in call[1:]
        or search.obstacle([*earlier, norm])
    ):
        return None
    stage = _stage_at(norm, search, earlier)
    if stage and any(_depthwise(user, search) for user in search.users(stage.nodes[-1])):
        return None  # It saves more as the start of the next run.
    if stage and search.target.is_inductor:
        return (
            stage if call.training is True and all(user.target is F.conv2d for user in stage.nodes[-1].users) else None
        )
    # A norm that has a residual is a run of its own.
    has_residual = (
        stage and len(stage.nodes) == 1 and (user := search.only_user(norm)) and _with_residual(stage, user, search)
    )
    return None if has_residual else stage


def _attempt(
    target: Target, example: Tensor, is_residual_first: bool, operands: Any, settings: Any, bounds: Any
) -> Any:
    (x, residual), (before, conv_settings, after, is_saved) = operands[:2], settings
    if not (target.is_inductor or run_offer.is_worth_offering(x)):
        return routing.why_torch(routing.current().backend, x.device) or TOO_SMALL
    if reason := why_no_kernels(target, *operands):
        return reason
    if any(tuple(pair) != RELU6_BOUNDS for pair in bounds) or (is_residual_first and residual.stride() != x.stride()):
        return NOT_TAKEN
    settings = before, conv_settings and plain_settings(*conv_settings), after, is_saved
    if not target.is_inductor:
        out = run_offer.take((), settings, operands)
        return NOT_TAKEN if out is None else out
    if not conv_settings:
        return "Inductor fuses a norm as well"
    backend = routing.state.route.backend
    if not (backend == "triton" or target.has_cuda_graphs or (example_of(x.numel()) or 0) >= run_offer.MIN_ELEMENTS):
        return TOO_SMALL
    way = run_offer.way_for(settings, operands)
    out = way and traced.run_if_it_pays(backend, way.attrs, way.needs, operands)
    return NOT_TAKEN if out is None else convolutions.in_format_of(out, example)


def _claim(search: Search, before: Stage | None, convolution: Convolution | None, after: Stage | None) -> None:
    members = [node for part in (before, convolution, after) if part for node in part.nodes]
    last = members[-1]
    before, after = (_with_counter(stage, search, members) for stage in (before, after))
    stages = [stage for stage in (before, after) if stage]
    residual: Any = after.residual if after else None
    is_saved = residual is not None and any(user.target is F.conv2d for user in residual.users)
    is_saved = is_saved and not search.order.is_edited_after(residual, last)
    x = convolution.x if convolution and not before else stages[0].call.x
    parameters = convolution[2:4] if convolution else (None, None)
    operands = join_operands(x, residual, parameters, *(it.tensors if it else NO_NORM for it in (before, after)))
    settings = before and before.settings, convolution and convolution.settings, after and after.settings, is_saved
    names = [*(before.names if before else ()), *["convolution"] * bool(convolution), *(after.names if after else ())]
    attempt = partial(_attempt, search.target, value_of(last), bool(after and after.is_residual_first))
    weaker = (find_lone, convolutions.find) if convolution else ()
    search.claim(", ".join(names), members, attempt, operands, settings, [it.bounds for it in stages], weaker=weaker)


def find_lone(node: Node, search: Search) -> None:
    if stage := _stage_at(node, search, []):
        _claim(search, None, None, stage)


def find(node: Node, search: Search) -> None:
    """From a norm, or from a convolution that no norm has led to."""
    if convolution := _depthwise(node, search):
        if after := _stage_after(convolution, search, convolution.nodes):
            _claim(search, None, convolution, after)
    elif stage := _stage_at(node, search, []):
        if convolution := _convolution_after(stage, search):
            _claim(search, stage, convolution, _stage_after(convolution, search, [*stage.nodes, *convolution.nodes]))
        else:
            _claim(search, None, None, stage)
