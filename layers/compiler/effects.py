"""What each node reads and writes, and so whether a pattern's first nodes can wait for its last.

A node is known to be harmless only if ATen's schemas say what it edits. Anything else is an obstacle: it might switch
autocast or the grad mode, or edit what it likes.
"""

import operator
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tilegrad.layers.compiler.nodes import arguments_of, is_in_place, is_tensor, name_of, value_of
from tilegrad.layers.core import compat, compiler_compat

MAX_DISTANCE = 100  # nodes that a pattern may span, which keeps the pass linear
_CASTS = ("float", "half", "bfloat16", "double", "type", "new_tensor")
_HIDDEN_WRITERS = ("norm", "embedding", "rrelu", "fake_quant", "set_")  # Their schemas do not tell all that they edit.
_STATELESS_NORMS = ("layer_norm", "group_norm", "rms_norm")
_MAY_ALIAS = ("getitem", "contiguous", "to", "reshape", "flatten", "dropout", *_CASTS)  # for some inputs and not others
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


class Effects(NamedTuple):
    """As sets of storages."""

    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    is_known: bool = True


class BatchNormCall(NamedTuple):
    x: Any
    running_mean: Any
    running_var: Any
    weight: Any
    bias: Any
    training: Any
    momentum: Any
    eps: Any


def batch_norm_call(node: Node) -> BatchNormCall | None:
    if node.target is torch.batch_norm:
        names = "input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps", "cudnn_enabled"
        found = arguments_of(node, *names)
        return BatchNormCall(*(found[index] for index in (0, 3, 4, 1, 2, 5, 6, 7))) if found else None
    if name_of(node) != "batch_norm":
        return None
    defaults = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
    found = arguments_of(node, "input", "running_mean", "running_var", **defaults)
    return BatchNormCall(*found) if found else None


def is_count(node: Node) -> bool:
    """Whether a node adds one to a norm's counter of batches."""
    if name_of(node) != "add_" or node.args[1:] != (1,) or node.kwargs or not is_tensor(node.args[0]):
        return False
    counter = value_of(node.args[0])
    return counter.dim() == 0 and counter.dtype == torch.int64


def storages_of(arguments: Any) -> frozenset[int]:
    values = compat.tree_leaves([value_of(argument) for argument in compat.tree_leaves(arguments)])
    return frozenset(compiler_compat.storage_of(value) for value in values if isinstance(value, torch.Tensor))


@cache
def _is_pure(name: str) -> bool:
    if name in _CASTS or name in _STATELESS_NORMS or name in ("getitem", "interpolate"):
        return True
    return not any(part in name for part in _HIDDEN_WRITERS) and compiler_compat.edits_nothing(name)


def _effects(node: Node) -> Effects:
    if node.op in ("placeholder", "get_attr"):
        return Effects()
    reads, name = storages_of(node.all_input_nodes), name_of(node)
    if norm := batch_norm_call(node):
        return Effects(reads, storages_of(norm[1:3]) if norm.training is not False else frozenset())
    if isinstance(value_of(node), _NUMBERS) and (name or not reads):
        return Effects(reads)
    if is_in_place(node) and node.args:
        return Effects(reads, storages_of(node.args[0]), _is_pure(name.removesuffix("_")))
    is_known = bool(name) and _is_pure(name) and "out" not in node.kwargs and bool(storages_of(node))
    return Effects(reads, is_known=is_known)


class Order:
    """The nodes of a graph as they stood before any was replaced."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.effects = cache(_effects)

    @cached_property
    def inputs(self) -> frozenset[int]:
        return storages_of([node for node in self.nodes if node.op in ("placeholder", "get_attr")])

    @cached_property
    def reshaped(self) -> frozenset[int]:
        """Tensors whose shape or strides are edited somewhere. Their examples show only how they end up."""
        edits = [
            node for node in self.nodes if node.op == "call_method" and compiler_compat.edits_layout(str(node.target))
        ]
        return storages_of([node.args[0] for node in edits])

    def is_fresh(self, node: Node) -> bool:
        """Whether a node's result has memory of its own, and is no input, view or edit of another tensor."""
        its = self.effects(node)
        return (
            node.op.startswith("call")
            and its.is_known
            and not storages_of(node) & its.reads
            and name_of(node) not in _MAY_ALIAS
        )

    def is_edited_after(self, argument: Node, last: Node) -> bool:
        return any(self._last_edits.get(storage, -1) > self.places[last] for storage in storages_of(argument))

    @cached_property
    def _last_edits(self) -> dict[int, int]:
        edits = [node for node in self.nodes if node.args and (is_in_place(node) or _is_assignment(node))]
        return {storage: self.places[node] for node in edits for storage in storages_of(node.args[0])}

    def obstacle(self, members: Sequence[Node]) -> str | None:
        """Why the members cannot all run where the last of them does; None if they can."""
        places = [self.places[node] for node in members]
        first, last = min(places), max(places)
        if last - first > MAX_DISTANCE:
            return f"over {MAX_DISTANCE} other steps lie between them"
        if self.reshaped and self.reshaped & storages_of([[node, *node.all_input_nodes] for node in members]):
            return "the shape of one of its tensors is edited in place"
        reads, writes = set[int](), set[int]()
        for node in self.nodes[first:last]:
            its = self.effects(node)
            if node in members:
                reads, writes = reads | its.reads, writes | its.writes
            elif not its.is_known:
                return f"{node.name} lies between them, and may edit a tensor or switch a mode"
            elif its.writes & reads or its.reads & writes:
                return f"{node.name} lies between them, and uses the same memory"
            elif its.writes & self.inputs and not (is_count(node) or batch_norm_call(node)):
                return f"{node.name} lies between them, and edits an input, which another call may make an alias"
        return None


def _is_assignment(node: Node) -> bool:
    is_augmented = getattr(node.target, "__module__", "") == "_operator" and name_of(node).startswith("i")
    return is_augmented or node.target is operator.setitem
