"""A run in a graph that AOTAutograd traces. Its operator edits nothing: the graph moves the running statistics."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.convolution.ops import following_layouts, pack_geometry, unpack_geometry
from tilegrad.layers.core import compiler_compat
from tilegrad.layers.core.registered import RegisteredOperator, Schema, example_layouts
from tilegrad.layers.core.routing import Route
from tilegrad.layers.normalization.ops import RUN, RUN_GRADIENTS
from tilegrad.triton_kernels.launch import signature_for
from tilegrad.triton_kernels.normalization.activations import ACTIVATIONS
from tilegrad.triton_kernels.normalization.channels import MEAN, VARIANCE, table_layout
from tilegrad.triton_kernels.normalization.planning import gradient_layouts_of_run, layouts_of_run
from tilegrad.triton_kernels.normalization.run import (
    Norm,
    NormRun,
    Outputs,
    Variables,
    join_operands,
    split_operands,
)

_ABSENT = [-1, 0, 0]


def _pack_norm(norm: Norm | None) -> list[int]:
    if norm is None:
        return _ABSENT
    return [int(norm.uses_batch), ACTIVATIONS.index(norm.activation), *struct.unpack("q", struct.pack("d", norm.eps))]


def _unpack_norm(numbers: Sequence[int]) -> Norm | None:
    uses_batch, activation, eps = numbers
    return (
        None
        if uses_batch < 0
        else Norm(bool(uses_batch), 0.0, struct.unpack("d", struct.pack("q", eps))[0], ACTIVATIONS[activation])
    )


def _pack(run: Any) -> list[int]:
    return [*_pack_norm(run.before), *_pack_norm(run.after), *pack_geometry(run.geometry)]


def _unpack(numbers: Sequence[int]) -> NormRun:
    return NormRun(_unpack_norm(numbers[:3]), unpack_geometry(numbers[6:]), _unpack_norm(numbers[3:6]))


def _following(run: Any, x: Any, weight: Any) -> NormRun:
    return run._replace(geometry=following_layouts(run.geometry, x, weight))


def _layouts(run: NormRun, operands: Sequence[Any]) -> Outputs:
    x = operands[0]
    out, table = layouts_of_run(run, x, operands[2])[1], table_layout(x.shape[1], x.dtype)
    return Outputs(out, out, table, table)


RegisteredOperator(
    "norm_conv2d",
    RUN,
    Schema(_pack, _unpack, _layouts, Outputs._make, lambda run, operands: _following(run, operands[0], operands[2])),
)
RegisteredOperator(
    "norm_conv2d_backward",
    RUN_GRADIENTS,
    Schema(
        _pack,
        _unpack,
        lambda run, operands: gradient_layouts_of_run(run, Variables(*operands[1:9])),
        Variables._make,
        lambda run, operands: _following(run, operands[1], operands[3]),
        has_gradient_first=True,
    ),
)


def run_if_it_pays(backend: str, run: NormRun, needs: Any, operands: Sequence[Any]) -> Tensor | None:
    """For a run with a convolution. Whatever Inductor does, such a run saves it passes, so a kernel is enough."""
    given, *tensors = split_operands(operands)
    norms = run.before, run.after
    kept = [
        its._replace(running_mean=None, running_var=None) if norm and norm.uses_batch else its
        for norm, its in zip(norms, tensors, strict=True)
    ]
    operands = join_operands(given.x, None, given[2:4], *kept)
    try:
        example, signature = (
            _unpack(compiler_compat.examples_of(_pack(run))),
            signature_for(example_layouts(operands), given.x.device),
        )
    except LookupError:  # a size that depends on data
        return None
    if not RUN.decision(Route(backend), example, needs, signature).parts[0].plan:
        return None
    outputs = Outputs(*RUN(Route(backend, registered=True), run, needs, *operands))
    for norm, its, table, maps in zip(norms, tensors, outputs[2:], (given.x, outputs.out), strict=True):
        if norm and norm.uses_batch and its.running_mean is not None:
            _move_statistics(its.running_mean, its.running_var, table, maps.numel() // maps.shape[1], norm.momentum)
    return outputs.out


def _move_statistics(mean: Tensor, variance: Tensor, table: Tensor, values: int, momentum: Any) -> None:
    """As with ATen's norm, which saves them, autograd must not take this for an edit."""
    with torch.no_grad(), compiler_compat.unnoticed_edits((mean, variance)):
        mean.copy_((1 - momentum) * mean + momentum * table[MEAN])
        variance.copy_((1 - momentum) * variance + momentum * table[VARIANCE] * values / (values - 1))
