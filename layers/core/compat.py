"""Every use of a private PyTorch name, but for those of its compilers."""

import functools
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import _C
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "suggest_memory_format", "tree_leaves", "tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])

is_any_autocast_enabled = _C._is_any_autocast_enabled
is_cudnn_enabled = _C._get_cudnn_enabled
fp32_precision = _C._get_fp32_precision_getter
any_requires_grad = _C._any_requires_grad  # type: ignore[attr-defined]
below_autograd = _C._AutoDispatchBelowAutograd
is_jit_tracing = _C._is_tracing
has_global_hooks = torch.nn.modules.module._has_any_global_hook
dispatch_mode_count = _C._len_torch_dispatch_stack

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_wrapped = _C._dispatch_isTensorSubclassLike  # batched, functional, meta or sparse; any tensor under a dispatch mode
_is_functorch_active = _C._are_functorch_transforms_active


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _is_functorch_active() or forward_level() >= 0


def forward_level() -> int:
    return forward_ad._current_level


def is_exporting() -> bool:
    """Not `torch.compiler.is_exporting()`: in torch 2.11 Dynamo takes that as true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_recording() -> bool:
    """Whether a trace or an export is keeping this call, to be run on other sizes with no guard."""
    return torch.jit.is_tracing() or is_exporting()


def is_plain_type(value: Any) -> bool:
    return type(value) in PLAIN_TYPES


def has_plain_types(operands: tuple[Any, ...]) -> bool:
    for operand in operands:  # noqa: SIM110
        if type(operand) not in PLAIN_TYPES and isinstance(operand, torch.Tensor):
            return False
    return True


def are_plain(operands: tuple[Any, ...]) -> bool:
    """Whether pointer, shape and strides tell the whole truth about every tensor, and nothing records the call."""
    for operand in operands:
        if type(operand) in PLAIN_TYPES:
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


def guard_of(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells whether others have these tensors' types, layouts, devices, need for gradients and dispatch keys.

    The keys include the thread's own, so it also sees modes, transforms, tracing and whether autocast is on.
    """
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_only_observed(operands: tuple[Any, ...]) -> bool:
    """Ordinary tensors under a dispatch mode, such as a FLOP counter, which must see ATen calls."""
    return dispatch_mode_count() > 0 and has_plain_types(operands) and not (is_transforming() or is_recording())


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


def tensors_in(values: Any) -> list[torch.Tensor]:
    """In nested lists, tuples and dicts."""
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def nodes_behind(outputs: Sequence[torch.Tensor]) -> set[Any]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen - {None}


def saved_for_backward(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What the graph behind some tensors holds. A hook would change what is fused; unpacking reruns a checkpoint."""
    saved = [
        getattr(node, name) for node in nodes_behind(outputs) for name in dir(node) if name.startswith("_raw_saved")
    ]
    return [it.data for it in tree_leaves(saved) if isinstance(getattr(it, "data", None), torch.Tensor)]


def is_in_disabled_autocast() -> bool:
    """`torch.autocast("cuda")` switches itself off on a machine with no GPU, and leaves only its dtype."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and not is_any_autocast_enabled()


def is_compiled(model: torch.nn.Module) -> bool:
    return any(layer._compiled_call_impl or uncompiled(layer) is not layer for layer in model.modules())


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def has_saved_tensor_hooks() -> bool:
    """True under activation checkpointing, both in the first pass and in the rerun."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_called_plainly(layer: torch.nn.Module) -> bool:
    """Whether calling a layer runs the `forward` of its class and nothing else, except for `Onlooker`s."""
    if "forward" in vars(layer) or layer._compiled_call_impl or layer._backward_hooks or layer._backward_pre_hooks:
        return False
    if layer._forward_hooks or layer._forward_pre_hooks:
        hooks = *layer._forward_hooks.values(), *layer._forward_pre_hooks.values()
        return all(isinstance(hook, Onlooker) for hook in hooks)
    return True


class Onlooker(functools.partial):  # type: ignore[type-arg]
    """A hook that need not be called when its layer is fused."""


def tensors_of(layer: torch.nn.Module, names: tuple[str, ...]) -> list[Any]:
    """`getattr` for each name, in a quarter of the time that `Module.__getattr__` takes."""
    known = {**layer._buffers, **layer._parameters}
    return [known[name] if name in known else getattr(layer, name) for name in names]


def explicit_padding(layer: torch.nn.Conv1d | torch.nn.Conv2d) -> list[int]:
    """A convolution's padding as `F.pad` takes it."""
    return layer._reversed_padding_repeated_twice


def repeatable_compiled_backward() -> Any:
    """A context in which a compiled backward pass keeps its saved tensors, so that it can be run again."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)  # type: ignore[attr-defined]


def engine_wants_all() -> bool:
    """True in a plain `backward()`, which names no inputs."""
    return torch.autograd._is_checkpoint_valid()


def open_checkpoints() -> list[tuple[Any, str]]:
    """For each checkpoint that this thread is inside: an object, and its attribute that holds the function to rerun."""
    is_in_a_function = not _C._is_fwd_grad_enabled()
    if not is_in_a_function and not has_saved_tensor_hooks():
        return []
    from torch.utils import checkpoint

    found = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is checkpoint.CheckpointFunction.forward.__code__:
            found.append((frame.f_locals["ctx"], "run_function"))
        elif frame.f_globals is vars(checkpoint) and (steps := getattr(frame.f_locals.get("gen"), "gi_frame", None)):
            found.append((steps.f_locals["new_frame"], "recompute_fn"))
    return found


def constant_under_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_convolution_channels_last(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype, *settings: Any) -> bool:
    """The format of PyTorch's own result, for the settings of `torch.convolution`. It depends on the backend."""
    with torch.no_grad():
        x, weight = (it if it.dtype == dtype else torch.empty_like(it, dtype=dtype) for it in (x, weight))
    backend = _C._select_conv_backend(x, weight, None, *settings)
    return _C._conv_determine_backend_memory_format(x, weight, backend) == torch.channels_last


def once_dynamo_is_imported(action: Callable[[], object]) -> None:
    """Importing it takes a second, and programs that never compile should not pay that."""

    def find_spec(name: str, *_: Any) -> Any:
        if name != "torch._dynamo":
            return None
        sys.meta_path.remove(finder)
        spec: Any = importlib.util.find_spec(name)
        loader = spec.loader

        def execute(module: Any) -> None:
            module.__loader__ = spec.loader = loader
            loader.exec_module(module)
            action()

        spec.loader = SimpleNamespace(create_module=loader.create_module, exec_module=execute)
        return spec

    finder: Any = SimpleNamespace(find_spec=find_spec)
    if "torch._dynamo" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
