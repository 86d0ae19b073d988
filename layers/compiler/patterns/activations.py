"""The spellings of the activations that a run can take."""

from typing import Any, NamedTuple

from torch.fx import Node

from tilegrad.layers.compiler.nodes import arguments_of, example_of, name_of
from tilegrad.triton_kernels.normalization.activations import ACTIVATIONS

RELU6_BOUNDS = (0, 6)


class Activation(NamedTuple):
    name: str
    bounds: Any = RELU6_BOUNDS  # With dynamic shapes they are inputs, to be checked on each call.


def activation_at(node: Node) -> Activation | None:
    """Not `clamp`: its gradient at the bounds is another."""
    name = name_of(node).removesuffix("_")
    if name == "hardtanh":
        found = arguments_of(node, "input", min_val=-1, max_val=1, inplace=False)
        return Activation("relu6", found[1:3]) if found and example_of(found[1:3]) == RELU6_BOUNDS else None
    if name == "gelu":
        found = arguments_of(node, "input", approximate="none")
        return Activation(name) if found and found[1] == "none" else None
    return Activation(name) if name in ACTIVATIONS and arguments_of(node, "input", inplace=False) else None
