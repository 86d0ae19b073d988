"""What users import: the layers, `convert`, `backend`, and the same operators as functions in `functional`."""

from tilegrad.layers import functional
from tilegrad.layers.conversion import old_pickles
from tilegrad.layers.conversion.converting import convert, revert
from tilegrad.layers.conversion.explanation import explain
from tilegrad.layers.conversion.sequential import Sequential
from tilegrad.layers.convolution.modules import Conv1d, Conv2d, ConvTranspose2d
from tilegrad.layers.core.routing import backend
from tilegrad.layers.division.modules import Divide
from tilegrad.layers.shuffle.modules import CatShuffle, ChannelShuffle, PixelShuffle, PixelUnshuffle
from tilegrad.layers.slicing.modules import Slice, Slices

old_pickles.register()

__all__ = [
    "CatShuffle",
    "ChannelShuffle",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Divide",
    "PixelShuffle",
    "PixelUnshuffle",
    "Sequential",
    "Slice",
    "Slices",
    "backend",
    "convert",
    "explain",
    "functional",
    "revert",
]
