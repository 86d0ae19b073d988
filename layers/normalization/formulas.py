"""A run in plain PyTorch, for transforms and for gradients that will be differentiated again."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.convolution.ops import CONVOLUTION
from tilegrad.layers.core import compat
from tilegrad.layers.core.operator import THE_RESULT, present, spread
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.layout import is_channels_last
from tilegrad.triton_kernels.normalization.run import Norm, NormRun, NormTensors, Outputs, Variables


def activate(z: Tensor, activation: str | None, in_place: bool = False) -> Tensor:
    if activation is None:
        return z
    return F.gelu(z) if activation == "gelu" else getattr(F, activation)(z, in_place)


def through_activation(grad: Tensor, z: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return grad
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, z, 0)
    if activation == "relu6":
        return torch.ops.aten.hardtanh_backward(grad, z, 0, 6)
    return getattr(torch.ops.aten, f"{activation}_backward")(grad, z)


def may_mislead_aten(x: Tensor) -> bool:
    """An axis of size 1 can hide a memory format. ATen's CPU backward then reads x and its gradient as if alike."""
    return x.is_cpu and x.dim() > 3 and 1 in x.shape


def batch_norm(norm: Norm, tensors: NormTensors, x: Tensor) -> Tensor:
    is_eager = not (is_dynamo_compiling() or compat.is_recording()) and compat.is_plain_type(x)
    if is_eager and may_mislead_aten(x):  # With fewer axes there is one format.
        if not is_channels_last(x.shape, x.stride()):
            return batch_norm(norm, tensors, x.flatten(2)).reshape(x.shape)
        pixels = x.movedim(1, -1)
        return batch_norm(norm, tensors, pixels.flatten(0, -2)).reshape(pixels.shape).movedim(-1, 1)
    weight, bias, mean, variance, _ = tensors
    if is_eager and x.is_cpu:  # In channels_last that backward also ignores the strides of the vectors that it reads.
        weight = None if weight is None else weight.contiguous()
        if not norm.uses_batch:
            mean, variance = mean.contiguous(), variance.contiguous()
    return F.batch_norm(x, mean, variance, weight, bias, norm.uses_batch, norm.momentum or 0.0, norm.eps)


def compute(
    route: Route, run: NormRun, given: Variables, before: Any, after: Any, normalize: Callable[..., Tensor] = batch_norm
) -> Tensor:
    """`normalize(norm, before or after, x)` stands for each norm."""
    x = given.x
    if run.before:
        x = activate(normalize(run.before, before, x), run.before.activation)
    if run.geometry:
        [x] = CONVOLUTION(route, run.geometry, THE_RESULT, x, given.conv_weight, given.conv_bias)
    if run.after:
        x = normalize(run.after, after, x)
        x = activate(x if given.residual is None else x + given.residual, run.after.activation)
    return x


def _norm_again(norm: Norm, saved: tuple[Any, Any, Tensor], x: Tensor) -> Tensor:
    """In primitives, since ATen's norm has no third derivative. It moves no running statistics."""
    weight, bias, table = saved
    wide, along = x.to(table.dtype), (-1, *[1] * (x.dim() - 2))
    mean, inverse_deviation = table[0].view(along), table[1].view(along)
    if norm.uses_batch:
        variance, mean = torch.var_mean(wide, (0, *range(2, x.dim())), correction=0, keepdim=True)
        inverse_deviation = torch.rsqrt(variance + norm.eps)
    z = (wide - mean) * (inverse_deviation if weight is None else inverse_deviation * weight.view(along))
    return (z if bias is None else z + bias.view(along)).to(x.dtype)


def gradients(route: Route, run: NormRun, needs: Variables, grad: Tensor, *saved: Any) -> Variables:
    """By autograd, on the run computed anew. Without aliases, an operand made from another would count twice."""
    given, kept, dresidual = Variables(*saved[:8]), Outputs(None, *saved[8:]), None
    if run.after and run.after.keeps_output:
        grad = through_activation(grad, given.residual, "relu")
        dresidual, needs = grad if needs.residual else None, needs._replace(residual=False)
        run, given = run._replace(after=run.after._replace(activation=None)), given._replace(residual=None)
    found: Any = ()
    if any(needs):
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            given = Variables(*(it.view_as(it) if need else it for it, need in zip(given, needs, strict=True)))
            before = given.before_weight, given.before_bias, kept.before_table
            out = compute(
                route, run, given, before, (given.after_weight, given.after_bias, kept.after_table), _norm_again
            )
        wanted = present([it if need else None for it, need in zip(given, needs, strict=True)])
        found = torch.autograd.grad(out, wanted, grad, create_graph=is_recorded)
    results = Variables(*spread(found, needs))
    return results if dresidual is None else results._replace(residual=dresidual)
