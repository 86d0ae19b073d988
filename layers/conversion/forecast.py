"""Counts what a model's step would launch on a card that need not be there. Nothing is compiled, computed or timed."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tilegrad.layers.conversion.isolation import copy_with, held_tensors, same_randomness
from tilegrad.layers.conversion.verdicts import Tracer, Verdicts
from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.compat import tensors_in
from tilegrad.layers.core.counting import CallCounter, saved_bytes, touched_bytes
from tilegrad.layers.core.hollow import Hollow
from tilegrad.triton_kernels.cards import KNOWN_CARDS, Card, StandIn, card_of
from tilegrad.triton_kernels.launch import standing_in

Inputs = tuple[Sequence[Any], dict[str, Any]]
MAX_KEPT_FLOATS = 2**16


class Step(NamedTuple):
    """The counts of one step."""

    verdicts: Verdicts
    fused_runs: int
    launches: int
    moved_bytes: int
    kernel_bytes: int  # of those moved
    saved_bytes: int
    is_training: bool


def card_named(gpu: Any) -> Card:
    def bare(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower())).removeprefix("nvidia").removeprefix("geforce")

    if not isinstance(gpu, (str, torch.device)):
        raise TypeError(f'gpu must be a name such as "H100", got {gpu!r}')
    for name, card in KNOWN_CARDS.items():
        if bare(str(gpu)) in (bare(name), bare(card.name)):
            return card
    if not str(gpu).startswith("cuda"):
        raise ValueError(f'gpu must be one of {", ".join(KNOWN_CARDS)}, or "cuda" for this machine\'s, got {gpu!r}')
    if (torch.device(gpu).index or 0) >= torch.cuda.device_count():
        raise ValueError(f'gpu is {str(gpu)!r}, and this machine has no such GPU; name a card, such as "H100"')
    return card_of(torch.device(gpu))


def autocast_dtype() -> torch.dtype | None:
    """That of the block round the call, whichever device it names."""
    if torch.is_autocast_enabled("cuda") or (not torch.cuda.is_available() and compat.is_in_disabled_autocast()):
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


class _Watcher(CallCounter):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is torch.ops.aten.convolution and args[8] > 1 and args[0].dim() <= 4:
            self.tracer.see_grouped_convolution()
        return super().__torch_dispatch__(func, types, args, kwargs)


def _backward(outputs: Sequence[Tensor]) -> None:
    """A reentrant checkpoint refuses `autograd.grad`. A leaf may be the user's own, so each keeps its gradient."""
    leaves = [node.variable for node in compat.nodes_behind(outputs) if hasattr(node, "variable")]
    earlier = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    finally:
        for leaf, grad in zip(leaves, earlier, strict=True):
            leaf.grad = grad


class Forecaster:
    """Holds a copy of the model whose parameters are hollow."""

    def __init__(self, model: nn.Module, inputs: Inputs, card: Card) -> None:
        tensors = held_tensors(model)
        for tensor in (*tensors, *tensors_in(inputs)):
            if not (compat.is_plain_type(tensor) or is_lazy(tensor)):
                raise TypeError(
                    f"a forecast takes plain tensors, got a {type(tensor).__name__}; make it before sharding"
                )
        self.card, self.inputs, self.autocast, self.hollow = card, inputs, autocast_dtype(), Hollow()
        self.model = copy_with(model, tensors, lambda it: self._on_cpu(it, it.requires_grad), "cpu")
        if any(map(is_lazy, tensors)):
            self.step("torch")

    def _on_cpu(self, tensor: Tensor, is_hollow: bool) -> Tensor:
        is_hollow = is_hollow or tensor.is_meta or (isinstance(tensor, nn.Parameter) and tensor.is_floating_point())
        copy = self.hollow.like(tensor) if is_hollow else tensor.detach().to("cpu", copy=True)
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy.requires_grad_(tensor.requires_grad)

    def _input(self, tensor: Tensor, times: int) -> Tensor:
        """Masks, lengths, boxes and indices keep their values."""
        is_hollow = tensor.is_floating_point() and tensor.numel() > MAX_KEPT_FLOATS
        if times > 1 and tensor.shape[:1] == (self.batch,):
            source = tensor.detach().to("meta") if is_hollow else tensor.detach()
            order = [0, *(axis for axis in source.dim_order() if axis)]  # `cat` would make a view contiguous.
            larger = torch.cat([source.permute(order)] * times).movedim(list(range(source.dim())), order)
            tensor = larger.requires_grad_(tensor.requires_grad)
        return self._on_cpu(tensor, is_hollow)

    @property
    def batch(self) -> int | None:
        return next((len(tensor) for tensor in tensors_in(self.inputs) if tensor.dim() > 1), None)

    def step(self, backend: str | None = None, is_captured: bool = False, times: int = 1) -> Step:
        """On a batch that is some `times` larger."""
        arguments, keywords = copy_with(self.inputs, tensors_in(self.inputs), lambda it: self._input(it, times))
        tracer, kernels = Tracer(self.model), list[int]()
        stand_in = StandIn(self.card, lambda *it: kernels.append(touched_bytes(*it)), True, is_captured, True)
        with contextlib.ExitStack() as stack:
            for context in (same_randomness(), standing_in(stand_in), self.hollow):
                stack.enter_context(context)
            stack.enter_context(routing.backend(backend or routing.current().backend))
            aten = stack.enter_context(_Watcher(tracer))
            with tracer.following(), torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                outputs = [it for it in tensors_in(self.model(*arguments, **keywords)) if it.grad_fn]
            torch.clear_autocast_cache()
            saved = saved_bytes(outputs)
            if outputs:
                with torch.autocast("cpu", enabled=False):
                    _backward(outputs)
        launches, moved = aten.launches + len(kernels), aten.bytes + sum(kernels)
        return Step(tracer.verdicts(), tracer.fused_runs, launches, moved, sum(kernels), saved, bool(outputs))
