"""A run: a norm with its activation; or a depthwise convolution with such a norm before it, after it, or both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilegrad.triton_kernels.convolution.geometry import Geometry
from tilegrad.triton_kernels.layout import Ints, Layout, dense, format_order, order_of_format, same_addresses

FUSED_FILTER_SIDES = (3, 5)  # Both gradients of a larger filter do not fit in a thread's registers.


class Norm(NamedTuple):
    uses_batch: bool  # its statistics, and not the running ones
    momentum: float | None  # None for a cumulative average
    eps: float
    activation: str | None
    keeps_output: bool = False  # for the backward pass, in place of its residual. That serves only a ReLU.


class NormRun(NamedTuple):
    """A norm by itself is `after`, with no geometry. Only that may have a residual."""

    before: Norm | None
    geometry: Geometry | None
    after: Norm | None


class NormTensors(NamedTuple):
    """Any may be None."""

    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    counter: Any = None


class Variables(NamedTuple):
    """One thing for each operand that has a gradient: itself, that gradient, or whether it is needed."""

    x: Any = None
    residual: Any = None
    conv_weight: Any = None
    conv_bias: Any = None
    before_weight: Any = None
    before_bias: Any = None
    after_weight: Any = None
    after_bias: Any = None


class Outputs(NamedTuple):
    """One thing for each result of a run. All but the first are for the backward pass."""

    out: Any
    middle: Any = None  # the convolution's output, if a norm follows it
    before_table: Any = None
    after_table: Any = None


NO_NORM = NormTensors()


def join_operands(
    x: Any, residual: Any = None, parameters: Any = (None, None), before: Any = NO_NORM, after: Any = NO_NORM
) -> tuple[Any, ...]:
    """`Variables`, and then each norm's buffers. `parameters` are the convolution's."""
    return x, residual, *parameters, *before[:2], *after[:2], *before[2:], *after[2:]


def split_operands(operands: Sequence[Any]) -> tuple[Variables, NormTensors, NormTensors]:
    before, after = NormTensors(*operands[4:6], *operands[8:11]), NormTensors(*operands[6:8], *operands[11:14])
    return Variables(*operands[:8]), before, after


def fusable_filter(channels: int, filter_shape: Sequence[int], strides: Ints, dilations: Ints) -> bool:
    filters, group_channels, side, width = filter_shape
    is_usual = side == width and side in FUSED_FILTER_SIDES and strides in ((1, 1), (2, 2)) and dilations == (1, 1)
    return is_usual and filters == channels and group_channels == 1


def is_fusable(geometry: Geometry, channels: int, filter_shape: Sequence[int]) -> bool:
    """With more padding, some outputs would belong to no lane of the backward kernel."""
    is_usual, side = fusable_filter(channels, filter_shape, geometry.strides, geometry.dilations), filter_shape[2]
    return is_usual and geometry.top + geometry.bottom < side and geometry.left + geometry.right < side


def input_layout(run: NormRun, x: Layout) -> Layout:
    """The dense layout in which x is taken, and its gradient given. A lone norm's output has it too."""
    if run.geometry:
        return run.geometry.laid_out(x.shape, x.dtype)
    is_transposed = len(x.shape) not in (4, 5) and x.strides[1] == 1 and math.prod(x.shape[2:]) > 1
    order = order_of_format(len(x.shape), True) if is_transposed else format_order(x.shape, x.strides)
    layout = dense(x.shape, order, x.dtype)
    return x if same_addresses(x, layout.strides) else layout
