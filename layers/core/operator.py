"""Binds an operation to PyTorch. One gate, used in backward too, picks among three routes.

1. Plain eager tensors: an `autograd.Function` around the kernel, or around ATen where that is chosen.
2. `torch.compile`, where the kernel beats Inductor's code: a registered operator.
3. All else (`torch.func`, forward AD, export, subclasses): the PyTorch formula, which PyTorch can transform.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.caches import Memo, WarmCalls
from tilegrad.layers.core.decision import Decision, Part, Results, Run, judge
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.cards import host
from tilegrad.triton_kernels.launch import Needs, Planner, Signature, device_of, signature_for, signature_of
from tilegrad.triton_kernels.layout import Layout, same_addresses

THE_RESULT: Needs = (True,)  # of an operator that has only one
SMALL_ELEMENTS = 2**20
_WITHOUT_KERNELS = Route("torch")


def every(results: int) -> Needs:
    return (True,) * results


def plain_signature(operands: tuple[Any, ...]) -> Signature | None:
    """None unless a kernel could take the operands. A stand-in that only counts launches takes meta tensors too."""
    if compat.are_plain(operands) or (host.stand_in and host.stand_in.launch and compat.has_plain_types(operands)):
        return signature_of(operands)
    return None


class Operator:
    """An operation on `operands`, which are tensors, numbers or None. Hashable `attrs` hold all other arguments.

    `needs` says which results to compute. Subclasses name their operands, so the methods that they define are typed
    loosely here:

    - `formula(attrs, needs, *operands)`: the operation in PyTorch operators that every transform supports.
    - `backward(ctx, *grads)`: a gradient for each operand, made of operators so that it can be differentiated again.
    """

    planner: Planner
    formula: Callable[..., Results]
    backward: Callable[..., Sequence[torch.Tensor | None]]
    not_differentiable: tuple[int, ...] = ()  # results
    context: Callable[[], Hashable] | None = None  # gives whatever global state `decide` reads

    def __init__(self) -> None:
        def forward(ctx: Any, decision: Decision, *operands: Any) -> Results:
            ctx.route, ctx.attrs, ctx.is_small = decision.route, decision.attrs, decision.is_small
            ctx.set_materialize_grads(False)
            results = decision.run(operands)
            self.save(ctx, operands, results)
            if self.not_differentiable:
                ctx.mark_non_differentiable(*present([results[index] for index in self.not_differentiable]))
            return results

        def backward(ctx: Any, *grads: torch.Tensor | None) -> Results:
            for grad in grads:
                if grad is not None:
                    return None, *self.backward(ctx, *grads)
            return (None,) * len(ctx.needs_input_grad)

        body = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.apply = compat.direct_apply(type(type(self).__name__, (torch.autograd.Function,), body))
        self.registered: Callable[..., Results] | None = None  # A `RegisteredOperator` sets it.
        self._decisions, self._warm = Memo(), WarmCalls()

    def with_torch(self, *arguments: Any, **_: Any) -> Results:
        """What stands in for the kernel on route 1. It is never differentiated, so it may work in place."""
        return self.formula(*arguments)

    def save(self, ctx: Any, operands: tuple[Any, ...], results: Results) -> None:
        """Saves what `backward` needs: the same on every backend, since checkpointing may rerun under another."""

    def decide(self, route: Route, attrs: Any, needs: Needs, signature: Signature) -> Decision:
        part = judge(self.planner, self.with_torch, route.backend, attrs, needs, signature)
        return Decision(route, attrs, part.run, (part,))

    def decide_on_copies(
        self, route: Route, attrs: Any, needs: Needs, signature: Signature, copies: dict[int, Layout]
    ) -> Decision:
        """For kernels that need the operands in some slots copied to other layouts first."""
        signature, after_copies = copying(signature, copies)
        decision = Operator.decide(self, route, attrs, needs, signature)
        return decision._replace(run=after_copies(decision.run)) if decision.parts[0].plan else decision

    def declined(self, route: Route, attrs: Any, needs: Needs, signature: Signature, reason: str) -> Decision:
        """For a call that no plan is made for."""
        part = Part(self.planner, self.with_torch, attrs, needs, signature, reason)
        return Decision(route, attrs, part.run, (part,))

    def decision(self, route: Route, attrs: Any, needs: Needs, signature: Signature) -> Decision:
        """`decide`, cached."""
        key = route, attrs, needs, signature, self.context and self.context()
        if (decision := self._decisions.get(key)) is None:
            decision = self.decide(route, attrs, needs, signature)
            if route.backend == "auto" and routing.on_gpu(device_of(signature)):
                elements = max(math.prod(entry[0]) for entry in signature if isinstance(entry, tuple))
                decision = decision._replace(is_small=elements < SMALL_ELEMENTS)
            if decision.weight:
                self._decisions.keep(key, decision, decision.weight)
        return decision

    def bound(self, decision: Decision, operands: tuple[Any, ...]) -> Run:
        """What performs the decision on operands that need gradients as these do."""
        if compat.any_requires_grad(*operands) and torch.is_grad_enabled():
            return lambda operands: self.apply(decision, *operands)
        return decision.run

    def __call__(self, route: Route, attrs: Any, needs: Needs, *operands: Any) -> Results:
        if is_dynamo_compiling() or route.registered:  # This comes first: Dynamo cannot trace the checks below.
            if self.registered is None:  # Inductor fuses a memory-bound formula with its neighbours.
                return self.formula(attrs, needs, *operands)
            return self.registered(route, attrs, needs, operands)
        if not compat.has_plain_types(operands):  # Their sizes may be symbols, and so may the attrs.
            return self.formula(attrs, needs, *operands)
        key, run = self._warm.find((route, attrs, needs, self.context and self.context()), operands)
        if run is not None:
            return run(operands)
        if (signature := plain_signature(operands)) is not None:
            decision = self.decision(route, attrs, needs, signature)
            self._warm.remember(key, operands, run := self.bound(decision, operands), decision.weight)
            return run(operands)
        if compat.is_only_observed(operands):
            # They keep to route 1, so that a checkpoint's rerun saves the same whether or not the mode is still active.
            decision = self.declined(_WITHOUT_KERNELS, attrs, needs, (), "a dispatch mode is active")
            return self.bound(decision, operands)(operands)
        return self.formula(attrs, needs, *operands)


def wanted(ctx: Any, costly: int | None = None) -> Needs:
    """Which operands need a gradient. `needs_input_grad` says yes even to those that `autograd.grad` leaves out.

    Asking about a leaf that is wanted costs a C++ exception, so for small tensors "auto" sooner computes a spare one.
    So it does for all but the first few operands, if only those are `costly`.
    """
    needs = ctx.needs_input_grad[1:]
    if is_dynamo_compiling() or needs.count(True) < 2 or compat.engine_wants_all():
        return needs
    if ctx.is_small and not torch.is_grad_enabled():
        return needs
    nodes = iter([node for node, _ in ctx.next_functions if node is not None])
    asked = needs[:costly]
    return (*[need and compat.engine_wants(next(nodes)) for need in asked], *needs[len(asked) :])


def as_layout(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """`tensor` with exactly these strides and this dtype; copied only if its elements lie elsewhere."""
    if tensor.dtype == layout.dtype:
        strides = tensor.stride()
        if strides == layout.strides:
            return tensor
        if same_addresses(layout, strides):
            return tensor.as_strided(layout.shape, layout.strides).detach()
    return allocate(layout, tensor).copy_(tensor)


def copying(signature: Signature, copies: dict[int, Layout]) -> tuple[Signature, Callable[[Run], Run]]:
    """The signature after the operands in some slots are copied to these layouts, and what puts that before a run."""
    entries = dict(zip(copies, signature_for(list(copies.values()), device_of(signature)), strict=True))

    def copy(slot: int, operand: Any) -> Any:
        return allocate(copies[slot], operand).copy_(operand) if slot in copies else operand

    def after_copies(run: Run) -> Run:
        return (lambda operands: run(tuple([copy(*pair) for pair in enumerate(operands)]))) if copies else run

    return tuple(entries.get(slot, entry) for slot, entry in enumerate(signature)), after_copies


def allocate(layout: Layout, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty_strided(layout.shape, layout.strides, dtype=layout.dtype)


def present(results: Sequence[Any]) -> list[Any]:
    return [result for result in results if result is not None]


def spread(results: Sequence[Any], needs: Needs) -> Results:
    """The reverse of `present`: one result for each need, and None for the others."""
    remaining = iter(results)
    return tuple([next(remaining) if need else None for need in needs])
