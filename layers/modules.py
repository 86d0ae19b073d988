"""The shuffles, slices and division as `nn.Module`s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilegrad.layers import routing, scripted
from tilegrad.layers.arguments import integer, integers, is_channels_last_format, positive
from tilegrad.layers.division import check_rounding_mode, divide
from tilegrad.layers.shuffle import cat_shuffle, channel_shuffle, pixel_shuffle, pixel_unshuffle
from tilegrad.layers.slicing import take_slice, take_slices
from tilegrad.layers.windows import bounds_of, indices_of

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


class Slice(nn.Module):
    """One window of its input; see `functional.slice`."""

    _script: list[tuple[int, int, int, int, int]]
    decrease_axes: list[int]

    def __init__(
        self,
        axes: Sequence[int],
        starts: Sequence[int | None],
        ends: Sequence[int | None],
        steps: Sequence[int] | None = None,
        *,
        decrease_axes: Sequence[int] = (),
        view: bool = False,
    ) -> None:
        super().__init__()
        self._bounds = bounds_of(axes, starts, ends, steps)
        self.decrease_axes, self.view = list(integers("decrease_axes", decrease_axes)), bool(view)
        self._script = [scripted.slice_step(*bound) for bound in self._bounds]

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return scripted.one_window(x, self._script, self.decrease_axes, self.view)
        else:
            return take_slice(x, self._bounds, tuple(self.decrease_axes), self.view)

    def extra_repr(self) -> str:
        window = ", ".join(f"axis {axis}: {start}:{end}:{step}" for axis, start, end, step in self._bounds)
        return f"{window}, decrease_axes={self.decrease_axes}, view={self.view}"


class Slices(nn.Module):
    """Many windows of its input, with one backward pass; see `functional.slices`."""

    _script: list[list[tuple[int, int, int, int, int]]]

    def __init__(self, indices: Sequence[Any], *, cat_dim: int | None = None, view: bool = False) -> None:
        super().__init__()
        self._indices, self.view = indices_of(indices), bool(view)
        self.cat_dim = None if cat_dim is None else integer("cat_dim", cat_dim)
        self._script = [scripted.steps_of(index) for index in self._indices]

    # TorchScript infers the result's type only if none is given.
    def forward(self, x: Tensor):  # type: ignore[no-untyped-def]
        if torch.jit.is_scripting():
            if self.cat_dim is None:
                return [scripted.index(x, steps, self.view) for steps in self._script]
            else:
                return scripted.joined_windows(x, self._script, self.cat_dim)
        else:
            return take_slices(x, self._indices, self.cat_dim, self.view)

    def extra_repr(self) -> str:
        return f"{len(self._indices)} windows, cat_dim={self.cat_dim}, view={self.view}"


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
