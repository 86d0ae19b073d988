"""The one place where a kernel is chosen over PyTorch. Eager calls, torch.compile and `explain` all get its verdict."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.launch import LimitError, Needs, Plan, Planner, Signature, device_of

Results = tuple[Any, ...]  # tensors, with None for those not needed
Run = Callable[[tuple[Any, ...]], Results]  # from the operands

NOT_FASTER = "no kernel is known to be faster"


class Part(NamedTuple):
    """The verdict on what one planner would compute: a plan, or None for PyTorch, and why."""

    planner: Planner
    with_torch: Callable[..., Results]
    attrs: Any
    needs: Needs
    signature: Signature
    reason: str
    plan: Plan | None = None
    is_forced: bool = False
    operands: tuple[Any, ...] = ()  # for observers

    @property
    def saved_us(self) -> float:
        return max(self.plan.saved_us, 0) if self.plan else 0

    def run(self, operands: tuple[Any, ...]) -> Results:
        if observers:
            notify(self._replace(operands=operands))
        if (plan := self.plan) is not None:
            try:
                return plan.run(operands)
            except Exception as error:  # Triton needs a C compiler, a cache that it can write, and more.
                if self.is_forced or plan.is_loaded() or isinstance(error, (torch.OutOfMemoryError, Warning)):
                    raise
                routing.give_up_on_kernels(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
        return tuple(map(compat.unshared, self.with_torch(self.attrs, self.needs, *operands)))


def judge(
    planner: Planner, with_torch: Callable[..., Results], backend: str, attrs: Any, needs: Needs, signature: Signature
) -> Part:
    question = planner, with_torch, attrs, needs, signature
    if reason := routing.why_torch(backend, device_of(signature)):
        return Part(*question, reason)
    plan = planner.build(attrs, needs, signature)
    if backend == "triton":
        if plan.refusal:
            raise LimitError(plan.refusal)
        return Part(*question, 'the backend is "triton"', plan, is_forced=True)
    if plan.saved_us > 0:
        return Part(*question, "the kernel is expected to be faster", plan)
    return Part(*question, plan.refusal or NOT_FASTER)


class Decision(NamedTuple):
    """How one operator runs on one signature."""

    route: Route
    attrs: Any
    run: Run
    parts: tuple[Part, ...] = ()
    weight: int = 1  # in a cache; 0 if it must not be kept
    is_small: bool = False  # whether a spare gradient costs less than finding out that it is one


observers: list[Callable[[Any], None]] = []


def notify(event: Any) -> None:
    for observer in observers:
        observer(event)


@contextlib.contextmanager
def observe(observer: Callable[[Any], None], kind: type | tuple[type, ...] = Part) -> Iterator[None]:
    """Reports each `Part` that any thread runs inside the block, with its operands; or events of another kind."""

    def filtered(event: Any) -> None:
        if isinstance(event, kind):
            observer(event)

    observers.append(filtered)
    try:
        yield
    finally:
        observers.remove(filtered)
