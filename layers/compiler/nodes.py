"""Reading the nodes of a Dynamo graph, however each call was spelled."""

import inspect
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from tilegrad.layers.core import compiler_compat

_OPERATORS = {"truediv": "div", "itruediv": "div_", "iadd": "add_"}
_signature = cache(inspect.signature)


def value_of(argument: Any) -> Any:
    """A node's fake tensor or symbol; any other argument as it is."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(value_of(argument), torch.Tensor)


def name_of(node: Node) -> str:
    """The name of a method, or of a function of PyTorch's or Python's own. Any other node has none."""
    target = node.target
    if node.op == "call_method":
        return str(target) if is_tensor(node.args[0]) else ""
    if node.op != "call_function":
        return ""
    name = getattr(target, "__name__", "")
    if getattr(operator, name, None) is target:
        return _OPERATORS.get(name, name)
    return name if any(getattr(owner, name, None) is target for owner in compiler_compat.NAMESPACES) else ""


def arguments_of(node: Node, *names: str, **defaults: Any) -> list[Any] | None:
    """A call's arguments in order, with defaults filled in. None if it has any other."""
    known = [*names, *defaults]
    given = dict(zip(known, node.args, strict=False)) | node.kwargs
    if len(node.args) > len(known) or not set(names) <= set(given) <= set(known):
        return None
    return [(defaults | given)[name] for name in known]


def is_in_place(node: Node) -> bool:
    """Whether a call edits and returns its first argument."""
    if (name := name_of(node)).endswith("_") and not name.endswith("__"):
        return True
    if not name or not inspect.isfunction(node.target):
        return False
    return _signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace", False) is not False


def example_of(argument: Any) -> Any:
    """What a number, or each of a sequence, is in the call that is being traced."""
    value = value_of(argument)
    return tuple(map(example_of, value)) if isinstance(value, (list, tuple)) else compiler_compat.example_of(value)


def have_same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """For every input that the graph will be run on."""
    return len(left) == len(right) and all(compiler_compat.is_always(a == b) for a, b in zip(left, right, strict=True))


def reads_only_the_shape(node: Node) -> bool:
    return name_of(node) in ("size", "dim", "numel") or (node.target is getattr and node.args[1:] == ("shape",))


def place_of(node: Node) -> str:
    """The layer whose `forward` made a node, or else the node's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = paths[-1] if paths else node.name
    for noise in ("L['self']", "._modules", "L['", "']"):
        path = path.replace(noise, "")
    return path.replace("['", ".").strip(".") or node.name
