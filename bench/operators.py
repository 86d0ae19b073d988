"""The operators of the benchmark."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tilegrad import layers
from tilegrad.bench.convolutions import conv1d, conv2d, conv_transpose2d
from tilegrad.bench.norms import batch_norm_act, batch_norm_act_conv2d
from tilegrad.bench.operation import Operation
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.layout import Ints


def _shuffle_by_views(x: Tensor, groups: int) -> Tensor:
    """torchvision's shuffle. Unlike `F.channel_shuffle`, `torch.compile` can fuse it."""
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _in_format_of(out: Tensor, x: Tensor) -> Tensor:
    return out.contiguous(
        memory_format=torch.channels_last if x.dim() == 4 and x.stride(1) == 1 else torch.contiguous_format
    )


def channel_shuffle(shape: Ints, groups: int = 2) -> Operation:
    def eager(x: Tensor) -> Tensor:
        return (
            _in_format_of(_shuffle_by_views(x, groups), x)
            if torch.compiler.is_compiling()
            else F.channel_shuffle(x, groups)
        )

    return Operation([shape], lambda x: TF.channel_shuffle(x, groups), eager, lambda x: layers.ChannelShuffle(groups))


def cat_shuffle(shape: Ints, chunks: int = 1) -> Operation:
    def eager(a: Tensor, b: Tensor) -> Any:
        """With two chunks, up to the dense copy that a unit's next convolution makes of the second."""
        whole = _shuffle_by_views(torch.cat((a, b), 1), 2)
        first, *others = whole.chunk(chunks, 1)
        return (first, *(_in_format_of(part, a) for part in others)) if others else _in_format_of(whole, a)

    layer = layers.CatShuffle(chunks)
    return Operation(
        [shape, shape], lambda a, b: TF.cat_shuffle((a, b), chunks), eager, lambda a, b: lambda *both: layer(both)
    )


def pixel_shuffle(shape: Ints, factor: int = 2) -> Operation:
    function, eager = functools.partial(TF.pixel_shuffle, factor=factor), lambda x: F.pixel_shuffle(x, factor)
    return Operation([shape], function, eager, lambda x: layers.PixelShuffle(factor))


def pixel_unshuffle(shape: Ints, factor: int = 2) -> Operation:
    function, eager = functools.partial(TF.pixel_unshuffle, factor=factor), lambda x: F.pixel_unshuffle(x, factor)
    return Operation([shape], function, eager, lambda x: layers.PixelUnshuffle(factor))


def _window(shape: Ints, pattern: str) -> tuple[list[int], list[int], list[int], list[int]]:
    windows: dict[str, Any] = {
        "half_channels": lambda: ([1], [0], [shape[1] // 2], [1]),
        "drop_last_token": lambda: ([1], [0], [-1], [1]),
        "drop_last_column": lambda: ([-1], [0], [-1], [1]),
        "crop": lambda: ([-2, -1], [16, 16], [-16, -16], [1, 1]),
        "crop_odd": lambda: ([-2, -1], [1, 1], [-1, -1], [1, 1]),
        "stride2": lambda: ([-2, -1], [0, 0], list(shape[-2:]), [2, 2]),
    }
    if pattern not in windows:
        raise ValueError(f"pattern must be one of {', '.join(windows)}, got {pattern!r}")
    return windows[pattern]()


def _index(shape: Ints, window: Sequence[Sequence[int]]) -> tuple[Any, ...]:
    index = [np.s_[:]] * len(shape)
    for axis, start, end, step in zip(*window, strict=True):
        index[axis] = np.s_[start:end:step]
    return tuple(index)


def slice(shape: Ints, pattern: str = "half_channels") -> Operation:
    window = _window(shape, pattern)
    index = _index(shape, window)
    return Operation(
        [shape], lambda x: TF.slice(x, *window), lambda x: x[index].clone(), lambda x: layers.Slice(*window)
    )


def slice_scatter(shape: Ints, pattern: str = "half_channels") -> Operation:
    window = _window(shape, pattern)
    index = _index(shape, window)

    def eager(x: Tensor, src: Tensor) -> Tensor:
        out = x.clone()
        out[index] = src
        return out

    return Operation(
        [shape, torch.empty(shape, device="meta")[index].shape], lambda x, src: TF.slice_scatter(x, src, *window), eager
    )


def slices(shape: Ints, pattern: str = "qkv") -> Operation:
    """Without `cat_dim` both sides return views, as PyTorch's slices do, so only the backward pass moves data."""
    third, inner = shape[-1] // 3, {-1: np.s_[:-2], 0: np.s_[1:-1], 1: np.s_[2:]}
    patterns: dict[str, list[Any]] = {
        "qkv": [np.s_[..., part * third : (part + 1) * third] for part in range(3)],
        "focus": [np.s_[..., row::2, column::2] for column in (0, 1) for row in (0, 1)],
        "rows": list(range(shape[0])),
        "stencil": [(..., inner[row], inner[column]) for row, column in ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))],
    }
    if pattern not in patterns:
        raise ValueError(f"pattern must be one of {', '.join(patterns)}, got {pattern!r}")
    indices, joined = patterns[pattern], pattern == "focus"
    options: dict[str, Any] = {"cat_dim": 1} if joined else {"view": True}

    def eager(x: Tensor) -> Any:
        parts = tuple([x[index] for index in indices])
        return torch.cat(parts, 1) if joined else parts

    phases = ("forward", "backward", "step") if joined else ("backward", "step")
    return Operation(
        [shape], lambda x: TF.slices(x, indices, **options), eager, lambda x: layers.Slices(indices, **options), phases
    )


def divide(shape: Ints, divisor: Ints | None = None) -> Operation:
    shapes = [shape, shape if divisor is None else divisor]
    return Operation(
        shapes, TF.divide, torch.div, lambda x, y: layers.Divide(), ("forward", "backward", "step", "second")
    )


def divide_grad(shape: Ints, divisor: Ints | None = None) -> Operation:
    def eager(grad: Tensor, y: Tensor, out: Tensor) -> Any:
        return grad / y, (-grad * (out / y)).sum_to_size(y.shape)

    return Operation([shape, shape if divisor is None else divisor, shape], TF.divide_grad, eager, phases=("forward",))


def divide_grad_grad(shape: Ints, divisor: Ints | None = None) -> Operation:
    def eager(y: Tensor, out: Tensor, dx: Tensor, ddx: Tensor, ddy: Tensor) -> Any:
        ddout = (ddx - out * ddy) / y
        return (-ddout * dx).sum_to_size(y.shape), -dx * ddy, ddout

    divisor = shape if divisor is None else divisor
    return Operation([divisor, shape, shape, shape, divisor], TF.divide_grad_grad, eager, phases=("forward",))


OPERATIONS: dict[str, Callable[..., Operation]] = {
    make.__name__: make  # type: ignore[misc]
    for make in (
        channel_shuffle,
        cat_shuffle,
        pixel_shuffle,
        pixel_unshuffle,
        slice,
        slices,
        slice_scatter,
        divide,
        divide_grad,
        divide_grad_grad,
        conv1d,
        conv2d,
        conv_transpose2d,
        batch_norm_act,
        batch_norm_act_conv2d,
    )
}
