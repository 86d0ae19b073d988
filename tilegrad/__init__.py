"""Triton kernels that make PyTorch models train faster.

    import tilegrad

    model = tilegrad.convert(model)

The functions and layers are in `tilegrad.layers`. Each name is imported when it is first used, so `tilegrad.reference`
needs only NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilegrad.layers import backend, convert, explain, revert

__version__ = "0.2.0"
__all__ = ["__version__", "backend", "convert", "explain", "revert"]

_PACKAGES = ("bench", "harness", "layers", "reference", "triton_kernels")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"tilegrad.{name}")
    if name in __all__:
        return getattr(importlib.import_module("tilegrad.layers"), name)
    raise AttributeError(f"module 'tilegrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
