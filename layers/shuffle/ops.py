"""The shuffle operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core.operator import ONE, Operator, RegisteredOperator, Results, present, worth_computing
from tilegrad.triton_kernels.launch import Needs
from tilegrad.triton_kernels.layout import Layout, permuted, with_item
from tilegrad.triton_kernels.shuffle import (
    Shuffle,
    Weave,
    plan_shuffle,
    plan_weave,
    rearrangement,
    result_order,
    weave_layouts,
)


class Rearrange(Operator):
    planner = plan_shuffle

    def formula(self, shuffle: Shuffle, needs: Needs, x: Tensor) -> Results:  # type: ignore[override]
        moves, order = rearrangement(shuffle, x.shape), result_order(x.shape, x.stride(), shuffle.channels_last)
        in_memory = x.reshape(moves.sizes()).permute(moves.factors_in(order))
        out = in_memory.clone(memory_format=torch.contiguous_format).view(permuted(moves.out_shape(), order))
        return (out.permute([order.index(axis) for axis in range(len(order))]),)

    def backward(self, ctx: Any, grad: Tensor) -> Results:  # type: ignore[override]
        factor, channels_last, pixels, inverse = ctx.attrs
        return self(ctx.route, Shuffle(factor, channels_last, pixels, not inverse), ONE, grad)


REARRANGE = Rearrange()


class CatAndShuffle(RegisteredOperator):
    planner = plan_weave

    def formula(self, weave: Weave, needs: Needs, *operands: Tensor | None) -> Results:  # type: ignore[override]
        like = present(operands)[0]
        axis = weave.axis(like.dim())
        tensors = [
            like.new_zeros(with_item(like.shape, axis, size)) if operand is None else operand
            for operand, size in zip(operands, weave.operand_channels(), strict=True)
        ]
        shuffle = Shuffle(len(weave.channels), weave.channels_last, False, weave.inverse)
        [whole] = REARRANGE.formula(shuffle, ONE, torch.cat(tensors, axis))
        if len(needs) == 1:
            return (whole,)
        parts = whole.split(list(weave.result_channels()), axis)
        return tuple([part.clone() if need else None for part, need in zip(parts, needs, strict=True)])

    def backward(self, ctx: Any, *grads: Tensor | None) -> Results:
        channels, chunks, channels_last, inverse = ctx.attrs
        return self(
            ctx.route,
            Weave(channels, chunks, channels_last, not inverse),
            worth_computing(ctx, present(grads)[0]),
            *grads,
        )

    def pack(self, weave: Weave) -> list[int]:
        return [weave.chunks, int(weave.channels_last), int(weave.inverse), *weave.channels]

    def unpack(self, numbers: Sequence[int]) -> Weave:
        return Weave(tuple(numbers[3:]), numbers[0], bool(numbers[1]), bool(numbers[2]))

    def layouts(self, weave: Weave, operands: Sequence[Layout | None]) -> list[Layout]:
        return weave_layouts(weave, operands)

    def beats_inductor(self, backend: str, weave: Weave, operands: tuple[Any, ...]) -> bool:
        return weave.chunks > 1  # Inductor writes the shuffled tensor, then copies its parts.


CAT_AND_SHUFFLE = CatAndShuffle("cat_shuffle")
