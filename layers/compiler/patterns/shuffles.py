"""The channel shuffle as view, transpose and view, with any `cat` before it and `chunk` after it."""

import operator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from tilegrad.layers.compiler.nodes import arguments_of, example_of, have_same_sizes, is_tensor, name_of, value_of
from tilegrad.layers.compiler.search import NOT_TAKEN, Search, Target, why_no_kernels
from tilegrad.layers.core.entrance import Offer, Way
from tilegrad.layers.shuffle.functions import shuffle_way, weave_way
from tilegrad.layers.shuffle.modules import WEAVE_COST, weigh

_RESHAPES = ("view", "reshape", "unflatten", "flatten")
CATS = ("cat", "concat")


def _way(*arguments: Any) -> Way:
    *tensors, groups, chunks = arguments
    if not all(tensor.numel() for tensor in tensors):
        raise ValueError("PyTorch has its own rules for empty tensors")
    is_weave = len(tensors) > 1
    way = weave_way(*tensors, chunks, "NCHW") if is_weave else shuffle_way(tensors[0], groups, "NCHW", False, False)
    return way._replace(attrs=way.attrs._replace(contiguous=True))


_offer = Offer(_way, weigh, WEAVE_COST)


def _attempt(target: Target, chunks: int | None, groups: int, tensors: Any) -> Any:
    if target.is_inductor:
        return "Inductor fuses a shuffle with its neighbours"
    if reason := why_no_kernels(target, *tensors):
        return reason
    results = _offer.take(True, (groups, chunks or 1), *tensors)
    return NOT_TAKEN if results is None else results if chunks else results[0]


def _swaps_groups(node: Node, rank: int) -> bool:
    axes = node.args[1] if len(node.args) == 2 else node.args[1:]
    if node.kwargs or not isinstance(axes, (list, tuple)) or not all(type(axis) is int for axis in axes):
        return False
    order = [axis % rank for axis in axes]  # type: ignore[operator]
    if name_of(node) == "permute":
        return order == [0, 2, 1, *range(3, rank)]
    return name_of(node) in ("transpose", "swapaxes") and sorted(order) == [1, 2]


def _shuffle_from(split: Node, search: Search) -> list[Node] | None:
    if name_of(split) not in _RESHAPES or not split.args or not is_tensor(split.args[0]):
        return None
    x, parts = value_of(split.args[0]), value_of(split)
    if (
        x.dim() < 3
        or parts.dtype != x.dtype
        or not have_same_sizes(parts.shape[:1] + parts.shape[3:], x.shape[:1] + x.shape[2:])
    ):
        return None
    nodes = [split]
    for fits, is_optional in (
        (lambda node: _swaps_groups(node, parts.dim()), False),
        (lambda node: name_of(node) == "contiguous" and len(node.args) == 1 and not node.kwargs, True),
        (lambda node: name_of(node) in _RESHAPES and _is_whole_again(value_of(node), x), False),
    ):
        user = next((user for user in search.users(nodes[-1]) if user.args[:1] == (nodes[-1],) and fits(user)), None)
        if user is None and not is_optional:
            return None
        nodes += [user] if user else []
    # With one group, or one channel in each, the result is a view of the input.
    return nodes if type(parts.shape[1]) is int and min(example_of(parts.shape[1:3])) > 1 else None


def _is_whole_again(out: Tensor, x: Tensor) -> bool:
    return (
        out.dtype == x.dtype
        and have_same_sizes(out.shape[:1] + out.shape[2:], x.shape[:1] + x.shape[2:])
        and out.is_contiguous()
    )


def joined_by(node: Any) -> tuple[list[Node], int] | None:
    """The tensors of a `cat`, and its axis."""
    found = arguments_of(node, "tensors", dim=0) if isinstance(node, Node) and name_of(node) in CATS else None
    if not found or type(found[1]) is not int or not isinstance(found[0], (list, tuple)):
        return None
    return list(found[0]), found[1] % value_of(node).dim()


def _chunks_of(node: Node | None) -> int | None:
    """Parts of their own have other strides than views have, so only layers that take any may use them."""
    found = arguments_of(node, "input", "chunks", dim=0) if node and name_of(node) == "chunk" else None
    if not node or not found or type(found[1]) is not int or found[2] != 1:
        return None
    parts = value_of(node)
    is_even = len(parts) == found[1] and all(have_same_sizes(part.shape, parts[0].shape) for part in parts)
    users = [user for part in node.users for user in (part.users if part.target is operator.getitem else [part])]
    return found[1] if is_even and all(user.target is F.conv2d or name_of(user) in CATS for user in users) else None


def find(node: Node, search: Search) -> None:
    if not (nodes := _shuffle_from(node, search)):
        return
    tensors, groups, chunks, names = [node.args[0]], value_of(node).shape[1], None, ["shuffle"]
    source: Any = node.args[0]
    if (joined := joined_by(source)) and (len(joined[0]), joined[1]) == (groups, 1):
        if reason := search.obstacle([source, *nodes]):
            search.miss("cat, shuffle", source, reason)
        else:
            tensors, nodes, names = joined[0], [source, *nodes], ["cat", *names]  # type: ignore[assignment]
            chunk = search.only_user(nodes[-1])
            if chunk and _chunks_of(chunk) and not search.obstacle([*nodes, chunk]):
                chunks, nodes, names = _chunks_of(chunk), [*nodes, chunk], [*names, "chunk"]
    search.claim(", ".join(names), nodes, partial(_attempt, search.target, chunks, groups), tensors)
