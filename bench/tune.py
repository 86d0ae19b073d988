"""Searches each kernel's configurations on this card, and stores the best with PyTorch's time beside it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from tilegrad.bench.measure import fresh_start
from tilegrad.bench.subjects import allowed_error, fill, relative_error, subject_of
from tilegrad.bench.suite import Case
from tilegrad.bench.timing import GpuClock
from tilegrad.harness.commands import in_parallel
from tilegrad.harness.memory import guarded_allocations
from tilegrad.harness.offline import tensor_bytes
from tilegrad.layers import backend, routing
from tilegrad.layers.binding import present
from tilegrad.triton_kernels import tuning
from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.launch import Plan, clear_caches, signature_of
from tilegrad.triton_kernels.layout import inner_product

MIN_GAIN = 0.02  # Anything less is noise, and the rule's configuration stays.


class Search(NamedTuple):
    """The outcome for one table key."""

    key: str
    default_us: float | None  # None if the rule's own configuration was discarded
    best: tuning.Tuned | None  # None if all were
    discarded: dict[str, str]


class Problem(NamedTuple):
    """A call of a planner, without its tensors."""

    decision: routing.Decision
    signature: tuple[Any, ...]

    def plans(self) -> Iterator[tuple[Config, Plan]]:
        planner, _, attrs, needs, _, plan, _ = self.decision
        assert plan is not None
        return ((config, planner.build(attrs, needs, self.signature, config)) for config in plan.candidates)

    def new_operands(self) -> tuple[Any, ...]:
        return tuple(_operand(entry) for entry in self.signature)


def _operand(entry: Any) -> Any:
    if not isinstance(entry, tuple):
        return None if entry is type(None) else entry(3)
    shape, strides, dtype, device, misalignment = entry
    first, last = misalignment // dtype.itemsize, inner_product([max(size - 1, 0) for size in shape], strides)
    return fill(torch.empty(first + last + 1, dtype=dtype, device=device)).as_strided(shape, strides, first)


def problems_of(case: Case, device: str) -> dict[str, Problem]:
    """The distinct table keys that a case uses."""
    problems: dict[str, Problem] = {}

    def note(decision: routing.Decision) -> None:
        if decision.plan and decision.plan.key:
            problems.setdefault(
                decision.plan.key, Problem(decision._replace(operands=()), signature_of(decision.operands))
            )

    subject = subject_of(case, device)
    with backend("triton"), routing.observe(note):
        subject.call("kernels", subject.new_data())()
    return problems


def _check(plan: Plan, operands: Sequence[Any], want: Sequence[torch.Tensor]) -> None:
    with guarded_allocations() as guards:
        got = present(plan.run(operands))
    dtypes = [
        tensor.dtype for tensor in (*operands, *want) if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    ]
    allowed = max((allowed_error(dtype, allow_tf32=plan.key.startswith("conv2d")) for dtype in dtypes), default=0)
    if breach := guards.breach():
        raise ArithmeticError(breach)
    if (error := relative_error(got, want)) > allowed:
        raise ArithmeticError(f"wrong by {error:.3g} of the largest value")


def search(key: str, problem: Problem, clock: GpuClock) -> Search:
    decision, first = problem.decision, problem.new_operands()
    sets = [first, *(problem.new_operands() for _ in range(clock.rotations(2 * tensor_bytes(first)) - 1))]
    with_torch = functools.partial(decision.with_torch, decision.attrs, decision.needs)
    want = present(with_torch(*first))
    times: dict[Config, float] = {}
    discarded = {}
    for config, plan in problem.plans():
        try:
            _check(plan, first, want)
            times[config] = clock.launch_us([functools.partial(plan.run, operands) for operands in sets])
        except Exception as error:  # Triton has an exception for each way in which a configuration does not fit.
            discarded[describe(config)] = f"{type(error).__name__}: {str(error).strip()[:120]}"
    if not times:
        return Search(key, None, None, discarded)
    default, best = next(problem.plans())[0], min(times, key=times.__getitem__)
    if default in times and times[best] > times[default] * (1 - MIN_GAIN):
        best = default
    torch_us = clock.launch_us([functools.partial(with_torch, *operands) for operands in sets])
    return Search(key, times.get(default), tuning.Tuned(best, times[best], torch_us), discarded)


def describe(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in (config.kwargs | {"warps": config.num_warps}).items())


def _warm(case: Case, clock: GpuClock) -> None:
    """Fills Triton's cache on disk. What fails here will fail again, visibly, in the search."""
    with contextlib.suppress(Exception), fresh_start(clock):
        for problem in problems_of(case, clock.device).values():
            operands = problem.new_operands()
            for _, plan in problem.plans():
                with contextlib.suppress(Exception):
                    plan.run(operands)


def tune(cases: Sequence[Case], clock: GpuClock, workers: int = 1) -> list[Search]:
    """Tunes each table key of the cases once, and stores each result as soon as it is known."""
    gpu = tuning.device_name(torch.device(clock.device))
    tuning.read_table(tuning.user_table(gpu))  # A table that cannot be added to is reported before the search.
    if workers > 1:
        in_parallel(functools.partial(_warm, clock=clock), cases, workers, "compiling")
    searches: dict[str, Search] = {}
    for case in tqdm(cases, "tuning"):
        with fresh_start(clock):
            for key, problem in problems_of(case, clock.device).items():
                if key not in searches:
                    searches[key] = search(key, problem, clock)
                    if best := searches[key].best:
                        tuning.save(gpu, key, best)
    clear_caches()
    return list(searches.values())
