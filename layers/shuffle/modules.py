"""The shuffles as `nn.Module`s."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core.arguments import is_channels_last_format, positive
from tilegrad.layers.core.entrance import Offer, Way
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import HostCost, Savings
from tilegrad.layers.shuffle import formulas
from tilegrad.layers.shuffle.functions import cat_shuffle, shuffle, shuffle_way
from tilegrad.layers.shuffle.ops import savings_of
from tilegrad.triton_kernels.layout import layout_of


def _stock_way(x: Tensor, factor: int, pixels: bool, inverse: bool) -> Way:
    """PyTorch's shuffles keep channels_last on a CPU only."""
    way = shuffle_way(x, factor, "NCHW", pixels, inverse)
    if not x.numel():
        raise ValueError("PyTorch has its own rules for empty tensors")
    if not x.is_cpu and not pixels:
        try:
            x.detach().view(x.shape[0], x.shape[1], -1)
        except RuntimeError:
            raise ValueError("PyTorch refuses maps that it cannot view as flat") from None
    return way._replace(attrs=way.attrs._replace(contiguous=not x.is_cpu or (pixels and x.dim() != 4)))


def weigh(route: Route, attrs: Any, *tensors: Tensor) -> Savings:
    return savings_of(route, attrs, [layout_of(tensor) for tensor in tensors], tensors[0].device)


WEAVE_COST = HostCost(2, 13)  # against a cat and a shuffle by views
_offer = Offer(_stock_way, weigh, HostCost(3, 17))


class _Shuffle(nn.Module):
    """What the three layers that replace one of PyTorch's shuffles add to it."""

    data_format = "NCHW"
    converted = may_step_aside = False  # `convert` sets them.

    def _set_format(self, data_format: str) -> None:
        is_channels_last_format(data_format)
        self.data_format = data_format

    @torch.jit.unused
    def _shuffle(self, x: Tensor, factor: int, pixels: bool, inverse: bool) -> Tensor | None:
        """None where PyTorch's layer is to run. Inductor fuses that as well as it would the formula."""
        if not self.converted:
            is_proxy = isinstance(x, torch.fx.Proxy) and self.data_format == "NCHW"
            return None if is_proxy else shuffle((factor, self.data_format, pixels, inverse), x)[0]
        results = None if is_dynamo_compiling() else _offer.take(self.may_step_aside, (factor, pixels, inverse), x)
        return None if results is None else results[0]

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.data_format == "NCHW" else f", data_format={self.data_format!r}")


class ChannelShuffle(_Shuffle, nn.ChannelShuffle):
    """`nn.ChannelShuffle`, also for channels on the last axis; see `functional.channel_shuffle`.

    Args:
        groups: must divide C.
        data_format: "NCHW", or "NHWC" if the channels are the last axis.

    Shape:
        (N, C, ...), or (N, ..., C), to the same.

    Example:
        >>> ChannelShuffle(2)(torch.rand(1, 4, 3, 3)).shape
        torch.Size([1, 4, 3, 3])
    """

    __constants__ = ["groups", "data_format", "converted"]  # noqa: RUF012

    def __init__(self, groups: int, *, data_format: str = "NCHW") -> None:
        nn.ChannelShuffle.__init__(self, positive("groups", groups))
        self._set_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            out = self._shuffle(input, self.groups, False, False)
            if out is not None:
                return out
        elif not self.converted:
            formulas.check_channel_shuffle("x", list(input.shape), self.groups, self.data_format == "NHWC")
            return formulas.channel_shuffle(input, self.groups, self.data_format == "NHWC")
        return nn.functional.channel_shuffle(input, self.groups)


