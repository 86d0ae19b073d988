"""Where "auto" picks a convolution kernel, and where PyTorch. A tuning table overrides every rule."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import torch

from tilegrad.triton_kernels.cards import BYTES_PER_US
from tilegrad.triton_kernels.convolution.geometry import Geometry, has_channels_last, stencil_of
from tilegrad.triton_kernels.convolution.sequence import FEW_TAPS, MAX_TAPS
from tilegrad.triton_kernels.convolution.sliding_tiles import fits
from tilegrad.triton_kernels.layout import Ints, Layout

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
HALF, ANY = (FP16, BF16), (FP16, BF16, FP32)
NCHW, NHWC = False, True
SMALL, LARGE = range(3, 6), range(9, 128)
MAX_TIMED_BAND_COLUMNS = 64
MIN_ROWS = 4  # for a lane to walk down
MIN_STEPS = 64  # A shorter sequence leaves most of a tile idle.

# What a rule rests on. TIMED: this kernel design beat PyTorch on an H100. ESTIMATED: its time, estimated from its
# machine code, beats PyTorch's timed cost by 1.3x or is within 1.2x of the memory floor. Estimates of the forward
# kernel read low, and are divided by 0.8 first. Those of the banded and GEMM kernels are too rough to use.
# ATen's own kernels take NCHW maps and sequences, except in float16 with no dilation. For each result they were timed
# at 5 ps and 0.45 for each tap forward, at more for the input gradient, and at 1.3 for each tap for the filter's.
TIMED, ESTIMATED = "timed", "estimated"


class Gains(NamedTuple):
    """Device time that the kernel saves over PyTorch. Zero means that PyTorch runs."""

    forward: float = 0
    input_grad: float = 0
    filter_grad: float = 0

    @property
    def transposed(self) -> float:
        return self.input_grad

    @property
    def both_grads(self) -> float:
        return self.input_grad + self.filter_grad


class Rule(NamedTuple):
    filter_sizes: Container[int]
    stride: int
    channels_last: bool
    dtypes: Container[torch.dtype]
    gains: Gains  # in picoseconds for each multiply-add. Their sizes decide only when a converted layer steps aside.
    basis: str


# fmt: off
DEPTHWISE_RULES = (
    #    filter       stride      dtypes              forward input  filter
    Rule(SMALL,       1,    NCHW, (BF16, FP32), Gains(0.6,    0.8,   1.2),   TIMED),
    Rule(SMALL,       1,    NCHW, (FP16,),      Gains(0.05,   0.06,  0.2),   TIMED),
    Rule((6, 7),      1,    NCHW, ANY,          Gains(0.6,    0.8,   1.2),   TIMED),
    Rule((3,),        2,    NCHW, ANY,          Gains(0,      0,     0.9),   TIMED),
    # ATen's own kernels take these, at the cost for each result that was timed at stride 1.
    Rule(range(3, 8), 2,    NCHW, (BF16, FP32), Gains(0.1,    0.8,   0.9),   ESTIMATED),
    Rule((3,),        1,    NHWC, (BF16,),      Gains(0,      0.15,  0.07),  ESTIMATED),
    Rule((3,),        1,    NHWC, (FP16, FP32), Gains(0,      0,     0.01),  ESTIMATED),
    Rule((3,),        2,    NHWC, ANY,          Gains(0,      0,     0.08),  ESTIMATED),
    Rule((5,),        1,    NHWC, (BF16, FP32), Gains(0.06,   0.14,  0.045), ESTIMATED),
    Rule((5,),        1,    NHWC, (FP16,),      Gains(0,      0,     0.04),  ESTIMATED),
    Rule((7,),        1,    NHWC, HALF,         Gains(0.065,  0.25,  0.03),  ESTIMATED),
    Rule((7,),        1,    NHWC, (FP32,),      Gains(0.28,   0.29,  2.7),   ESTIMATED),
    Rule(LARGE,       1,    NCHW, HALF,         Gains(0.3,    0.5,   1.3),   TIMED),
    Rule(LARGE,       1,    NHWC, HALF,         Gains(0.9,    1.0,   1.2),   TIMED),
    Rule(LARGE,       1,    NCHW, (FP32,),      Gains(0.1,    0.3,   1.1),   TIMED),
    Rule(LARGE,       1,    NHWC, (FP32,),      Gains(0.2,    0.8,   0.25),  TIMED),
)
GROUPED_RULES = (  # for 4 to 16 channels in a group, with TF32
    Rule((3,),        1,    NHWC, (FP32,),      Gains(0,      0,     0.06),  TIMED),
)
# fmt: on
NO_GAIN = Gains()


def _sequence_gains(geometry: Geometry, x: Layout, filter_shape: Ints) -> Gains:
    """ESTIMATED. Where PyTorch takes cuDNN, which was not timed, the kernel must be near the memory floor."""
    filters, group_channels, taps = filter_shape
    is_estimated = (
        2 <= taps <= (MAX_TAPS if geometry.column_dilation == 1 else FEW_TAPS) and geometry.column_stride <= 2
    )
    if not is_estimated or group_channels > 1 or x.shape[2] < MIN_STEPS * geometry.column_stride or x.dtype not in ANY:
        return NO_GAIN
    is_view = has_channels_last(x.shape, x.strides)
    gains = Gains(0.9, 1.5, 1.0) if taps <= FEW_TAPS else Gains(0.3, 0.5, 1.1)
    if x.dtype == FP16 and geometry.column_dilation == 1:
        if taps > 4 or not (is_view or x.shape[2] % 8 == 0):
            return NO_GAIN
        gains = Gains(0.02, 0.08, 0.08)
    if is_view:  # PyTorch copies it, forward and backward.
        copy = 2e6 * x.dtype.itemsize / BYTES_PER_US / taps
        gains = Gains(gains.forward + copy, gains.input_grad, gains.filter_grad + copy)
    return gains if filters == x.shape[1] else gains._replace(input_grad=0)


def _unusual_gains(geometry: Geometry, x: Layout, filter_shape: Ints) -> Gains:
    """ESTIMATED, for dilated and rectangular filters and channel multipliers. In channels_last cuDNN was not timed."""
    stencil, is_dilated = stencil_of(geometry, filter_shape), geometry.dilations != (1, 1)
    is_atens = not geometry.channels_last and x.dtype in (ANY if is_dilated else (BF16, FP32))
    is_square = filter_shape[2] == filter_shape[3] and not is_dilated
    has_stride = geometry.strides == (1, 1) or (geometry.strides == (2, 2) and is_square)
    has_rows = x.shape[2] >= MIN_ROWS * stencil.in_phases().phases
    if not (is_atens and has_stride and has_rows and filter_shape[1] == 1 and stencil.taps >= 3 and fits(stencil)):
        return NO_GAIN
    return Gains(0.3, 0.6 if stencil.fan_out == 1 else 0, 0.7 if stencil.taps >= 5 else 0)


def gains_per_product(geometry: Geometry, x: Layout, filter_shape: Ints, allow_tf32: bool) -> Gains:
    """For each part of a convolution, the gain of the first rule that gives it one."""
    if geometry.groups == 1:
        return NO_GAIN
    if len(filter_shape) == 3:
        return _sequence_gains(geometry, x, filter_shape)
    filters, group_channels, size, width = filter_shape
    channels_last, stride, columns = geometry.channels_last, geometry.row_stride, x.shape[3]
    is_square = size == width and geometry.dilations == (1, 1) and stride == geometry.column_stride
    if not is_square or filters != x.shape[1]:
        return _unusual_gains(geometry, x, filter_shape)
    if size > 7 and columns > MAX_TIMED_BAND_COLUMNS:
        return NO_GAIN
    rules = (
        DEPTHWISE_RULES if group_channels == 1 else GROUPED_RULES if 4 <= group_channels <= 16 and allow_tf32 else ()
    )
    gains = NO_GAIN
    for rule in rules:
        is_kind = size in rule.filter_sizes and stride == rule.stride and channels_last == rule.channels_last
        if is_kind and x.dtype in rule.dtypes:
            gains = Gains(*[earlier or its for earlier, its in zip(gains, rule.gains, strict=True)])
    # On a small map most of a band multiplies padding. Half precision was timed to win up to 13x13.
    if size > (7 if x.dtype == FP32 else 13) and not channels_last and columns < 14:
        return Gains(0, gains.input_grad, gains.filter_grad)
    return gains


def expected_gains(geometry: Geometry, x: Layout, filter_shape: Ints, allow_tf32: bool) -> Gains:
    """In microseconds."""
    products = max(1, math.prod(geometry.out_shape(x.shape, filter_shape)) * math.prod(filter_shape[1:]))
    return Gains(*(gain * products * 1e-6 for gain in gains_per_product(geometry, x, filter_shape, allow_tf32)))
