"""torchvision's ShuffleNetV2 unit with its cat and shuffle fused. `convert` imports this on meeting one."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchvision.models import shufflenetv2
from torchvision.models.shufflenetv2 import channel_shuffle

from tilegrad.layers.core.compat import PLAIN_TYPES
from tilegrad.layers.core.entrance import Offer, Reminder, Way
from tilegrad.layers.shuffle.functions import weave_way
from tilegrad.layers.shuffle.modules import WEAVE_COST, weigh


def _stock_way(kept: Tensor, changed: Tensor) -> Way:
    """torchvision's shuffle takes 4 axes, and returns a contiguous tensor."""
    way = weave_way(kept, changed, 1, "NCHW")
    if kept.dim() != 4 or min(kept.shape[1], changed.shape[1]) < 2 or not kept.numel():
        raise ValueError("PyTorch has its own rules for this")
    return way._replace(attrs=way.attrs._replace(contiguous=True))


_offer = Offer(_stock_way, weigh, WEAVE_COST)
_reminder = Reminder()  # One serves all, since the units of a stage are alike.


class InvertedResidual(shufflenetv2.InvertedResidual):
    """It keeps its base's name, which sharding and placement policies go by."""

    converted = may_step_aside = False  # `convert` sets them.

    def forward(self, x: Tensor) -> Tensor:
        if self.stride == 1:
            kept, x = x.chunk(2, dim=1)
        else:
            kept = self.branch1(x)
        changed = self.branch2(x)
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self.converted and not is_dynamo_compiling() and type(kept) in PLAIN_TYPES:
                results = _offer.take_with(_reminder, self.may_step_aside, (), kept, changed)
                if results is not None:
                    return results[0]
        return channel_shuffle(torch.cat((kept, changed), dim=1), 2)
