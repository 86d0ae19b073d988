"""Convolution, its filter gradient and MindSpore's shape inference for that, as functions."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.convolution import formulas
from tilegrad.layers.convolution.ops import CONVOLUTION, CONVOLUTION_GRADIENTS, ONLY_FILTER
from tilegrad.layers.core import compat
from tilegrad.layers.core.arguments import (
    check_beside,
    check_floats,
    check_tensor,
    integer,
    integers,
    is_array,
    is_channels_last_format,
    positive,
)
from tilegrad.layers.core.entrance import Entrance, Way
from tilegrad.layers.core.operator import THE_RESULT
from tilegrad.triton_kernels.convolution.geometry import Geometry, Gradients
from tilegrad.triton_kernels.layout import Ints, is_channels_last, permuted
from tilegrad.triton_kernels.primitives import FLOATS

Spacing = int | Sequence[int]
Padding = int | str | Sequence[int]

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def _plain(name: str, value: Any) -> Any:
    """A string, an integer or a tuple of integers."""
    if isinstance(value, str):
        return value
    return integers(name, value) if isinstance(value, (tuple, list)) or is_array(value) else integer(name, value)


def _pair(name: str, value: Any) -> tuple[int, int]:
    pair = value if isinstance(value, tuple) else (value,)
    if len(pair) not in (1, 2):
        raise ValueError(f"{name} must be an integer or (height, width), got {value}")
    return positive(name, pair[0]), positive(name, pair[-1])


def _same_padding(size: int, extent: int, stride: int) -> int:
    """With no branch on `size`, which may be a trace's or an export's."""
    total = extent - 1 - (size - 1) % stride if stride > 1 else extent - 1
    return total if extent >= stride else (total + abs(total)) // 2


def _sides(padding: Any, sizes: Ints, extents: Ints, strides: Ints) -> Ints:
    """Top, bottom, left and right."""
    if padding == "same":
        totals = [_same_padding(*axis) for axis in zip(sizes, extents, strides, strict=True)]
        return totals[0] // 2, totals[0] - totals[0] // 2, totals[1] // 2, totals[1] - totals[1] // 2
    sides = (0,) if padding == "valid" else padding if isinstance(padding, tuple) else (padding,)
    if isinstance(sides[0] if sides else "", str) or len(sides) not in (1, 2, 4) or min(sides) < 0:
        allowed = "'same', 'valid', or 1, 2 (height, width) or 4 (top, bottom, left, right) integers of 0 or more"
        raise ValueError(f"padding must be {allowed}, got {padding!r}")
    return sides if len(sides) == 4 else (sides[0], sides[0], sides[-1], sides[-1])


def _geometry(x: Tensor, filter_shape: Ints, stride: Any, padding: Any, dilation: Any, groups: Any) -> Geometry:
    stride, padding, dilation = _plain("stride", stride), _plain("padding", padding), _plain("dilation", dilation)
    x_shape, groups = x.shape, positive("groups", groups)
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
    if (x_shape[2] == 0 or x_shape[3] == 0) and x_shape[0] != 0:
        raise ValueError(f"x must have at least one row and one column, got {tuple(x_shape[2:])}")
    padded = x_shape[2] + top + bottom, x_shape[3] + left + right
    if padded[0] < extents[0] or padded[1] < extents[1]:
        raise ValueError(f"x must be at least {extents} when padded, the size of the dilated filter, got {padded}")
    is_computed = any([isinstance(side, Tensor) for side in (top, bottom, left, right)])  # noqa: C419
    follows_size = is_computed or (padding == "same" and strides != (1, 1))
    channels_last = is_channels_last(x_shape, x.stride())
    return Geometry(*strides, *dilations, top, bottom, left, right, groups, follows_size, channels_last)


def _check_filter_shape(name: str, shape: Ints) -> None:
    if len(shape) != 4 or min(shape) < 1:
        raise ValueError(f"{name} must be 4 sizes of at least 1, got {tuple(shape)}")


def computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype that a convolution takes a tensor as: autocast's where that applies, or else its own."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast and tensor.dtype in FLOATS[:3] else tensor.dtype


def _checked_dtype(x: Tensor, **others: Tensor | None) -> torch.dtype:
    check_floats("x", x)
    dtype = computed_in(x)
    for name, other in others.items():
        if other is not None and other.dtype != x.dtype and computed_in(other) != dtype:
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {other.dtype}")
    return dtype


def context() -> Hashable:
    """The global state that a convolution's way rests on, beyond the dispatcher's."""
    autocast = compat.is_any_autocast_enabled() and (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu"))
    return autocast, compat.has_saved_tensor_hooks(), compat.is_cudnn_enabled()


def convolution_way(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Way:
    check_tensor("x", x)
    check_beside("weight", weight, "x", x)
    geometry = _geometry(x, weight.shape, *settings)
    if is_channels_last(weight.shape, weight.stride()):  # as in PyTorch
        geometry = geometry._replace(channels_last=True)
    if bias is not None:
        check_beside("bias", bias, "x", x)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {tuple(weight.shape[:1])}, got {tuple(bias.shape)}")
    dtype, padded = _checked_dtype(x, weight=weight, bias=bias), geometry
    # A converted layer may step aside in only one of a checkpoint's two passes, so there we save what ATen saves.
    is_checkpointed = not is_dynamo_compiling() and compat.has_saved_tensor_hooks() and not compat.is_recording()
    if is_checkpointed:
        rows, columns = min(geometry.top, geometry.bottom), min(geometry.left, geometry.right)
        padded = geometry._replace(top=rows, bottom=rows, left=columns, right=columns)
    # Otherwise the depthwise kernels read a float32 filter in place.
    casts_weight = weight.dtype != dtype and (is_checkpointed or weight.shape[1] > 1 or weight.dtype != torch.float32)

    def adapt(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        x = formulas.evenly_padded(geometry, x.to(dtype))[0] if is_checkpointed else x.to(dtype)
        return x, weight.to(dtype) if casts_weight else weight, bias

    is_direct = x.dtype == dtype and not casts_weight and not (is_checkpointed and padded != geometry)
    return Way(CONVOLUTION, padded, THE_RESULT, None if is_direct else adapt, is_lasting=x.is_cuda or x.is_cpu)


_conv2d = Entrance(convolution_way, context)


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
    return _conv2d((stride, padding, dilation, groups), x, weight, bias)[0]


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
    _check_filter_shape("filter_shape", shape)
    if filter_format not in ("KCHW", "NCHW", "KHWC", "NHWC"):
        raise ValueError(f"filter_format must be 'KCHW' or 'KHWC' (or 'NCHW' or 'NHWC'), got {filter_format!r}")
    return shape if filter_format.endswith("C") else permuted(shape, TO_CHANNELS_LAST)


def _filter_way(grad: Tensor, x: Tensor, filter_shape: Any, settings: Any, data_format: str, filter_format: str) -> Way:
    check_tensor("x", x)
    check_beside("grad", grad, "x", x)
    shape = permuted(conv2d_grad_filter_shape(filter_shape, filter_format), TO_CHANNELS_FIRST)
    is_nhwc = is_channels_last_format(data_format) and x.dim() == 4
    maps = x.permute(TO_CHANNELS_FIRST) if is_nhwc else x
    geometry = _geometry(maps, shape, *settings)
    expected = geometry.out_shape(maps.shape, shape)
    expected = permuted(expected, TO_CHANNELS_LAST) if is_nhwc else expected
    if grad.shape != expected:
        raise ValueError(f"grad must have the output's shape {expected}, got {tuple(grad.shape)}")
    dtype = _checked_dtype(x, grad=grad)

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
