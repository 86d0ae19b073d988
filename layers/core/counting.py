"""Counts launches and bytes. A launch counts as reading and writing each of its tensors once, whole."""

from collections.abc import Sequence
from typing import Any

import torch

from tilegrad.layers.core.compat import TorchDispatchMode, saved_for_backward
from tilegrad.triton_kernels.assembly.kernel import assemble_kernel
from tilegrad.triton_kernels.launch import Launch

Pass = tuple[str, tuple[Any, Any]]  # a launch's name, with what it reads and what it writes
_OVERWRITING = ("copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_")


def tensor_bytes(values: Any) -> int:
    """The size of the distinct tensors in nested lists and tuples."""
    pending, sizes = [values], {}
    while pending:
        value = pending.pop()
        if isinstance(value, (list, tuple)):
            pending += value
        elif isinstance(value, torch.Tensor):
            sizes[id(value)] = value.numel() * value.itemsize
    return sum(sizes.values())


def touched_bytes(launch: Launch, tensors: tuple[Any, ...]) -> int:
    """Each argument counts once and whole, except that a copy reads no more from a source than it writes."""
    if launch.kernel is not assemble_kernel:
        return sum(map(tensor_bytes, tensors))
    outs, sources = tensors
    return tensor_bytes(outs) + min(tensor_bytes(sources), tensor_bytes(outs) * max(map(len, sources)))


def saved_bytes(outputs: Sequence[torch.Tensor]) -> int:
    """The memory that the graph behind some tensors holds for its backward pass."""
    storages = [tensor.untyped_storage() for tensor in saved_for_backward(outputs)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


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
    """Lists the name and the bytes of each pass of the ATen calls inside the block that compute something."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__ and "_unsafe_view" not in func.__name__:
            passes = _passes(func, args, results)
            self.calls += [(name, tensor_bytes(reads) + tensor_bytes(writes)) for name, (reads, writes) in passes]
        return results

    @property
    def launches(self) -> int:
        return sum(moved > 0 for _, moved in self.calls)

    @property
    def bytes(self) -> int:
        return sum(moved for _, moved in self.calls)
