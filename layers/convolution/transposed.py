"""The transposed convolution: an input gradient with a bias. Its own gradients are a convolution's other parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.convolution import formulas
from tilegrad.layers.convolution.ops import (
    CONVOLUTION,
    CONVOLUTION_GRADIENTS,
    ONLY_FILTER,
    Convolution,
    following_layouts,
    pack_geometry,
    savings_in,
    unpack_geometry,
)
from tilegrad.layers.core.decision import Part, Results
from tilegrad.layers.core.operator import THE_RESULT, wanted
from tilegrad.layers.core.registered import RegisteredOperator, Schema
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import Savings
from tilegrad.triton_kernels.convolution.geometry import Geometry, Gradients, transposed_layout
from tilegrad.triton_kernels.convolution.planning import plan_transposed
from tilegrad.triton_kernels.launch import Needs, signature_for
from tilegrad.triton_kernels.layout import Ints


def _axis_back(size: int, before: int, after: int, stride: int) -> tuple[int, int]:
    """Output padding of less than a stride adds no step. Then the padding is even, which ATen takes with no copy."""
    return (size, before) if before - after < stride else (size + min(after, 0), max(after, 0))


def _convolution_of(geometry: Geometry, out_shape: Ints) -> tuple[Geometry, Ints]:
    """The convolution that leads back to x, and the shape of its input: the output, less what only the bias reaches."""
    rows, bottom = _axis_back(out_shape[2], geometry.top, geometry.bottom, geometry.row_stride)
    columns, right = _axis_back(out_shape[3], geometry.left, geometry.right, geometry.column_stride)
    return geometry._replace(bottom=bottom, right=right), (*out_shape[:2], rows, columns)


class TransposedConvolution(Convolution):
    planner = plan_transposed

    def formula(self, geometry: Geometry, needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Results:
        return (formulas.convolve_transposed(geometry, x, weight, bias),)

    def backward(self, ctx: Any, grad: Tensor) -> Results:
        (x, weight), needs = ctx.saved_tensors, Gradients(*wanted(ctx))
        geometry, shape = _convolution_of(ctx.attrs, grad.shape)
        reached = grad if shape == grad.shape else grad[:, :, : shape[2], : shape[3]]
        dx = CONVOLUTION(ctx.route, geometry, THE_RESULT, reached, weight, None)[0] if needs.x else None
        dw = CONVOLUTION_GRADIENTS(ctx.route, geometry, ONLY_FILTER, x, reached, weight)[1] if needs.weight else None
        return dx, dw, grad.sum((0, 2, 3), dtype=weight.dtype) if needs.bias else None


TRANSPOSED = TransposedConvolution()


def parts_of(route: Route, geometry: Geometry, layouts: Sequence[Any], device: torch.device) -> dict[str, Part]:
    """The verdicts on a training step. It takes the gradient to lie like the output."""
    x, weight, _ = layouts
    [forward] = TRANSPOSED.decision(route, geometry, THE_RESULT, signature_for(layouts, device)).parts
    out = transposed_layout(geometry, x, weight.shape)
    geometry, shape = _convolution_of(geometry, out.shape)
    grad = out._replace(shape=shape)
    [for_x] = CONVOLUTION.decision(route, geometry, THE_RESULT, signature_for([grad, weight, None], device)).parts
    for_weight = CONVOLUTION_GRADIENTS.decision(route, geometry, ONLY_FILTER, signature_for([x, grad, weight], device))
    return {"forward": forward, "input gradient": for_x, "filter gradient": for_weight.parts[1]}


def savings_of(route: Route, geometry: Geometry, layouts: Sequence[Any], device: torch.device) -> Savings:
    return savings_in(parts_of(route, geometry, layouts, device))


REGISTERED = RegisteredOperator(
    "conv_transpose2d",
    TRANSPOSED,
    Schema(
        pack_geometry,
        unpack_geometry,
        lambda geometry, operands: [transposed_layout(geometry, operands[0], operands[1].shape)],
        following=lambda geometry, operands: following_layouts(geometry, *operands[:2]),
    ),
    savings_of,
)
