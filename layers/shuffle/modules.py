"""The shuffles as `nn.Module`s."""

import torch
from torch import Tensor, nn

from tilegrad.layers.core import routing, scripted
from tilegrad.layers.core.arguments import is_channels_last_format, positive
from tilegrad.layers.shuffle.functions import cat_shuffle, channel_shuffle, pixel_shuffle, pixel_unshuffle

# A Python autograd node costs more host time than ATen's. Shuffling fewer elements cannot save that on the device.
MIN_SHUFFLED_ELEMENTS = 2**23


class _Shuffle(nn.Module):
    """What the three layers that replace one of PyTorch's shuffles add to it."""

    data_format = "NCHW"
    may_step_aside = False  # `convert` sets it.

    def _set_format(self, data_format: str) -> None:
        is_channels_last_format(data_format)
        self.data_format = data_format

    @torch.jit.unused
    def steps_aside(self, x: Tensor) -> bool:
        """Whether a converted layer leaves this input to PyTorch. Neither route saves a tensor."""
        if not self.may_step_aside or routing.state.route.backend != "auto":
            return False
        if torch.compiler.is_compiling() or not routing.on_gpu(x):
            return True
        return x.numel() < MIN_SHUFFLED_ELEMENTS and not routing.is_capturing()

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.data_format == "NCHW" else f", data_format={self.data_format!r}")


class ChannelShuffle(_Shuffle, nn.ChannelShuffle):
    """`nn.ChannelShuffle`, also for channels on the last axis."""

    __constants__ = ["groups", "data_format"]  # noqa: RUF012

    def __init__(self, groups: int, *, data_format: str = "NCHW") -> None:
        nn.ChannelShuffle.__init__(self, positive("groups", groups))
        self._set_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return scripted.channel_shuffle(input, self.groups, self.data_format == "NHWC")
        elif self.steps_aside(input):
            return nn.ChannelShuffle.forward(self, input)
        else:
            return channel_shuffle(input, self.groups, self.data_format)


class PixelShuffle(_Shuffle, nn.PixelShuffle):
    """`nn.PixelShuffle`, also for channels on the last axis."""

    __constants__ = ["upscale_factor", "data_format"]  # noqa: RUF012

    def __init__(self, upscale_factor: int, *, data_format: str = "NCHW") -> None:
        nn.PixelShuffle.__init__(self, positive("upscale_factor", upscale_factor))
        self._set_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return scripted.pixel_shuffle(input, self.upscale_factor, self.data_format == "NHWC", False)
        elif self.steps_aside(input):
            return nn.PixelShuffle.forward(self, input)
        else:
            return pixel_shuffle(input, self.upscale_factor, self.data_format)


class PixelUnshuffle(_Shuffle, nn.PixelUnshuffle):
    """`nn.PixelUnshuffle`, also for channels on the last axis."""

    __constants__ = ["downscale_factor", "data_format"]  # noqa: RUF012

    def __init__(self, downscale_factor: int, *, data_format: str = "NCHW") -> None:
        nn.PixelUnshuffle.__init__(self, positive("downscale_factor", downscale_factor))
        self._set_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return scripted.pixel_shuffle(input, self.downscale_factor, self.data_format == "NHWC", True)
        elif self.steps_aside(input):
            return nn.PixelUnshuffle.forward(self, input)
        else:
            return pixel_unshuffle(input, self.downscale_factor, self.data_format)


class CatShuffle(nn.Module):
    """Concatenates a list of tensors along their channels and shuffles them; see `functional.cat_shuffle`."""

    __constants__ = ["chunks", "data_format"]  # noqa: RUF012

    def __init__(self, chunks: int = 1, data_format: str = "NCHW") -> None:
        super().__init__()
        is_channels_last_format(data_format)
        self.chunks, self.data_format = positive("chunks", chunks), data_format
        self._parts = None if self.chunks == 1 else self.chunks  # TorchScript settles `is None` as it compiles.

    # TorchScript infers the result's type only if none is given.
    def forward(self, tensors: list[Tensor]):  # type: ignore[no-untyped-def]
        if torch.jit.is_scripting():
            axis = -1 if self.data_format == "NHWC" else 1
            whole = scripted.channel_shuffle(torch.cat(tensors, axis), len(tensors), axis == -1)
            if self._parts is None:
                return whole
            else:
                return [part.clone() for part in whole.chunk(self.chunks, axis)]
        else:
            return cat_shuffle(tensors, self.chunks, self.data_format)

    def extra_repr(self) -> str:
        return f"chunks={self.chunks}, data_format={self.data_format!r}"
