"""What `tilegrad-check` and `tilegrad-bench` share: argument types, a process pool, and a record of the machine."""

import argparse
import importlib.metadata
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NoReturn, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from tilegrad.triton_kernels.compat import INTERPRETING, TRITON_VERSION

Job = TypeVar("Job")
Result = TypeVar("Result")

_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
WORKER_BYTES = 6 * 2**30  # of GPU memory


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


def worker_count(most: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if torch.cuda.is_available():
        most = min(most, torch.cuda.mem_get_info()[0] // WORKER_BYTES)
    return max(1, min(cores, most))


def _start_worker() -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


def in_parallel(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int, label: str) -> list[Result]:
    """`work` on each job, in order, with a progress bar."""
    if min(workers, len(jobs)) <= 1:
        return [work(job) for job in tqdm(jobs, label)]
    with ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn"), _start_worker) as pool:
        return list(tqdm(pool.map(work, jobs), label, total=len(jobs)))


def environment(device: str) -> dict[str, str]:
    gpu = "none" if device == "cpu" else torch.cuda.get_device_name(device)
    return {
        "gpu": gpu + (" (Triton's interpreter)" if INTERPRETING else ""),
        "tilegrad": importlib.metadata.version("tilegrad"),
        "torch": str(torch.__version__),
        "triton": TRITON_VERSION,
        "cudnn": "none" if device == "cpu" else str(torch.backends.cudnn.version()),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
