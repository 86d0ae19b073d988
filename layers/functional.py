"""The operators as functions: `from tilegrad.layers import functional as TF`."""

from tilegrad.layers.convolution.functions import (
    conv1d,
    conv2d,
    conv2d_grad_filter,
    conv2d_grad_filter_shape,
    conv_transpose2d,
)
from tilegrad.layers.core.routing import backend
from tilegrad.layers.division.functions import divide, divide_grad, divide_grad_grad
from tilegrad.layers.normalization.functions import batch_norm_act, batch_norm_act_conv2d
from tilegrad.layers.shuffle.functions import (
    cat_shuffle,
    channel_shuffle,
    channel_shuffle_grad,
    pixel_shuffle,
    pixel_unshuffle,
)
from tilegrad.layers.slicing.functions import slice, slice_grad, slice_scatter, slices

__all__ = [
    "backend",
    "batch_norm_act",
    "batch_norm_act_conv2d",
    "cat_shuffle",
    "channel_shuffle",
    "channel_shuffle_grad",
    "conv1d",
    "conv2d",
    "conv2d_grad_filter",
    "conv2d_grad_filter_shape",
    "conv_transpose2d",
    "divide",
    "divide_grad",
    "divide_grad_grad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "slice",
    "slice_grad",
    "slice_scatter",
    "slices",
]
