"""The way in for a function or a converted layer. A warm call is one look-up, the allocations and the launches."""

import marshal
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.caches import WarmCalls
from tilegrad.layers.core.decision import NOT_FASTER, Results, Run, notify, observers
from tilegrad.layers.core.operator import Operator, plain_signature
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import HostCost, Savings
from tilegrad.triton_kernels.launch import Needs, Signature, device_of, on_clear

TOO_SMALL = "kernels would save less time than the call costs"


class Way(NamedTuple):
    """What a call comes to, once its arguments are checked."""

    operator: Operator
    attrs: Any
    needs: Needs
    adapt: Callable[..., tuple[Any, ...]] | None = None  # makes the operator's operands from the call's
    is_lasting: bool = True  # false if it rests on more than the settings, the signature and the context

    def go(self, route: Route, *operands: Any) -> Results:
        return self.operator(route, self.attrs, self.needs, *(self.adapt(*operands) if self.adapt else operands))

    def bind(self, route: Route, signature: Signature, operands: tuple[Any, ...]) -> tuple[Run, int]:
        """The call for operands like these, and its weight in a cache."""
        if self.adapt:
            return lambda operands: self.go(route, *operands), int(self.is_lasting)
        decision = self.operator.decision(route, self.attrs, self.needs, signature)
        return self.operator.bound(decision, operands), decision.weight * self.is_lasting


class Entrance:
    """Caches `check(*operands, *settings)`, which raises on a bad argument and otherwise gives the `Way`.

    `context` gives whatever global state `check` reads.
    """

    def __init__(self, check: Callable[..., Way], context: Callable[[], Hashable] | None = None) -> None:
        self.check, self.context, self._warm = check, context, WarmCalls()

    def _find(self, route: Route, settings: tuple[Any, ...], operands: tuple[Any, ...]) -> tuple[Hashable, Any]:
        """As bytes, settings may be lists, and 2 differs from 2.0 and 1 from True. A tensor among them has no key."""
        try:
            return self._warm.find((route, marshal.dumps(settings, 2), self.context and self.context()), operands)
        except ValueError:
            return None, None

    def __call__(self, settings: tuple[Any, ...], *operands: Any) -> Results:
        if is_dynamo_compiling():
            return self.check(*operands, *settings).go(routing.state.route, *operands)
        key, run = self._find(route := routing.current(), settings, operands)
        if run is None:
            way = self.check(*operands, *settings)
            if (signature := plain_signature(operands)) is None:
                return way.go(route, *operands)
            run, weight = way.bind(route, signature, operands)
            self._warm.remember(key, operands, run, weight)
        return run(operands)


class SteppedAside(NamedTuple):
    """Tells observers that a converted layer has called PyTorch directly."""

    reason: str


class _Terms(NamedTuple):
    run: Run | None  # None if only PyTorch can take the call
    pays: bool = False  # whether its kernels save more than the call costs the host
    has_kernels: bool = False
    reason: str = ""  # for stepping aside


class Reminder:
    """The last call on which a layer stepped aside. It notes less than a look-up does, since that is always right."""

    epoch = 0  # of the tuning tables
    mark: Any = None


on_clear(lambda: setattr(Reminder, "epoch", Reminder.epoch + 1))


class Offer(Entrance):
    """A converted layer's entrance. It gives None where the layer is to call PyTorch as if it were untouched.

    So PyTorch itself raises on a bad argument, and takes proxies and subclasses. `weigh(route, attrs, *operands)` gives
    the `Savings`. The cost may be a function of the attrs.
    """

    def __init__(
        self,
        check: Callable[..., Way],
        weigh: Callable[..., Savings],
        cost: HostCost | Callable[[Any], HostCost],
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
        run, _ = way.bind(route, signature, operands)
        if route.backend == "triton":
            return _Terms(run, pays=True)
        if reason := routing.why_torch(route.backend, device_of(signature)):
            return _Terms(run, reason=reason)
        savings = self.weigh(route, way.attrs, *operands)
        reason = TOO_SMALL if savings.has_kernels() else NOT_FASTER
        cost = self.cost(way.attrs) if callable(self.cost) else self.cost
        return _Terms(run, savings.exceed(cost, operands, torch.is_grad_enabled()), savings.has_kernels(), reason)

    def take(self, may_step_aside: bool, settings: tuple[Any, ...], *operands: Any) -> Results | None:
        key, terms = self._find(route := routing.current(), settings, operands)
        if terms is None:
            if (signature := plain_signature(operands)) is None:
                is_taken = not may_step_aside and compat.is_only_observed(operands)
                if is_taken and (way := self.way_for(settings, operands)):
                    return way.go(route, *operands)
                terms = _Terms(None, reason="a mode, a transform or a subclass is watching")
            else:
                self._warm.remember(key, operands, terms := self._terms(route, settings, signature, operands), 1)
        run, pays, has_kernels, reason = terms
        if run and (pays or not may_step_aside or (has_kernels and routing.is_capturing())):
            return run(operands)
        if observers:
            notify(SteppedAside(reason))
        return None

    def take_with(
        self, reminder: Reminder, may_step_aside: bool, settings: tuple[Any, ...], *operands: Any
    ) -> Results | None:
        """`take` for two or more operands. On a call like the last, it steps aside again with no look-up."""
        x, other = operands[:2]
        context = may_step_aside, torch.is_grad_enabled(), compat.is_any_autocast_enabled(), routing.current()
        try:
            mark = (
                x.shape,
                x.stride(),
                x.dtype,
                x.is_cuda,
                x.requires_grad,
                other.requires_grad,
                context,
                Reminder.epoch,
            )
        except (RuntimeError, AttributeError):  # sparse, nested, or no tensor
            return None
        if mark == reminder.mark and not observers and not routing.is_host_free(x):
            return None
        results = self.take(may_step_aside, settings, *operands)
        if results is None and may_step_aside and compat.are_plain(operands):
            reminder.mark = mark
        return results
