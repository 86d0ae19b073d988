"""What stands in for a run's kernels: ATen's own, with the same results and the same tensors saved."""

from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.convolution import formulas as convolution
from tilegrad.layers.core.operator import as_layout
from tilegrad.layers.normalization.formulas import activate, may_mislead_aten, through_activation
from tilegrad.triton_kernels.convolution.geometry import Gradients
from tilegrad.triton_kernels.layout import layout_of
from tilegrad.triton_kernels.normalization.planning import gradient_layouts_of_run, layouts_of_run
from tilegrad.triton_kernels.normalization.run import Norm, NormRun, NormTensors, Outputs, Variables, split_operands
from tilegrad.triton_kernels.primitives import accumulator


def _norm(norm: Norm, tensors: NormTensors, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the table."""
    weight, bias, running_mean, running_var, counter = tensors
    if counter is not None:
        counter.add_(1)
    momentum, dtype = 1 / float(counter) if norm.momentum is None else norm.momentum, accumulator(x.dtype)
    z, mean, inverse_deviation = torch.native_batch_norm(x, *tensors[:4], norm.uses_batch, momentum, norm.eps)
    if not norm.uses_batch:
        mean, inverse_deviation = running_mean, (running_var.to(dtype) + norm.eps).rsqrt_()
    weight, bias = torch.ones_like(mean) if weight is None else weight, torch.zeros_like(mean) if bias is None else bias
    variance = (inverse_deviation.to(dtype) ** -2 - norm.eps).clamp_(min=0)
    table = torch.stack((mean, inverse_deviation, weight, bias, variance))
    return activate(z if residual is None else z.add_(residual), norm.activation, in_place=True), table


def forward(run: NormRun, needs: Outputs, *operands: Any) -> Outputs:
    given, before, after = split_operands(operands)
    layouts = layouts_of_run(run, layout_of(given.x), given.conv_weight)
    x, middle, before_table, after_table = given.x, None, None, None
    if run.before:
        x, before_table = _norm(run.before, before, x, None)
    if run.geometry:
        x = as_layout(convolution.convolve(run.geometry, x, given.conv_weight, given.conv_bias), layouts[1])
        middle = x if needs.middle else None
    if run.after:
        x, after_table = _norm(run.after, after, x, given.residual)
    return Outputs(as_layout(x, layouts[1]), middle, before_table, after_table)


def _normalized(x: Tensor, table: Tensor) -> Tensor:
    mean, inverse_deviation, weight, bias, _ = table
    return torch.native_batch_norm(x, weight * inverse_deviation, bias, mean, torch.ones_like(mean), False, 0, 0)[0]


def _norm_gradients(norm: Norm, table: Tensor, dz: Tensor, x: Tensor, *needs: bool) -> tuple[Any, Any, Any]:
    """Those of x, the weight and the bias."""
    if not any(needs):
        return None, None, None
    if may_mislead_aten(x) and dz.stride() != x.stride():
        dz = torch.empty_like(x).copy_(dz)
    mean, inverse_deviation, weight, *_ = table
    running = (None, None) if norm.uses_batch else (mean, inverse_deviation**-2)
    statistics = *running, mean, inverse_deviation, norm.uses_batch, 0
    return torch.ops.aten.native_batch_norm_backward(dz, x, weight, *statistics, needs)


def backward(run: NormRun, needs: Variables, grad: Tensor, *saved: Any) -> Variables:
    given, kept, found = Variables(*saved[:8]), Outputs(None, *saved[8:]), Variables()
    reaches_convolution = run.geometry is not None and any(needs[:6])
    if norm := run.after:
        x, z = given.x if kept.middle is None else kept.middle, given.residual
        if norm.activation and not norm.keeps_output:
            z = _normalized(x, kept.after_table) if z is None else _normalized(x, kept.after_table).add_(z)
        dz = through_activation(grad, z, norm.activation)
        its_needs = reaches_convolution or needs.x, needs.after_weight, needs.after_bias
        grad, dweight, dbias = _norm_gradients(norm, kept.after_table, dz, x, *its_needs)
        found = Variables(grad, dz, after_weight=dweight, after_bias=dbias)
    if run.geometry and reaches_convolution:
        norm, its_needs = run.before, (needs.x, needs.before_weight, needs.before_bias)
        z = _normalized(given.x, kept.before_table) if norm else given.x
        source, wanted = activate(z, norm and norm.activation), Gradients(any(its_needs), *needs[2:4])
        dx, dw, dbias = convolution.gradients(run.geometry, wanted, grad, source, given.conv_weight)
        found = found._replace(x=dx, conv_weight=dw, conv_bias=dbias)
        if norm and wanted.x:
            dz = through_activation(dx, z, norm.activation)
            dx, dweight, dbias = _norm_gradients(norm, kept.before_table, dz, given.x, *its_needs)
            found = found._replace(x=dx, before_weight=dweight, before_bias=dbias)
    layouts = gradient_layouts_of_run(run, Variables(*(it if it is None else layout_of(it) for it in given)))
    return Variables(*(as_layout(*pair) if need else None for *pair, need in zip(found, layouts, needs, strict=True)))
