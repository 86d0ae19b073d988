"""Division as an `nn.Module`."""

import torch
from torch import Tensor, nn

from tilegrad.layers.core import scripted
from tilegrad.layers.core.arguments import integer
from tilegrad.layers.division.functions import check_rounding_mode, divide


class Divide(nn.Module):
    """Divides its first input by its second; see `functional.divide`."""

    rounding_mode: str | None

    def __init__(self, axis: int = -1, rounding_mode: str | None = None) -> None:
        super().__init__()
        check_rounding_mode(rounding_mode)
        self.axis, self.rounding_mode = integer("axis", axis), rounding_mode

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            x, y = scripted.align(x, y, self.axis), scripted.align(y, x, self.axis)
            return torch.div(x, y, rounding_mode=self.rounding_mode)
        else:
            return divide(x, y, axis=self.axis, rounding_mode=self.rounding_mode)

    def extra_repr(self) -> str:
        return f"axis={self.axis}, rounding_mode={self.rounding_mode!r}"
