"""Times cases against PyTorch: compiles in parallel, then checks and times each in turn."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, TypeVar

import torch
from tqdm import tqdm

from tilegrad.bench.results import Row, identity
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import BenchCase
from tilegrad.bench.timing import CpuClock, GpuClock
from tilegrad.bench.values import WrongResult
from tilegrad.bench.variants import VARIANTS
from tilegrad.harness.commands import environment
from tilegrad.harness.workers import Workers
from tilegrad.layers import backend
from tilegrad.layers.core import compat
from tilegrad.triton_kernels.launch import clear_caches

GRAPH_WARM_UPS = 2  # The first call compiles, and these record.

Result = TypeVar("Result")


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


def variants_of(case: BenchCase, with_compile: bool, clock: GpuClock | None = None) -> list[str]:
    names = ("auto", "eager", "compile") if isinstance(clock, CpuClock) else VARIANTS
    return [name for name in names if VARIANTS[name].takes(case) and (with_compile or not VARIANTS[name].is_compiled)]


def _warm_variant(case: BenchCase, variant: str, clock: GpuClock) -> None:
    with fresh_start(clock), backend(VARIANTS[variant].backend):
        subject = subject_of(case, clock.device)
        subject.call(variant, subject.new_data())()


def warm_ups(case: BenchCase, clock: GpuClock, with_compile: bool) -> list[Callable[[], None]]:
    """Jobs that fill Triton's and Inductor's caches on disk."""
    return [
        functools.partial(_warm_variant, case, variant, clock) for variant in variants_of(case, with_compile, clock)
    ]


def _quietly(job: Callable[[], None]) -> None:
    with contextlib.suppress(Exception):
        job()


def warm(workers: Workers, jobs: Sequence[Callable[[], None]], deadline: float = math.inf) -> None:
    """What fails here will fail again, visibly, when it is timed."""
    if workers.count > 1:
        with contextlib.suppress(BrokenProcessPool):
            list(tqdm(workers.finished(_quietly, jobs, deadline), "compiling", total=len(jobs), leave=False))


def _copy_us(clock: GpuClock, floor_bytes: int) -> float:
    """The memory limit: a plain copy that moves as many bytes."""
    size = max(1, floor_bytes // 8)
    pairs = [[torch.zeros(size, device=clock.device) for _ in "ab"] for _ in range(clock.rotations(floor_bytes))]
    return statistics.median(clock.device_us([functools.partial(out.copy_, source) for out, source in pairs]))


def measure(case: BenchCase, clock: GpuClock, with_compile: bool = True) -> Row:
    row, variants = identity(case), variants_of(case, with_compile, clock)
    with fresh_start(clock):
        subject = subject_of(case, clock.device)
        subject.check([variant for variant in variants if VARIANTS[variant].is_ours])
        floor_bytes = subject.floor_bytes()
        if floor_bytes:
            row |= {"bytes": floor_bytes, "copy_device_us": _copy_us(clock, floor_bytes)}
        sets = [subject.new_data() for _ in range(clock.rotations(floor_bytes) if subject.rotates else 1)]
        for variant in variants:
            with backend(VARIANTS[variant].backend):
                calls = [subject.call(variant, data) for data in sets]
                for call in calls:
                    call()
                if VARIANTS[variant].has_own_graphs:
                    for _ in range(GRAPH_WARM_UPS):
                        calls[0]()
                    row[f"{variant}_wall_us"] = clock.wall_us(calls, row["auto_device_us"])
                    continue
                samples = clock.device_us(calls)
                median = statistics.median(samples)
                row[f"{variant}_device_us"] = median
                row[f"{variant}_spread"] = (max(samples) - min(samples)) / median
                row[f"{variant}_wall_us"] = clock.wall_us(calls, median)
                if (peak := clock.peak_bytes(calls[0])) is not None:
                    row[f"{variant}_peak_mb"] = peak / 1e6
                if floor_bytes:
                    row[f"{variant}_gb_s"] = floor_bytes / median / 1e3
    return row


class Failure(NamedTuple):
    error: str
    has_harmed_the_process: bool


def one_line(error: BaseException) -> str:
    """Triton and Dynamo put the source or a banner first, and the cause last in a chain."""
    while error.__cause__ and not isinstance(error, WrongResult):
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {next((line.strip() for line in text.splitlines() if line.strip()), '')}"


def _attempt(job: Callable[[], Result]) -> Result | Failure:
    try:
        return job()
    except Exception as error:  # Triton's errors share no base class with PyTorch's.
        return Failure(one_line(error), not isinstance(error, (WrongResult, torch.OutOfMemoryError)))


def attempt(timer: Workers, job: Callable[[], Result], deadline: float = math.inf) -> Result | Failure | None:
    """Runs a job in the timing process; None if time ran out.

    A failed capture or a bad access leaves a process unable to use the GPU, so the next job then gets a new one.
    """
    outcome: Any
    try:
        outcome = next((result for _, result in list(timer.finished(_attempt, [job], deadline))), None)
    except BrokenProcessPool:
        outcome = Failure("the process that ran it died", True)
    if isinstance(outcome, Failure) and outcome.has_harmed_the_process:
        timer.stop()
    return outcome


def row_of(
    case: BenchCase, timer: Workers, clock: GpuClock, with_compile: bool, deadline: float = math.inf
) -> Row | None:
    """A case that is wrong, or that cannot run, has an `error` and no times."""
    outcome = attempt(timer, functools.partial(measure, case, clock, with_compile), deadline)
    if isinstance(outcome, Failure):
        outcome = identity(case) | {"error": outcome.error}
    return outcome and outcome | environment(clock.device)


def measure_all(cases: Sequence[BenchCase], clock: GpuClock, workers: int, with_compile: bool = True) -> Iterator[Row]:
    with Workers(workers) as compilers:
        warm(compilers, [job for case in cases for job in warm_ups(case, clock, with_compile)])
    with Workers(clock.processes) as timer:
        yield from filter(None, (row_of(case, timer, clock, with_compile) for case in tqdm(cases, "timing")))
