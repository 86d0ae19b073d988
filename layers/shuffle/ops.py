"""The shuffles as operators. The gradient of each is its inverse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core.decision import Decision, Results
from tilegrad.layers.core.operator import THE_RESULT, Operator, as_layout, every, present, wanted
from tilegrad.layers.core.registered import RegisteredOperator, Schema
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import Savings
from tilegrad.layers.shuffle import formulas
from tilegrad.triton_kernels.launch import Needs, Signature, signature_for
from tilegrad.triton_kernels.layout import Layout, layout_of, with_item
from tilegrad.triton_kernels.shuffle import Shuffle, Weave, plan_shuffle, plan_weave, shuffle_layout, weave_layouts


class Rearrange(Operator):
    planner = plan_shuffle

    def formula(self, shuffle: Shuffle, needs: Needs, x: Tensor) -> Results:
        function = formulas.pixel_shuffle if shuffle.pixels else formulas.channel_shuffle
        return (function(x, shuffle.factor, shuffle.channels_last, shuffle.inverse),)

    def with_torch(self, shuffle: Shuffle, needs: Needs, x: Tensor) -> Results:
        return (as_layout(self.formula(shuffle, needs, x)[0], shuffle_layout(shuffle, layout_of(x))),)

    def backward(self, ctx: Any, grad: Tensor) -> Results:
        factor, channels_last, pixels, inverse, _ = ctx.attrs
        return self(ctx.route, Shuffle(factor, channels_last, pixels, not inverse), THE_RESULT, grad)


class CatAndShuffle(Operator):
    planner = plan_weave

    def formula(self, weave: Weave, needs: Needs, *operands: Tensor | None) -> Results:
        like = present(operands)[0]
        axis = weave.axis(like.dim())
        tensors = [
            like.new_zeros(with_item(like.shape, axis, size)) if operand is None else operand
            for operand, size in zip(operands, weave.operand_channels(), strict=True)
        ]
        sizes = list(weave.result_channels())
        parts = formulas.cat_shuffle(tensors, len(weave.channels), sizes, weave.channels_last, weave.inverse)
        return tuple([part if need else None for part, need in zip(parts, needs, strict=True)])

    def with_torch(self, weave: Weave, needs: Needs, *operands: Tensor | None) -> Results:
        layouts = weave_layouts(weave, [None if operand is None else layout_of(operand) for operand in operands])
        pairs = zip(self.formula(weave, needs, *operands), layouts, strict=True)
        return tuple([part if part is None else as_layout(part, layout) for part, layout in pairs])

    def decide(self, route: Route, weave: Weave, needs: Needs, signature: Signature) -> Decision:
        return (
            super().decide(route, weave, needs, signature)._replace(weight=1 + len(weave.channels) * weave.chunks // 4)
        )

    def backward(self, ctx: Any, *grads: Tensor | None) -> Results:
        channels, chunks, channels_last, inverse, _ = ctx.attrs
        return self(ctx.route, Weave(channels, chunks, channels_last, not inverse), wanted(ctx), *grads)


REARRANGE, CAT_AND_SHUFFLE = Rearrange(), CatAndShuffle()


def savings_of(route: Route, attrs: Shuffle | Weave, layouts: Sequence[Layout | None], device: torch.device) -> Savings:
    """The backward pass is the same work the other way, and saves as much."""
    operator, needs = (REARRANGE, THE_RESULT) if isinstance(attrs, Shuffle) else (CAT_AND_SHUFFLE, every(attrs.chunks))
    [part] = operator.decision(route, attrs, needs, signature_for(layouts, device)).parts
    return Savings(part.saved_us, (part.saved_us / len(layouts),) * len(layouts))


def _savings_over_inductor(route: Route, weave: Weave, *operands: Any) -> Savings | None:
    """Inductor writes the shuffled tensor, then copies its parts. With one part it has nothing to lose."""
    return savings_of(route, weave, *operands) if weave.chunks > 1 and not weave.inverse else None


_SCHEMA = Schema(
    lambda weave: [weave.chunks, int(weave.channels_last), int(weave.inverse), *weave.channels],
    lambda numbers: Weave(tuple(numbers[3:]), numbers[0], bool(numbers[1]), bool(numbers[2])),
    weave_layouts,
)
RegisteredOperator("cat_shuffle", CAT_AND_SHUFFLE, _SCHEMA, _savings_over_inductor)
