"""Plans a convolution, its transpose and its gradients, each on the kernel that suits it."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import torch

from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.convolution import banded, direct, gemm, sequence, sliding, sliding_tiles
from tilegrad.triton_kernels.convolution.geometry import (
    Geometry,
    Gradients,
    Stencil,
    as_maps,
    gradient_layouts,
    has_channels_last,
    output_layout,
    stencil_of,
    transposed_layout,
)
from tilegrad.triton_kernels.convolution.problem import BothGradients, Correlation, FilterGradient
from tilegrad.triton_kernels.convolution.routes import expected_gains
from tilegrad.triton_kernels.launch import LimitError, Needs, Operand, Plan, Planner
from tilegrad.triton_kernels.layout import Ints, is_channels_last, next_power_of_2
from tilegrad.triton_kernels.tuning import bucket

MAX_FILTER_SIDE = 127
MAX_SPACING = 2**16  # stride, dilation and padding

KERNELS: dict[str, ModuleType] = {
    "sliding": sliding,
    "banded": banded,
    "direct": direct,
    "gemm": gemm,
    "sequence": sequence,
}


class FilterSettings(NamedTuple):
    geometry: Geometry
    allow_tf32: bool


def check_limits(geometry: Geometry, filter_shape: Ints) -> None:
    if max(filter_shape[2:]) > MAX_FILTER_SIDE:
        raise LimitError(f"the filter is {filter_shape[2:]}, and the kernels take sides of at most {MAX_FILTER_SIDE}")
    if (
        max(*geometry.strides, *geometry.dilations, geometry.top, geometry.bottom, geometry.left, geometry.right)
        > MAX_SPACING
    ):
        raise LimitError(f"the kernels take strides, dilations and paddings of at most {MAX_SPACING}, got {geometry}")


def _choose(
    plan: Plan, part: str, settings: FilterSettings, x: Operand, weight: Operand, candidates: list[Config]
) -> Config:
    """`x` is the convolution's input, and so a transposed one's output."""
    geometry, allow_tf32 = settings
    filters, group_channels, height, width = as_maps(weight).shape
    names = ["nchw", "nhwc"][geometry.channels_last]
    if len(x.shape) == 3:
        names = "-".join(["ncl", "nlc"][it] for it in (has_channels_last(x.shape, x.strides), geometry.channels_last))
    traits = (
        f"{group_channels}to{filters // geometry.groups}" + ("tf32" if allow_tf32 else ""),
        "k{}x{}s{}x{}d{}x{}".format(height, width, *geometry.strides, *geometry.dilations),
        names,
        f"w{next_power_of_2(x.shape[-1])}c{next_power_of_2(x.shape[1])}",
    )
    gain = getattr(expected_gains(geometry, x.layout, weight.shape, allow_tf32), part)
    return plan.choose(bucket(f"conv{len(x.shape) - 2}d_{part}", x.dtype, x.numel, *traits), candidates, gain)


def _correlate(
    plan: Plan,
    part: str,
    geometry: Geometry,
    x: Operand,
    source: Operand,
    weight: Operand,
    bias: Operand | None,
    out: Operand,
) -> list[Operand]:
    check_limits(geometry, weight.shape)
    stencil, is_flipped = stencil_of(geometry, weight.shape), part != "forward"
    taken = stencil.transposed() if is_flipped else stencil
    problem = Correlation(as_maps(source), as_maps(weight), bias, as_maps(out), taken, is_flipped, plan.card)
    if len(x.shape) == 3:
        candidates = sequence.correlation_candidates(problem)
    else:
        by_rows, by_bands = sliding_tiles.correlation_candidates(problem), banded.correlation_candidates(problem)
        is_banded = _suits_bands(out, stencil) and 8 < out.shape[3] <= 32
        candidates = by_bands + by_rows if is_banded else by_rows + by_bands
    if not candidates or geometry.row_dilation > 1:
        candidates += direct.correlation_candidates(problem)
    config = _choose(plan, part, FilterSettings(geometry, False), x, weight, candidates)
    KERNELS[config.kwargs["kernel"]].correlate(plan, problem, config)
    return [out]


@Planner
def plan_forward(
    plan: Plan, geometry: Geometry, needs: Needs, x: Operand, weight: Operand, bias: Operand | None
) -> list[Operand]:
    """For depthwise filters only."""
    out = plan.allocate(output_layout(geometry, x.layout, weight.shape))
    return _correlate(plan, "forward", geometry, x, x, weight, bias, out)


@Planner
def plan_input_grad(
    plan: Plan, geometry: Geometry, needs: Needs, grad: Operand, x: Operand, weight: Operand
) -> list[Operand]:
    """For depthwise filters only. `x` gives the result its shape."""
    dx = plan.allocate(gradient_layouts(geometry, x.layout, weight.layout).x)
    return _correlate(plan, "input_grad", geometry, x, grad, weight, None, dx)


@Planner
def plan_transposed(
    plan: Plan, geometry: Geometry, needs: Needs, x: Operand, weight: Operand, bias: Operand | None
) -> list[Operand]:
    """For one output channel in each group. It is an input gradient with a bias."""
    out = plan.allocate(transposed_layout(geometry, x.layout, weight.shape))
    return _correlate(plan, "transposed", geometry, out, x, weight, bias, out)


@Planner
def plan_filter_grad(
    plan: Plan, settings: FilterSettings, needs: Gradients, grad: Operand, x: Operand, weight: Operand
) -> list[Operand | None]:
    """dw and, if needed, the bias gradient. `weight` gives them their shape, strides and dtype."""
    check_limits(settings.geometry, weight.shape)
    layouts = gradient_layouts(settings.geometry, x.layout, weight.layout)
    dw, dbias = plan.allocate(layouts.weight), plan.allocate(layouts.bias) if needs.bias else None
    stencil = stencil_of(settings.geometry, weight.shape)
    problem = FilterGradient(as_maps(x), as_maps(grad), as_maps(dw), dbias, stencil, settings.allow_tf32, plan.card)
    if len(x.shape) == 3:
        candidates = sequence.filter_candidates(problem)
    else:
        by_rows, by_bands = sliding_tiles.filter_candidates(problem), banded.filter_candidates(problem)
        is_banded = _suits_bands(x, stencil) and (8 if stencil.rows.size > 3 else 16) < x.shape[3] <= 64
        candidates = by_bands + by_rows if is_banded else by_rows + by_bands
    if not candidates or settings.geometry.row_dilation > 1:
        candidates += gemm.filter_candidates(problem)
    config = _choose(plan, "filter_grad", settings, x, weight, candidates)
    KERNELS[config.kwargs["kernel"]].filter_gradient(plan, problem, config)
    return [dw, dbias]


def has_one_pass(geometry: Geometry, filter_shape: Ints) -> bool:
    """Whether `plan_both_grads` takes a convolution. Its kernel needs each step of grad in some window of x."""
    if len(filter_shape) != 3 or filter_shape[:2] != (geometry.groups, 1) or filter_shape[2] > sequence.FEW_TAPS:
        return False
    is_plain = geometry.column_stride == geometry.column_dilation == 1
    return is_plain and max(geometry.left, geometry.right) < filter_shape[2]


@Planner
def plan_both_grads(
    plan: Plan, geometry: Geometry, needs: Gradients, grad: Operand, x: Operand, weight: Operand
) -> list[Operand | None]:
    """dx, dw and, if needed, the bias gradient, from one pass over grad."""
    layouts = gradient_layouts(geometry, x.layout, weight.layout)
    results = [plan.allocate(layout) if need else None for layout, need in zip(layouts, needs, strict=True)]
    grads, maps, filters, dx, dw, dbias = map(as_maps, (grad, x, weight, *results))
    problem = BothGradients(
        grads, maps, filters, dx, dw, dbias, stencil_of(geometry, weight.shape).transposed(), plan.card
    )
    candidates = sequence.both_gradients_candidates(problem)
    sequence.both_gradients(
        plan, problem, _choose(plan, "both_grads", FilterSettings(geometry, False), x, weight, candidates)
    )
    return results


def _suits_bands(maps: Operand, stencil: Stencil) -> bool:
    """On an H100 tensor cores win for small filters too, in NCHW half precision, on maps of the right width."""
    is_half = maps.dtype in (torch.float16, torch.bfloat16)
    is_square = stencil.rows.size == stencil.columns.size > 1 and stencil.fan_out == 1
    return is_half and is_square and not is_channels_last(maps.shape, maps.strides)
