"""Binds an operation to PyTorch. One gate, used in backward too, picks among three routes.

1. Plain eager tensors: an `autograd.Function` around the kernel, or around ATen where that is chosen.
2. `torch.compile`, where the kernel beats Inductor's code: a registered operator.
3. All else (`torch.func`, forward AD, export, subclasses): the PyTorch formula, which PyTorch can transform.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.cards import host
from tilegrad.triton_kernels.launch import Needs, Planner
from tilegrad.triton_kernels.layout import Layout, layout_of, same_addresses

Results = tuple[Any, ...]  # tensors, with None for those not needed

ONE: Needs = (True,)
CHEAP_ELEMENTS = 2**20
_WITHOUT_KERNELS = Route("torch")
_library = torch.library.Library("tilegrad", "DEF")


class Operator:
    """An operation on `operands`, which are tensors, numbers or None. Hashable `attrs` hold all other arguments."""

    planner: Planner

    def __init__(self) -> None:
        def forward(ctx: Any, call: tuple[Route, Any, Needs], *operands: Any) -> Results:
            route, attrs, needs = call
            ctx.route, ctx.attrs = route, attrs
            ctx.set_materialize_grads(False)
            self.save(ctx, *operands)
            return self.run(route, attrs, needs, operands)

        def backward(ctx: Any, *grads: torch.Tensor | None) -> Results:
            for grad in grads:
                if grad is not None:
                    return None, *self.backward(ctx, *grads)
            return (None,) * len(ctx.needs_input_grad)

        body = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.apply = compat.direct_apply(type(type(self).__name__, (torch.autograd.Function,), body))

    def formula(self, attrs: Any, needs: Needs, *operands: Any) -> Results:
        """The operation in PyTorch operators that every transform supports."""
        raise NotImplementedError

    def with_torch(self, attrs: Any, needs: Needs, *operands: Any) -> Results:
        """What stands in for the kernel on route 1. It is never differentiated, so it may work in place."""
        return self.formula(attrs, needs, *operands)

    def save(self, ctx: Any, *operands: Any) -> None:
        """Saves what `backward` needs: the same on every backend, since checkpointing may rerun under another."""

    def backward(self, ctx: Any, *grads: Any) -> Sequence[torch.Tensor | None]:
        """A gradient for each operand, made of bound operators so that it can be differentiated again."""
        raise NotImplementedError

    def compiled(self, route: Route, attrs: Any, needs: Needs, operands: tuple[Any, ...]) -> Results:
        """What Dynamo traces. Inductor fuses a memory-bound formula with its neighbours."""
        return self.formula(attrs, needs, *operands)

    def run(self, route: Route, attrs: Any, needs: Needs, operands: tuple[Any, ...]) -> Results:
        plan = routing.select(self.planner, self.with_torch, route.backend, attrs, needs, operands)
        if plan is not None:
            return plan.run(operands)
        return tuple(map(compat.unshared, self.with_torch(attrs, needs, *operands)))

    def __call__(self, route: Route, attrs: Any, needs: Needs, *operands: Any) -> Results:
        if is_dynamo_compiling() or route.registered:  # This comes first: Dynamo cannot trace the checks below.
            return self.compiled(route, attrs, needs, operands)
        if not compat.are_plain(operands) and not _is_only_counted(operands):
            if not _is_only_observed(operands):
                return self.formula(attrs, needs, *operands)
            route = _WITHOUT_KERNELS
        if torch.is_grad_enabled() and compat.any_requires_grad(*operands):
            return self.apply((route, attrs, needs), *operands)
        return self.run(route, attrs, needs, operands)


def _is_only_counted(operands: tuple[Any, ...]) -> bool:
    """Meta tensors, or any under a counter, while a stand-in takes the launches and reads no values."""
    return host.stand_in is not None and host.stand_in.as_gpu and compat.has_plain_types(operands)


def _is_only_observed(operands: tuple[Any, ...]) -> bool:
    """Ordinary tensors under a dispatch mode, such as a FLOP counter, which must see ATen calls.

    They keep to route 1, so that a checkpoint's rerun saves the same tensors whether or not the mode is still active.
    """
    is_traced = compat.is_transforming() or compat.is_jit_tracing()
    return compat.dispatch_mode_count() > 0 and compat.has_plain_types(operands) and not is_traced


def wanted(ctx: Any) -> Needs:
    """Which operands need a gradient. `needs_input_grad` says yes even to those that `autograd.grad` leaves out."""
    needs = ctx.needs_input_grad[1:]
    if is_dynamo_compiling() or needs.count(True) < 2:
        return needs
    nodes = iter([node for node, _ in ctx.next_functions if node is not None])
    return tuple([need and compat.engine_wants(next(nodes)) for need in needs])


def worth_computing(ctx: Any, grad: torch.Tensor) -> Needs:
    """`wanted`, for a memory-bound gradient. If that is small, "auto" computes a spare one sooner than it could ask."""
    if (
        ctx.route.backend == "auto"
        and not ctx.route.registered
        and routing.on_gpu(grad)
        and grad.numel() < CHEAP_ELEMENTS
    ):
        return ctx.needs_input_grad[1:]
    return wanted(ctx)


def as_layout(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """`tensor` with exactly these strides and this dtype; copied only if its elements lie elsewhere."""
    if tensor.dtype == layout.dtype:
        strides = tensor.stride()
        if strides == layout.strides:
            return tensor
        if same_addresses(layout, strides):
            return tensor.as_strided(layout.shape, layout.strides).detach()
    return allocate(layout, tensor).copy_(tensor)


def allocate(layout: Layout, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype)


class RegisteredOperator(Operator):
    """An operator that `torch.compile` can keep as `torch.ops.tilegrad.<name>`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        schema = f"{name}(Tensor?[] operands, SymInt[] attrs, bool[] needs, str backend) -> Tensor[]"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        self.op = getattr(torch.ops.tilegrad, name).default
        # Not `register_autograd`: it silently drops forward-mode tangents.
        _library.impl(name, self._op_with_autograd, "Autograd")
        _library.impl(name, self._op_as_formula, "FuncTorchBatchedDecomposition")
        _library.impl(name, self._op_on_device, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._op_on_fakes, lib=_library)

    def pack(self, attrs: Any) -> list[int]:
        return list(attrs)

    def unpack(self, numbers: Sequence[int]) -> Any:
        raise NotImplementedError

    def layouts(self, attrs: Any, operands: Sequence[Any]) -> Sequence[Layout]:
        """Those of all results, from those of the operands. The planner allocates by the same function."""
        raise NotImplementedError

    def beats_inductor(self, backend: str, attrs: Any, operands: tuple[Any, ...]) -> bool:
        raise NotImplementedError

    def compiled(self, route: Route, attrs: Any, needs: Needs, operands: tuple[Any, ...]) -> Results:
        if not route.registered and not self._should_keep(route.backend, attrs, operands):
            return self.formula(attrs, needs, *operands)
        return spread(self.op(list(operands), self.pack(attrs), list(needs), route.backend), needs)

    def _should_keep(self, backend: str, attrs: Any, operands: tuple[Any, ...]) -> bool:
        if backend == "torch" or compat.is_exporting() or not compat.has_plain_types(operands):
            return False
        tensor = present(operands)[0]
        has_kernels = routing.can_force_kernels(tensor) if backend == "triton" else routing.on_gpu(tensor)
        return has_kernels and self.beats_inductor(backend, attrs, operands)

    def run(self, route: Route, attrs: Any, needs: Needs, operands: tuple[Any, ...]) -> Results:
        if route.registered:
            with compat.below_autograd():
                return self.compiled(route, attrs, needs, operands)
        return self.run_eagerly(route, attrs, needs, operands)

    def run_eagerly(self, route: Route, attrs: Any, needs: Needs, operands: tuple[Any, ...]) -> Results:
        return super().run(route, attrs, needs, operands)

    def _op_as_formula(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str) -> list[Any]:
        return present(self.formula(self.unpack(numbers), tuple(needs), *operands))

    def _op_with_autograd(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str) -> list[Any]:
        if compat.is_transforming():
            return self._op_as_formula(operands, numbers, needs, backend)
        call = Route(backend, registered=True), self.unpack(numbers), tuple(needs)
        if torch.is_grad_enabled() and compat.any_requires_grad(*operands):
            return present(self.apply(call, *operands))
        return present(self.run(*call, tuple(operands)))

    def _op_on_device(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str) -> list[Any]:
        attrs = self.unpack(numbers)
        results = self.run_eagerly(Route(backend), attrs, tuple(needs), tuple(operands))
        pairs = zip(results, self._layouts(attrs, operands), strict=True)
        return [as_layout(result, layout) for result, layout in pairs if result is not None]

    def _op_on_fakes(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str) -> list[Any]:
        pairs = zip(self._layouts(self.unpack(numbers), operands), needs, strict=True)
        return [allocate(layout, present(operands)[0]) for layout, need in pairs if need]

    def _layouts(self, attrs: Any, operands: Sequence[Any]) -> Sequence[Layout]:
        return self.layouts(attrs, [None if operand is None else layout_of(operand) for operand in operands])


def present(results: Sequence[Any]) -> list[Any]:
    return [result for result in results if result is not None]


def spread(results: Sequence[Any], needs: Needs) -> Results:
    """The reverse of `present`: one result for each need, and None for the others."""
    remaining = iter(results)
    return tuple([next(remaining) if need else None for need in needs])
