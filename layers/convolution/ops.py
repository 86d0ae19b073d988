"""A convolution and its gradients as two operators that differentiate into each other.

So a derivative of any order costs a fixed number of calls, where PyTorch's double backward loops over the groups.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.convolution import formulas
from tilegrad.layers.core import compat
from tilegrad.layers.core.decision import Decision, Part, Results, judge
from tilegrad.layers.core.operator import THE_RESULT, Operator, as_layout, copying, wanted
from tilegrad.layers.core.registered import RegisteredOperator, Schema
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import Savings
from tilegrad.triton_kernels.convolution.geometry import (
    Geometry,
    Gradients,
    gradient_layouts,
    leads_to_channels_last,
    output_layout,
)
from tilegrad.triton_kernels.convolution.planning import (
    FilterSettings,
    has_one_pass,
    plan_both_grads,
    plan_filter_grad,
    plan_forward,
    plan_input_grad,
)
from tilegrad.triton_kernels.convolution.sliding_tiles import MAX_TAPS
from tilegrad.triton_kernels.launch import Needs, Signature, layouts_of, signature_for
from tilegrad.triton_kernels.layout import Layout, is_channels_last, layout_of

ONLY_INPUT, ONLY_FILTER = Gradients(x=True), Gradients(weight=True)
MIN_REORDERED_ELEMENTS = 2**18
NOT_DEPTHWISE = "only depthwise filters have a kernel for this"


def _copies(geometry: Geometry, signature: Signature, maps: int) -> dict[int, Layout]:
    """Small filters' kernels would use a fraction of each fetch of a map in the other format, so it is copied first.

    ATen makes this copy too. A sequence needs none. The maps are the first operands, and the filter follows them.
    """
    layouts: list[Any] = layouts_of(signature)
    return {
        slot: geometry.laid_out(shape, dtype)
        for slot, (shape, strides, dtype) in enumerate(layouts[:maps])
        if len(shape) == 4 and is_channels_last(shape, strides) != geometry.channels_last
        if math.prod(shape) >= MIN_REORDERED_ELEMENTS and 0 not in strides
        if math.prod(layouts[maps].shape[2:]) <= MAX_TAPS
    }


class Convolution(Operator):
    planner = plan_forward

    def formula(self, geometry: Geometry, needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Results:
        return (formulas.convolve(geometry, x, weight, bias),)

    def with_torch(self, geometry: Geometry, needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Results:
        return (formulas.in_format(geometry, *self.formula(geometry, needs, x, weight, bias)),)

    def decide(self, route: Route, geometry: Geometry, needs: Needs, signature: Signature) -> Decision:
        if layouts_of(signature)[1].shape[1] > 1:
            return self.declined(route, geometry, needs, signature, NOT_DEPTHWISE)
        return self.decide_on_copies(route, geometry, needs, signature, _copies(geometry, signature, maps=1))

    def save(self, ctx: Any, operands: tuple[Any, ...], results: Results) -> None:
        x, weight, _ = operands
        ctx.save_for_backward(x, weight)

    def backward(self, ctx: Any, grad: Tensor) -> Results:
        return CONVOLUTION_GRADIENTS(ctx.route, ctx.attrs, Gradients(*wanted(ctx)), grad, *ctx.saved_tensors)


def _library_allows_tf32() -> bool:
    """The setting of the library that PyTorch would use."""
    return compat.fp32_precision("cuda", "conv" if compat.is_cudnn_enabled() else "matmul") == "tf32"


def _allows_tf32(signature: Signature) -> bool:
    """Depthwise filters keep float32 accuracy."""
    (_, _, dtype, *_), _, (filter_shape, *_) = signature
    return filter_shape[1] > 1 and dtype == torch.float32 and _library_allows_tf32()


class ConvolutionGradients(Operator):
    """From grad, x and the filter. The gradients for x and for the filter may each be a kernel's or ATen's."""

    planner = plan_filter_grad
    context = staticmethod(_library_allows_tf32)

    def formula(self, geometry: Geometry, needs: Gradients, grad: Tensor, x: Tensor, weight: Tensor) -> Results:
        return formulas.gradients(geometry, needs, grad, x, weight)

    def with_torch(self, geometry: Geometry, needs: Gradients, grad: Tensor, x: Tensor, weight: Tensor) -> Results:
        dx, dw, dbias = formulas.gradients(geometry, needs, grad, x, weight)
        if dw is not None and dw.stride() != weight.stride():
            dw = as_layout(dw, gradient_layouts(geometry, layout_of(x), layout_of(weight)).weight)
        return compat.unshared(dx), compat.unshared(dw), dbias

    def _input_with_torch(self, geometry: Geometry, needs: Gradients, *operands: Tensor) -> Results:
        return self.with_torch(geometry, needs, *operands)[:1]

    def _filter_with_torch(self, settings: FilterSettings, needs: Gradients, *operands: Tensor) -> Results:
        return self.with_torch(settings.geometry, needs, *operands)[1:]

    def decide(self, route: Route, geometry: Geometry, needs: Any, signature: Signature) -> Decision:
        if needs.x and needs.weight and has_one_pass(geometry, layouts_of(signature)[2].shape):
            both = judge(plan_both_grads, self.with_torch, route.backend, geometry, needs, signature)
            return Decision(route, geometry, both.run, (both,))
        signature, after_copies = copying(signature, _copies(geometry, signature, maps=2))
        for_x = for_weight = Part(plan_input_grad, self.with_torch, geometry, needs, signature, "it is not needed")
        if needs.x and layouts_of(signature)[2].shape[1] > 1:
            for_x = for_x._replace(reason=NOT_DEPTHWISE)
        elif needs.x:
            for_x = judge(plan_input_grad, self._input_with_torch, route.backend, geometry, ONLY_INPUT, signature)
        if needs.weight:
            settings, its_needs = FilterSettings(geometry, _allows_tf32(signature)), needs._replace(x=False)
            for_weight = judge(plan_filter_grad, self._filter_with_torch, route.backend, settings, its_needs, signature)
        rest = needs._replace(weight=False, bias=False) if for_weight.plan else needs
        rest = rest._replace(x=False) if for_x.plan else rest
        has_rest = any(rest)

        def run(operands: tuple[Any, ...]) -> Results:
            dx, dw, dbias = self.with_torch(geometry, rest, *operands) if has_rest else (None, None, None)
            if for_x.plan:
                [dx] = for_x.run(operands)
            if for_weight.plan:
                dw, dbias = for_weight.run(operands)
            return dx, dw, dbias

        return Decision(route, geometry, after_copies(run) if rest != needs else run, (for_x, for_weight))

    def save(self, ctx: Any, operands: tuple[Any, ...], results: Results) -> None:
        ctx.save_for_backward(*operands)

    def backward(self, ctx: Any, ddx: Tensor | None, ddw: Tensor | None, ddbias: Tensor | None) -> Results:
        (grad, x, weight), (needs_grad, needs_x, needs_weight) = ctx.saved_tensors, wanted(ctx)
        call = ctx.route, ctx.attrs
        for_grad = for_x = for_weight = None
        if needs_grad:
            for source, filters in ((ddx, weight), (x, ddw)):
                if source is not None and filters is not None:
                    [term] = CONVOLUTION(*call, THE_RESULT, source, filters, ddbias if for_grad is None else None)
                    for_grad = term if for_grad is None else for_grad + term
            if for_grad is None and ddbias is not None:
                for_grad = ddbias.view(-1, *[1] * (grad.dim() - 2)).expand(grad.shape)
        if needs_x and ddw is not None:
            for_x = Gradients(*self(*call, ONLY_INPUT, grad, x, ddw)).x
        if needs_weight and ddx is not None:
            for_weight = Gradients(*self(*call, ONLY_FILTER, grad, ddx, weight)).weight
        return for_grad, for_x, for_weight


CONVOLUTION, CONVOLUTION_GRADIENTS = Convolution(), ConvolutionGradients()


def parts_of(route: Route, geometry: Geometry, layouts: Sequence[Any], device: torch.device) -> dict[str, Part]:
    """The verdicts on a training step, for x, the filter and the bias. It takes the gradient to lie like the output."""
    x, weight, bias = layouts
    forward = CONVOLUTION.decision(route, geometry, THE_RESULT, signature_for(layouts, device))
    signature = signature_for([output_layout(geometry, x, weight.shape), x, weight], device)
    backward = CONVOLUTION_GRADIENTS.decision(route, geometry, Gradients(True, True, bias is not None), signature)
    names = ("input gradient", "filter gradient") if len(backward.parts) == 2 else ("both gradients",)
    return dict(zip(("forward", *names), forward.parts + backward.parts, strict=True))


def savings_in(parts: dict[str, Part]) -> Savings:
    forward, *gradients = (part.saved_us for part in parts.values())
    return Savings(forward, tuple(gradients) if len(gradients) == 2 else (gradients[0] / 2,) * 2)


def savings_of(route: Route, geometry: Geometry, layouts: Sequence[Layout | None], device: torch.device) -> Savings:
    return savings_in(parts_of(route, geometry, layouts, device))


def pack_geometry(geometry: Geometry) -> list[int]:
    return [*geometry[:-2], int(geometry.channels_last)]


def unpack_geometry(numbers: Sequence[Any]) -> Geometry:
    return Geometry(*numbers[:-1])._replace(channels_last=bool(numbers[-1]))


def following_layouts(geometry: Geometry, x: Layout, weight: Layout) -> Geometry:
    """A sequence's result keeps the layout that was asked for: Inductor chooses layouts for maps only."""
    return geometry if len(x.shape) == 3 else geometry._replace(channels_last=leads_to_channels_last(x, weight))


REGISTERED = RegisteredOperator(
    "conv2d",
    CONVOLUTION,
    Schema(
        pack_geometry,
        unpack_geometry,
        lambda geometry, operands: [output_layout(geometry, operands[0], operands[1].shape)],
        following=lambda geometry, operands: following_layouts(geometry, *operands[:2]),
    ),
    savings_of,
)
RegisteredOperator(
    "conv2d_backward",
    CONVOLUTION_GRADIENTS,
    Schema(
        pack_geometry,
        unpack_geometry,
        lambda geometry, operands: gradient_layouts(geometry, *operands[1:]),
        Gradients._make,
        lambda geometry, operands: following_layouts(geometry, *operands[1:]),
        has_gradient_first=True,
    ),
)
