"""Turns a case into calls that can be timed, one for each competitor, and checks what they return."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilegrad.bench import models
from tilegrad.bench.operators import Function
from tilegrad.bench.suite import MODEL, Case
from tilegrad.harness.entry import as_tuple
from tilegrad.harness.offline import tensor_bytes
from tilegrad.layers import backend, convert

Call = Callable[[], Sequence[Tensor]]

# The competitors, and the backend that each runs under. The first two are tilegrad.
VARIANTS = {"kernels": "triton", "auto": "auto", "eager": "torch", "compile": "torch"}
OURS = ("kernels", "auto")


class WrongResult(Exception):
    """A case that must not be timed."""


def fill(tensor: Tensor) -> Tensor:
    """Values of either sign and of magnitude 0.5 to 1.5, so that they are safe divisors."""
    if not tensor.is_floating_point():
        return tensor.random_(1, 100)
    return tensor.uniform_(-1, 1).add_(torch.where(tensor < 0, -0.5, 0.5))


def _random(shape: Sequence[int], case: Case, dtype: torch.dtype, device: str) -> Tensor:
    is_last = case.layout == "channels_last" and len(shape) == 4
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    return fill(torch.empty(tuple(shape), dtype=dtype, device=device, memory_format=memory_format))


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """The largest error in any result, over that result's largest magnitude. A NaN counts as infinite."""
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(got, want, strict=True) if b.numel()]
    errors = [float((a - b).abs().max() / b.abs().max().clamp(min=1e-30)) for a, b in pairs]
    return max((math.inf if math.isnan(error) else error for error in errors), default=0.0)


def allowed_error(dtype: torch.dtype, allow_tf32: bool) -> float:
    """A few roundings to the dtype, or what a float32 sum of millions of terms may lose."""
    return max(4 * torch.finfo(torch.float16 if allow_tf32 and dtype == torch.float32 else dtype).eps, 1e-4)


class _AsModule(nn.Module):
    """Makes PyTorch's side pay for a module call where ours does."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class OperatorSubject:
    rotates = True

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        self.operation = operation = case.workload.operation()
        self.compiled = torch.compile(lambda *inputs: operation.eager(*inputs), dynamic=False)
        # torch.compile has no double backward.
        self.variants = [variant for variant in VARIANTS if variant != "compile" or case.phase != "second"]
        self.out_shapes = [out.shape for out in as_tuple(operation.eager(*self._inputs("meta")))]

    def _inputs(self, device: str) -> list[Tensor]:
        return [_random(shape, self.case, self.dtype, device) for shape in self.operation.shapes]

    def new_data(self, device: str | None = None) -> list[list[Tensor]]:
        """The inputs; gradients for the outputs, if the phase has any; and gradients for the first gradients."""
        device, phase = device or self.device, self.case.phase
        grads = (
            [] if phase == "forward" else [_random(shape, self.case, self.dtype, device) for shape in self.out_shapes]
        )
        return [self._inputs(device), grads, self._inputs(device) if phase == "second" else []]

    def floor_bytes(self) -> int:
        """Every input read once and every output written once. Data movement reads no more than it writes."""
        inputs, _, _ = self.new_data("meta")
        sizes = [tensor_bytes(tensor) for tensor in inputs]
        ins, outs = sum(sizes), sum(math.prod(shape) * self.dtype.itemsize for shape in self.out_shapes)
        family = self.case.workload.family
        if family == "conv2d":
            return (ins + outs) * {"step": 3, "second": 3}.get(self.case.phase, 1)
        if family.startswith("divide"):
            forward, backward = ins + outs, outs + 2 * ins
        else:
            is_view = "forward" not in self.operation.phases
            forward, backward = 0 if is_view else 2 * outs, outs + ins
        return {"forward": forward, "backward": backward, "step": forward + backward, "second": 2 * outs + 3 * ins}[
            self.case.phase
        ]

    def _function(self, variant: str, inputs: Sequence[Tensor]) -> Function:
        is_module = self.case.interface == "module"
        if variant in OURS:
            return self.operation.module(*inputs) if is_module and self.operation.module else self.operation.function
        function = self.compiled if variant == "compile" else self.operation.eager
        return _AsModule(function) if is_module else function

    def call(self, variant: str, data: list[list[Tensor]]) -> Call:
        """Does what comes before the timed phase, and returns the rest. Both belong under the variant's backend."""
        phase = self.case.phase
        wanted = {"forward": (), "input_grad": (0,), "filter_grad": (1,)}.get(phase, range(len(data[0])))
        inputs = [nn.Parameter(tensor, requires_grad=index in wanted) for index, tensor in enumerate(data[0])]
        grads = [tensor.detach().requires_grad_(phase == "second") for tensor in data[1]]
        function = self._function(variant, inputs)
        leaves: list[Tensor] = [inputs[index] for index in wanted]
        if phase == "forward":
            return lambda: as_tuple(function(*inputs))
        if phase == "step":
            return lambda: torch.autograd.grad(function(*inputs), leaves, grads)
        outs = function(*inputs)
        if phase == "second":
            outs, leaves, grads = (
                torch.autograd.grad(outs, leaves, grads, create_graph=True),
                [*leaves[:2], *grads],
                data[2],
            )
        return lambda: torch.autograd.grad(outs, leaves, grads, retain_graph=True)

    def check(self) -> None:
        data = self.new_data()
        want = self.call("eager", [[tensor.double() for tensor in group] for group in data])()
        allowed = allowed_error(self.dtype, allow_tf32=self.case.workload.family == "conv2d")
        _check_variants(lambda variant: relative_error(self.call(variant, data)(), want), allowed)


