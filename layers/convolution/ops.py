"""A convolution and its gradients as two operators that differentiate into each other.

So a derivative of any order costs a fixed number of calls, where PyTorch's double backward loops over the groups.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.operator import ONE, RegisteredOperator, Results, as_layout, wanted
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.convolution.geometry import Geometry, gradient_layouts, output_layout
from tilegrad.triton_kernels.convolution.planning import FilterSettings, plan_filter_grad, plan_forward, plan_input_grad
from tilegrad.triton_kernels.convolution.routes import NO_GAIN, gains_per_product
from tilegrad.triton_kernels.convolution.sliding_tiles import MAX_TAPS
from tilegrad.triton_kernels.launch import Needs
from tilegrad.triton_kernels.layout import Layout, is_channels_last, layout_of

ONLY_INPUT, ONLY_FILTER = (True, False, False), (False, True, False)
MIN_REORDERED_ELEMENTS = 2**18


def filter_settings(geometry: Geometry, dtype: torch.dtype, weight: Tensor) -> FilterSettings:
    """Depthwise filters keep float32 accuracy. Others follow cuDNN's setting, which may change between calls."""
    may_round = dtype == torch.float32 and weight.shape[1] > 1
    return FilterSettings(geometry, may_round and torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def evenly_padded(geometry: Geometry, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """ATen pads both sides alike, so `x` gets the rest of the padding first."""
    rows, columns = min(geometry.top, geometry.bottom), min(geometry.left, geometry.right)
    rest = geometry.left - columns, geometry.right - columns, geometry.top - rows, geometry.bottom - rows
    return (x if rest == (0, 0, 0, 0) else F.pad(x, rest)), (rows, columns)


def _like(parameter: Any, x: Tensor) -> Any:
    """Under autocast, parameters arrive in float32 so that a kernel can read them in place."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(x.dtype)


def _in_format_of(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """A permute after a convolution sends back a gradient in the other memory format.

    The kernels for small filters would use a fraction of each fetch of it, twice over. ATen makes this copy too.
    """
    if grad.numel() < MIN_REORDERED_ELEMENTS or 0 in grad.stride() or weight.shape[2] * weight.shape[3] > MAX_TAPS:
        return grad
    is_last = is_channels_last(x.shape, x.stride())
    return grad.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


class _ConvolutionOperator(RegisteredOperator):
    def unpack(self, numbers: Sequence[int]) -> Geometry:
        return Geometry(*numbers)

    def has_kernels(self, backend: str, geometry: Geometry, x: Tensor, weight: Tensor) -> bool:
        return backend == "triton" or gains_per_product(geometry, layout_of(x), weight.shape, False) != NO_GAIN


class Convolution(_ConvolutionOperator):
    planner = plan_forward

    def formula(self, geometry: Geometry, needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Results:  # type: ignore[override]
        padded, padding = evenly_padded(geometry, x)
        weight, bias = _like(weight, x), _like(bias, x)
        return (F.conv2d(padded, weight, bias, geometry.strides, padding, geometry.dilations, geometry.groups),)

    def run_eagerly(self, route: Route, geometry: Geometry, needs: Needs, operands: tuple[Any, ...]) -> Results:
        if operands[1].shape[1] == 1:
            return super().run_eagerly(route, geometry, needs, operands)
        return (compat.unshared(self.formula(geometry, needs, *operands)[0]),)

    def save(self, ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:  # type: ignore[override]
        ctx.save_for_backward(x, weight)

    def backward(self, ctx: Any, grad: Tensor) -> Results:  # type: ignore[override]
        return GRADIENTS(ctx.route, ctx.attrs, wanted(ctx), grad, *ctx.saved_tensors)

    def layouts(self, geometry: Geometry, operands: Sequence[Any]) -> list[Layout]:
        return [output_layout(geometry, operands[0], operands[1].shape)]

    def beats_inductor(self, backend: str, geometry: Geometry, operands: tuple[Any, ...]) -> bool:
        return self.has_kernels(backend, geometry, operands[0], operands[1])


class ConvolutionGradients(_ConvolutionOperator):
    """dx, dw and the bias gradient, from grad, x and the filter. Each of the first two may be a kernel's or ATen's."""

    def formula(self, geometry: Geometry, needs: Needs, grad: Tensor, x: Tensor, weight: Tensor) -> Results:  # type: ignore[override]
        dx = dw = dbias = None
        if needs[0] or needs[1]:
            padded, padding = evenly_padded(geometry, x)
            settings = geometry.strides, padding, geometry.dilations, False, (0, 0), geometry.groups
            mask = needs[0], needs[1], False
            dx, dw, _ = torch.ops.aten.convolution_backward(
                _like(grad, x), padded, _like(weight, x), None, *settings, mask
            )
            if needs[0] and padded is not x:
                dx = dx.narrow(2, geometry.top - padding[0], x.shape[2]).narrow(
                    3, geometry.left - padding[1], x.shape[3]
                )
        if needs[2]:
            dbias = grad.sum((0, 2, 3), dtype=weight.dtype)
        return dx if needs[0] else None, _like(dw, weight) if needs[1] else None, dbias

    def with_torch(self, geometry: Geometry, needs: Needs, grad: Tensor, x: Tensor, weight: Tensor) -> Results:  # type: ignore[override]
        dx, dw, dbias = self.formula(geometry, needs, grad, x, weight)
        if dw is not None and dw.stride() != weight.stride():
            dw = as_layout(dw, gradient_layouts(layout_of(x), layout_of(weight))[1])
        return compat.unshared(dx), compat.unshared(dw), dbias

    def _filter_with_torch(self, settings: FilterSettings, needs: Needs, *operands: Tensor) -> Results:
        return self.with_torch(settings.geometry, needs, *operands)[1:]

    def _input_with_torch(self, geometry: Geometry, needs: Needs, *operands: Tensor) -> Results:
        return self.with_torch(geometry, needs, *operands)[:1]

    def run_eagerly(self, route: Route, geometry: Geometry, needs: Needs, operands: tuple[Any, ...]) -> Results:
        (grad, x, weight), backend = operands, route.backend
        if (grad.stride(1) == 1) != (x.stride(1) == 1):
            operands = _in_format_of(x, grad, weight), x, weight
        dx = dw = dbias = None
        if needs[0] and weight.shape[1] == 1:
            plan = routing.select(plan_input_grad, self._input_with_torch, backend, geometry, ONLY_INPUT, operands)
            if plan:
                [dx] = plan.run(operands)
        if needs[1]:
            settings, its_needs = filter_settings(geometry, x.dtype, weight), (False, True, needs[2])
            if plan := routing.select(
                plan_filter_grad, self._filter_with_torch, backend, settings, its_needs, operands
            ):
                dw, dbias = plan.run(operands)
        rest = needs[0] and dx is None, needs[1] and dw is None, needs[2] and dbias is None
        if not any(rest):
            return dx, dw, dbias
        others = self.with_torch(geometry, rest, *operands)
        return tuple([other if own is None else own for own, other in zip((dx, dw, dbias), others, strict=True)])

    def save(self, ctx: Any, *operands: Tensor) -> None:
        ctx.save_for_backward(*operands)

    def backward(self, ctx: Any, ddx: Tensor | None, ddw: Tensor | None, ddbias: Tensor | None) -> Results:  # type: ignore[override]
        (grad, x, weight), (needs_grad, needs_x, needs_weight) = ctx.saved_tensors, wanted(ctx)
        call = ctx.route, ctx.attrs
        for_grad = for_x = for_weight = None
        if needs_grad:
            for source, filters in ((ddx, weight), (x, ddw)):
                if source is not None and filters is not None:
                    [term] = CONVOLUTION(*call, ONE, source, filters, ddbias if for_grad is None else None)
                    for_grad = term if for_grad is None else for_grad + term
            if for_grad is None and ddbias is not None:
                for_grad = ddbias.view(-1, 1, 1).expand(grad.shape)
        if needs_x and ddw is not None:
            for_x = self(*call, ONLY_INPUT, grad, x, ddw)[0]
        if needs_weight and ddx is not None:
            for_weight = self(*call, ONLY_FILTER, grad, ddx, weight)[1]
        return for_grad, for_x, for_weight

    def layouts(self, geometry: Geometry, operands: Sequence[Any]) -> list[Layout]:
        return gradient_layouts(operands[1], operands[2])

    def beats_inductor(self, backend: str, geometry: Geometry, operands: tuple[Any, ...]) -> bool:
        return self.has_kernels(backend, geometry, operands[1], operands[2])


CONVOLUTION, GRADIENTS = Convolution("conv2d"), ConvolutionGradients("conv2d_backward")
