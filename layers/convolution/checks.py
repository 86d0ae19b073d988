"""Checks the arguments of a convolution, and works out what the call comes to. `axes` is 1 for a sequence."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.convolution import formulas
from tilegrad.layers.convolution.ops import CONVOLUTION
from tilegrad.layers.convolution.transposed import TRANSPOSED
from tilegrad.layers.core import compat
from tilegrad.layers.core.arguments import (
    at_least,
    check_beside,
    check_floats,
    check_tensor,
    integer,
    integers,
    is_array,
    positive,
)
from tilegrad.layers.core.entrance import Way
from tilegrad.layers.core.operator import THE_RESULT, Operator
from tilegrad.triton_kernels.convolution.geometry import Geometry, has_channels_last, leads_to_channels_last
from tilegrad.triton_kernels.layout import Ints, layout_of
from tilegrad.triton_kernels.primitives import FLOATS

_PADDINGS = {
    1: "'same', 'valid', 'causal', or 1 or 2 (left, right) integers of 0 or more",
    2: "'same', 'valid', or 1, 2 (height, width) or 4 (top, bottom, left, right) integers of 0 or more",
}


def _plain(name: str, value: Any) -> Any:
    """A string, an integer or a tuple of integers."""
    if isinstance(value, str):
        return value
    return integers(name, value) if isinstance(value, (tuple, list)) or is_array(value) else integer(name, value)


def _each_axis(name: str, value: Any, axes: int, least: int = 1) -> Ints:
    value = _plain(name, value)
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(
            f"{name} must be {'an integer or (height, width)' if axes == 2 else 'one integer'}, got {value}"
        )
    return (at_least(name, values[0], least), at_least(name, values[-1], least))[:axes]


def _same_padding(size: int, extent: int, stride: int) -> tuple[int, int]:
    """With no branch on `size`, which may be a trace's or an export's."""
    total = extent - 1 - (size - 1) % stride if stride > 1 else extent - 1
    total = total if extent >= stride else (total + abs(total)) // 2
    return total // 2, total - total // 2


def _sides(padding: Any, sizes: Ints, extents: Ints, strides: Ints) -> Ints:
    """Before and after, for each axis."""
    axes = len(sizes)
    if padding == "same":
        return tuple([side for axis in zip(sizes, extents, strides, strict=True) for side in _same_padding(*axis)])
    if padding == "causal" and axes == 1:
        return extents[0] - 1, 0
    sides = (0,) if padding == "valid" else padding if isinstance(padding, tuple) else (padding,)
    if isinstance(sides[0] if sides else "", str) or len(sides) not in (1, axes, 2 * axes) or min(sides) < 0:
        raise ValueError(f"padding must be {_PADDINGS[axes]}, got {padding!r}")
    return sides if len(sides) == 2 * axes else (sides[0], sides[0], sides[-1], sides[-1])[: 2 * axes]


def check_filter_shape(name: str, shape: Ints, axes: int = 2) -> None:
    if len(shape) != axes + 2 or min(shape) < 1:
        raise ValueError(f"{name} must be {axes + 2} sizes of at least 1, got {tuple(shape)}")


def _check_shapes(x_shape: Ints, filter_shape: Ints, groups: int, axes: int) -> None:
    if len(x_shape) != axes + 2:
        raise ValueError(f"x must have {axes + 2} axes, got shape {tuple(x_shape)}")
    check_filter_shape("weight's shape", filter_shape, axes)
    if filter_shape[0] % groups:
        raise ValueError(f"groups must divide the {filter_shape[0]} filters, got {groups}")
    if (x_shape[2] == 0 or x_shape[-1] == 0) and x_shape[0] != 0:
        due = "one row and one column" if axes == 2 else "one step"
        raise ValueError(f"x must have at least {due}, got {tuple(x_shape[2:])}")


def geometry_of(
    x: Tensor, filter_shape: Ints, stride: Any, padding: Any, dilation: Any, groups: Any, axes: int = 2
) -> Geometry:
    x_shape, padding, groups = x.shape, _plain("padding", padding), positive("groups", groups)
    strides, dilations = _each_axis("stride", stride, axes), _each_axis("dilation", dilation, axes)
    _check_shapes(x_shape, filter_shape, groups, axes)
    if x_shape[1] != filter_shape[1] * groups:
        expected = f"{filter_shape[1] * groups} channels, {filter_shape[1]} in the filter for each of {groups} groups"
        raise ValueError(f"x must have {expected}, got {x_shape[1]}")
    extents = tuple([spacing * (size - 1) + 1 for spacing, size in zip(dilations, filter_shape[2:], strict=True)])
    sides = _sides(padding, x_shape[2:], extents, strides)
    padded = tuple([x_shape[2 + axis] + sides[2 * axis] + sides[2 * axis + 1] for axis in range(axes)])
    if padded[0] < extents[0] or padded[-1] < extents[-1]:
        raise ValueError(f"x must be at least {extents} when padded, the size of the dilated filter, got {padded}")
    is_computed = any([isinstance(side, Tensor) for side in sides])  # noqa: C419
    follows_size = is_computed or (padding == "same" and strides != (1,) * axes)
    numbers: tuple[Any, ...] = *(1, *strides)[-2:], *(1, *dilations)[-2:], *(0, 0, *sides)[-4:], groups, follows_size
    return Geometry(*numbers)._replace(channels_last=has_channels_last(x_shape, x.stride()))


def computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype that a convolution takes a tensor as: autocast's where that applies, or else its own."""
    device = "cuda" if tensor.is_cuda else tensor.device.type
    is_autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_autocast and tensor.dtype in FLOATS[:3] else tensor.dtype


