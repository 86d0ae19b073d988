"""Division by a tensor that needs a gradient, for which PyTorch makes six passes backward."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from tilegrad.layers.compiler.nodes import arguments_of, is_tensor, name_of, value_of
from tilegrad.layers.compiler.search import Search, Target, why_no_kernels
from tilegrad.layers.core import routing
from tilegrad.layers.core.entrance import TOO_SMALL
from tilegrad.layers.core.operator import SMALL_ELEMENTS
from tilegrad.layers.division.functions import divide
from tilegrad.triton_kernels.primitives import FLOATS


def _attempt(target: Target, x: Tensor, y: Tensor) -> Any:
    if reason := why_no_kernels(target, x, y):
        return reason
    return divide(x, y) if max(x.numel(), y.numel()) >= 4 * SMALL_ELEMENTS or routing.is_host_free(x) else TOO_SMALL


def find(node: Node, search: Search) -> None:
    is_division = name_of(node) in ("div", "divide", "true_divide")
    found = arguments_of(node, "input", "other", rounding_mode=None) if is_division else None
    if found and found[2] is None and all(map(is_tensor, found[:2])):
        x, y = map(value_of, found[:2])
        if (
            y.requires_grad
            and value_of(node).requires_grad
            and x.device == y.device
            and {x.dtype, y.dtype} <= set(FLOATS)
        ):
            search.claim("division", [node], partial(_attempt, search.target), *found[:2])
