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
from tilegrad.harness.comparison import Mismatch, Outcome, check_case, default_device
from tilegrad.harness.entry import Entry, Scope
from tilegrad.triton_kernels.compat import INTERPRETING

ROUND = 8  # examples from one seed; in a longer run Hypothesis mostly varies cases that it has already tried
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


class _Property:
    """The test that Hypothesis calls. It keeps the report as it goes."""

    def __init__(self, entry: Entry, report: Report, device: str, route: str) -> None:
        self.entry, self.report, self.device, self.route = entry, report, device, route
        self.failures: dict[str, str] = {}
        self.shrink_runs = 0

    def holds(self, salt: int, case: Case) -> None:
        if salt == 0:  # Hypothesis always starts with the simplest case, which would waste one of a few examples.
            return
        self.shrink_runs += bool(self.failures)
        if repr(case) not in self.failures and self.shrink_runs <= MAX_SHRINK_RUNS:
            outcome = self._check(case)
            # An empty case has been checked, but it does not use up an example.
            hypothesis.assume(outcome is None or outcome.launches or self.route != "triton")
        if repr(case) in self.failures:
            self.report.failure = self.failures[repr(case)]  # Hypothesis ends on the smallest.
            raise Mismatch

    def _check(self, case: Case) -> Outcome | None:
        report = self.report
        report.cases += not self.failures
        try:
            outcome = check_case(self.entry, case, report.order, self.device, self.route)
        except Exception as error:  # A kernel that does not compile or launch has failed too.
            what = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
            code = _reproduction(self.entry, case, report.order, self.device)
            self.failures[repr(case)] = f"{what}\nTo reproduce:\n{code}"
            return None
        report.launches = dict(Counter(report.launches) + Counter(outcome.launches))
        report.worst = max(report.worst, outcome.worst)
        return outcome


def run_property(
    entry: Entry, order: int, dtype: str, examples: int, seed: int, device: str, route: str = "triton"
) -> Report:
    report = Report(entry.name, order, dtype)
    checker = _Property(entry, report, device, route)
    cases = entry.cases(Scope(dtype, order, large=device != "cpu" and not INTERPRETING))
    for done in range(0, examples, ROUND):
        settings = hypothesis.settings(
            max_examples=min(ROUND, examples - done) + 1,
            deadline=None,
            database=None,
            derandomize=False,
            phases=(Phase.generate, Phase.shrink),
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        test = hypothesis.given(st.integers(0, 2**32), cases)(lambda salt, case: checker.holds(salt, case))
        with contextlib.suppress(Mismatch, hypothesis.errors.Unsatisfiable):
            hypothesis.seed(zlib.crc32(f"{seed} {entry.name} {order} {dtype} {done}".encode()))(settings(test))()
        if not report.launches and not report.failure and route == "triton":
            report.failure = "no Triton kernel was launched, so nothing was proved"
        if report.failure:
            break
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
