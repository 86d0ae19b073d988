"""Plans a convolution, its input gradient and its filter gradient, each on the kernel that suits it."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import torch

from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.convolution import banded, direct, gemm, sliding, sliding_tiles
from tilegrad.triton_kernels.convolution.geometry import (
    Geometry,
    Gradients,
    Stencil,
    gradient_layouts,
    output_layout,
    stencil_of,
)
from tilegrad.triton_kernels.convolution.problem import Correlation, FilterGradient
from tilegrad.triton_kernels.convolution.routes import expected_gains
from tilegrad.triton_kernels.launch import LimitError, Needs, Operand, Plan, Planner
from tilegrad.triton_kernels.layout import Ints, is_channels_last, next_power_of_2
from tilegrad.triton_kernels.tuning import bucket

MAX_FILTER_SIDE = 127
MAX_SPACING = 2**16  # stride, dilation and padding

KERNELS: dict[str, ModuleType] = {"sliding": sliding, "banded": banded, "direct": direct, "gemm": gemm}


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
    geometry, allow_tf32 = settings
    filters, group_channels, height, width = weight.shape
    traits = (
        f"{group_channels}to{filters // geometry.groups}" + ("tf32" if allow_tf32 else ""),
        "k{}x{}s{}x{}d{}x{}".format(height, width, *geometry.strides, *geometry.dilations),
        "nhwc" if geometry.channels_last else "nchw",
        f"w{next_power_of_2(x.shape[3])}c{next_power_of_2(x.shape[1])}",
    )
    gain = getattr(expected_gains(geometry, x.layout, weight.shape, allow_tf32), part)
    return plan.choose(bucket(f"conv2d_{part}", x.dtype, x.numel, *traits), candidates, gain)


def _correlate(plan: Plan, part: str, geometry: Geometry, x: Operand, problem: Correlation) -> list[Operand]:
    check_limits(geometry, problem.weight.shape)
    by_rows, by_bands = sliding_tiles.correlation_candidates(problem), banded.correlation_candidates(problem)
    is_banded = _suits_bands(problem.out, problem.stencil) and 8 < problem.out.shape[3] <= 32
    candidates = by_bands + by_rows if is_banded else by_rows + by_bands
    candidates = candidates or direct.correlation_candidates(problem)
    config = _choose(plan, part, FilterSettings(geometry, False), x, problem.weight, candidates)
    KERNELS[config.kwargs["kernel"]].correlate(plan, problem, config)
    return [problem.out]


@Planner
def plan_forward(
    plan: Plan, geometry: Geometry, needs: Needs, x: Operand, weight: Operand, bias: Operand | None
) -> list[Operand]:
    """For depthwise filters only."""
    out = plan.allocate(output_layout(geometry, x.layout, weight.shape))
    problem = Correlation(x, weight, bias, out, stencil_of(geometry, weight.shape), flipped=False, card=plan.card)
    return _correlate(plan, "forward", geometry, x, problem)


@Planner
def plan_input_grad(
    plan: Plan, geometry: Geometry, needs: Needs, grad: Operand, x: Operand, weight: Operand
) -> list[Operand]:
    """For depthwise filters only. `x` gives the result its shape."""
    dx = plan.allocate(gradient_layouts(geometry, x.layout, weight.layout).x)
    problem = Correlation(
        grad,
        weight,
        None,
        dx,
        stencil_of(geometry, weight.shape).transposed(),
        flipped=True,
        card=plan.card,
    )
    return _correlate(plan, "input_grad", geometry, x, problem)


@Planner
def plan_filter_grad(
    plan: Plan, settings: FilterSettings, needs: Gradients, grad: Operand, x: Operand, weight: Operand
) -> list[Operand | None]:
    """dw and, if needed, the bias gradient. `weight` gives them their shape, strides and dtype."""
    check_limits(settings.geometry, weight.shape)
    layouts = gradient_layouts(settings.geometry, x.layout, weight.layout)
    dw, dbias = plan.allocate(layouts.weight), plan.allocate(layouts.bias) if needs.bias else None
    stencil = stencil_of(settings.geometry, weight.shape)
    problem = FilterGradient(x, grad, dw, dbias, stencil, settings.allow_tf32, plan.card)
    by_rows, by_bands = sliding_tiles.filter_candidates(problem), banded.filter_candidates(problem)
    is_banded = _suits_bands(x, stencil) and (8 if stencil.rows.size > 3 else 16) < x.shape[3] <= 64
    candidates = by_bands + by_rows if is_banded else by_rows + by_bands
    config = _choose(plan, "filter_grad", settings, x, weight, candidates or gemm.filter_candidates(problem))
    KERNELS[config.kwargs["kernel"]].filter_gradient(plan, problem, config)
    return [dw, dbias]


def _suits_bands(maps: Operand, stencil: Stencil) -> bool:
    """On an H100 tensor cores win for small filters too, in NCHW half precision, on maps of the right width."""
    is_half = maps.dtype in (torch.float16, torch.bfloat16)
    return is_half and not is_channels_last(maps.shape, maps.strides) and stencil.rows.size == stencil.columns.size > 1
