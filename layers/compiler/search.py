"""What the patterns share: a match, and the search that keeps them apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tilegrad.layers.compiler.effects import MAX_DISTANCE, Order
from tilegrad.layers.compiler.nodes import is_in_place, is_tensor, place_of, reads_only_the_shape
from tilegrad.layers.core import compat, compiler_compat, routing

NOT_MATCHED = "not matched"
NOT_TAKEN = "no kernel is known to be faster, or to give the same result"
WATCHED = "a checkpoint, a hook, a mode, a transform or a subclass is watching"


class Target(NamedTuple):
    """What the graph is rewritten for."""

    is_inductor: bool
    has_cuda_graphs: bool = False
    double_backward: bool = False


@dataclass
class Finding:
    """A match, or a near miss."""

    pattern: str
    place: str
    outcome: str = "not reached yet"
    nodes: Sequence[Node] = ()  # in the graph's order; none for a near miss
    arguments: tuple[Any, ...] = ()
    # From the values of the arguments: the last node's result, or why the nodes are to run as they were.
    attempt: Callable[..., Any] = str
    weaker: tuple[Any, ...] = ()  # patterns that then get their turn among the nodes
    parts: list["Finding"] = field(default_factory=list)  # and what they found


class Search:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.order, self.target = Order(graph), target
        self.findings: list[Finding] = []
        self.claimed: set[Node] = set()

    def users(self, node: Node) -> list[Node]:
        """In order, those that need its values. After an edit in place, later ones are given the edit's result."""
        users = sorted((it for it in node.users if not reads_only_the_shape(it)), key=self.order.places.__getitem__)
        if len(users) > 1 and is_in_place(users[0]) and users[0].args[:1] == (node,) and is_tensor(users[0]):
            for later in list(node.users):
                if self.order.places[later] > self.order.places[users[0]]:
                    later.replace_input_with(node, users[0])
            return users[:1]
        return users

    def only_user(self, node: Node) -> Node | None:
        users = self.users(node)
        return users[0] if len(users) == 1 else None

    def is_held_only_by(self, user: Node, node: Any) -> bool:
        """Whether no other node can see the memory of a node's result, which may be the last of some edits in place."""
        for _ in range(MAX_DISTANCE):
            if self.users(node) != [user]:
                return False
            if not (is_in_place(node) and node.args and is_tensor(node.args[0])):
                return self.order.is_fresh(node)
            user, node = node, node.args[0]
        return False

    def _closed(self, members: Sequence[Node]) -> list[Node] | None:
        """With the nodes that compute from the shapes of inner results. None if one of those is used outside."""
        places = self.order.places
        last, closed, pending = max(members, key=places.__getitem__), set(members), list(members)
        while pending:
            if (node := pending.pop()) is not last:
                for user in set(node.users) - closed:
                    if is_tensor(user) or user.op == "output" or places[user] > places[last] or not _is_sizes(user):
                        return None
                    closed.add(user)
                    pending.append(user)
        return sorted(closed, key=places.__getitem__)

    def obstacle(self, members: Sequence[Node]) -> str | None:
        """Why some nodes cannot be replaced by one; None if they can."""
        if (closed := self._closed(members)) is None:
            return "a result in between is used elsewhere"
        return "a part of it has been matched already" if self.claimed & set(closed) else self.order.obstacle(closed)

    def miss(self, pattern: str, node: Node, reason: str) -> None:
        self.findings.append(Finding(pattern, place_of(node), f"{NOT_MATCHED}: {reason}"))

    def claim(
        self, pattern: str, members: Sequence[Node], attempt: Callable[..., Any], *arguments: Any, weaker: Any = ()
    ) -> None:
        if reason := self.obstacle(members):
            self.miss(pattern, members[0], reason)
            return
        nodes = self._closed(members) or []
        self.claimed.update(nodes)
        self.findings.append(
            Finding(pattern, place_of(members[0]), nodes=nodes, arguments=arguments, attempt=attempt, weaker=weaker)
        )


def _is_sizes(node: Node) -> bool:
    value = node.meta.get("example_value", node)
    sizes = value if isinstance(value, (tuple, list)) else [value]
    return reads_only_the_shape(node) or all(isinstance(size, (int, torch.SymInt)) for size in sizes)


def why_unseen(target: Target, *tensors: Any) -> str | None:
    """Why no operator may stand in for PyTorch's in this call."""
    given = tuple([tensor for tensor in tensors if isinstance(tensor, torch.Tensor)])
    if target.is_inductor:
        return None if compiler_compat.are_traced_plainly(given) else WATCHED
    is_plain = compat.are_plain(given) and not compat.has_saved_tensor_hooks()
    return None if is_plain else WATCHED


def why_no_kernels(target: Target, x: torch.Tensor, *others: Any) -> str | None:
    return why_unseen(target, x, *others) or routing.why_torch(routing.current().backend, x.device)
