"""Channel shuffle, the pixel shuffles and cat + shuffle, as functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core.arguments import check_beside, check_tensor, is_channels_last_format, positive, remembered
from tilegrad.layers.core.operator import ONE
from tilegrad.layers.core.routing import state
from tilegrad.layers.shuffle.ops import CAT_AND_SHUFFLE, REARRANGE
from tilegrad.triton_kernels.layout import Ints, permuted, with_item
from tilegrad.triton_kernels.shuffle import (
    Shuffle,
    Weave,
)


def _check_rank(name: str, shape: Sequence[int]) -> None:
    if len(shape) < 3:
        raise ValueError(f"{name} must have at least 3 axes, got shape {tuple(shape)}")


@remembered
def _channel_shuffle(name: str, shape: Ints, groups: int, data_format: str, inverse: bool) -> Shuffle:
    channels_last = is_channels_last_format(data_format)
    _check_rank(name, shape)
    channels = shape[-1 if channels_last else 1]
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of {name}, got {groups}")
    return Shuffle(groups, channels_last, False, inverse)


def channel_shuffle(x: Tensor, groups: int, data_format: str = "NCHW") -> Tensor:
    """Interleaves `groups` groups of channels. With "NHWC" the channels are the last axis, otherwise the second."""
    check_tensor("x", x)
    shuffle = _channel_shuffle("x", x.shape, positive("groups", groups), data_format, False)
    return REARRANGE(state.route, shuffle, ONE, x)[0]


def channel_shuffle_grad(grad: Tensor, groups: int, data_format: str = "NCHW") -> Tensor:
    """The gradient of `channel_shuffle`, which is also its inverse."""
    check_tensor("grad", grad)
    shuffle = _channel_shuffle("grad", grad.shape, positive("groups", groups), data_format, True)
    return REARRANGE(state.route, shuffle, ONE, grad)[0]


@remembered
def _pixel_shuffle(shape: Ints, factor: int, data_format: str, inverse: bool) -> Shuffle:
    channels_last = is_channels_last_format(data_format)
    _check_rank("x", shape)
    channels, rows, columns = permuted(shape, (-1, -3, -2) if channels_last else (-3, -2, -1))
    if inverse and (rows % factor or columns % factor):
        raise ValueError(f"factor must divide the height {rows} and the width {columns} of x, got {factor}")
    if not inverse and channels % (factor * factor):
        raise ValueError(f"the square of factor must divide the {channels} channels of x, got factor {factor}")
    return Shuffle(factor, channels_last, True, inverse)


def pixel_shuffle(x: Tensor, factor: int, data_format: str = "NCHW") -> Tensor:
    """Moves each run of `factor` squared channels into a square of pixels."""
    check_tensor("x", x)
    return REARRANGE(state.route, _pixel_shuffle(x.shape, positive("factor", factor), data_format, False), ONE, x)[0]


def pixel_unshuffle(x: Tensor, factor: int, data_format: str = "NCHW") -> Tensor:
    """The inverse of `pixel_shuffle`."""
    check_tensor("x", x)
    return REARRANGE(state.route, _pixel_shuffle(x.shape, positive("factor", factor), data_format, True), ONE, x)[0]


@remembered
def _weave(shapes: tuple[Ints, ...], chunks: int, data_format: str) -> Weave:
    channels_last = is_channels_last_format(data_format)
    _check_rank("each of tensors", shapes[0])
    axis = len(shapes[0]) - 1 if channels_last else 1
    for shape in shapes:
        if len(shape) != len(shapes[0]) or with_item(shape, axis, 0) != with_item(shapes[0], axis, 0):
            raise ValueError(f"tensors may differ only in their channels, got {tuple(shapes[0])} and {tuple(shape)}")
    channels = tuple([shape[axis] for shape in shapes])
    for name, count in (("the number of tensors", len(shapes)), ("chunks", chunks)):
        if sum(channels) % count:
            raise ValueError(f"{name} must divide the {sum(channels)} channels of all tensors, got {count}")
    return Weave(channels, chunks, channels_last, False)


def cat_shuffle(tensors: Sequence[Tensor], chunks: int = 1, data_format: str = "NCHW") -> Any:
    """`channel_shuffle(cat(tensors), len(tensors))` in one pass; with `chunks` above 1, a tuple of its dense parts."""
    if not isinstance(tensors, (tuple, list)):
        raise TypeError(f"tensors must be a list or tuple of tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError("tensors must hold at least one tensor, got none")
    dtype = None
    for tensor in tensors:
        check_beside("one of tensors", tensor, "the first", tensors[0])
        if tensor.dtype != tensors[0].dtype:
            dtype = torch.promote_types(dtype or tensors[0].dtype, tensor.dtype)
    weave = _weave(tuple([tensor.shape for tensor in tensors]), positive("chunks", chunks), data_format)
    if dtype is not None:
        tensors = [tensor.to(dtype) for tensor in tensors]
    parts = CAT_AND_SHUFFLE(state.route, weave, ONE * weave.chunks, *tensors)
    return parts if weave.chunks > 1 else parts[0]
