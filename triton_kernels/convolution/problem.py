"""The kinds of work that the convolution kernels do."""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.cards import Card
from tilegrad.triton_kernels.convolution.geometry import Stencil, filter_strides, map_of
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import is_channels_last
from tilegrad.triton_kernels.primitives import runtime


class Fusion(NamedTuple):
    """What a sliding kernel does for the norms on either side of its convolution."""

    table: Operand | None = None  # of the norm before it
    activation: str | None = None  # and what follows that norm
    takes_sums: bool = False  # forward, the output's moments; backward, the sums for the norm before it
    counter: Operand | None = None  # of the norm after it

    @property
    def registers(self) -> int:
        """For each channel of a thread."""
        return (5 if self.table else 0) + (5 if self.takes_sums else 0)


class Correlation(NamedTuple):
    """A depthwise convolution or its input gradient."""

    source: Operand
    weight: Operand
    bias: Operand | None
    out: Operand
    stencil: Stencil
    flipped: bool
    card: Card
    fusion: Fusion = Fusion()  # for the sliding kernel only

    @property
    def channels_last(self) -> bool:
        return is_channels_last(self.out.shape, self.out.strides)

    def tensors(self) -> tuple[Operand | None, ...]:
        return self.source, self.weight, self.bias, self.out

    def scalars(self, source_axis: int, out_axis: int, fixed_pitch: bool = False) -> tuple[object, ...]:
        """The arguments that follow the tensors in every correlation kernel, with vectors along these axes."""
        maps = map_of(self.source, source_axis, fixed_pitch), map_of(self.out, out_axis, fixed_pitch)
        bias_stride = runtime(self.bias.strides[0] if self.bias else 0)
        return *maps, filter_strides(self.weight, self.flipped), bias_stride, self.stencil.as_constants()


class FilterGradient(NamedTuple):
    x: Operand
    grad: Operand
    dw: Operand
    dbias: Operand | None
    stencil: Stencil
    allow_tf32: bool
    card: Card

    @property
    def channels_last(self) -> bool:
        return is_channels_last(self.x.shape, self.x.strides)

    def scalars(self, x_axis: int, grad_axis: int, fixed_pitch: bool = False) -> tuple[object, ...]:
        """The arguments that follow x, grad and the partial sums in every filter gradient kernel."""
        maps = map_of(self.x, x_axis, fixed_pitch), map_of(self.grad, grad_axis, fixed_pitch)
        row = part_sizes(self.dw, self.dbias)
        return *maps, filter_strides(self.dw), row, self.stencil.as_constants(), self.dbias is not None


class BothGradients(NamedTuple):
    """Of a depthwise convolution, in one pass. In a run, x and dx are dense. `stencil` is the input gradient's."""

    grad: Operand
    x: Operand
    weight: Operand
    dx: Operand | None
    dw: Operand | None
    dbias: Operand | None
    stencil: Stencil
    card: Card
    fusion: Fusion = Fusion()
    is_final: bool = True  # false if the batch's statistics must still correct dx

    def scalars(self, grad_axis: int, x_axis: int, fixed_pitch: bool = False) -> tuple[object, ...]:
        maps = map_of(self.grad, grad_axis, fixed_pitch), map_of(self.x, x_axis, fixed_pitch)
        strides = (filter_strides(it, flipped=True) for it in (self.weight, self.dw or self.weight))
        row = part_sizes(self.weight, self.dbias)
        return *maps, *strides, row, self.stencil.as_constants(), self.dbias is not None


def part_sizes(dw: Operand, dbias: Operand | None) -> tuple[object, ...]:
    return runtime(dw.numel), runtime(dw.numel + (dbias.numel if dbias else 0))
