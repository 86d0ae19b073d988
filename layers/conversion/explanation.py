"""`explain`: which route each layer of a model takes, and why."""

import contextlib
import functools
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from tilegrad.layers.conversion.converting import check_model, original_class, why_left_alone
from tilegrad.layers.convolution.modules import Conv2d
from tilegrad.layers.core import routing
from tilegrad.layers.core.routing import Decision

Verdict = tuple[str, str]  # route and reason


def _is_ours(layer: nn.Module) -> bool:
    return any(kind.__module__.startswith("tilegrad.layers.") for kind in type(layer).__mro__)


def _stepped_aside(x: torch.Tensor) -> Verdict:
    reason = "kernels would save less time than the layer costs" if routing.on_gpu(x) else routing.NO_GPU
    return "PyTorch", f"steps aside: {reason}"


def _convolution_verdict(layer: Conv2d, x: torch.Tensor) -> Verdict:
    if layer.steps_aside(x, layer.weight):
        return _stepped_aside(x)
    backend = routing.state.route.backend
    if reason := routing.why_torch(backend, x):
        return "PyTorch", reason
    plans = layer.plans(x.unsqueeze(0) if x.dim() == 3 else x)
    parts = [part for part, plan in plans.items() if routing.judge(backend, plan)[0]]
    if not parts:
        return "PyTorch", next((plan.refusal for plan in plans.values() if plan.refusal), routing.NOT_FASTER)
    reason = routing.judge(backend, plans[parts[0]])[1]
    return "kernel: " + ", ".join(parts), reason if len(parts) == 3 else f"{reason}; PyTorch does the rest"


class _Tracer:
    """Follows one forward pass, and keeps a verdict for each of tilegrad's layers and each direct call."""

    def __init__(self) -> None:
        self.verdicts: dict[str, list[Verdict]] = {}
        self.running: list[tuple[str, nn.Module]] = []

    def note(self, name: str, verdict: Verdict) -> None:
        if verdict not in self.verdicts.setdefault(name, []):
            self.verdicts[name].append(verdict)

    def enter(self, name: str, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.running.append((name, layer))
        if _is_ours(layer) and hasattr(layer, "steps_aside"):
            x = next(iter((*args, *kwargs.values())))
            if isinstance(layer, Conv2d):
                self.note(name, _convolution_verdict(layer, x))
            elif layer.steps_aside(x):
                self.note(name, _stepped_aside(x))

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def observe(self, decision: Decision) -> None:
        if self.running and not isinstance(self.running[-1][1], Conv2d):
            self.note(self.running[-1][0], ("kernel" if decision.plan else "PyTorch", decision.reason))


def explain(model: nn.Module, *inputs: Any) -> None:
    """Runs `model` on `inputs` and prints each layer's route. Buffers and random state are left as they were."""
    check_model(model)
    tracer = _Tracer()
    with contextlib.ExitStack() as stack:
        for name, layer in model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(
                    layer.register_forward_pre_hook(functools.partial(tracer.enter, name), with_kwargs=True)
                )
                stack.enter_context(layer.register_forward_hook(tracer.leave))
        stack.enter_context(routing.observe(tracer.observe))
        gpus = {tensor.device for tensor in (*model.parameters(), *inputs) if getattr(tensor, "is_cuda", False)}
        stack.enter_context(torch.random.fork_rng(gpus))
        torch.func.functional_call(model, {name: buffer.clone() for name, buffer in model.named_buffers()}, inputs)

    rows = []
    for name, layer in model.named_modules():
        verdicts = tracer.verdicts.get(name, [])
        if not verdicts and _is_ours(layer):
            verdicts = [("PyTorch", "no kernel was called for: it returns views, or this input did not reach it")]
        elif not verdicts and original_class(layer):
            verdicts = [("PyTorch", "left alone: " + (why_left_alone(layer) or "the model has not been converted"))]
        rows += [(name or "(model)", type(layer).__name__, *verdict) for verdict in verdicts]
    print(
        tabulate(rows, ["layer", "class", "route", "why"], disable_numparse=True)
        if rows
        else "No layer is of a kind that tilegrad has."
    )
