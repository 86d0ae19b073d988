"""What each operator and each of its derivatives means, in plain NumPy.

Functions that end in `_backward` give the gradient of each tensor argument. Those that end in `_double_backward` give
the gradients of sum(each first gradient * its cotangent), for the same arguments and then for `grad`.
"""

from tilegrad.reference.convolution import (
    conv1d,
    conv1d_backward,
    conv1d_double_backward,
    conv2d,
    conv2d_backward,
    conv2d_double_backward,
    conv2d_grad_filter,
    conv2d_grad_filter_shape,
    conv2d_grad_input,
    conv_transpose2d,
    conv_transpose2d_backward,
    conv_transpose2d_double_backward,
)
from tilegrad.reference.division import divide, divide_backward, divide_double_backward, divide_grad, divide_grad_grad
from tilegrad.reference.normalization import (
    batch_norm_act,
    batch_norm_act_backward,
    batch_norm_act_conv2d,
    batch_norm_act_conv2d_backward,
    running_statistics,
)
from tilegrad.reference.shuffle import (
    cat_shuffle,
    cat_shuffle_backward,
    channel_shuffle,
    channel_shuffle_grad,
    pixel_shuffle,
    pixel_unshuffle,
)
from tilegrad.reference.slicing import slice, slice_grad, slice_scatter, slice_scatter_backward, slices, slices_backward

__all__ = [
    "batch_norm_act",
    "batch_norm_act_backward",
    "batch_norm_act_conv2d",
    "batch_norm_act_conv2d_backward",
    "cat_shuffle",
    "cat_shuffle_backward",
    "channel_shuffle",
    "channel_shuffle_grad",
    "conv1d",
    "conv1d_backward",
    "conv1d_double_backward",
    "conv2d",
    "conv2d_backward",
    "conv2d_double_backward",
    "conv2d_grad_filter",
    "conv2d_grad_filter_shape",
    "conv2d_grad_input",
    "conv_transpose2d",
    "conv_transpose2d_backward",
    "conv_transpose2d_double_backward",
    "divide",
    "divide_backward",
    "divide_double_backward",
    "divide_grad",
    "divide_grad_grad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "running_statistics",
    "slice",
    "slice_grad",
    "slice_scatter",
    "slice_scatter_backward",
    "slices",
    "slices_backward",
]
