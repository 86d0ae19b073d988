"""The convolutions as `nn.Module`s."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilegrad.layers.convolution import stock
from tilegrad.layers.convolution.functions import conv1d, conv2d, conv_transpose2d
from tilegrad.layers.convolution.redirect import redirect
from tilegrad.layers.core import compat
from tilegrad.triton_kernels.primitives import FLOATS


def _is_only_for_torch(x: Any, weight: Tensor) -> bool:
    return isinstance(x, torch.fx.Proxy) or weight.dtype not in FLOATS or 0 in weight.shape


def _convolve(layer: nn.Conv1d | nn.Conv2d, function: Callable[..., Tensor], x: Tensor) -> Tensor:
    weight, padding = layer.weight, layer.padding
    if _is_only_for_torch(x, weight):
        return layer._conv_forward(x, weight, layer.bias)
    if layer.padding_mode != "zeros":
        x, padding = F.pad(x, compat.explicit_padding(layer), mode=layer.padding_mode), (0,)
    return function(x, weight, layer.bias, layer.stride, padding, layer.dilation, layer.groups)


class Conv1d(nn.Conv1d):
    """A drop-in `nn.Conv1d` with faster depthwise kernels and a double backward that does not loop over groups.

    Args:
        arguments, options: those of `nn.Conv1d`, whose `state_dict` it has too. `padding` may also be "causal".

    Shape:
        (N, in_channels, L) to (N, out_channels, steps). A transposed view is read in place, and gives one.

    Example:
        >>> Conv1d(8, 8, 4, padding="causal", groups=8)(torch.rand(2, 100, 8).transpose(1, 2)).shape
        torch.Size([2, 8, 100])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        is_causal = isinstance(padding, str) and padding == "causal"
        settings = stride, 0 if is_causal else padding, dilation, groups, bias, padding_mode
        super().__init__(in_channels, out_channels, kernel_size, *settings, device, dtype)
        if is_causal:
            self.padding = padding
            self._reversed_padding_repeated_twice = [self.dilation[0] * (self.kernel_size[0] - 1), 0]

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """For TorchScript and FX."""
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        padded = F.pad(input, self._reversed_padding_repeated_twice, mode)
        return F.conv1d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._conv_forward(input, self.weight, self.bias)
        else:
            return _convolve(self, conv1d, input)


class ConvTranspose2d(nn.ConvTranspose2d):
    """A drop-in `nn.ConvTranspose2d` with faster depthwise kernels and a double backward with no loop over groups.

    Args:
        arguments, options: those of `nn.ConvTranspose2d`, whose `state_dict` it has too.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, rows, columns). A call's `output_size` picks the output padding.

    Example:
        >>> ConvTranspose2d(8, 8, 3, stride=2, groups=8)(torch.rand(2, 8, 5, 5), output_size=(12, 11)).shape
        torch.Size([2, 8, 12, 11])
    """

    converted = may_step_aside = False  # `convert` sets them.

    @torch.jit.unused
    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_padding: list[int]) -> Tensor | None:
        """None where PyTorch is to run."""
        settings = self.stride, self.padding, output_padding, self.groups, self.dilation
        if self.converted:
            return stock.offer_layer(stock.TRANSPOSED, None, self.may_step_aside, settings, x, weight, bias)
        return None if _is_only_for_torch(x, weight) else conv_transpose2d(x, weight, bias, *settings)  # type: ignore[arg-type]

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError("Only `zeros` padding mode is supported for ConvTranspose2d")
        weight, bias, stride, dilation = self.weight, self.bias, self.stride, self.dilation
        assert isinstance(self.padding, tuple)
        extra = self._output_padding(input, output_size, stride, self.padding, self.kernel_size, 2, dilation)  # type: ignore[arg-type]
        if not torch.jit.is_scripting():
            out = self._convolve(input, weight, bias, extra)
            if out is not None:
                return out
        return F.conv_transpose2d(input, weight, bias, stride, self.padding, extra, self.groups, dilation)


class Conv2d(nn.Conv2d):
    """A drop-in `nn.Conv2d` with faster depthwise kernels and a double backward that does not loop over groups.

    Args:
        arguments, options: those of `nn.Conv2d`, whose `state_dict` it has too.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, rows, columns).

    Example:
        >>> Conv2d(8, 8, 3, padding=1, groups=8)(torch.rand(2, 8, 5, 5)).shape
        torch.Size([2, 8, 5, 5])
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._conv_forward(input, self.weight, self.bias)
        else:
            return _convolve(self, conv2d, input)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 gave converted layers this class, and pickled them so."""
        super().__setstate__(state)
        if vars(self).pop("converted", False):
            self.__class__ = nn.Conv2d  # type: ignore[assignment]
            redirect(self, vars(self).pop("may_step_aside"))
