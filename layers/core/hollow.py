"""Runs a model for its shapes and strides alone."""

import weakref
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core.compat import TorchDispatchMode, suggest_memory_format, tensors_in, tree_map_only
from tilegrad.triton_kernels.layout import span_of

ZEROED_ELEMENTS = 4096  # A smaller tensor may be read in ways that no mode sees, such as `tolist`.
_READING = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
_CONVOLUTIONS = torch.ops.aten.convolution, torch.ops.aten.convolution_backward


class Hollow(TorchDispatchMode):
    """A *hollow* tensor is a CPU tensor whose memory is never touched, and so is never given pages. It reads as zeros.

    Whatever is computed from one, or made empty, is hollow. All else is computed, so that masks and caches stay right.
    Meta tensors would have no autocast, and their convolutions would lose channels_last.
    """

    def __init__(self) -> None:
        super().__init__()
        self.was_read = False  # whether a value has been taken from a hollow tensor
        self._storages = weakref.WeakSet[torch.UntypedStorage]()

    def like(self, tensor: Tensor) -> Tensor:
        return self._marked(_with_layout_of(tensor, "cpu"))

    def _marked(self, tensor: Tensor) -> Tensor:
        self._storages.add(storage := tensor.untyped_storage())
        if storage.nbytes() <= ZEROED_ELEMENTS * tensor.itemsize:
            _zero(tensor)
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        hollow = [it for it in tensors if it.layout == torch.strided and it.untyped_storage() in self._storages]
        if not hollow and not func.__name__.startswith(("empty", "new_empty")):
            return func(*args, **kwargs)
        try:
            return self._on_metas(func, args, kwargs, tensors)
        except (NotImplementedError, RuntimeError) as error:
            if not isinstance(error, NotImplementedError) and not any(tag in func.tags for tag in _READING):
                raise
        self.was_read = self.was_read or any(tag in func.tags for tag in _READING)
        for tensor in hollow:
            _zero(tensor)
        return func(*args, **kwargs)

    def _on_metas(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        metas = {id(tensor): _with_layout_of(tensor, "meta") for tensor in tensors}
        originals = {id(metas[id(tensor)]): tensor for tensor in tensors}
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda it: metas[id(it)], (args, kwargs))
        results = func(*meta_args, **(meta_kwargs | ({"device": "meta"} if "device" in kwargs or not tensors else {})))
        if func.overloadpacket in _CONVOLUTIONS:
            is_last = any(suggest_memory_format(it) == torch.channels_last for it in tensors[:3])
            results = tree_map_only(Tensor, _in_channels_last, results) if is_last else results

        def on_cpu(result: Tensor) -> Tensor:
            if (edited := originals.get(id(result))) is None:
                return self.like(result)
            self._storages.add(edited.untyped_storage())
            return edited

        return tree_map_only(Tensor, on_cpu, results)


def _zero(tensor: Tensor) -> None:
    tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]


def _with_layout_of(tensor: Tensor, device: str) -> Tensor:
    """From a storage, since `torch.empty` fills its memory where algorithms are to be deterministic."""
    shape, strides = tensor.shape, tensor.stride()
    storage = torch.UntypedStorage(span_of(shape, strides) * tensor.itemsize, device=device)
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, 0, shape, strides)


def _in_channels_last(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
