"""Convolution, its filter gradient and MindSpore's shape inference for that, as functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.convolution.ops import CONVOLUTION, GRADIENTS, ONLY_FILTER, evenly_padded
from tilegrad.layers.core import compat
from tilegrad.layers.core.arguments import (
    check_beside,
    check_tensor,
    integer,
    integers,
    is_channels_last_format,
    positive,
    remembered,
)
from tilegrad.layers.core.operator import ONE
from tilegrad.layers.core.routing import state
from tilegrad.triton_kernels.convolution.geometry import Geometry
from tilegrad.triton_kernels.layout import Ints, cdiv, permuted
from tilegrad.triton_kernels.primitives import FLOATS

Spacing = int | Sequence[int]
Padding = int | str | Sequence[int]

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def _hashable(name: str, value: Any) -> Any:
    """An integer or a tuple of them. Tensors and lists can change, so they cannot be keys of a cache."""
    if type(value) is int or isinstance(value, str):
        return value
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:  # what a module holds
        return value
    return (
        integers(name, value)
        if isinstance(value, (tuple, list)) or getattr(value, "ndim", False)
        else integer(name, value)
    )


def _pair(name: str, value: Any) -> Ints:
    pair = value if isinstance(value, tuple) else (value,)
    if len(pair) not in (1, 2):
        raise ValueError(f"{name} must be an integer or (height, width), got {value}")
    return positive(name, pair[0]), positive(name, pair[-1])


def _sides(padding: Any, sizes: Ints, extents: Ints, strides: Ints) -> Ints:
    """Top, bottom, left and right."""
    if padding == "same":
        totals = [
            max((cdiv(size, stride) - 1) * stride + extent - size, 0) if stride > 1 else extent - 1
            for size, extent, stride in zip(sizes, extents, strides, strict=True)
        ]
        return totals[0] // 2, totals[0] - totals[0] // 2, totals[1] // 2, totals[1] - totals[1] // 2
    sides = (0,) if padding == "valid" else padding if isinstance(padding, tuple) else (padding,)
    if isinstance(sides[0] if sides else "", str) or len(sides) not in (1, 2, 4) or min(sides) < 0:
        allowed = "'same', 'valid', or 1, 2 (height, width) or 4 (top, bottom, left, right) integers of 0 or more"
        raise ValueError(f"padding must be {allowed}, got {padding!r}")
    return sides if len(sides) == 4 else (sides[0], sides[0], sides[-1], sides[-1])


@remembered
def _geometry(x_shape: Ints, filter_shape: Ints, stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    if len(x_shape) != 4:
        raise ValueError(f"x must have 4 axes, got shape {tuple(x_shape)}")
    _check_filter_shape("weight's shape", filter_shape)
    strides, dilations = _pair("stride", stride), _pair("dilation", dilation)
    if filter_shape[0] % groups:
        raise ValueError(f"groups must divide the {filter_shape[0]} filters, got {groups}")
    if x_shape[1] != filter_shape[1] * groups:
        expected = f"{filter_shape[1] * groups} channels, {filter_shape[1]} in the filter for each of {groups} groups"
        raise ValueError(f"x must have {expected}, got {x_shape[1]}")
    extents = tuple([spacing * (size - 1) + 1 for spacing, size in zip(dilations, filter_shape[2:], strict=True)])
    top, bottom, left, right = _sides(padding, x_shape[2:], extents, strides)
    if x_shape[2] == 0 or x_shape[3] == 0:
        raise ValueError(f"x must have at least one row and one column, got {tuple(x_shape[2:])}")
    padded = x_shape[2] + top + bottom, x_shape[3] + left + right
    if padded[0] < extents[0] or padded[1] < extents[1]:
        raise ValueError(f"x must be at least {extents} when padded, the size of the dilated filter, got {padded}")
    return Geometry(strides[0], strides[1], dilations[0], dilations[1], top, bottom, left, right, groups)


def geometry_of(x_shape: Ints, filter_shape: Ints, stride: Any, padding: Any, dilation: Any, groups: Any) -> Geometry:
    settings = _hashable("stride", stride), _hashable("padding", padding), _hashable("dilation", dilation)
    return _geometry(x_shape, filter_shape, *settings, positive("groups", groups))


def _check_filter_shape(name: str, shape: Ints) -> None:
    if len(shape) != 4 or min(shape) < 1:
        raise ValueError(f"{name} must be 4 sizes of at least 1, got {tuple(shape)}")


def computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype that a convolution takes a tensor as: autocast's where that applies, or else its own."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast and tensor.dtype in FLOATS[:3] else tensor.dtype


def _checked_dtype(x: Tensor, **others: Tensor | None) -> torch.dtype:
    if x.dtype not in FLOATS:
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {x.dtype}")
    dtype = computed_in(x)
    for name, other in others.items():
        if other is not None and other.dtype != x.dtype and computed_in(other) != dtype:
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {other.dtype}")
    return dtype


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Spacing = 1,
    padding: Padding = 0,
    dilation: Spacing = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`. `padding` may also be (top, bottom, left, right), or "same" with any stride."""
    check_tensor("x", x)
    if x.dim() == 3:
        return conv2d(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    check_beside("weight", weight, "x", x)
    geometry = geometry_of(x.shape, weight.shape, stride, padding, dilation, groups)
    if bias is not None:
        check_beside("bias", bias, "x", x)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {tuple(weight.shape[:1])}, got {tuple(bias.shape)}")
    dtype = _checked_dtype(x, weight=weight, bias=bias)
    if x.dtype != dtype:
        x = x.to(dtype)
    # A converted layer may step aside in only one of a checkpoint's two passes, so there we save what ATen saves.
    is_checkpointed = not is_dynamo_compiling() and compat.has_saved_tensor_hooks()
    if is_checkpointed:
        x, (rows, columns) = evenly_padded(geometry, x)
        geometry = geometry._replace(top=rows, bottom=rows, left=columns, right=columns)
    if weight.dtype != dtype and (is_checkpointed or weight.shape[1] > 1 or weight.dtype != torch.float32):
        weight = weight.to(dtype)  # Otherwise the depthwise kernels read it in place.
    return CONVOLUTION(state.route, geometry, ONE, x, weight, bias)[0]


def conv2d_grad_filter_shape(filter_shape: Sequence[int], filter_format: str = "KCHW") -> Ints:
    """MindSpore's shape inference for the filter gradient: `filter_shape` as (filters, height, width, channels)."""
    shape = integers("filter_shape", filter_shape)
    _check_filter_shape("filter_shape", shape)
    if filter_format not in ("KCHW", "NCHW", "KHWC", "NHWC"):
        raise ValueError(f"filter_format must be 'KCHW' or 'KHWC' (or 'NCHW' or 'NHWC'), got {filter_format!r}")
    return shape if filter_format.endswith("C") else permuted(shape, TO_CHANNELS_LAST)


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
    """The gradient of `conv2d` for its filter. `filter_shape` and the result are both in `filter_format`."""
    check_tensor("x", x)
    check_beside("grad", grad, "x", x)
    shape = permuted(conv2d_grad_filter_shape(filter_shape, filter_format), TO_CHANNELS_FIRST)
    order = TO_CHANNELS_FIRST if is_channels_last_format(data_format) and x.dim() == 4 else None
    if order:
        x = x.permute(order)
    geometry = geometry_of(x.shape, shape, stride, padding, dilation, groups)
    expected = geometry.out_shape(x.shape, shape)
    expected = permuted(expected, TO_CHANNELS_LAST) if order else expected
    if grad.shape != expected:
        raise ValueError(f"grad must have the output's shape {expected}, got {tuple(grad.shape)}")
    dtype = _checked_dtype(x, grad=grad)
    x, grad = x.to(dtype), (grad.permute(order) if order else grad).to(dtype)
    is_khwc = filter_format.endswith("C")
    # The filter's values do not enter its gradient. This one lends the result its shape and strides.
    template = (
        x.new_empty(permuted(shape, TO_CHANNELS_LAST)).permute(TO_CHANNELS_FIRST) if is_khwc else x.new_empty(shape)
    )
    dw = GRADIENTS(state.route, geometry, ONLY_FILTER, grad, x, template)[1]
    return dw.permute(TO_CHANNELS_LAST) if is_khwc else dw
