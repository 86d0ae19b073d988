"""Searches each kernel's configurations on this card, and stores the best with PyTorch's time beside it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from tilegrad.bench.measure import Failure, attempt, fresh_start, one_line, warm
from tilegrad.bench.problems import Problem, check_plan, collecting
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import BenchCase
from tilegrad.bench.timing import GpuClock
from tilegrad.harness.workers import Workers
from tilegrad.layers import backend
from tilegrad.layers.core.counting import tensor_bytes
from tilegrad.triton_kernels import tuning
from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.launch import Choice, clear_caches

SHARES = 2  # of one case's compiles, which different processes may take
MIN_GAIN = 0.02  # Anything less is noise, and the rule's configuration stays.


class Search(NamedTuple):
    """The outcome for one table key."""

    key: str
    default_us: float | None  # None if the rule's own configuration was discarded
    best: tuning.Tuned | None  # None if all were
    discarded: dict[str, str]

    def as_record(self) -> dict[str, Any]:
        _, kernel_us, torch_us = self.best or (None,) * 3
        return {
            "default_us": self.default_us,
            "kernel_us": kernel_us,
            "torch_us": torch_us,
            "discarded": self.discarded,
        }


def problems_of(case: BenchCase, device: str) -> dict[str, tuple[Problem, Choice]]:
    """One for each table key that a case uses."""
    subject = subject_of(case, device)
    with backend("triton"), collecting() as problems:
        subject.call("kernels", subject.new_data())()
    return {it.key: (problem, it) for plan, problem in reversed(problems.items()) for it in plan.choices}


def search(problem: Problem, choice: Choice, clock: GpuClock) -> Search:
    key, first = choice.key, problem.new_operands()
    sets = [first, *(problem.new_operands() for _ in range(clock.rotations(2 * tensor_bytes(first)) - 1))]
    want = problem.with_torch(*first)
    times: dict[Config, float] = {}
    discarded = {}
    for config, plan in problem.plans(choice):
        try:
            check_plan(plan, first, want)
            times[config] = clock.launch_us([functools.partial(plan.run, operands) for operands in sets])
        except Exception as error:  # Triton has an exception for each way in which a configuration does not fit.
            discarded[describe(config)] = one_line(error)
    if not times:
        return Search(key, None, None, discarded)
    default, best = choice.candidates[0], min(times, key=times.__getitem__)
    if default in times and times[best] > times[default] * (1 - MIN_GAIN):
        best = default
    torch_us = clock.launch_us([functools.partial(problem.with_torch, *operands) for operands in sets])
    return Search(key, times.get(default), tuning.Tuned(best, times[best], torch_us), discarded)


def describe(config: Config) -> str:
    settings = config.kwargs | {"warps": config.num_warps, "stages": config.num_stages}
    return " ".join(f"{name}={value}" for name, value in settings.items())


def _compile_share(case: BenchCase, clock: GpuClock, share: int) -> None:
    with fresh_start(clock):
        for problem, choice in problems_of(case, clock.device).values():
            operands = problem.new_operands()
            for _, plan in itertools.islice(problem.plans(choice), share, None, SHARES):
                with contextlib.suppress(Exception):
                    plan.run(operands)


def warm_ups(case: BenchCase, clock: GpuClock) -> list[Callable[[], None]]:
    """Jobs that fill Triton's cache on disk."""
    return [functools.partial(_compile_share, case, clock, share) for share in range(SHARES)]


def _tune_here(case: BenchCase, clock: GpuClock, known: Container[str]) -> list[Search]:
    """Tunes the case's table keys that are not yet known, and stores each result as soon as it is found."""
    searches = []
    with fresh_start(clock):
        for key, stage in problems_of(case, clock.device).items():
            if key not in known:
                searches.append(search(*stage, clock))
                if best := searches[-1].best:
                    tuning.save(tuning.device_name(torch.device(clock.device)), key, best)
    return searches


def tune_case(
    case: BenchCase, timer: Workers, clock: GpuClock, known: Iterable[str], deadline: float = math.inf
) -> list[Search]:
    """In the timing process. A case that cannot run gives one search, with its label for a key and no best."""
    outcome = attempt(timer, functools.partial(_tune_here, case, clock, set(known)), deadline)
    if isinstance(outcome, Failure):
        return [Search(case.label(), None, None, {"every configuration": outcome.error})]
    return outcome or []


def tune(cases: Sequence[BenchCase], clock: GpuClock, workers: int = 1) -> list[Search]:
    """Tunes each table key of the cases once."""
    gpu = tuning.device_name(torch.device(clock.device))
    tuning.read_table(tuning.user_table(gpu))  # A table that cannot be added to is reported before the search.
    with Workers(workers) as compilers:
        warm(compilers, [job for case in cases for job in warm_ups(case, clock)])
    searches: dict[str, Search] = {}
    with Workers(clock.processes) as timer:
        for case in tqdm(cases, "tuning"):
            searches |= {search.key: search for search in tune_case(case, timer, clock, searches)}
    clear_caches()
    return list(searches.values())
