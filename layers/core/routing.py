"""Which backend a call runs under, and whether this machine can run kernels for it at all."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat as torch_compat
from tilegrad.triton_kernels import compat
from tilegrad.triton_kernels.cards import host
from tilegrad.triton_kernels.launch import clear_caches

BACKENDS = ("auto", "triton", "torch")
NO_GPU = "kernels need Triton and a CUDA tensor"


class KernelsUnavailable(RuntimeWarning):
    """This machine has a GPU and cannot run Triton's kernels on it, so "auto" uses PyTorch."""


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
        self.blocks: tuple[tuple[Route, list[Any]], ...] = ()  # each open `backend`, with the checkpoints round it


state = _State(_route(os.environ.get("TILEGRAD_BACKEND", "").strip().lower() or "auto", "TILEGRAD_BACKEND"))


@contextlib.contextmanager
def _using(route: Route) -> Iterator[None]:
    previous, state.route = state.route, route
    if not is_dynamo_compiling():
        state.blocks = (*state.blocks, (route, [owner for owner, _ in torch_compat.open_checkpoints()]))
    try:
        yield
    finally:
        state.route = previous
        if not is_dynamo_compiling():
            state.blocks = state.blocks[:-1]


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Selects what runs this thread's calls inside the block, their backward passes, and their reruns by a checkpoint.

    Args:
        name: "auto" for kernels where they are expected to be faster, "triton" for kernels wherever there is one, or
            "torch" for none.

    Example:
        >>> with backend("torch"):
        ...     out = TF.channel_shuffle(torch.rand(2, 8, 4, 4), 2)
    """
    return _using(_route(name, "backend"))


class _Rerun(NamedTuple):
    """A checkpointed function, with the backend that it first ran under."""

    route: Route
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        with _using(self.route):
            return self.function(*arguments)


def current() -> Route:
    """The route of an eager call. A checkpoint would rerun the call after its `backend` block has ended."""
    if state.blocks:
        for owner, name in torch_compat.open_checkpoints():
            outside = [route for route, around in state.blocks if owner not in around]
            if outside and not isinstance(function := getattr(owner, name), _Rerun):
                setattr(owner, name, _Rerun(outside[-1], function))
    return state.route


def on_gpu(device: torch.device) -> bool:
    return compat.HAS_TRITON if device.type == "cuda" else host.stand_in is not None and host.stand_in.as_gpu


def can_force_kernels(device: torch.device) -> bool:
    return on_gpu(device) or (device.type == "cpu" and (compat.INTERPRETING or host.stand_in is not None))


def may_run_kernels(backend: str, device: torch.device) -> bool:
    return can_force_kernels(device) if backend == "triton" else backend == "auto" and on_gpu(device)


def is_capturing() -> bool:
    """A CUDA graph replays without the host, so while one is captured no layer steps aside."""
    return host.stand_in.is_capturing if host.stand_in else torch.cuda.is_current_stream_capturing()


def is_host_free(x: torch.Tensor) -> bool:
    """Forced kernels and CUDA graphs do not care for the host's time."""
    return current().backend == "triton" or ((x.is_cuda or host.stand_in is not None) and is_capturing())


_troubles: list[str] = []


def give_up_on_kernels(cause: str) -> None:
    """From now on "auto" means PyTorch."""
    if not _troubles:
        _troubles.append(f"kernels cannot run on this machine: {cause}")
        clear_caches()
        warnings.warn(f"tilegrad uses PyTorch, because {_troubles[0]}", KernelsUnavailable, stacklevel=2)


def why_torch(backend: str, device: torch.device) -> str | None:
    """Why no plan is even made for a device; None if one is."""
    if backend == "torch":
        return 'the backend is "torch"'
    if backend == "auto":
        if on_gpu(device) and compat.missing_sources:
            give_up_on_kernels(compat.missing_sources[0])
        return NO_GPU if not on_gpu(device) else _troubles[0] if _troubles else None
    if not compat.HAS_TRITON:
        raise RuntimeError('backend "triton" needs Triton, which is not installed')
    if compat.missing_sources:
        raise RuntimeError(f'backend "triton" cannot run: {compat.missing_sources[0]}')
    if not can_force_kernels(device):
        raise RuntimeError(
            f'backend "triton" got a tensor on {device}. It needs CUDA tensors or, for CPU tensors, '
            "`tilegrad.harness.emulated` or TRITON_INTERPRET=1 in the environment before Triton is imported"
        )
    return None
