"""Every use of a private name of Dynamo, AOTAutograd or Inductor. Each is imported only once it is at work."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilegrad.layers.core.compat import is_transforming

unnoticed_edits = torch.autograd._unsafe_preserve_version_counter
NAMESPACES = torch, torch.nn.functional, torch._C._nn  # of the functions that Dynamo leaves in a graph


def example_of(number: Any) -> Any:
    """What a symbol is in the call that is being traced, or None if that depends on data. It adds no guard."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    hint: Any = number.node.hint
    return None if hint is None else (int if isinstance(number, torch.SymInt) else float)(hint)


def examples_of(sizes: Sequence[Any]) -> tuple[int, ...]:
    if None in (examples := tuple(map(example_of, sizes))):
        raise LookupError("a size depends on data")
    return examples


def is_always(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def storage_of(tensor: torch.Tensor) -> int:
    """Tensors that have none to show, such as batched and sparse ones, all get the same."""
    try:
        return tensor.untyped_storage()._cdata
    except RuntimeError:
        return 0


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("_") else None
    return [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]


def edits_nothing(name: str) -> bool:
    """Whether ATen has an operator of this name that, by its schemas, writes only to an `out` argument."""
    arguments = [argument for overload in _overloads(name) for argument in overload._schema.arguments]
    written = [it for it in arguments if it.alias_info and it.alias_info.is_write and str(it.type) == "Tensor"]
    return bool(arguments) and all(argument.kwarg_only for argument in written)


@functools.cache
def edits_layout(name: str) -> bool:
    return name.endswith("_") and any(torch.Tag.inplace_view in overload.tags for overload in _overloads(name))


def are_traced_plainly(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether AOTAutograd's stand-ins are those of ordinary tensors."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    is_plain = all(type(it) in (FakeTensor, FunctionalTensor) and it.layout == torch.strided for it in tensors)
    return is_plain and not is_transforming()


def is_checkpoint(target: Any) -> bool:
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    return target is tag_activation_checkpoint


def checkpoint_context_of(body: torch.fx.GraphModule) -> Any:
    return body.meta.get("_checkpoint_context_fn")


def recompile_when_changed(module: str, *path: str) -> None:
    """From a backend, guards the frame that Dynamo is compiling on an attribute of a module."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import tls

    if translator := getattr(tls, "current_tx", None):
        source = functools.reduce(AttrSource, path, translator.import_source(module))
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """As `torch.compile` gives them to Inductor, checked in the same way."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def inductor_setting(name: str, settings: dict[str, Any]) -> Any:
    from torch._inductor import config

    return settings.get(name, functools.reduce(getattr, name.split("."), config))


def compile_with_inductor(module: Any, inputs: Sequence[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    """Settings that were patched round the call would not reach the backward graph, which is compiled later."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=settings)  # type: ignore[return-value]


def forget_cuda_graphs() -> None:
    """Dynamo calls this while it walks a table to which importing the module would add."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


@functools.cache
def lay_first_like_second(op: Any) -> None:
    """Has Inductor give an operator's gradient the order of its input. Left to itself it would choose NCHW."""
    from torch._inductor import ir, lowering

    def constraint(node: Any, operands: Sequence[Any], *others: Any) -> Any:
        grad, x = operands[0], ir.ExternKernel.realize_input(operands[1])
        if ir.is_storage_and_layout(x):
            order = ir.get_stride_order(ir.as_storage_and_layout(x)[1].stride, ir.V.graph.sizevars.shape_env)
            grad = ir.ExternKernel.require_stride_order(grad, order)
        return ([grad, x, *operands[2:]], *others), {}

    lowering.make_fallback(op, constraint, warn=False)
