"""Launches of a norm's passes."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.launch import Operand, Plan
from tilegrad.triton_kernels.layout import Layout
from tilegrad.triton_kernels.normalization.channels import GRADIENT_FIELDS, MOMENT_FIELDS, allocate_fields
from tilegrad.triton_kernels.normalization.kernels import moments_kernel, norm_gradient_kernel, norm_kernel
from tilegrad.triton_kernels.normalization.merging import merge_gradients
from tilegrad.triton_kernels.normalization.run import Norm
from tilegrad.triton_kernels.normalization.walk import walk_of


class NormGradients(NamedTuple):
    """The buffers that a norm's backward pass is to fill. Any may be None."""

    x: Any = None
    residual: Any = None
    weight: Any = None
    bias: Any = None

    def needs_sums(self, norm: Norm) -> bool:
        return bool(self.weight or self.bias or (self.x and norm.uses_batch))


class Passes(NamedTuple):
    """Over tensors that lie as `layout` does, but for their pitches."""

    plan: Plan
    config: Config
    layout: Layout

    def moments(self, x: Operand, counter: Operand | None) -> Operand:
        walk = walk_of(self.layout, [x], self.config.kwargs, sums=True)
        parts = allocate_fields(self.plan, MOMENT_FIELDS, x, walk.parts)
        scalars = *walk.scalars, self.plan.index_type()
        self.plan.launch(moments_kernel, (walk.programs,), (x, parts, counter), scalars, self.config)
        return parts

    def normalize(self, norm: Norm, table: Operand, x: Operand, residual: Operand | None, out: Operand) -> None:
        walk = walk_of(self.layout, [x, residual, out], self.config.kwargs, sums=False)
        scalars = *walk.scalars, self.plan.index_type(), norm.activation
        self.plan.launch(norm_kernel, (walk.programs,), (x, residual, out, table), scalars, self.config)

    def _gradient_pass(self, norm: Norm, table: Operand, maps: Any, corrections: Any = None, sums: bool = False) -> Any:
        """`maps` are grad, x, gate, dz and dx."""
        walk = walk_of(self.layout, [*maps[:3], maps[3] or maps[4]], self.config.kwargs, sums)
        parts = allocate_fields(self.plan, GRADIENT_FIELDS, maps[1], walk.parts) if sums else None
        scalars = *walk.scalars, self.plan.index_type(), norm.activation, norm.keeps_output
        tensors = *maps, table, corrections, parts
        self.plan.launch(norm_gradient_kernel, (walk.programs,), tensors, scalars, self.config)
        return parts

    def gradients(self, norm: Norm, table: Operand, grad: Operand, x: Operand, gate: Any, into: NormGradients) -> None:
        maps = grad, x, gate, into.residual, None if norm.uses_batch else into.x
        parts = self._gradient_pass(norm, table, maps, sums=into.needs_sums(norm))
        if into.residual:
            norm, grad, gate = norm._replace(activation=None, keeps_output=False), into.residual, None
        if parts:
            self.finish_gradients(norm, table, parts, grad, x, gate, into)

    def finish_gradients(
        self, norm: Norm, table: Operand, parts: Operand, grad: Operand, x: Operand, gate: Any, into: NormGradients
    ) -> None:
        """What follows from the sums."""
        corrects = bool(into.x) and norm.uses_batch
        if corrections := merge_gradients(self.plan, x, parts, table, into.weight, into.bias, corrects):
            self._gradient_pass(norm, table, (grad, x, gate, None, into.x), corrections)
