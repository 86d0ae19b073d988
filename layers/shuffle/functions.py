"""Channel shuffle, the pixel shuffles and cat + shuffle, as functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core.arguments import check_beside, check_tensor, is_channels_last_format, positive
from tilegrad.layers.core.entrance import Entrance, Way
from tilegrad.layers.core.operator import THE_RESULT, every
from tilegrad.layers.shuffle import formulas
from tilegrad.layers.shuffle.ops import CAT_AND_SHUFFLE, REARRANGE
from tilegrad.triton_kernels.shuffle import Shuffle, Weave


def shuffle_way(x: Tensor, factor: int, data_format: str, pixels: bool, inverse: bool) -> Way:
    name = "grad" if inverse and not pixels else "x"
    check_tensor(name, x)
    factor, channels_last = positive("factor" if pixels else "groups", factor), is_channels_last_format(data_format)
    if pixels:
        formulas.check_pixel_shuffle(list(x.shape), factor, channels_last, inverse)
    else:
        formulas.check_channel_shuffle(name, list(x.shape), factor, channels_last)
    return Way(REARRANGE, Shuffle(factor, channels_last, pixels, inverse), THE_RESULT)


def weave_way(*arguments: Any) -> Way:
    *tensors, chunks, data_format = arguments
    for tensor in tensors:
        check_beside("one of tensors", tensor, "the first", tensors[0])
    chunks, channels_last = positive("chunks", chunks), is_channels_last_format(data_format)
    channels = formulas.checked_channels([list(tensor.shape) for tensor in tensors], chunks, channels_last)
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = dtype if tensor.dtype == dtype else torch.promote_types(dtype, tensor.dtype)

    def promoted(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([tensor.to(dtype) for tensor in tensors])

    is_mixed = any([tensor.dtype != dtype for tensor in tensors])  # noqa: C419
    weave = Weave(tuple(channels), chunks, channels_last, False)
    return Way(CAT_AND_SHUFFLE, weave, every(chunks), promoted if is_mixed else None)


shuffle, _weave = Entrance(shuffle_way), Entrance(weave_way)


def channel_shuffle(x: Tensor, groups: int, data_format: str = "NCHW") -> Tensor:
    """Interleaves `groups` groups of channels.

    Args:
        x: (N, C, ...) with at least 3 axes, of any dtype.
        groups: must divide C.
        data_format: "NHWC" if the channels are the last axis. A channels_last tensor is still "NCHW".

    Returns:
        A new tensor with the shape and memory format of `x`.

    Example:
        >>> channel_shuffle(torch.arange(6).view(1, 6, 1), 2).flatten()
        tensor([0, 3, 1, 4, 2, 5])
    """
    return shuffle((groups, data_format, False, False), x)[0]


def channel_shuffle_grad(grad: Tensor, groups: int, data_format: str = "NCHW") -> Tensor:
    """The gradient of `channel_shuffle`, which is also its inverse.

    Args:
        grad: (N, C, ...), the gradient of the shuffled tensor.
        groups: as in the shuffle.
        data_format: as in the shuffle.

    Returns:
        A new tensor with the shape and memory format of `grad`.

    Example:
        >>> channel_shuffle_grad(torch.arange(6).view(1, 6, 1), 2).flatten()
        tensor([0, 2, 4, 1, 3, 5])
    """
    return shuffle((groups, data_format, False, True), grad)[0]


def pixel_shuffle(x: Tensor, factor: int, data_format: str = "NCHW") -> Tensor:
    """Moves each run of `factor` squared channels into a square of pixels.

    Args:
        x: (..., C * factor**2, H, W), of any dtype.
        factor: the side of the square.
        data_format: "NHWC" if the channels are the last axis.

    Returns:
        (..., C, H * factor, W * factor), in the memory format of `x`.

    Example:
        >>> pixel_shuffle(torch.rand(1, 8, 3, 3), 2).shape
        torch.Size([1, 2, 6, 6])
    """
    return shuffle((factor, data_format, True, False), x)[0]


def pixel_unshuffle(x: Tensor, factor: int, data_format: str = "NCHW") -> Tensor:
    """The inverse of `pixel_shuffle`.

    Args:
        x: (..., C, H * factor, W * factor), of any dtype.
        factor: the side of each square of pixels that becomes channels.
        data_format: "NHWC" if the channels are the last axis.

    Returns:
        (..., C * factor**2, H, W), in the memory format of `x`.

    Example:
        >>> pixel_unshuffle(torch.rand(1, 2, 6, 6), 2).shape
        torch.Size([1, 8, 3, 3])
    """
    return shuffle((factor, data_format, True, True), x)[0]


def cat_shuffle(tensors: Sequence[Tensor], chunks: int = 1, data_format: str = "NCHW") -> Any:
    """`channel_shuffle(cat(tensors, 1), len(tensors))` in one pass.

    Args:
        tensors: a list of (N, C_i, ...), alike but for their channels.
        chunks: into how many equal parts the result's channels are cut.
        data_format: "NHWC" if the channels are the last axis.

    Returns:
        (N, sum of C_i, ...); with `chunks` above 1, a tuple of its parts, each dense.

    Example:
        >>> cat_shuffle([torch.zeros(1, 2, 1), torch.ones(1, 2, 1)]).flatten()
        tensor([0., 1., 0., 1.])
    """
    if not isinstance(tensors, (tuple, list)):
        raise TypeError(f"tensors must be a list or tuple of tensors, got {type(tensors).__name__}")
    parts = _weave((chunks, data_format), *tensors)
    return parts if len(parts) > 1 else parts[0]
