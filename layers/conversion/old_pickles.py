"""The modules that models pickled by release 0.1.0 name, and where their classes are now."""

import functools
import importlib
import sys
import types

_SHUFFLES = {
    name: f"shuffle.modules.{name}" for name in ("CatShuffle", "ChannelShuffle", "PixelShuffle", "PixelUnshuffle")
}
_OTHERS = {"Slice": "slicing.modules.Slice", "Slices": "slicing.modules.Slices", "Divide": "division.modules.Divide"}
_MOVED = {
    "conv_module": {"Conv2d": "convolution.modules.Conv2d"},
    "modules": _SHUFFLES | _OTHERS,
    "shufflenet": {"ShuffleUnit": "conversion.shufflenet.InvertedResidual"},
}


def _find(places: dict[str, str], name: str) -> type:
    """Only when asked, since one of them imports torchvision."""
    if name not in places:
        raise AttributeError(name)
    module, _, kind = f"tilegrad.layers.{places[name]}".rpartition(".")
    return getattr(importlib.import_module(module), kind)


def register() -> None:
    for name, places in _MOVED.items():
        module = sys.modules[f"tilegrad.layers.{name}"] = types.ModuleType(f"tilegrad.layers.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, places)
