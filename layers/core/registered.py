"""Lets `torch.compile` keep an operator's kernels, as `torch.ops.tilegrad.<name>`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilegrad.layers.core import compat, compiler_compat, routing
from tilegrad.layers.core.caches import WarmCalls
from tilegrad.layers.core.decision import Decision, Results, Run, notify, observers
from tilegrad.layers.core.operator import Operator, allocate, as_layout, present, spread
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import HostCost, Savings
from tilegrad.triton_kernels import tuning
from tilegrad.triton_kernels.launch import Needs, signature_of
from tilegrad.triton_kernels.layout import Layout, layout_of

COMPILED_COST = HostCost(14, 50)  # of a registered operator, against ATen's

_library = torch.library.Library("tilegrad", "DEF")
_ARGUMENTS = "Tensor?[] operands, SymInt[] attrs, bool[] needs, str backend"


class Schema(NamedTuple):
    """How an operator's arguments cross PyTorch's dispatcher, and what comes back."""

    pack: Callable[[Any], list[int]]
    unpack: Callable[[Sequence[int]], Any]
    layouts: Callable[[Any, Sequence[Any]], Sequence[Layout]]  # of all results, from attrs and those of the operands
    needs_of: Callable[[Sequence[bool]], Needs] = tuple
    # Fits the attrs to the layouts that have come. Then Inductor may choose them, and needs no copies.
    following: Callable[[Any, Sequence[Any]], Any] | None = None
    has_gradient_first: bool = False  # which is to lie like the second operand


class OperatorCall(NamedTuple):
    """Tells observers what a compiled graph has a registered operator do."""

    run: Run
    operands: tuple[Any, ...]


def example_layouts(operands: Sequence[Any]) -> list[Layout | None]:
    """Symbolic sizes count as those of the example, with no guard: any choice made from them is right for any size."""
    examples = compiler_compat.examples_of
    return [None if it is None else Layout(examples(it.shape), examples(it.stride()), it.dtype) for it in operands]


@compat.constant_under_dynamo
def _tables_for(device: str, index: Any) -> str:
    """Stands in the graph, so that Inductor's cache does not outlive a tuning table."""
    return tuning.fingerprint(torch.device(device, index))


class RegisteredOperator:
    """Wraps an operator. Dynamo records `<name>_or_formula`, which becomes one or the other once sizes are known.

    `weigh(route, attrs, layouts, device)` gives the `Savings` over Inductor's code, or None if there can be none. An
    operator that only other operators' backward passes call needs no `weigh`.
    """

    def __init__(
        self, name: str, operator: Operator, schema: Schema, weigh: Callable[..., Savings | None] | None = None
    ) -> None:
        self.operator, self.schema, self.weigh, self._warm = operator, schema, weigh, WarmCalls()
        layout_tag = torch.Tag.flexible_layout if schema.following else torch.Tag.needs_exact_strides
        tags = (torch.Tag.pt2_compliant_tag, layout_tag)[
            : 1 if schema.has_gradient_first else 2
        ]  # A tag would silence its rule.
        _library.define(f"{name}({_ARGUMENTS}) -> Tensor[]", tags=tags)
        _library.define(f"{name}_or_formula({_ARGUMENTS}, str tables) -> Tensor[]", tags=tags[:1])
        self.op, self.either = (getattr(torch.ops.tilegrad, its).default for its in (name, f"{name}_or_formula"))
        # Not `register_autograd`: it silently drops forward-mode tangents.
        _library.impl(self.op, self._with_autograd, "Autograd")
        _library.impl(self.op, self._on_device, "CompositeExplicitAutograd")
        _library.impl(self.either, self._choose, "CompositeImplicitAutograd")
        for op in (self.op, self.either):
            _library.impl(op, self._as_formula, "FuncTorchBatchedDecomposition")
        torch.library.register_fake(self.op, self._on_fakes, lib=_library)
        operator.registered = self.call

    def call(self, route: Route, attrs: Any, needs: Needs, operands: tuple[Any, ...]) -> Results:
        arguments = list(operands), self.schema.pack(attrs), list(needs), route.backend
        if route.registered:
            return spread(self.op(*arguments), needs)
        device = present(operands)[0].device
        if (
            not routing.may_run_kernels(route.backend, device)
            or compat.is_exporting()
            or not compat.has_plain_types(operands)
        ):
            return self.operator.formula(attrs, needs, *operands)
        return spread(self.either(*arguments, _tables_for(device.type, device.index)), needs)

    def pays(self, attrs: Any, operands: Sequence[Any], backend: str, has_cuda_graphs: bool = False) -> bool:
        if self.weigh is None:
            return backend == "triton"
        try:
            attrs, layouts = (
                self.schema.unpack(compiler_compat.examples_of(self.schema.pack(attrs))),
                example_layouts(operands),
            )
        except LookupError:  # a size that depends on data
            return False
        savings = self.weigh(Route(backend), attrs, layouts, present(operands)[0].device)
        cost = HostCost(0, 0) if has_cuda_graphs else COMPILED_COST
        return savings is not None and (backend == "triton" or savings.exceed(cost, operands, torch.is_grad_enabled()))

    def _choose(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str, _: str) -> list[Any]:
        way = self.op if self.pays(self.schema.unpack(numbers), operands, backend) else self._as_formula
        return way(operands, numbers, needs, backend)

    def _as_formula(self, operands: list[Any], numbers: list[int], needs: list[bool], *_: str) -> list[Any]:
        return present(self.operator.formula(self.schema.unpack(numbers), self.schema.needs_of(needs), *operands))

    def _with_autograd(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str) -> list[Any]:
        if compat.is_transforming():
            return self._as_formula(operands, numbers, needs)

        def below_autograd(operands: tuple[Any, ...]) -> Results:
            with compat.below_autograd():
                return spread(self.op(list(operands), numbers, needs, backend), tuple(needs))

        if not (torch.is_grad_enabled() and compat.any_requires_grad(*operands)):
            return present(below_autograd((*operands,)))
        decision = Decision(Route(backend, registered=True), self.schema.unpack(numbers), below_autograd)
        return present(self.operator.apply(decision, *operands))

    def _on_device(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str) -> list[Any]:
        tensors, context = (*operands,), self.operator.context
        key, known = self._warm.find((*numbers, *needs, backend, context and context()), tensors)
        if known is None:
            attrs, layouts = self._settled(numbers, tensors)
            decision = self.operator.decision(Route(backend), attrs, self.schema.needs_of(needs), signature_of(tensors))
            self._warm.remember(key, tensors, known := (decision.run, layouts), decision.weight)
        run, layouts = known
        if observers:
            notify(OperatorCall(run, tensors))
        return [as_layout(it, layout) for it, layout in zip(run(tensors), layouts, strict=True) if it is not None]

    def _on_fakes(self, operands: list[Any], numbers: list[int], needs: list[bool], backend: str) -> list[Any]:
        if self.schema.has_gradient_first:
            compiler_compat.lay_first_like_second(self.op)
        pairs = zip(self._settled(numbers, operands)[1], needs, strict=True)
        return [allocate(layout, present(operands)[0]) for layout, need in pairs if need]

    def _settled(self, numbers: list[int], operands: Sequence[Any]) -> tuple[Any, Sequence[Layout]]:
        """The attrs, and the layouts of all results."""
        attrs, layouts = self.schema.unpack(numbers), [None if it is None else layout_of(it) for it in operands]
        if self.schema.following:
            attrs = self.schema.following(attrs, layouts)
        return attrs, self.schema.layouts(attrs, layouts)
