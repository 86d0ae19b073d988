"""The convolutions, the filter gradient and MindSpore's shape inference for that, as functions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegrad.layers.convolution.checks import (
    check_filter_shape,
    checked_dtype,
    context,
    convolution_way,
    geometry_of,
    transposed_way,
)
from tilegrad.layers.convolution.ops import CONVOLUTION_GRADIENTS, ONLY_FILTER
from tilegrad.layers.core.arguments import (
    check_beside,
    check_tensor,
    integers,
    is_channels_last_format,
)
from tilegrad.layers.core.entrance import Entrance, Way
from tilegrad.triton_kernels.convolution.geometry import Gradients
from tilegrad.triton_kernels.layout import Ints, permuted

Spacing = int | Sequence[int]
Padding = int | str | Sequence[int]

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


_convolution, _transposed = Entrance(convolution_way, context), Entrance(transposed_way, context)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Spacing = 1,
    padding: Padding = 0,
    dilation: Spacing = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, with depthwise kernels and a double backward that does not loop over groups.

    Args:
        x: (N, C, L) or (C, L), of a floating-point dtype. A transposed view of (N, L, C) is read in place.
        weight: (K, C / groups, taps).
        bias: (K,).
        stride, dilation: an integer.
        padding: an integer, (left, right), "valid", "same" with any stride, or "causal", with which no output sees a
            later step.
        groups: must divide C and K.

    Returns:
        (N, K, steps). If `x` is a transposed view, so is the result.

    Example:
        >>> conv1d(torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[[1.0, 10, 100]]]), padding="causal")
        tensor([[100., 210., 321., 432.]])
    """
    if isinstance(x, Tensor):
        if x.dim() == 2:
            return conv1d(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
        if isinstance(padding, str) and padding == "causal" and x.dim() == 3 and x.shape[2] == 0:  # an empty chunk
            return conv1d(F.pad(x, (0, 1)), weight, bias, stride, padding, dilation, groups)[..., :0]
    return _convolution((stride, padding, dilation, groups, 1), x, weight, bias)[0]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Spacing = 1,
    padding: Padding = 0,
    dilation: Spacing = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, with depthwise kernels and a double backward that does not loop over groups.

    Args:
        x: (N, C, H, W) or (C, H, W), of a floating-point dtype.
        weight: (K, C / groups, height, width).
        bias: (K,).
        stride, dilation: an integer, or (height, width).
        padding: also (top, bottom, left, right), "valid", or "same" with any stride.
        groups: must divide C and K.

    Returns:
        (N, K, rows, columns), in channels_last if `x` or `weight` is.

    Example:
        >>> conv2d(torch.rand(2, 8, 9, 9), torch.rand(8, 1, 3, 3), stride=2, padding="same", groups=8).shape
        torch.Size([2, 8, 5, 5])
    """
    if isinstance(x, Tensor) and x.dim() == 3:
        return conv2d(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    return _convolution((stride, padding, dilation, groups), x, weight, bias)[0]


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Spacing = 1,
    padding: Spacing = 0,
    output_padding: Spacing = 0,
    groups: int = 1,
    dilation: Spacing = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, with depthwise kernels and a double backward with no loop over groups.

    Args:
        x: (N, C, H, W) or (C, H, W), of a floating-point dtype.
        weight: (C, K / groups, height, width).
        bias: (K,).
        stride, padding, dilation: an integer, or (height, width).
        output_padding: further rows and columns at the bottom and right, fewer than the stride or the dilation.
        groups: must divide C and K.

    Returns:
        (N, K, rows, columns), in channels_last if `x` or `weight` is.

    Example:
        >>> conv_transpose2d(torch.rand(2, 8, 5, 5), torch.rand(8, 1, 4, 4), stride=2, padding=1, groups=8).shape
        torch.Size([2, 8, 10, 10])
    """
    if isinstance(x, Tensor) and x.dim() == 3:
        return conv_transpose2d(x[None], weight, bias, stride, padding, output_padding, groups, dilation).squeeze(0)
    return _transposed((stride, padding, output_padding, groups, dilation), x, weight, bias)[0]


def conv2d_grad_filter_shape(filter_shape: Sequence[int], filter_format: str = "KCHW") -> Ints:
    """MindSpore's shape inference for the filter gradient.

    Args:
        filter_shape: four sizes.
        filter_format: "KCHW" or "KHWC", the order that they are in.

    Returns:
        The shape as (filters, height, width, channels).

    Example:
        >>> conv2d_grad_filter_shape((8, 2, 3, 5))
        (8, 3, 5, 2)
    """
    shape = integers("filter_shape", filter_shape)
    check_filter_shape("filter_shape", shape)
    if filter_format not in ("KCHW", "NCHW", "KHWC", "NHWC"):
        raise ValueError(f"filter_format must be 'KCHW' or 'KHWC' (or 'NCHW' or 'NHWC'), got {filter_format!r}")
    return shape if filter_format.endswith("C") else permuted(shape, TO_CHANNELS_LAST)


def _filter_way(grad: Tensor, x: Tensor, filter_shape: Any, settings: Any, data_format: str, filter_format: str) -> Way:
    check_tensor("x", x)
    check_beside("grad", grad, "x", x)
    shape = permuted(conv2d_grad_filter_shape(filter_shape, filter_format), TO_CHANNELS_FIRST)
    is_nhwc = is_channels_last_format(data_format) and x.dim() == 4
    maps = x.permute(TO_CHANNELS_FIRST) if is_nhwc else x
    geometry = geometry_of(maps, shape, *settings)
    expected = geometry.out_shape(maps.shape, shape)
    expected = permuted(expected, TO_CHANNELS_LAST) if is_nhwc else expected
    if grad.shape != expected:
        raise ValueError(f"grad must have the output's shape {expected}, got {tuple(grad.shape)}")
    dtype = checked_dtype(x, grad=grad)

    def adapt(grad: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        grad, x = ((it.permute(TO_CHANNELS_FIRST) if is_nhwc else it).to(dtype) for it in (grad, x))
        # The filter's values do not enter its gradient. This one lends the result its shape and strides.
        if filter_format.endswith("C"):
            return grad, x, x.new_empty(permuted(shape, TO_CHANNELS_LAST)).permute(TO_CHANNELS_FIRST)
        return grad, x, x.new_empty(shape)

    return Way(CONVOLUTION_GRADIENTS, geometry, ONLY_FILTER, adapt, is_lasting=x.is_cuda or x.is_cpu)


_grad_filter = Entrance(_filter_way, context)


def conv2d_grad_filter(
    x: Tensor,
    *,
    grad: Tensor,
    filter_shape: Sequence[int],
    stride: Spacing = 1,
    padding: Padding = 0,
    dilation: Spacing = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    filter_format: str = "KCHW",
) -> Tensor:
    """The gradient of `conv2d` for its filter.

    Args:
        x: the convolution's input, (N, C, H, W) or, with `data_format="NHWC"`, (N, H, W, C).
        grad: the gradient of its output, in the same format.
        filter_shape: in `filter_format`.
        stride, padding, dilation, groups: as in `conv2d`.
        data_format: "NCHW" or "NHWC".
        filter_format: "KCHW" or "KHWC".

    Returns:
        A tensor of `filter_shape`.

    Example:
        >>> ones = torch.ones(1, 1, 3, 3)
        >>> conv2d_grad_filter(ones, grad=ones, filter_shape=(1, 1, 1, 3), padding="same")
        tensor([[[[6., 9., 6.]]]])
    """
    shape = tuple(filter_shape) if isinstance(filter_shape, torch.Size) else filter_shape
    settings = shape, (stride, padding, dilation, groups), data_format, filter_format
    dw = Gradients(*_grad_filter(settings, grad, x)).weight
    return dw.permute(TO_CHANNELS_LAST) if filter_format.endswith("C") else dw
