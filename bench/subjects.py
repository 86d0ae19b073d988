"""Turns a case into calls that can be timed, one for each competitor, and checks what they return."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilegrad.bench import models
from tilegrad.bench.operation import Function
from tilegrad.bench.problems import check_plan, collecting
from tilegrad.bench.suite import MODEL, BenchCase
from tilegrad.bench.values import WrongResult, allowed_error, coarsen, fill, relative_error
from tilegrad.bench.variants import VARIANTS
from tilegrad.harness.entry import as_tuple
from tilegrad.layers import backend, convert
from tilegrad.layers.core.counting import tensor_bytes

Call = Callable[[], Sequence[Tensor]]

CHECKED_IMAGES = 4
MODEL_ERROR = 1e-6  # of the largest gradient, in float64


def _random(
    shape: Sequence[int], case: BenchCase, dtype: torch.dtype, device: str, is_parameter: bool = False
) -> Tensor:
    if case.layout == "channels_last" and len(shape) == 3 and not is_parameter:
        return fill(torch.empty(shape[0], shape[2], shape[1], dtype=dtype, device=device)).transpose(1, 2)
    is_last = case.layout == "channels_last" and len(shape) == 4
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    return fill(torch.empty(tuple(shape), dtype=dtype, device=device, memory_format=memory_format))


class _AsModule(nn.Module):
    """Makes PyTorch's side pay for a module call where ours does."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class OperatorSubject:
    rotates = True

    def __init__(self, case: BenchCase, device: str) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        self.operation = operation = case.workload.operation()
        self.functions = {
            name: variant.wrap(self._under_autocast(operation.function if variant.is_ours else operation.eager))
            for name, variant in VARIANTS.items()
            if not variant.is_for_models_only
        }
        self.out_shapes = [out.shape for out in as_tuple(operation.eager(*(it.float() for it in self._inputs("meta"))))]

    def _under_autocast(self, function: Function) -> Function:
        def call(*inputs: Tensor) -> Any:
            with torch.autocast(inputs[0].device.type, self.dtype, cache_enabled=False):
                return function(*inputs)

        return call if self.operation.autocast and self.dtype != torch.float32 and self.device != "meta" else function

    def _inputs(self, device: str) -> list[Tensor]:
        """Under autocast, all but the maps are parameters in float32."""
        others = torch.float32 if self.operation.autocast and self.device != "meta" else self.dtype
        maps, shapes = self.operation.maps, self.operation.shapes
        inputs = [_random(shape, self.case, self.dtype, device) for shape in shapes[:maps]]
        return inputs + [_random(shape, self.case, others, device, is_parameter=True) for shape in shapes[maps:]]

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
        if family == "conv1d" and self.case.phase == "step":  # One pass can give both gradients.
            return 3 * ins + 2 * outs
        if self.case.workload.is_convolution:
            return (ins + outs) * {"step": 3, "second": 3}.get(self.case.phase, 1)
        if family.startswith("batch_norm"):  # Statistics come before any output, and so do the sums of gradients.
            forward = sizes[0] + ins + outs
            backward = outs + 5 * sizes[0] if family.endswith("conv2d") else (3 + 2 * self.operation.maps) * outs
        elif family.startswith("divide"):
            forward, backward = ins + outs, outs + 2 * ins
        else:
            is_view = "forward" not in self.operation.phases
            forward, backward = 0 if is_view else 2 * outs, outs + ins
        return {"forward": forward, "backward": backward, "step": forward + backward, "second": 2 * outs + 3 * ins}[
            self.case.phase
        ]

    def _function(self, variant: str, inputs: Sequence[Tensor]) -> Function:
        if self.case.interface != "module":
            return self.functions[variant]
        if VARIANTS[variant].is_ours and self.operation.module and not VARIANTS[variant].is_compiled:
            return self._under_autocast(self.operation.module(*inputs))
        return _AsModule(self.functions[variant])

    def _leaves(self, inputs: list[Tensor]) -> list[Any]:
        wanted = {"forward": (), "input_grad": (0,), "filter_grad": (1,)}.get(self.case.phase, range(len(inputs)))
        return [nn.Parameter(tensor, requires_grad=index in wanted) for index, tensor in enumerate(inputs)]

    def outputs(self, variant: str, data: list[list[Tensor]]) -> Sequence[Tensor]:
        inputs = self._leaves(data[0])
        return as_tuple(self._function(variant, inputs)(*inputs))

    def call(self, variant: str, data: list[list[Tensor]]) -> Call:
        """Does what comes before the timed phase, and returns the rest. Both belong under the variant's backend."""
        phase, inputs = self.case.phase, self._leaves(data[0])
        grads = [tensor.detach().requires_grad_(phase == "second") for tensor in data[1]]
        function = self._function(variant, inputs)
        leaves: list[Tensor] = [tensor for tensor in inputs if tensor.requires_grad]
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

    def check(self, variants: Sequence[str]) -> None:
        data = self.new_data()
        if self.case.workload.family.startswith("batch_norm"):
            for maps in data[0][: self.operation.maps]:
                coarsen(maps)
        want = self.call("eager", [[tensor.double() for tensor in group] for group in data])()
        allowed = allowed_error(self.dtype, allow_tf32="conv" in self.case.workload.family)
        for variant in variants:
            with backend(VARIANTS[variant].backend):
                _require(variant, relative_error(self.call(variant, data)(), want), allowed)


