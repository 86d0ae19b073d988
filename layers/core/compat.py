"""Every use of a private PyTorch name."""

from typing import Any

import torch
from torch import _C
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

any_requires_grad = _C._any_requires_grad  # type: ignore[attr-defined]
below_autograd = _C._AutoDispatchBelowAutograd
is_jit_tracing = _C._is_tracing
dispatch_mode_count = _C._len_torch_dispatch_stack

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_wrapped = _C._dispatch_isTensorSubclassLike  # batched, functional, meta or sparse; any tensor under a dispatch mode
_is_functorch_active = _C._are_functorch_transforms_active


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _is_functorch_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Not `torch.compiler.is_exporting()`: in torch 2.11 Dynamo takes that as true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def has_plain_types(operands: tuple[Any, ...]) -> bool:
    for operand in operands:  # noqa: SIM110
        if type(operand) not in _PLAIN_TYPES and isinstance(operand, torch.Tensor):
            return False
    return True


def are_plain(operands: tuple[Any, ...]) -> bool:
    """Whether pointer, shape and strides tell the whole truth about every tensor, and nothing records the call."""
    for operand in operands:
        if type(operand) in _PLAIN_TYPES:
            if (
                _is_wrapped(operand)
                or operand.is_neg()
                or operand.is_conj()
                or operand._is_zerotensor()
                or operand.is_nested
            ):
                return False
        elif isinstance(operand, torch.Tensor):
            return False
    return not (is_transforming() or is_jit_tracing())


def unshared(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A view of a temporary, as a tensor in its own right: autograd forbids editing views that a Function returns."""
    return tensor.detach() if tensor is not None and tensor._is_view() else tensor


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python wrapper, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def engine_wants(node: Any) -> bool:
    """Whether the running backward pass will use a gradient that is sent to `node`."""
    try:
        return _C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # raised for a leaf that `autograd.grad` was asked for
        return True


def has_saved_tensor_hooks() -> bool:
    """True under activation checkpointing, both in the first pass and in the rerun."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def explicit_padding(layer: torch.nn.Conv2d) -> list[int]:
    """A convolution's padding as `F.pad` takes it."""
    return layer._reversed_padding_repeated_twice


def repeatable_compiled_backward() -> Any:
    """A context in which a compiled backward pass keeps its saved tensors, so that it can be run again."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)  # type: ignore[attr-defined]


class CallCounter(TorchDispatchMode):
    """Lists the ATen calls inside the block that compute something, each with its arguments and results."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.slice_backward.default:  # It hides a fill and a copy.
            self.calls += [("zeros", results), ("copy_", (args[0], torch.empty_like(args[0])))]
            return results
        if not func.is_view and "empty" not in func.__name__ and "_unsafe_view" not in func.__name__:
            self.calls.append((func.__name__, (args, results)))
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
