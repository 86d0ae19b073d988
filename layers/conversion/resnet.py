"""torchvision's ResNet blocks with their norms fused. `convert` imports this on meeting one.

Each keeps its base's name, which sharding and placement policies go by.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import resnet

from tilegrad.layers.conversion.fusing import block_may_fuse, call_in_turn, fused_norm, unfused
from tilegrad.layers.conversion.members import OTHER, activation_of, own_activation
from tilegrad.layers.core.compat import is_called_plainly

GROWTH = 4  # of the first Bottleneck's maps; no other block's grow as much


def _add_shortcut(block: Any, norm: nn.Module, out: Tensor, x: Tensor) -> Tensor:
    """The end of a block, from the input of its last norm."""
    activation, downsample = activation_of(block.relu), block.downsample
    if activation is OTHER or not is_called_plainly(norm) or own_activation(norm) is not None:
        out = call_in_turn((norm,), out)[0]
        out += x if downsample is None else downsample(x)
        return block.relu(out)
    identity = x if downsample is None else downsample(x)
    if (fused := fused_norm(norm, activation, out, identity, is_saved=identity is x)) is not None:
        return fused
    out = norm(out)
    out += identity
    return block.relu(out)


class BasicBlock(resnet.BasicBlock):
    unfused_forward = unfused(resnet.BasicBlock)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if block_may_fuse(x, GROWTH):
                layers = self.conv1, self.bn1, self.relu, self.conv2
                return _add_shortcut(self, self.bn2, call_in_turn(layers, x)[0], x)
        return self.unfused_forward(x)


class Bottleneck(resnet.Bottleneck):
    unfused_forward = unfused(resnet.Bottleneck)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if block_may_fuse(x, GROWTH):
                layers = self.conv1, self.bn1, self.relu, self.conv2, self.bn2, self.relu, self.conv3
                return _add_shortcut(self, self.bn3, call_in_turn(layers, x)[0], x)
        return self.unfused_forward(x)
