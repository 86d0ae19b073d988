"""The geometry of a convolution, on the host and as the kernels see it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import Ints, Layout, dense, memory_order, same_addresses
from tilegrad.triton_kernels.primitives import Number, cast_to, constant, read, runtime, stride, widen

CHANNELS, COLUMNS = 1, 3  # axes


class Geometry(NamedTuple):
    row_stride: int
    column_stride: int
    row_dilation: int
    column_dilation: int
    top: int
    bottom: int
    left: int
    right: int
    groups: int
    padding_follows_size: bool = False  # as "same" does with a stride. A recorded call must work it out anew.
    channels_last: bool = False  # the memory format of the output and of the input gradient

    @property
    def strides(self) -> tuple[int, int]:
        return self.row_stride, self.column_stride

    @property
    def dilations(self) -> tuple[int, int]:
        return self.row_dilation, self.column_dilation

    @property
    def order(self) -> Ints:
        return (0, 2, 3, 1) if self.channels_last else (0, 1, 2, 3)

    def out_shape(self, x_shape: Sequence[int], filter_shape: Sequence[int]) -> Ints:
        rows = x_shape[2] + self.top + self.bottom - self.row_dilation * (filter_shape[2] - 1) - 1
        columns = x_shape[3] + self.left + self.right - self.column_dilation * (filter_shape[3] - 1) - 1
        return x_shape[0], filter_shape[0], rows // self.row_stride + 1, columns // self.column_stride + 1


class Gradients(NamedTuple):
    """One thing for each gradient of a convolution: whether it is needed, its layout, or itself."""

    x: Any = False
    weight: Any = False
    bias: Any = False


def output_layout(geometry: Geometry, x: Layout, filter_shape: Sequence[int]) -> Layout:
    return dense(geometry.out_shape(x.shape, filter_shape), geometry.order, x.dtype)


def gradient_layouts(geometry: Geometry, x: Layout, weight: Layout) -> Gradients:
    """DDP wants dw to have the filter's strides, on axes of length 1 too."""
    dw = dense(weight.shape, memory_order(weight.shape, weight.strides), weight.dtype)
    if same_addresses(weight, dw.strides):
        dw = weight
    return Gradients(dense(x.shape, geometry.order, x.dtype), dw, Layout(weight.shape[:1], (1,), weight.dtype))


class Taps(NamedTuple):
    """A correlation along one axis: output i sums tap t times source (i * down + t * dilation - pad) / up.

    A convolution has up = 1. Its input gradient has down = 1 and the filter flipped, and skips inexact divisions.
    """

    size: int
    down: int
    up: int
    dilation: int
    pad: int

    def transposed(self) -> Taps:
        return Taps(self.size, self.up, self.down, self.dilation, (self.size - 1) * self.dilation - self.pad)


class Stencil(NamedTuple):
    rows: Taps
    columns: Taps
    fan_out: int = 1  # filters that read each source channel
    fan_in: int = 1  # filters summed into each output channel

    @property
    def taps(self) -> int:
        return self.rows.size * self.columns.size

    def transposed(self) -> Stencil:
        return Stencil(self.rows.transposed(), self.columns.transposed(), self.fan_in, self.fan_out)

    def as_constants(self) -> Stencil:
        rows, columns = (Taps(*map(tl.constexpr, taps)) for taps in (self.rows, self.columns))
        return Stencil(rows, columns, tl.constexpr(self.fan_out), tl.constexpr(self.fan_in))