class ModelSubject:
    rotates = False

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        self.penalty = case.phase == "penalty"
        memory_format = torch.channels_last if case.layout == "channels_last" else torch.contiguous_format
        self.stock = models.without_dropout(models.build(case.workload.settings["name"]))
        self.stored_dtype = self.dtype if device == "meta" else torch.float32  # Meta tensors have no autocast.
        self.stock.to(device, self.stored_dtype, memory_format=memory_format)  # type: ignore[call-overload]
        self.converted = convert(copy.deepcopy(self.stock), double_backward=self.penalty)
        self.compiled = torch.compile(lambda x: self.stock(x), dynamic=False)
        self.variants = [variant for variant in VARIANTS if variant != "compile" or not self.penalty]

    def new_data(self) -> Tensor:
        return _random(self.case.workload.shape, self.case, self.stored_dtype, self.device).requires_grad_(self.penalty)

    def floor_bytes(self) -> int:
        return 0

    def call(self, variant: str, x: Tensor) -> Call:
        model = self.converted if variant in OURS else self.stock
        forward = self.compiled if variant == "compile" else model
        return lambda: models.gradients(forward, model, x, self.dtype, self.penalty)

    def check(self) -> None:
        """A deep network amplifies rounding, so the converted model may be as far from float64 as the untouched one."""
        x, exact = self.new_data()[:8].detach().requires_grad_(self.penalty), copy.deepcopy(self.stock).double()
        want = torch.cat(
            [
                grad.flatten()
                for grad in models.gradients(lambda x: exact(x.double()), exact, x, torch.float32, self.penalty)
            ]
        )

        def error(variant: str) -> float:
            return relative_error([torch.cat([grad.flatten() for grad in self.call(variant, x)()])], [want])

        _check_variants(error, 3 * error("eager") + allowed_error(self.dtype, allow_tf32=True))


def _check_variants(error_of: Callable[[str], float], allowed: float) -> None:
    for variant in OURS:
        with backend(VARIANTS[variant]):
            if (error := error_of(variant)) > allowed:
                raise WrongResult(f"{variant} is off by {error:.3g} of the largest value, and {allowed:.3g} is allowed")


def subject_of(case: Case, device: str) -> Any:
    return ModelSubject(case, device) if case.workload.family == MODEL else OperatorSubject(case, device)