class ModelSubject:
    rotates = False

    def __init__(self, case: BenchCase, device: str) -> None:
        self.case, self.device, self.dtype = case, device, getattr(torch, case.dtype)
        self.penalty = case.phase == "penalty"
        memory_format = torch.channels_last if case.layout == "channels_last" else torch.contiguous_format
        self.stock = models.build(case.workload.settings["name"])
        self.stock.to(device, torch.float32, memory_format=memory_format)  # type: ignore[call-overload]
        self.converted = convert(copy.deepcopy(self.stock), double_backward=self.penalty)
        self.forwards: dict[str, Function] = {}

    def new_data(self) -> Tensor:
        return _random(self.case.workload.shape, self.case, torch.float32, self.device).requires_grad_(self.penalty)

    def floor_bytes(self) -> int:
        return 0

    def outputs(self, variant: str, x: Tensor) -> Sequence[Tensor]:
        return [models.loss_of(self.converted if VARIANTS[variant].is_converted else self.stock, x, self.dtype)]

    def call(self, variant: str, x: Tensor) -> Call:
        model = self.converted if VARIANTS[variant].is_converted else self.stock
        forward = self.forwards.setdefault(variant, VARIANTS[variant].wrap(model, self.penalty))
        return functools.partial(models.gradients, forward, model, x, self.dtype, self.penalty)

    def check(self, variants: Sequence[str]) -> None:
        """A deep network amplifies rounding until half-precision gradients prove nothing. So each kernel call of the
        timed step is checked by itself, and the model as a whole in float64.
        """
        with collecting() as problems:
            for variant in (it for it in variants if not VARIANTS[it].has_own_graphs):
                with backend(VARIANTS[variant].backend):
                    self.call(variant, self.new_data())()
        for plan, problem in problems.items():
            operands = problem.new_operands()
            check_plan(plan, operands, problem.with_torch(*operands))
        x = self.new_data()[:CHECKED_IMAGES].detach().double().requires_grad_(self.penalty)
        want = models.repeatable_gradients(self.stock, x, self.penalty)
        if not want.isfinite().all() or not want.any():
            raise WrongResult("the model's own gradients are all zero or not finite, so they can prove nothing")
        with backend(VARIANTS[variants[0]].backend):
            got = models.repeatable_gradients(self.converted, x, self.penalty)
        _require("the converted model", relative_error([got], [want]), MODEL_ERROR)


def _require(name: str, error: float, allowed: float) -> None:
    if error > allowed:
        raise WrongResult(f"{name} is off by {error:.3g} of the largest value, and {allowed:.3g} is allowed")


def subject_of(case: BenchCase, device: str) -> Any:
    return ModelSubject(case, device) if case.workload.family == MODEL else OperatorSubject(case, device)
