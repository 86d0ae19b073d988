"""The bytes that a compiled training step moves. No kernel of Triton's is compiled or run, so nothing is timed."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tabulate import tabulate

from tilegrad.bench.compat import scheduling_only
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import BenchCase
from tilegrad.bench.variants import VARIANTS
from tilegrad.layers import backend
from tilegrad.layers.core.counting import CallCounter, tensor_bytes, touched_bytes
from tilegrad.layers.core.decision import observe
from tilegrad.layers.core.registered import OperatorCall
from tilegrad.triton_kernels.cards import StandIn, card_of
from tilegrad.triton_kernels.launch import standing_in

COMPARED = ("compile", "auto_compile", "backend")


def bytes_of(case: BenchCase, variant: str) -> int:
    """Inductor's own count for its kernels and for ATen's, and each inner pass of tilegrad's operators."""
    launched: list[int] = []
    inner: list[int] = []

    def count(call: OperatorCall) -> None:
        launched.clear()
        with CallCounter() as aten:
            call.run(call.operands)
        inner.append(sum(launched) + aten.bytes)

    torch.compiler.reset()
    subject = subject_of(case, "cuda")
    stand_in = StandIn(card_of(torch.device("cuda")), lambda *launch: launched.append(touched_bytes(*launch)))
    with (
        standing_in(stand_in),
        scheduling_only() as scheduled,
        observe(count, OperatorCall),
        backend(VARIANTS[variant].backend),
    ):
        subject.call(variant, subject.new_data())()
    # Each gradient of a convolution reads the output's gradient for itself.
    again = [
        tensor_bytes(it.arguments[0])
        for it in scheduled
        if "convolution_backward" in it.name and all(it.arguments[-1][:2])
    ]
    return sum(it.bytes for it in scheduled if not it.name.startswith("tilegrad")) + sum(again) + sum(inner)


def measure(cases: Sequence[BenchCase]) -> Iterator[dict[str, Any]]:
    for case in cases:
        yield {"case": case.label()} | {variant: bytes_of(case, variant) / 1e6 for variant in COMPARED}


def table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [[row["case"], *(f"{row[it]:.0f} ({row[it] / row['compile']:.3f})" for it in COMPARED)] for row in rows]
    return tabulate(lines, ["MB moved (over compile's)", *COMPARED])
