"""What `tilegrad-check` and `tilegrad-bench` share: argument types, and a record of the machine."""

import argparse
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

import tilegrad
from tilegrad.triton_kernels.compat import INTERPRETING, TRITON_VERSION

_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def dtype_named(text: str) -> str:
    name = _ALIASES.get(text.lower(), text.lower())
    if name not in (*_ALIASES.values(), "int8", "int32", "int64"):
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(_ALIASES)}, int8, int32 or int64, got {text!r}")
    return name


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def writable(text: str) -> Path:
    """Finds out before a long run, and not after it, that its results cannot be saved."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"must be a file that can be written, in a folder that exists, got {text!r}")
    return path


def restart(arguments: Sequence[str], interpreting: bool) -> NoReturn:
    """Replaces this process with `python *arguments`. Triton picks its interpreter or compiler as it is imported."""
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | {"TRITON_INTERPRET": str(int(interpreting))})


def environment(device: str) -> dict[str, str]:
    gpu = "none" if device == "cpu" else torch.cuda.get_device_name(device)
    return {
        "gpu": gpu + (" (Triton's interpreter)" if INTERPRETING else ""),
        "tilegrad": tilegrad.__version__,
        "torch": str(torch.__version__),
        "triton": TRITON_VERSION,
        "cudnn": "none" if device == "cpu" else str(torch.backends.cudnn.version()),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
