"""`Sequential`."""

import torch
from torch import nn

from tilegrad.layers.conversion.fusing import SEQUENTIAL_FORWARDS, call_in_turn, is_eager_tensor, may_fuse
from tilegrad.layers.core.routing import is_host_free


class Sequential(nn.Sequential):
    """A drop-in `nn.Sequential` that fuses batch norms with their activations and with depthwise convolutions.

    It reads through the Sequentials inside it. On each call it fuses only what gains, and what nothing else is
    watching: a layer with a hook is called as usual.

    Args:
        layers: as for `nn.Sequential`, whose `state_dict` it has too.

    Shape:
        What its first layer takes, to what its last returns.

    Example:
        >>> block = Sequential(nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8))
        >>> block(torch.rand(2, 8, 5, 5)).shape
        torch.Size([2, 8, 3, 3])
    """

    too_small = None  # the last shape of input that gave no map large enough, which is not looked into again

    # TorchScript would hold the result to an annotation, and the last layer may return anything.
    def forward(self, input: torch.Tensor):  # type: ignore[no-untyped-def]
        if not torch.jit.is_scripting():  # noqa: SIM102
            if is_eager_tensor(input) and (input.shape != self.too_small or is_host_free(input)) and may_fuse(input):
                out, has_offered = call_in_turn(self, input)
                if not has_offered:
                    vars(self)["too_small"] = input.shape
                return out
        for module in self:
            input = module(input)
        return input


SEQUENTIAL_FORWARDS.add(Sequential.forward)
