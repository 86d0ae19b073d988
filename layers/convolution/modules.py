"""`Conv2d`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilegrad.layers.convolution.functions import conv2d
from tilegrad.layers.convolution.redirect import redirect
from tilegrad.layers.core import compat
from tilegrad.triton_kernels.primitives import FLOATS


class Conv2d(nn.Conv2d):
    """A drop-in `nn.Conv2d` with faster depthwise kernels and a double backward that does not loop over groups.

    It has the arguments and the `state_dict` of `nn.Conv2d`. Unlike a converted layer, it never steps aside.

    Example:
        >>> Conv2d(8, 8, 3, padding=1, groups=8)(torch.rand(2, 8, 5, 5)).shape
        torch.Size([2, 8, 5, 5])
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._conv_forward(input, self.weight, self.bias)
        else:
            weight = self.weight
            if isinstance(input, torch.fx.Proxy) or weight.dtype not in FLOATS or 0 in weight.shape:
                return self._conv_forward(input, weight, self.bias)
            if self.padding_mode == "zeros":
                return conv2d(input, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
            padded = F.pad(input, compat.explicit_padding(self), mode=self.padding_mode)
            return conv2d(padded, weight, self.bias, self.stride, 0, self.dilation, self.groups)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 gave converted layers this class, and pickled them so."""
        super().__setstate__(state)
        if vars(self).pop("converted", False):
            self.__class__ = nn.Conv2d  # type: ignore[assignment]
            redirect(self, vars(self).pop("may_step_aside"))
