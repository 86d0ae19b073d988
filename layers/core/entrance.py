"""The way in for a function or a converted layer. A warm call is one look-up, the allocations and the launches."""

import functools
import marshal
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.decision import NOT_FASTER, Memo, Results, notify, observers
from tilegrad.layers.core.operator import Operator, plain_signature
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import HostCost, Savings
from tilegrad.triton_kernels.launch import Needs, Signature, device_of


class Way(NamedTuple):
    """What a call comes to, once its arguments are checked."""

    operator: Operator
    attrs: Any
    needs: Needs
    adapt: Callable[..., tuple[Any, ...]] | None = None  # makes the operator's operands from the call's
    is_lasting: bool = True  # false if it rests on more than the settings, the signature and the context

    def go(self, route: Route, *operands: Any) -> Results:
        return self.operator(route, self.attrs, self.needs, *(self.adapt(*operands) if self.adapt else operands))

    def bind(self, route: Route, signature: Signature) -> tuple[Callable[..., Results], int]:
        """The call for operands of one signature, and its weight in a cache."""
        if self.adapt:
            return functools.partial(self.go, route), int(self.is_lasting)
        decision = self.operator.decision(route, self.attrs, self.needs, signature)
        return functools.partial(self.operator.perform, decision), decision.weight * self.is_lasting


class Entrance:
    """Caches `check(*operands, *settings)`, which raises on a bad argument and otherwise gives the `Way`.

    `context` gives whatever global state `check` reads.
    """

    def __init__(self, check: Callable[..., Way], context: Callable[[], Hashable] | None = None) -> None:
        self.check, self.context, self._known = check, context, Memo()

    def _key(self, route: Route, settings: tuple[Any, ...], signature: Signature) -> Hashable:
        """As bytes, settings may be lists, and 2 differs from 2.0 and 1 from True. None if one is a tensor."""
        try:
            return route, marshal.dumps(settings, 2), signature, self.context and self.context()
        except ValueError:
            return None

    def __call__(self, settings: tuple[Any, ...], *operands: Any) -> Results:
        if is_dynamo_compiling():
            return self.check(*operands, *settings).go(routing.state.route, *operands)
        route, signature = routing.current(), plain_signature(operands)
        if signature is None:
            return self.check(*operands, *settings).go(route, *operands)
        key = self._key(route, settings, signature)
        if (run := self._known.get(key)) is None:
            run, weight = self.check(*operands, *settings).bind(route, signature)
            if key and weight:
                self._known.keep(key, run, weight)
        return run(*operands)


class SteppedAside(NamedTuple):
    """Tells observers that a converted layer has called PyTorch directly."""

    reason: str


class _Terms(NamedTuple):
    run: Callable[..., Results] | None  # None if only PyTorch can take the call
    savings: Savings | None = None  # None if no kernel would run
    reason: str = ""


class Offer(Entrance):
    """A converted layer's entrance. It gives None where the layer is to call PyTorch as if it were untouched.

    So PyTorch itself raises on a bad argument, and takes proxies and subclasses. `weigh(route, attrs, *operands)` gives
    the `Savings`.
    """

    def __init__(
        self,
        check: Callable[..., Way],
        weigh: Callable[..., Savings],
        cost: HostCost,
        context: Callable[[], Hashable] | None = None,
    ) -> None:
        super().__init__(check, context)
        self.weigh, self.cost = weigh, cost

    def way_for(self, settings: tuple[Any, ...], operands: tuple[Any, ...]) -> Way | None:
        try:
            return self.check(*operands, *settings)
        except (ValueError, TypeError):
            return None

    def _terms(self, route: Route, settings: tuple[Any, ...], signature: Signature, operands: Any) -> _Terms:
        if (way := self.way_for(settings, operands)) is None:
            return _Terms(None, reason="this input is not one that tilegrad takes")
        run, _ = way.bind(route, signature)
        if reason := routing.why_torch(route.backend, device_of(signature)):
            return _Terms(run, reason=reason)
        savings = self.weigh(route, way.attrs, *operands)
        if not savings.has_kernels():
            return _Terms(run, reason=NOT_FASTER)
        return _Terms(run, savings, "kernels would save less time than the layer costs")

    def take(self, may_step_aside: bool, settings: tuple[Any, ...], *operands: Any) -> Results | None:
        route, signature = routing.current(), plain_signature(operands)
        if signature is None:
            way = None if may_step_aside or not compat.is_only_observed(operands) else self.way_for(settings, operands)
            return way and way.go(route, *operands)
        key = self._key(route, settings, signature)
        if (terms := self._known.get(key)) is None:
            terms = self._terms(route, settings, signature, operands)
            if key:
                self._known.keep(key, terms, 1)
        run, savings, reason = terms
        if run is not None:
            if not may_step_aside or route.backend == "triton":
                return run(*operands)
            if savings and (savings.exceed(self.cost, operands, torch.is_grad_enabled()) or routing.is_capturing()):
                return run(*operands)
        if observers:
            notify(SteppedAside(reason))
        return None
