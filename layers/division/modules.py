"""Division as an `nn.Module`."""

import torch
from torch import Tensor, nn

from tilegrad.layers.core.arguments import integer
from tilegrad.layers.division import formulas
from tilegrad.layers.division.functions import check_rounding_mode, divide


class Divide(nn.Module):
    """Divides its first input by its second; see `functional.divide`.

    Args:
        axis: where the operand of lower rank starts; -1 broadcasts as NumPy does.
        rounding_mode: None, "trunc" or "floor".

    Shape:
        Two that broadcast, to their common one.

    Example:
        >>> Divide()(torch.tensor([6.0]), torch.tensor([2.0]))
        tensor([3.])
    """

    rounding_mode: str | None

    def __init__(self, axis: int = -1, rounding_mode: str | None = None) -> None:
        super().__init__()
        check_rounding_mode(rounding_mode)
        self.axis, self.rounding_mode = integer("axis", axis), rounding_mode

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return formulas.divide(x, y, self.axis, self.rounding_mode)
        else:
            return divide(x, y, axis=self.axis, rounding_mode=self.rounding_mode)

    def extra_repr(self) -> str:
        return f"axis={self.axis}, rounding_mode={self.rounding_mode!r}"
