"""Follows one forward pass of a model, and says for each layer whether kernels or PyTorch ran it, and why."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tilegrad.layers.conversion.converting import is_converted, is_for_fusing, is_of_a_known_kind, why_left_alone
from tilegrad.layers.conversion.members import NORM_RANKS
from tilegrad.layers.conversion.run_offer import Fused
from tilegrad.layers.convolution import ops, transposed
from tilegrad.layers.core import routing
from tilegrad.layers.core.compat import Onlooker, is_called_plainly
from tilegrad.layers.core.decision import Part, observe
from tilegrad.layers.core.entrance import SteppedAside
from tilegrad.triton_kernels.layout import layout_of

PYTORCH, FUSED = "PyTorch", "kernel: fused "
NOT_FUSED = "not fused: that takes a GPU, a large input, and a converted Sequential or block round it"
DIRECT_CALL = "it calls a grouped convolution as a function, which only the compile backends reach"
_STEPS = {ops.CONVOLUTION.planner: ops.parts_of, transposed.TRANSPOSED.planner: transposed.parts_of}


class Verdict(NamedTuple):
    route: str
    reason: str

    @property
    def is_kernel(self) -> bool:
        return self.route != PYTORCH

    @property
    def is_fused(self) -> bool:
        return self.route.startswith(FUSED)


Verdicts = dict[str, list[Verdict]]  # by a layer's name


def _is_ours(layer: nn.Module) -> bool:
    return is_converted(layer) or any(kind.__module__.startswith("tilegrad.layers.") for kind in type(layer).__mro__)


def _verdict(part: Part, is_training: bool) -> Verdict:
    """Each gradient of a convolution has a route of its own."""
    if not (is_training and part.planner in _STEPS and part.signature):
        return Verdict("kernel" if part.plan else PYTORCH, part.reason)
    layouts = [None if operand is None else layout_of(operand) for operand in part.operands]
    parts = _STEPS[part.planner](routing.state.route, part.attrs, layouts, part.operands[0].device)
    kernels = {name: its for name, its in parts.items() if its.plan}
    if not kernels:
        return Verdict(PYTORCH, [*parts.values()][-1].reason)
    reason = next(iter(kernels.values())).reason
    return Verdict("kernel: " + ", ".join(kernels), reason if kernels == parts else f"{reason}; PyTorch does the rest")


class Tracer:
    """Keeps a verdict for each layer of a kind that tilegrad has, and for each layer that calls its functions."""

    def __init__(self, model: nn.Module) -> None:
        self.fused_runs = 0
        self._names = {layer: name for name, layer in model.named_modules()}
        self._noted: Verdicts = {}
        self._declined: dict[nn.Module, Verdict] = {}  # on the runs that a norm was offered in
        self._called, self._convolving = set[str](), set[str]()
        self._running, self._is_training = [""], torch.is_grad_enabled()
        self._offer: Sequence[nn.Module] | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer, name in self._names.items():
                if not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(Onlooker(self._enter, name)))
                    stack.enter_context(layer.register_forward_hook(Onlooker(self._leave)))
            stack.enter_context(observe(self._see, (Part, SteppedAside, Fused)))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)
        self._called.add(name)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _note(self, name: str, verdict: Verdict) -> None:
        if verdict not in self._noted.setdefault(name, []):
            self._noted[name].append(verdict)

    def _see(self, event: Part | SteppedAside | Fused) -> None:
        """What becomes of a run is told of its members, and not of the layer that holds them."""
        if isinstance(event, Fused):
            self._offer = event.layers
            return
        if isinstance(event, Part):
            verdict = _verdict(event, self._is_training)
        else:
            verdict = Verdict(PYTORCH, f"steps aside: {event.reason}")
        members, self._offer = self._offer, None
        if members is None:
            self._note(self._running[-1], verdict)
        elif verdict.is_kernel:
            self.fused_runs += 1
            route = FUSED + ", ".join(type(layer).__name__ for layer in members)
            for layer in members:
                if layer in self._names and (type(layer) in NORM_RANKS or isinstance(layer, nn.Conv2d)):
                    self._note(self._names[layer], verdict._replace(route=route))
        else:
            self._declined.update(dict.fromkeys(members, verdict))

    def see_grouped_convolution(self) -> None:
        """For whoever watches ATen's calls."""
        self._convolving.add(self._running[-1])

    def _without_a_call(self, layer: nn.Module) -> list[Verdict]:
        reason = None
        if isinstance(layer, torch.jit.ScriptModule):
            reason = None if list(layer.children()) else "TorchScript runs no kernels"
        elif type(layer) in NORM_RANKS and layer in self._declined:
            return [self._declined[layer]]
        elif isinstance(layer, (*NORM_RANKS, nn.SyncBatchNorm)):
            reason = NOT_FUSED if is_called_plainly(layer) else "not fused: a hook must see its output"
            if type(layer) not in NORM_RANKS and not is_for_fusing(layer):
                reason = f"not fused: {type(layer).__name__} may compute something else"
        elif is_of_a_known_kind(layer) and not (_is_ours(layer) or is_for_fusing(layer)):
            reason = "left alone: " + (why_left_alone(layer) or "the model has not been converted")
        elif self._names[layer] in self._convolving:
            reason = DIRECT_CALL
        elif _is_ours(layer) and not is_for_fusing(layer):
            reason = "it called for no kernel" if self._names[layer] in self._called else "it was not called"
        return [Verdict(PYTORCH, reason)] if reason else []

    def verdicts(self) -> Verdicts:
        """In the model's order."""
        found = {name: self._noted.get(name) or self._without_a_call(layer) for layer, name in self._names.items()}
        return {name: its for name, its in found.items() if its}
