"""timm's norm that holds its activation, fused. `convert` imports this on meeting one."""

import torch
from timm import layers
from torch import Tensor

from tilegrad.layers.conversion import members
from tilegrad.layers.conversion.fusing import block_may_fuse, fused_norm, unfused


class BatchNormAct2d(layers.BatchNormAct2d):
    unfused_forward = unfused(layers.BatchNormAct2d)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if block_may_fuse(x):
                out = fused_norm(self, members.own_activation(self), x)
                if out is not None:
                    return out
        return self.unfused_forward(x)


members.NORM_RANKS[BatchNormAct2d] = (4,)
members.NORMS_WITH_ACTIVATION.add(BatchNormAct2d)
members.ACTIVATIONS[layers.GELU] = "gelu"
