"""Slices of one tensor that are joined by `cat`, as in YOLO's Focus and Swin's patch merging."""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilegrad.layers.compiler.nodes import example_of, is_tensor, value_of
from tilegrad.layers.compiler.patterns.shuffles import joined_by
from tilegrad.layers.compiler.search import Search, Target, why_unseen
from tilegrad.layers.slicing.functions import slices
from tilegrad.triton_kernels.layout import dense, format_order


def _is_a_window(node: Node) -> bool:
    if node.target is not operator.getitem or not is_tensor(node.args[0]):
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    bounds = [
        it for part in index for it in ((part.start, part.stop, part.step) if isinstance(part, slice) else (part,))
    ]
    return all(it is None or it is ... or type(value_of(it)) in (int, torch.SymInt) for it in bounds)


def _attempt(target: Target, order: tuple[int, ...], axis: int, x: Tensor, indices: Any) -> Any:
    if reason := why_unseen(target, x):
        return reason
    if not x.numel():
        return "the input is empty"
    out = slices(x, list(indices), cat_dim=axis)
    layout = dense(out.shape, order, out.dtype)
    return out if out.stride() == layout.strides else out.new_empty_strided(*layout[:2]).copy_(out)


def find(node: Node, search: Search) -> None:
    windows, axis = joined_by(node) or ([], 0)
    if len(windows) > 1 and all(map(_is_a_window, windows)) and len({window.args[0] for window in windows}) == 1:
        shape, strides = example_of(value_of(node).shape), example_of(value_of(node).stride())
        if None not in shape and all(value_of(window).dim() == len(shape) for window in windows):
            attempt = partial(_attempt, search.target, format_order(shape, strides), axis)
            search.claim(
                "slices, cat",
                [*dict.fromkeys(windows), node],
                attempt,
                windows[0].args[0],
                [it.args[1] for it in windows],
            )
