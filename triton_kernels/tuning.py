"""Stored results of `tilegrad-bench tune`: one JSON table for each GPU, keyed by operation and size bucket."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from tilegrad.triton_kernels.cards import host
from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.files import replacing
from tilegrad.triton_kernels.layout import dtype_name

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "tables"


class TableError(ValueError):
    """A table that is damaged, or that a later release wrote."""


class NoHomeError(ValueError):
    """There is no folder for the user's tables."""


class Tuned(NamedTuple):
    """The best configuration found for a bucket, its device time, and PyTorch's."""

    config: Config
    kernel_us: float
    torch_us: float


def bucket(operation: str, dtype: torch.dtype, elements: int, *traits: object) -> str:
    """A table key. Sizes share one from a power of two up to the next."""
    size = f"2^{max(elements, 1).bit_length() - 1}"
    return "/".join(map(str, (operation, *traits, dtype_name(dtype), size)))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return host.stand_in.card.name if host.stand_in and host.stand_in.has_tables else "cpu"


def table_name(gpu: str) -> str:
    return re.sub(r"\W+", "-", gpu.lower()).strip("-") + ".json"


def user_table(gpu: str) -> Path:
    try:
        return Path(os.environ.get("TILEGRAD_TUNING_DIR") or "~/.tilegrad").expanduser() / table_name(gpu)
    except RuntimeError:
        raise NoHomeError("this user has no home folder to keep tuning tables in; set TILEGRAD_TUNING_DIR") from None


def read_table(path: Path) -> dict[str, Tuned]:
    """The entries of a table; none if there is no such file."""
    try:
        table = json.loads(path.read_bytes())
        version = table["version"]
        if version == FORMAT_VERSION:
            return {key: _decode(entry) for key, entry in table["entries"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise TableError(f"the tuning table {path} is damaged ({type(error).__name__}: {error})") from error
    raise TableError(f"the tuning table {path} has format {version!r}, and this release reads format {FORMAT_VERSION}")


def _decode(entry: dict[str, Any]) -> Tuned:
    times = float(entry["kernel_us"]), float(entry["torch_us"])
    if not all(0 < time < math.inf for time in times):
        raise ValueError(f"times must be positive and finite, got {times}")
    return Tuned(Config(dict(entry["tile"]), entry["num_warps"], entry["num_stages"]), *times)


def _encode(tuned: Tuned) -> dict[str, Any]:
    config = tuned.config
    settings = {"tile": config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    return settings | {"kernel_us": tuned.kernel_us, "torch_us": tuned.torch_us}


def save(gpu: str, key: str, tuned: Tuned) -> None:
    """Adds an entry to the user's table, atomically. A table that cannot be read is left as it is."""
    path = user_table(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.resolve().with_suffix(".lock")), replacing(path) as file:
        entries = {name: _encode(entry) for name, entry in sorted((read_table(path) | {key: tuned}).items())}
        json.dump({"version": FORMAT_VERSION, "gpu": gpu, "entries": entries}, file, indent=1)


@functools.cache
def stored(device: torch.device) -> dict[str, Tuned]:
    """The shipped entries for a device, overlaid with the user's."""
    paths, entries = [SHIPPED / table_name(device_name(device))], dict[str, Tuned]()
    with contextlib.suppress(NoHomeError):  # Such a user has no table.
        paths.append(user_table(device_name(device)))
    for path in paths:
        try:
            entries |= read_table(path)
        except TableError as error:
            warnings.warn(f"tilegrad ignores a table and uses its defaults: {error}", stacklevel=1)
    return entries


def fingerprint(device: torch.device) -> str:
    """Changes when the stored entries do."""
    return f"{zlib.crc32(repr({key: _encode(entry) for key, entry in stored(device).items()}).encode()):x}"
