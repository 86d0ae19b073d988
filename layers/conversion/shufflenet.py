"""torchvision's ShuffleNetV2 unit with its cat and shuffle fused. `convert` imports this on meeting one."""

import torch
from torch import Tensor
from torchvision.models.shufflenetv2 import InvertedResidual

from tilegrad.layers.core import routing, scripted
from tilegrad.layers.shuffle.functions import cat_shuffle


class ShuffleUnit(InvertedResidual):
    may_step_aside = False  # `convert` sets it.

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self.steps_aside(x):
                return InvertedResidual.forward(self, x)
        if self.stride == 1:
            kept, x = x.chunk(2, dim=1)
        else:
            kept = self.branch1(x)
        if torch.jit.is_scripting():
            return scripted.channel_shuffle(torch.cat([kept, self.branch2(x)], 1), 2, False)
        else:
            return cat_shuffle((kept, self.branch2(x)))

    @torch.jit.unused
    def steps_aside(self, x: Tensor) -> bool:
        """On a GPU it never does: one node replaces five of ATen's, and costs no more host time."""
        return self.may_step_aside and routing.state.route.backend == "auto" and not routing.on_gpu(x)