def stencil_of(geometry: Geometry, filter_shape: Ints) -> Stencil:
    rows = Taps(filter_shape[2], geometry.row_stride, 1, geometry.row_dilation, geometry.top)
    columns = Taps(filter_shape[3], geometry.column_stride, 1, geometry.column_dilation, geometry.left)
    return Stencil(rows, columns, filter_shape[0] // geometry.groups)


class Map(NamedTuple):
    """A batch of feature maps: `Number`s on the way to a kernel, and integers after `read_map`."""

    images: tl.tensor
    channels: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    image_stride: tl.tensor
    channel_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


def vector_multiple(tensor: Operand, vector_axis: int) -> int:
    """How many neighbours along an axis, up to 8, lie side by side from a multiple of that many elements."""
    others = (step for axis, step in enumerate(tensor.strides) if axis != vector_axis and tensor.shape[axis] > 1)
    return math.gcd(8, tensor.shape[vector_axis], *others) if tensor.strides[vector_axis] == 1 else 1


def map_of(tensor: Operand, vector_axis: int, fixed_pitch: bool = False) -> Map:
    """Tells the compiler the alignment that lets it access `vector_axis` in vectors, if that axis has stride 1.

    `fixed_pitch` tells it the distance between columns too, so that a wide lane needs one address and not one for each
    column. In channels_last that distance belongs to the layer, and other input sizes do not compile anew.
    """
    multiple = vector_multiple(tensor, vector_axis)
    sizes = (runtime(size, multiple if axis == vector_axis else 1) for axis, size in enumerate(tensor.shape))
    strides = (
        stride(step, multiple) if size > 1 or axis == vector_axis else runtime(0, multiple)
        for axis, (size, step) in enumerate(zip(tensor.shape, tensor.strides, strict=True))
    )
    numbers = Map(*sizes, *strides)
    return numbers._replace(column_stride=constant(tensor.strides[3])) if fixed_pitch else numbers


def filter_strides(weight: Operand, flipped: bool = False) -> tuple[Number, ...]:
    """The offset of the first tap, then the strides of K, C, rows and columns. Flipping copies nothing."""
    filters, channels, rows, columns = (
        step if size > 1 else 0 for size, step in zip(weight.shape, weight.strides, strict=True)
    )
    first = (weight.shape[2] - 1) * rows + (weight.shape[3] - 1) * columns if flipped else 0
    sign = -1 if flipped else 1
    taps = (constant(sign * step) if step <= weight.shape[3] else runtime(sign * step) for step in (rows, columns))
    return runtime(first), runtime(filters), stride(channels), *taps


@inline
def read_map(numbers: Map, INDEX: tl.constexpr) -> Map:
    return Map(
        read(numbers.images, INDEX),
        read(numbers.channels, INDEX),
        read(numbers.rows, INDEX),
        read(numbers.columns, INDEX),
        read(numbers.image_stride, INDEX),
        read(numbers.channel_stride, INDEX),
        read(numbers.row_stride, INDEX),
        read(numbers.column_stride, INDEX),
    )


@inline
def element(maps: Map, image: tl.tensor, channel: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return (
        image * maps.image_stride + row * maps.row_stride + column * maps.column_stride + channel * maps.channel_stride
    )


@inline
def tap(strides: tl.tuple, which: tl.tensor, row: tl.tensor, column: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """The offset of a tap of filter `which`, in its first channel."""
    first = read(strides[0], INDEX) + which * read(strides[1], INDEX)
    return first + row * read(strides[3], INDEX) + column * read(strides[4], INDEX)


@inline
def load_parameter(pointers: tl.tensor, mask: tl.tensor, source: tl.tensor) -> tl.tensor:
    """Reads weights in place and rounds them to the dtype of `source`, as autocast would have."""
    return cast_to(tl.load(pointers, mask, 0), source.dtype.element_ty)


@inline
def initial_sums(
    bias: tl.tensor, bias_stride: tl.tensor, channel: tl.tensor, live: tl.tensor, source: tl.tensor
) -> tl.tensor:
    """What outputs start from, in the shape of `live`: their bias, or zero."""
    sums = widen(tl.full(live.shape, 0, tl.float32).to(source.dtype.element_ty))
    if bias is not None:
        sums += widen(load_parameter(bias + channel * bias_stride, live, source))
    return sums
