"""Runs an entry's property on generated cases, shrinks a failure, and writes the Python that repeats it."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from tilegrad.harness.cases import Case
from tilegrad.harness.catalogue import CATALOGUE
from tilegrad.harness.comparison import Mismatch, check_case, default_device
from tilegrad.harness.entry import Entry, Scope
from tilegrad.triton_kernels.compat import INTERPRETING

MAX_SHRINK_RUNS = 150  # Each may be a compile.


@dataclass
class Report:
    """The check of one operator, order and dtype."""

    operator: str
    order: int
    dtype: str
    cases: int = 0
    launches: dict[str, int] = field(default_factory=dict)
    worst: float = 0.0  # the largest error, as a fraction of its bound
    failure: str | None = None


def _reproduction(entry: Entry, case: Case, order: int, device: str) -> str:
    is_ours = CATALOGUE.get(entry.name) is entry
    lines = ['import os; os.environ["TRITON_INTERPRET"] = "1"'] if INTERPRETING else []
    lines.append(f"from tilegrad.harness import {'CATALOGUE, ' if is_ours else ''}Array, Case, check_case")
    lines.append(f"case = {case!r}")
    lines.append(
        f"check_case({f'CATALOGUE[{entry.name!r}]' if is_ours else 'entry'}, case, order={order}, device={device!r})"
    )
    return "\n".join("    " + line for line in lines)


def run_property(
    entry: Entry, order: int, dtype: str, examples: int, seed: int, device: str, route: str = "triton"
) -> Report:
    report, launches = Report(entry.name, order, dtype), Counter[str]()
    failures: dict[str, str] = {}
    shrink_runs = 0

    @hypothesis.seed(zlib.crc32(f"{seed} {entry.name} {order} {dtype}".encode()))
    @hypothesis.settings(
        max_examples=examples + 1,
        deadline=None,
        database=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(
        st.integers(0, 2**32), entry.cases(Scope(dtype, order, large=device != "cpu" and not INTERPRETING))
    )
    def holds(salt: int, case: Case) -> None:
        nonlocal shrink_runs
        if salt == 0:  # Hypothesis always starts with the simplest case, which would waste one of a few examples.
            return
        shrink_runs += bool(failures)
        if repr(case) not in failures and shrink_runs <= MAX_SHRINK_RUNS:
            report.cases += not failures
            outcome = None
            try:
                outcome = check_case(entry, case, order, device, route)
                launches.update(outcome.launches)
                report.worst = max(report.worst, outcome.worst)
            except Exception as error:  # A kernel that does not compile or launch has failed too.
                what = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
                failures[repr(case)] = f"{what}\nTo reproduce:\n{_reproduction(entry, case, order, device)}"
            # An empty case has been checked, but it does not use up an example.
            hypothesis.assume(outcome is None or outcome.launches or route != "triton")
        if repr(case) in failures:
            report.failure = failures[repr(case)]  # Hypothesis ends on the smallest.
            raise Mismatch

    with contextlib.suppress(Mismatch, hypothesis.errors.Unsatisfiable):
        holds()
    report.launches = dict(launches)
    if not launches and not report.failure and route == "triton":
        report.failure = "no Triton kernel was launched, so nothing was proved"
    return report


def describe_failure(report: Report) -> str:
    return f"{report.operator}, order {report.order}, {report.dtype}: {report.failure}"


def check(
    entry: Entry, *, examples: int = 50, seed: int = 0, dtypes: Sequence[str] | None = None, device: str | None = None
) -> list[Report]:
    """Checks every order and dtype of an entry. The first failure raises `Mismatch`, an `AssertionError`."""
    device = device or default_device()
    if device == "cpu" and not INTERPRETING:
        raise RuntimeError("checking kernels on the CPU needs TRITON_INTERPRET=1, set before Triton is imported")
    reports = []
    for dtype in dtypes or entry.dtypes:
        for order in entry.orders(dtype):
            reports.append(run_property(entry, order, dtype, examples, seed, device))
            if reports[-1].failure:
                raise Mismatch(describe_failure(reports[-1]))
    return reports