class PixelShuffle(_Shuffle, nn.PixelShuffle):
    """`nn.PixelShuffle`, also for channels on the last axis; see `functional.pixel_shuffle`.

    Args:
        upscale_factor: r, by which the map grows.
        data_format: "NCHW", or "NHWC" if the channels are the last axis.

    Shape:
        (..., C * r * r, H, W) to (..., C, H * r, W * r).

    Example:
        >>> PixelShuffle(2)(torch.rand(1, 8, 3, 3)).shape
        torch.Size([1, 2, 6, 6])
    """

    __constants__ = ["upscale_factor", "data_format", "converted"]  # noqa: RUF012

    def __init__(self, upscale_factor: int, *, data_format: str = "NCHW") -> None:
        nn.PixelShuffle.__init__(self, positive("upscale_factor", upscale_factor))
        self._set_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            out = self._shuffle(input, self.upscale_factor, True, False)
            if out is not None:
                return out
        elif not self.converted:
            formulas.check_pixel_shuffle(list(input.shape), self.upscale_factor, self.data_format == "NHWC", False)
            return formulas.pixel_shuffle(input, self.upscale_factor, self.data_format == "NHWC", False)
        return nn.functional.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(_Shuffle, nn.PixelUnshuffle):
    """`nn.PixelUnshuffle`, also for channels on the last axis; see `functional.pixel_unshuffle`.

    Args:
        downscale_factor: r, by which the map shrinks.
        data_format: "NCHW", or "NHWC" if the channels are the last axis.

    Shape:
        (..., C, H * r, W * r) to (..., C * r * r, H, W).

    Example:
        >>> PixelUnshuffle(2)(torch.rand(1, 2, 6, 6)).shape
        torch.Size([1, 8, 3, 3])
    """

    __constants__ = ["downscale_factor", "data_format", "converted"]  # noqa: RUF012

    def __init__(self, downscale_factor: int, *, data_format: str = "NCHW") -> None:
        nn.PixelUnshuffle.__init__(self, positive("downscale_factor", downscale_factor))
        self._set_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            out = self._shuffle(input, self.downscale_factor, True, True)
            if out is not None:
                return out
        elif not self.converted:
            formulas.check_pixel_shuffle(list(input.shape), self.downscale_factor, self.data_format == "NHWC", True)
            return formulas.pixel_shuffle(input, self.downscale_factor, self.data_format == "NHWC", True)
        return nn.functional.pixel_unshuffle(input, self.downscale_factor)


class CatShuffle(nn.Module):
    """Concatenates a list of tensors along their channels and shuffles them; see `functional.cat_shuffle`.

    Args:
        chunks: with more than 1, the result is a tuple of so many equal parts.
        data_format: "NCHW", or "NHWC" if the channels are the last axis.

    Shape:
        A list of n tensors (N, C, ...) to (N, n * C, ...), or to `chunks` parts of that.

    Example:
        >>> CatShuffle()([torch.rand(1, 2, 3, 3), torch.rand(1, 2, 3, 3)]).shape
        torch.Size([1, 4, 3, 3])
    """

    __constants__ = ["chunks", "data_format"]  # noqa: RUF012

    def __init__(self, chunks: int = 1, data_format: str = "NCHW") -> None:
        super().__init__()
        is_channels_last_format(data_format)
        self.chunks, self.data_format = positive("chunks", chunks), data_format
        self._parts = None if self.chunks == 1 else self.chunks  # TorchScript settles `is None` as it compiles.

    # TorchScript infers the result's type only if none is given.
    def forward(self, tensors: list[Tensor]):  # type: ignore[no-untyped-def]
        if torch.jit.is_scripting():
            channels_last = self.data_format == "NHWC"
            channels = formulas.checked_channels([list(it.shape) for it in tensors], self.chunks, channels_last)
            sizes = [sum(channels) // self.chunks] * self.chunks
            parts = formulas.cat_shuffle(tensors, len(tensors), sizes, channels_last, False)
            if self._parts is None:
                return parts[0]
            else:
                return parts
        else:
            return cat_shuffle(tensors, self.chunks, self.data_format)

    def extra_repr(self) -> str:
        return f"chunks={self.chunks}, data_format={self.data_format!r}"