def checked_dtype(x: Tensor, **others: Tensor | None) -> torch.dtype:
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


def _is_checkpointed() -> bool:
    """A converted layer may step aside in only one of a checkpoint's two passes, so there we save what ATen saves."""
    return not is_dynamo_compiling() and compat.has_saved_tensor_hooks() and not compat.is_recording()


def _way(operator: Operator, geometry: Geometry, channels: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Way:
    """`channels` are the output's."""
    if bias is not None:
        check_beside("bias", bias, "x", x)
        if bias.shape != (channels,):
            raise ValueError(f"bias must have shape {(channels,)}, got {tuple(bias.shape)}")
    geometry = geometry._replace(channels_last=leads_to_channels_last(layout_of(x), layout_of(weight)))
    dtype, padded, is_checkpointed = checked_dtype(x, weight=weight, bias=bias), geometry, _is_checkpointed()
    if pads_first := is_checkpointed and operator is CONVOLUTION:
        rows, columns = min(geometry.top, geometry.bottom), min(geometry.left, geometry.right)
        padded = geometry._replace(top=rows, bottom=rows, left=columns, right=columns)
    # Otherwise the depthwise kernels read a float32 filter in place.
    casts_weight = weight.dtype != dtype and (is_checkpointed or weight.shape[1] > 1 or weight.dtype != torch.float32)

    def adapt(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        x = formulas.evenly_padded(geometry, x.to(dtype))[0] if pads_first else x.to(dtype)
        return x, weight.to(dtype) if casts_weight else weight, bias

    is_direct = x.dtype == dtype and not casts_weight and not (pads_first and padded != geometry)
    return Way(operator, padded, THE_RESULT, None if is_direct else adapt, is_lasting=x.is_cuda or x.is_cpu)


def convolution_way(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Way:
    check_tensor("x", x)
    check_beside("weight", weight, "x", x)
    return _way(CONVOLUTION, geometry_of(x, weight.shape, *settings), weight.shape[0], x, weight, bias)


def transposed_way(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, extra: Any, groups: Any, dilation: Any
) -> Way:
    check_tensor("x", x)
    check_beside("weight", weight, "x", x)
    strides, dilations = _each_axis("stride", stride, 2), _each_axis("dilation", dilation, 2)
    (top, left), extras = _each_axis("padding", padding, 2, least=0), _each_axis("output_padding", extra, 2, least=0)
    _check_shapes(x.shape, weight.shape, groups := positive("groups", groups), 2)
    if x.shape[1] != weight.shape[0]:
        raise ValueError(f"x must have {weight.shape[0]} channels, the first size of weight, got {x.shape[1]}")
    if extras[0] >= max(strides[0], dilations[0]) or extras[1] >= max(strides[1], dilations[1]):
        raise ValueError(
            f"output_padding must be less than the stride {strides} or the dilation {dilations}, got {extras}"
        )
    numbers: tuple[Any, ...] = *strides, *dilations, top, top - extras[0], left, left - extras[1], groups
    geometry = Geometry(*numbers)
    _, channels, rows, columns = geometry.transposed_shape(x.shape, weight.shape)
    if rows < 1 or columns < 1:
        raise ValueError(f"padding {(top, left)} leaves no output: its size would be {(rows, columns)}")
    return _way(TRANSPOSED, geometry, channels, x, weight, bias)
