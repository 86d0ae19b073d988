"""Dispatch modes that count what a call does, and that spare it the work."""

from typing import Any

import torch

from tilegrad.layers.core.compat import TorchDispatchMode, suggest_memory_format, tree_leaves, tree_map_only

Pass = tuple[str, tuple[Any, Any]]  # a launch's name, with what it reads and what it writes
_OVERWRITING = ("copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_")


def _passes(func: Any, args: Any, results: Any) -> list[Pass]:
    """The launches of an ATen call on a GPU. Most calls are one."""
    name, kind = func.__name__, func.overloadpacket.__name__
    if kind == "slice_backward":
        return [("zeros", ((), results)), ("copy_", (args[0], torch.empty_like(args[0])))]
    if kind in ("native_batch_norm", "cudnn_batch_norm") and args[5]:
        return [(name, (args[0], results[1:3])), (name, (args[3:5], args[3:5])), (name, (args[:3], results[0]))]
    if kind == "cudnn_batch_norm_backward" or (kind == "native_batch_norm_backward" and args[7]):
        return [(name, (args[:2], results[1:])), *([(name, (args[:2], results[0]))] * (results[0] is not None))]
    if kind == "convolution_backward":
        grad, x, weight = args[:3]
        each = zip(((grad, weight), (grad, x), grad), results, args[-1], strict=True)
        return [(name, (reads, result)) for reads, result, is_needed in each if is_needed]
    return [(name, (args[1:] if kind in _OVERWRITING else args, results))]


class CallCounter(TorchDispatchMode):
    """Lists the passes of the ATen calls inside the block that compute something."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Pass] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__ and "_unsafe_view" not in func.__name__:
            self.calls += _passes(func, args, results)
        return results


class Hollow(TorchDispatchMode):
    """Gives CPU results their shapes and strides, and no values. Their memory is never touched, so it costs nothing.

    Meta tensors would have no autocast, and their convolutions would lose channels_last.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        is_cheap = func.is_view or not tensors or torch.Tag.inplace_view in func.tags or "empty" in func.__name__
        if is_cheap or not all(tensor.is_cpu for tensor in tensors) or torch.Tag.data_dependent_output in func.tags:
            return func(*args, **(kwargs or {}))
        metas = {id(tensor): _with_layout_of(tensor, "meta") for tensor in tensors}
        originals = {id(metas[id(tensor)]): tensor for tensor in tensors}
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda it: metas[id(it)], (args, kwargs or {}))
        results = func(*meta_args, **(meta_kwargs | ({"device": "meta"} if "device" in meta_kwargs else {})))
        if func.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.convolution_backward):
            is_last = any(suggest_memory_format(it) == torch.channels_last for it in tensors[:3])
            if is_last:
                results = tree_map_only(torch.Tensor, _in_channels_last, results)
        return tree_map_only(
            torch.Tensor, lambda it: originals[id(it)] if id(it) in originals else _with_layout_of(it, "cpu"), results
        )


def _with_layout_of(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _in_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
