"""The geometry of a convolution, on the host and as the kernels see it. A sequence, (N, C, L), is a map of one row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import (
    Ints,
    Layout,
    dense,
    is_channels_last,
    memory_order,
    order_of_format,
    same_addresses,
)
from tilegrad.triton_kernels.primitives import Number, cast_to, constant, read, runtime, stride, widen

CHANNELS, COLUMNS = 1, 3  # axes
MAX_PHASES = 64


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
    channels_last: bool = False  # the memory format of the output, and of a map's input gradient

    @property
    def strides(self) -> tuple[int, int]:
        return self.row_stride, self.column_stride

    @property
    def dilations(self) -> tuple[int, int]:
        return self.row_dilation, self.column_dilation

    @property
    def output_padding(self) -> tuple[int, int]:
        """A transposed convolution's, which has been taken off `bottom` and `right`."""
        return self.top - self.bottom, self.left - self.right

    def turned(self) -> Geometry:
        """With rows for columns."""
        return self._replace(
            row_stride=self.column_stride,
            column_stride=self.row_stride,
            row_dilation=self.column_dilation,
            column_dilation=self.row_dilation,
            top=self.left,
            bottom=self.right,
            left=self.top,
            right=self.bottom,
        )

    def laid_out(self, shape: Sequence[int], dtype: torch.dtype) -> Layout:
        return dense(shape, order_of_format(len(shape), self.channels_last), dtype)

    def _axes(self, shape: Sequence[int], filter_shape: Sequence[int]) -> list[tuple[int, int, int]]:
        """For each spatial axis: the size, the stride, and by how much the filter exceeds the padding."""
        rows = self.row_stride, self.row_dilation, self.top + self.bottom
        columns = self.column_stride, self.column_dilation, self.left + self.right
        axes = zip(shape[2:], filter_shape[2:], (rows, columns)[4 - len(shape) :], strict=True)
        return [(size, stride, dilation * (taps - 1) + 1 - padding) for size, taps, (stride, dilation, padding) in axes]

    def out_shape(self, x_shape: Sequence[int], filter_shape: Sequence[int]) -> Ints:
        sizes = [(size - excess) // stride + 1 for size, stride, excess in self._axes(x_shape, filter_shape)]
        return x_shape[0], filter_shape[0], *sizes

    def transposed_shape(self, x_shape: Sequence[int], filter_shape: Sequence[int]) -> Ints:
        sizes = [(size - 1) * stride + excess for size, stride, excess in self._axes(x_shape, filter_shape)]
        return x_shape[0], filter_shape[1] * self.groups, *sizes


def has_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """For a sequence that means the transposed view of an (N, L, C) tensor."""
    return memory_order(shape, strides)[-1] == 1


def leads_to_channels_last(x: Layout, weight: Layout) -> bool:
    """As in PyTorch, a map's result is channels_last if x or the filter is. A sequence's lies like x."""
    return has_channels_last(x.shape, x.strides) or is_channels_last(weight.shape, weight.strides)


def as_maps(tensor: Any) -> Any:
    """The `Operand` of a sequence or of its filters, with a row. Any other stays as it is."""
    if tensor is None or len(tensor.shape) != 3:
        return tensor
    (images, channels, steps), (*outer, step_stride) = tensor.shape, tensor.strides
    return tensor._replace(shape=(images, channels, 1, steps), strides=(*outer, 0, step_stride))


class Gradients(NamedTuple):
    """One thing for each gradient of a convolution: whether it is needed, its layout, or itself."""

    x: Any = False
    weight: Any = False
    bias: Any = False


def output_layout(geometry: Geometry, x: Layout, filter_shape: Sequence[int]) -> Layout:
    return geometry.laid_out(geometry.out_shape(x.shape, filter_shape), x.dtype)


def transposed_layout(geometry: Geometry, x: Layout, filter_shape: Sequence[int]) -> Layout:
    return geometry.laid_out(geometry.transposed_shape(x.shape, filter_shape), x.dtype)


def gradient_layouts(geometry: Geometry, x: Layout, weight: Layout) -> Gradients:
    """DDP wants dw to have the filter's strides, on axes of length 1 too. A sequence's gradient lies as it does."""
    dw = dense(weight.shape, memory_order(weight.shape, weight.strides), weight.dtype)
    if same_addresses(weight, dw.strides):
        dw = weight
    if len(x.shape) == 3:
        geometry = geometry._replace(channels_last=has_channels_last(x.shape, x.strides))
    return Gradients(geometry.laid_out(x.shape, x.dtype), dw, Layout(weight.shape[:1], (1,), weight.dtype))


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
    phases: int = 1  # see `in_phases`

    @property
    def taps(self) -> int:
        return self.rows.size * self.columns.size

    def transposed(self) -> Stencil:
        return Stencil(self.rows.transposed(), self.columns.transposed(), self.fan_in, self.fan_out)

    def in_phases(self) -> Stencil:
        """At stride 1, every d-th row makes a map of its own, on which a filter of dilation d is undilated."""
        size, down, up, dilation, pad = self.rows
        if down > 1 or up > 1 or size == 1 or pad % dilation or not 1 < dilation <= MAX_PHASES:
            return self
        return self._replace(rows=Taps(size, 1, 1, 1, pad // dilation), phases=dilation)

    def as_constants(self) -> Stencil:
        rows, columns = (Taps(*map(tl.constexpr, taps)) for taps in (self.rows, self.columns))
        return Stencil(rows, columns, *map(tl.constexpr, self[2:]))


def stencil_of(geometry: Geometry, filter_shape: Ints) -> Stencil:
    rows = Taps(
        filter_shape[2] if len(filter_shape) == 4 else 1, geometry.row_stride, 1, geometry.row_dilation, geometry.top
    )
    columns = Taps(filter_shape[-1], geometry.column_stride, 1, geometry.column_dilation, geometry.left)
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
def read_phase(
    tensor: tl.tensor, numbers: Map, number: tl.tensor, PHASES: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """The start and the map of every PHASES-th row, from row `number % PHASES` on."""
    maps = read_map(numbers, INDEX)
    if PHASES > 1:
        first = number % PHASES
        tensor += first * maps.row_stride
        rows, row_stride = (maps.rows - first + (PHASES - 1)) // PHASES, maps.row_stride * PHASES
        maps = Map(
            maps.images,
            maps.channels,
            rows,
            maps.columns,
            maps.image_stride,
            maps.channel_stride,
            row_stride,
            maps.column_stride,
        )
    return tensor, maps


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
