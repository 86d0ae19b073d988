"""The time that Python spends on a call or a step, with the device's taken out."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from tilegrad.bench.subjects import OperatorSubject, subject_of
from tilegrad.bench.suite import MODEL, BenchCase
from tilegrad.bench.timing import GpuClock
from tilegrad.layers.core.compat import direct_apply
from tilegrad.layers.core.decision import Part, observe
from tilegrad.layers.core.operator import present

ROUNDS = 41
CALLS_IN_A_ROUND = 20  # too few to fill the driver's queue


def interleaved_us(calls: dict[str, Callable[[], object]], count: int) -> dict[str, list[float]]:
    """For each round, the time that it takes to queue a call. They take turns, so that noise falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(-2, ROUNDS):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                calls[name]()
            samples[name] += [(time.perf_counter() - start) * 1e6 / count] * (turn >= 0)
    return samples


def _floor(subject: OperatorSubject, data: list[list[Tensor]]) -> Callable[[], object] | None:
    """The same allocations and launches in a bare `Function`, with nothing checked or looked up."""
    parts: list[Part] = []
    with observe(parts.append):
        subject.call("auto", data)()
    if not parts:
        return None
    first, *others = [functools.partial(part.plan.run if part.plan else part.run, part.operands) for part in parts]

    shapes = [grad.shape for run in others for grad in present(run())]
    if subject.case.phase != "forward" and len(shapes) < len(data[0]):  # ATen computes some unobserved.
        return None
    order = sorted(range(len(shapes)), key=lambda index: [it.shape for it in data[0]].index(shapes[index]))

    class Bare(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Any:
            return first()[0]

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            found = [grad for run in others for grad in present(run())]
            return tuple([found[index] for index in order])

    if subject.case.phase == "forward":
        return first
    apply, inputs = direct_apply(Bare), [tensor.detach().requires_grad_() for tensor in data[0]]
    return lambda: torch.autograd.grad(apply(*inputs), inputs, data[1])


def measure(cases: Sequence[BenchCase]) -> Iterator[dict[str, Any]]:
    for case in cases:
        subject, is_model = subject_of(case, "cuda"), case.workload.family == MODEL
        data = subject.new_data()
        calls = {variant: subject.call(variant, data) for variant in ("eager", "auto")}
        if not is_model and (floor := _floor(subject, data)):
            calls["floor"] = floor
        samples = interleaved_us(calls, 1 if is_model else CALLS_IN_A_ROUND)
        ratio = statistics.median(ours / theirs for ours, theirs in zip(samples["auto"], samples["eager"], strict=True))
        ours, theirs = (GpuClock().peak_bytes(calls[variant]) or math.nan for variant in ("auto", "eager"))
        row = {"case": case.label(), "ratio": ratio, "peak": ours / theirs}
        yield row | {name: statistics.median(it) for name, it in samples.items()}


def table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [[row.get(column) for column in ("case", "eager", "auto", "floor", "ratio", "peak")] for row in rows]
    headers = ["case", "PyTorch us", "tilegrad us", "bare Function us", "ratio", "peak memory\nratio"]
    return tabulate(lines, headers, floatfmt=("", ".1f", ".1f", ".1f", ".2f", ".2f"), missingval="-")
