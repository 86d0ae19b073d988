"""The choice between a kernel and PyTorch, for tensors that a kernel could take."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from tilegrad.triton_kernels import compat
from tilegrad.triton_kernels.cards import host
from tilegrad.triton_kernels.launch import LimitError, Needs, Plan, Planner, signature_of

BACKENDS = ("auto", "triton", "torch")
NO_GPU = "kernels need Triton and a CUDA tensor"
NOT_FASTER = "no kernel is known to be faster"


class Route(NamedTuple):
    """How a forward call ran. Its backward runs the same way, whatever thread that is on."""

    backend: str
    registered: bool = False  # through the operators that are registered for torch.compile


def _route(name: str, source: str) -> Route:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be 'auto', 'triton' or 'torch', got {name!r}")
    return Route(name)


class _State(threading.local):  # A ContextVar would break `fullgraph=True` in torch 2.11.
    def __init__(self, route: Route) -> None:
        self.route = route


state = _State(_route(os.environ.get("TILEGRAD_BACKEND", "").strip().lower() or "auto", "TILEGRAD_BACKEND"))


@contextlib.contextmanager
def _using(route: Route) -> Iterator[None]:
    previous, state.route = state.route, route
    try:
        yield
    finally:
        state.route = previous


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Selects "auto", "triton" or "torch" for this thread's calls inside the block, and for their backward passes."""
    return _using(_route(name, "backend"))


class Decision(NamedTuple):
    """One choice of route, with what it takes to repeat the call."""

    planner: Planner
    with_torch: Callable[..., tuple[Any, ...]]
    attrs: Hashable
    needs: Needs
    operands: tuple[Any, ...]
    plan: Plan | None  # None if PyTorch ran
    reason: str


_observers: list[Callable[[Decision], None]] = []


@contextlib.contextmanager
def observe(observer: Callable[[Decision], None]) -> Iterator[None]:
    """Reports every decision that any thread makes inside the block."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def on_gpu(tensor: torch.Tensor) -> bool:
    return compat.HAS_TRITON if tensor.is_cuda else host.stand_in is not None and host.stand_in.as_gpu


def can_force_kernels(tensor: torch.Tensor) -> bool:
    return on_gpu(tensor) or (tensor.is_cpu and (compat.INTERPRETING or host.stand_in is not None))


def is_capturing() -> bool:
    """A CUDA graph replays without the host, so while one is captured no layer steps aside."""
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def why_torch(backend: str, tensor: torch.Tensor) -> str | None:
    """Why no plan is even made for a tensor; None if one is."""
    if backend == "torch":
        return 'the backend is "torch"'
    if on_gpu(tensor):
        return None
    if backend == "auto":
        return NO_GPU
    if not compat.HAS_TRITON:
        raise RuntimeError('backend "triton" needs Triton, which is not installed')
    if not can_force_kernels(tensor):
        raise RuntimeError(
            f'backend "triton" got a tensor on {tensor.device}. It needs CUDA tensors or, for CPU tensors, '
            "`tilegrad.harness.emulated` or TRITON_INTERPRET=1 in the environment before Triton is imported"
        )
    return None


def judge(backend: str, plan: Plan) -> tuple[Plan | None, str]:
    """The plan if it is to run, or None for PyTorch, and why."""
    if backend == "triton":
        if plan.refusal:
            raise LimitError(plan.refusal)
        return plan, 'the backend is "triton"'
    return (plan, "the kernel is expected to be faster") if plan.saved_us > 0 else (None, plan.refusal or NOT_FASTER)


def select(
    planner: Planner,
    with_torch: Callable[..., tuple[Any, ...]],
    backend: str,
    attrs: Hashable,
    needs: Needs,
    operands: tuple[Any, ...],
) -> Plan | None:
    """The plan to run, or None if PyTorch is to compute the result."""
    for tensor in operands:
        if isinstance(tensor, torch.Tensor):
            break
    plan, reason = None, why_torch(backend, tensor)
    if reason is None:
        plan, reason = judge(backend, planner.cached(attrs, needs, signature_of(operands)))
    for observer in _observers:
        observer(Decision(planner, with_torch, attrs, needs, operands, plan, reason))
    return plan
