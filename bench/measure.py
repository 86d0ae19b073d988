"""Times cases against PyTorch: compiles in parallel, then checks and times each in turn."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from tilegrad.bench.results import Row, identity
from tilegrad.bench.subjects import VARIANTS, WrongResult, subject_of
from tilegrad.bench.suite import Case
from tilegrad.bench.timing import GpuClock
from tilegrad.harness.commands import environment, in_parallel
from tilegrad.layers import backend, compat
from tilegrad.triton_kernels.launch import clear_caches


@contextlib.contextmanager
def fresh_start(clock: GpuClock) -> Iterator[None]:
    """Gives a case what a program of its own would have: empty caches, and cuDNN free to pick its best."""
    clear_caches()
    torch.compiler.reset()
    torch.manual_seed(0)
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with compat.repeatable_compiled_backward(), clock.session():
            yield
    finally:
        torch.backends.cudnn.benchmark = previous


def _variants(subject: Any, with_compile: bool) -> list[str]:
    return [variant for variant in subject.variants if with_compile or variant != "compile"]


def _warm(case: Case, clock: GpuClock, with_compile: bool) -> None:
    """Fills Triton's and Inductor's caches on disk. A case that fails here will fail again, visibly, when timed."""
    with contextlib.suppress(Exception), fresh_start(clock):
        subject = subject_of(case, clock.device)
        for variant in _variants(subject, with_compile):
            with backend(VARIANTS[variant]):
                subject.call(variant, subject.new_data())()


def _copy_us(clock: GpuClock, floor_bytes: int) -> float:
    """The memory limit: a plain copy that moves as many bytes."""
    size = max(1, floor_bytes // 8)
    pairs = [[torch.zeros(size, device=clock.device) for _ in "ab"] for _ in range(clock.rotations(floor_bytes))]
    return statistics.median(clock.device_us([functools.partial(out.copy_, source) for out, source in pairs]))


def measure(case: Case, clock: GpuClock, with_compile: bool = True) -> Row:
    row: Row = identity(case)
    with fresh_start(clock):
        subject = subject_of(case, clock.device)
        subject.check()
        floor_bytes = subject.floor_bytes()
        if floor_bytes:
            row |= {"bytes": floor_bytes, "copy_device_us": _copy_us(clock, floor_bytes)}
        sets = [subject.new_data() for _ in range(clock.rotations(floor_bytes) if subject.rotates else 1)]
        for variant in _variants(subject, with_compile):
            with backend(VARIANTS[variant]):
                calls = [subject.call(variant, data) for data in sets]
                for call in calls:
                    call()
                samples = clock.device_us(calls)
                median = statistics.median(samples)
                row[f"{variant}_device_us"] = median
                row[f"{variant}_spread"] = (max(samples) - min(samples)) / median
                row[f"{variant}_wall_us"] = clock.wall_us(calls, median)
                row[f"{variant}_peak_mb"] = clock.peak_bytes(calls[0]) / 1e6
                if floor_bytes:
                    row[f"{variant}_gb_s"] = floor_bytes / median / 1e3
    return row


def measure_all(cases: Sequence[Case], clock: GpuClock, workers: int, with_compile: bool = True) -> Iterator[Row]:
    """A row for each case. One that is wrong, or does not fit the GPU, has an `error` and no times."""
    if workers > 1:
        in_parallel(functools.partial(_warm, clock=clock, with_compile=with_compile), cases, workers, "compiling")
    machine = environment(clock.device)
    for case in tqdm(cases, "timing"):
        try:
            yield measure(case, clock, with_compile) | machine
        except (WrongResult, RuntimeError) as error:
            yield identity(case) | machine | {"error": f"{type(error).__name__}: {str(error).splitlines()[0]}"}
