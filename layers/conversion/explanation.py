"""`explain`: which route each layer of a model takes, and why."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import nn

from tilegrad.layers.conversion.converting import (
    check_model,
    is_converted,
    is_for_fusing,
    is_of_a_known_kind,
    why_left_alone,
)
from tilegrad.layers.conversion.members import NORM_RANKS
from tilegrad.layers.conversion.run_offer import Fused
from tilegrad.layers.convolution.ops import CONVOLUTION, parts_of
from tilegrad.layers.core import routing
from tilegrad.layers.core.compat import Onlooker
from tilegrad.layers.core.decision import Part, observe
from tilegrad.layers.core.entrance import SteppedAside
from tilegrad.triton_kernels.layout import layout_of

Verdict = tuple[str, str]  # route and reason
NOT_FUSED = "not fused: that takes a GPU, a large input, no hooks, and a converted Sequential or block round it"


def _is_ours(layer: nn.Module) -> bool:
    return is_converted(layer) or any(kind.__module__.startswith("tilegrad.layers.") for kind in type(layer).__mro__)


def _verdict(part: Part) -> Verdict:
    if part.planner is not CONVOLUTION.planner or not part.signature:
        return "kernel" if part.plan else "PyTorch", part.reason
    layouts = [None if operand is None else layout_of(operand) for operand in part.operands]
    parts = parts_of(routing.state.route, part.attrs, layouts, part.operands[0].device)
    kernels = {name: its for name, its in parts.items() if its.plan}
    if not kernels:
        return "PyTorch", parts["filter gradient"].reason
    reason = next(iter(kernels.values())).reason
    return "kernel: " + ", ".join(kernels), reason if kernels == parts else f"{reason}; PyTorch does the rest"


class _Tracer:
    """Follows one forward pass, and keeps a verdict for each of tilegrad's layers and each direct call."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {layer: name for name, layer in model.named_modules()}
        self.verdicts: dict[str, list[Verdict]] = {}
        self.running = [""]
        self.offer: Any = None

    def note(self, verdict: Verdict, name: str | None = None) -> None:
        name = self.running[-1] if name is None else name
        if verdict not in self.verdicts.setdefault(name, []):
            self.verdicts[name].append(verdict)

    def see(self, event: Part | SteppedAside | Fused) -> None:
        """What becomes of a run is told of its members, and not of the layer that holds them."""
        if isinstance(event, Fused):
            self.offer = event.layers
            return
        verdict = _verdict(event) if isinstance(event, Part) else ("PyTorch", f"steps aside: {event.reason}")
        members, self.offer = self.offer, None
        if members is None:
            self.note(verdict)
        elif verdict[0] == "kernel":
            kinds = ", ".join(type(layer).__name__ for layer in members)
            for layer in members:
                if layer in self.names and (type(layer) in NORM_RANKS or isinstance(layer, nn.Conv2d)):
                    self.note((f"kernel: fused {kinds}", verdict[1]), self.names[layer])

    def enter(self, name: str, *_: Any) -> None:
        self.running.append(name)

    def leave(self, *_: Any) -> None:
        self.running.pop()


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, inputs: tuple[Any, ...]) -> Iterator[None]:
    """Buffers and every generator of random numbers are as they were after the block."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                if not nn.parameter.is_lazy(buffer):
                    stack.callback(setattr, layer, name, buffer)
                    setattr(layer, name, buffer.clone())
        gpus = {tensor.device for tensor in (*model.parameters(), *inputs) if getattr(tensor, "is_cuda", False)}
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model that one device runs. One with lazy layers is copied, since running it would settle their sizes."""
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module
    is_lazy = any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
    if not is_lazy:
        return model
    lazy: list[Any] = [buffer for buffer in model.buffers() if nn.parameter.is_lazy(buffer)]  # PyTorch cannot copy one.
    return copy.deepcopy(model, {id(buffer): type(buffer)(device=buffer.device, dtype=buffer.dtype) for buffer in lazy})


def _without_a_call(layer: nn.Module) -> list[Verdict]:
    if isinstance(layer, torch.jit.ScriptModule):
        return [("PyTorch", "TorchScript runs no kernels")] * (not list(layer.children()))
    if type(layer) in NORM_RANKS:
        return [("PyTorch", NOT_FUSED)]
    if is_for_fusing(layer):
        return []
    if _is_ours(layer):
        return [("PyTorch", "no kernel was called for: it returns views, or this input did not reach it")]
    if is_of_a_known_kind(layer):
        return [("PyTorch", "left alone: " + (why_left_alone(layer) or "the model has not been converted"))]
    return []


def explain(model: nn.Module, *inputs: Any) -> None:
    """Runs a model eagerly, and prints for each layer whether kernels or PyTorch ran it, and why.

    Its buffers and all random state are left as they were.

    Args:
        model: any `nn.Module`, which may be compiled, wrapped for data parallelism, or lazy.
        inputs: what the model is called with.

    Example:
        >>> explain(convert(nn.Conv2d(8, 8, 3, groups=8)), torch.rand(2, 8, 5, 5))
        layer    class    route    why
        -------  -------  -------  --------------------------------------------------
        (model)  Conv2d   PyTorch  steps aside: kernels need Triton and a CUDA tensor
    """
    check_model(model)
    model = _unwrapped(model)
    tracer = _Tracer(model)
    with contextlib.ExitStack() as stack:
        for name, layer in model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(Onlooker(tracer.enter, name)))
                stack.enter_context(layer.register_forward_hook(Onlooker(tracer.leave)))
        stack.enter_context(observe(tracer.see, (Part, SteppedAside, Fused)))
        stack.enter_context(_leaving_no_trace(model, inputs))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        model(*inputs)

    rows = [
        (name or "(model)", type(layer).__name__, *verdict)
        for name, layer in model.named_modules()
        for verdict in tracer.verdicts.get(name) or _without_a_call(layer)
    ]
    headers = ["layer", "class", "route", "why"]
    print(tabulate(rows, headers, disable_numparse=True) if rows else "No layer is of a kind that tilegrad has.")
