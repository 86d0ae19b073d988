"""The two kinds of work that the convolution kernels do."""

from __future__ import annotations

from typing import NamedTuple

from tilegrad.triton_kernels.cards import Card
from tilegrad.triton_kernels.convolution.geometry import Stencil, filter_strides, map_of
from tilegrad.triton_kernels.launch import Operand
from tilegrad.triton_kernels.layout import is_channels_last
from tilegrad.triton_kernels.primitives import runtime


class Correlation(NamedTuple):
    """A depthwise convolution or its input gradient."""

    source: Operand
    weight: Operand
    bias: Operand | None
    out: Operand
    stencil: Stencil
    flipped: bool
    card: Card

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
        row = runtime(self.dw.numel), runtime(self.dw.numel + (self.dbias.numel if self.dbias else 0))
        return *maps, filter_strides(self.dw), row, self.stencil.as_constants(), self.dbias is not None
