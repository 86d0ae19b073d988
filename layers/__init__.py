"""What users import: the layers, `convert`, `backend`, and the same operators as functions in `functional`."""

from tilegrad.layers import functional
from tilegrad.layers.conv_module import Conv2d
from tilegrad.layers.conversion import convert, revert
from tilegrad.layers.explanation import explain
from tilegrad.layers.modules import CatShuffle, ChannelShuffle, Divide, PixelShuffle, PixelUnshuffle, Slice, Slices
from tilegrad.layers.routing import backend

__all__ = [
    "CatShuffle",
    "ChannelShuffle",
    "Conv2d",
    "Divide",
    "PixelShuffle",
    "PixelUnshuffle",
    "Slice",
    "Slices",
    "backend",
    "convert",
    "explain",
    "functional",
    "revert",
]
