"""The spellings of the activations that a run can take."""

from typing import Any, NamedTuple

from torch.fx import Node

from tilegrad.layers.compiler.nodes import arguments_of, example_of, is_in_place, name_of
from tilegrad.layers.compiler.search import Search
from tilegrad.triton_kernels.normalization.activations import ACTIVATIONS

RELU6_BOUNDS = (0, 6)
# Each step takes the result of the one before it, and the first takes x.
FORMULAS: dict[tuple[str | None, ...], str] = {
    ("sigmoid", "* x"): "silu",
    ("hardsigmoid", "* x"): "hardswish",
    ("+ 3", "relu6", "* x", "/ 6"): "hardswish",
    ("+ 3", "relu6", "/ 6", "* x"): "hardswish",
}


class Activation(NamedTuple):
    name: str
    nodes: list[Node]
    bounds: Any = RELU6_BOUNDS  # With dynamic shapes they are inputs, to be checked on each call.


def activation_called(node: Node) -> Activation | None:
    """Not `clamp`: its gradient at the bounds is another."""
    name = name_of(node).removesuffix("_")
    if name == "hardtanh":
        found = arguments_of(node, "input", min_val=-1, max_val=1, inplace=False)
        return Activation("relu6", [node], found[1:3]) if found and example_of(found[1:3]) == RELU6_BOUNDS else None
    if name == "gelu":
        found = arguments_of(node, "input", approximate="none")
        return Activation(name, [node]) if found and found[1] == "none" else None
    return Activation(name, [node]) if name in ACTIVATIONS and arguments_of(node, "input", inplace=False) else None


def _step(node: Node, last: Node, x: Node) -> str | None:
    """As in `FORMULAS`. Only the product may edit x, which it needs as it was."""
    name = name_of(node).removesuffix("_")
    if is_in_place(node) and node.args[:1] == (x,) and name != "mul":
        return None
    if name in ("sigmoid", "hardsigmoid"):
        return name if arguments_of(node, "input", inplace=False) else None
    if not (sides := arguments_of(node, "input", "other")) or name not in ("mul", "add", "div"):
        return found.name if (found := activation_called(node)) else None
    other = sides[sides[0] is last]
    if name == "mul":
        return "* x" if other is x else None
    return {("add", 3): "+ 3", ("div", 6): "/ 6" if sides[0] is last else None}.get((name, other))


def activation_at(node: Node, x: Node, search: Search) -> Activation | None:
    """The activation of x that starts at one of its users: a call, or a formula that is written out."""
    if found := activation_called(node):
        return found
    nodes = [node]
    steps: tuple[str | None, ...] = (_step(node, x, x),)
    while steps not in FORMULAS:
        if not any(it[: len(steps)] == steps for it in FORMULAS) or not (user := search.only_user(nodes[-1])):
            return None
        nodes, steps = [*nodes, user], (*steps, _step(user, nodes[-1], x))
    bounds = next((found.bounds for found in map(activation_called, nodes) if found), RELU6_BOUNDS)
    return Activation(FORMULAS[steps], nodes, bounds)
