"""Where "auto" picks a convolution kernel, and where PyTorch."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import torch

from tilegrad.triton_kernels.convolution.geometry import Geometry
from tilegrad.triton_kernels.layout import Ints, Layout, is_channels_last

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


class Gains(NamedTuple):
    """Device time that the kernel saves over PyTorch. Zero means that PyTorch runs."""

    forward: float
    input_grad: float
    filter_grad: float


class Route(NamedTuple):
    group_channels: Container[int]
    filter_sizes: Container[int]
    channels_last: bool
    dtypes: Container[torch.dtype]
    gains: Gains  # in picoseconds for each multiply-add


DEPTHWISE, GROUPED, LARGE = (1,), range(4, 17), range(9, 128)

# From timings of these kernel designs on an H100, at stride 1 and, for the filter gradient, stride 2. What the table
# leaves out goes to PyTorch until `tilegrad-bench tune` finds a kernel faster. The sizes of the gains decide only when
# a converted layer steps aside.
# fmt: off
ROUTES = (
    #     channels   filter       NHWC   dtypes               forward input  filter
    Route(DEPTHWISE, range(3, 6), False, (BF16, FP32),  Gains(0.6,    0.8,   1.2)),
    Route(DEPTHWISE, range(3, 6), False, (FP16,),       Gains(0.05,   0.06,  0.2)),
    Route(DEPTHWISE, range(6, 8), False, (FP16, BF16, FP32), Gains(0.6, 0.8, 1.2)),
    Route(DEPTHWISE, range(3, 6), True,  (BF16,),       Gains(0,      0.1,   0.03)),
    Route(DEPTHWISE, range(3, 6), True,  (FP32,),       Gains(0,      0,     0.05)),
    Route(DEPTHWISE, (7,),        True,  (FP16, BF16),  Gains(0.005,  0.2,   0)),
    Route(DEPTHWISE, (7,),        True,  (FP32,),       Gains(0.23,   0.24,  2.7)),
    Route(DEPTHWISE, LARGE,       False, (FP16, BF16),  Gains(0.3,    0.5,   1.3)),
    Route(DEPTHWISE, LARGE,       True,  (FP16, BF16),  Gains(0.9,    1.0,   1.2)),
    Route(DEPTHWISE, LARGE,       False, (FP32,),       Gains(0.1,    0.3,   1.1)),
    Route(DEPTHWISE, LARGE,       True,  (FP32,),       Gains(0.2,    0.8,   0.25)),
    Route(GROUPED,   (3,),        True,  (FP32,),       Gains(0,      0,     0.06)),
)
# fmt: on
NO_GAIN = Gains(0, 0, 0)


def gains_per_product(geometry: Geometry, x: Layout, filter_shape: Ints, allow_tf32: bool) -> Gains:
    """The table's row for a convolution, with the exceptions to it."""
    filters, group_channels, size, width = filter_shape
    channels_last, stride = is_channels_last(x.shape, x.strides), max(geometry.strides)
    is_usual = size == width and geometry.dilations == (1, 1) and filters == x.shape[1] and geometry.groups > 1
    if (
        not is_usual
        or stride > (2 if size <= 7 and group_channels == 1 else 1)
        or (group_channels > 1 and not allow_tf32)
    ):
        return NO_GAIN
    for route in ROUTES:
        is_kind = group_channels in route.group_channels and size in route.filter_sizes
        if is_kind and channels_last == route.channels_last and x.dtype in route.dtypes:
            if stride > 1 and channels_last:  # Only the filter gradient was timed, and the other margins are thin.
                return Gains(0, 0, route.gains.filter_grad)
            # On a small map most of a band multiplies padding. Half precision was timed to win up to 13x13.
            if size > (7 if x.dtype == FP32 else 13) and not channels_last and x.shape[3] < 14:
                return Gains(0, route.gains.input_grad, route.gains.filter_grad)
            return route.gains
    return NO_GAIN


def expected_gains(geometry: Geometry, x: Layout, filter_shape: Ints, allow_tf32: bool) -> Gains:
    """In microseconds."""
    products = max(1, math.prod(geometry.out_shape(x.shape, filter_shape)) * math.prod(filter_shape[1:]))
    return Gains(*(gain * products * 1e-6 for gain in gains_per_product(geometry, x, filter_shape, allow_tf32)))
