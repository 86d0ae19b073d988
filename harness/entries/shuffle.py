"""Entries for the shuffles."""

import functools
from collections.abc import Callable
from typing import Any

from hypothesis import strategies as st

from tilegrad import reference
from tilegrad.harness.cases import Case
from tilegrad.harness.entries.linear import MOVED_VALUES, linear_entry
from tilegrad.harness.entry import Entry, Scope
from tilegrad.harness.strategies import arrays, cases_of, in_channels_last, rarely, shapes
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.layout import with_item

formats = st.sampled_from(["NCHW", "NHWC"])


def _channel_axis(data_format: str, rank: int) -> int:
    return 1 if data_format == "NCHW" else rank - 1


@st.composite
def channel_cases(draw: st.DrawFn, scope: Scope) -> Case:
    groups, data_format = draw(st.sampled_from([3, 2, 1, 4, 5, 8])), draw(formats)
    shape = draw(shapes(scope, 3, 5, scale=groups))
    axis = _channel_axis(data_format, len(shape))
    x = arrays(with_item(shape, axis, shape[axis] * groups), scope.dtype, MOVED_VALUES)
    return draw(cases_of([x], groups=groups, data_format=data_format))


@st.composite
def pixel_cases(draw: st.DrawFn, scope: Scope, inverse: bool) -> Case:
    factor, data_format = draw(st.sampled_from([2, 3, 1, 4])), draw(formats)
    *batch, channels, rows, columns = draw(shapes(scope, 3, 5, scale=factor**2))
    channels, rows, columns = (
        (channels, rows * factor, columns * factor) if inverse else (channels * factor**2, rows, columns)
    )
    shape = (*batch, channels, rows, columns) if data_format == "NCHW" else (*batch, rows, columns, channels)
    return draw(cases_of([arrays(shape, scope.dtype, MOVED_VALUES)], factor=factor, data_format=data_format))


@st.composite
def cat_cases(draw: st.DrawFn, scope: Scope) -> Case:
    count, data_format = draw(st.sampled_from([2, 3, 1, 4, 9])), draw(formats)
    shape = draw(shapes(scope, 3, 5, scale=count))
    axis = _channel_axis(data_format, len(shape))
    channels = [shape[axis]] * count
    if count > 1 and draw(rarely(4)):
        moved = draw(st.integers(0, shape[axis]))
        channels[0], channels[-1] = channels[0] - moved, channels[-1] + moved
    chunks = draw(st.sampled_from([chunks for chunks in (2, 1, 3, 4) if sum(channels) % chunks == 0]))
    tensors = [arrays(with_item(shape, axis, size), scope.dtype, MOVED_VALUES) for size in channels]
    return draw(cases_of(tensors, chunks=chunks, data_format=data_format))


def _permutation(name: str, inverse: str, cases: Callable[..., Any], **landmark: int) -> Entry:
    def gradient(inputs: Any, grads: Any, **options: Any) -> Any:
        return getattr(reference, inverse)(*grads, **options)

    landmarks = in_channels_last((2, 8, 4, 6), **landmark)
    return linear_entry(name, getattr(TF, name), getattr(reference, name), cases, gradient, landmarks)


def _cat_gradient(inputs: Any, grads: Any, chunks: int, data_format: str) -> Any:
    channels = [x.shape[_channel_axis(data_format, x.ndim)] for x in inputs]
    return reference.cat_shuffle_backward(grads, channels, data_format)


ENTRIES = [
    _permutation("channel_shuffle", "channel_shuffle_grad", channel_cases, groups=2),
    _permutation("channel_shuffle_grad", "channel_shuffle", channel_cases, groups=2),
    _permutation("pixel_shuffle", "pixel_unshuffle", functools.partial(pixel_cases, inverse=False), factor=2),
    _permutation("pixel_unshuffle", "pixel_shuffle", functools.partial(pixel_cases, inverse=True), factor=2),
    linear_entry(
        "cat_shuffle",
        lambda *tensors, **options: TF.cat_shuffle(tensors, **options),
        lambda *tensors, **options: reference.cat_shuffle(tensors, **options),
        cat_cases,
        _cat_gradient,
        in_channels_last((2, 4, 3, 5), (2, 4, 3, 5), chunks=2),
    ),
]
