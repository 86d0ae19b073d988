"""Runs an entry's property on generated cases, shrinks a failure, and writes the Python that repeats it."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from tilegrad.harness.cases import Case
from tilegrad.harness.catalogue import CATALOGUE
from tilegrad.harness.comparison import Outcome, check_case, default_device
from tilegrad.harness.emulator import Fault, Unsupported, emulated
from tilegrad.harness.emulator.driver import emulated_chip
from tilegrad.harness.entry import Entry, Scope
from tilegrad.harness.form import Mismatch
from tilegrad.triton_kernels.compat import INTERPRETING

DEFAULT_EXAMPLES = 3  # in each row of the commands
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
    is_unsupported: bool = False  # The emulator could not run it, so the failure says nothing of the kernel.


def _reproduction(entry: Entry, case: Case, order: int, device: str) -> str:
    is_ours = CATALOGUE.get(entry.name) is entry
    lines = ['import os; os.environ["TRITON_INTERPRET"] = "1"'] if INTERPRETING else []
    names = ["CATALOGUE"] * is_ours + ["Array", "Case", "check_case"] + ["emulated"] * bool(chip := emulated_chip())
    call = f"check_case({f'CATALOGUE[{entry.name!r}]' if is_ours else 'entry'}, case, order={order}, device={device!r})"
    lines += [f"from tilegrad.harness import {', '.join(names)}", f"case = {case!r}"]
    lines += [f"with emulated({chip}):", f"    {call}"] if chip else [call]
    return "\n".join("    " + line for line in lines)


class _Property:
    """The test that Hypothesis calls. It keeps the report as it goes."""

    def __init__(self, entry: Entry, report: Report, device: str, route: str) -> None:
        self.entry, self.report, self.device, self.route = entry, report, device, route
        self.failures: dict[str, str] = {}
        self.shrink_runs = 0

    def holds(self, salt: int, case: Case) -> None:
        # Hypothesis always starts with the simplest case, which would waste one of a few examples.
        if salt == 0 or self.report.is_unsupported:
            return
        self.shrink_runs += bool(self.failures)
        if repr(case) not in self.failures and self.shrink_runs <= MAX_SHRINK_RUNS:
            outcome = self.check(case)
            # An empty case has been checked, but it does not use up an example.
            hypothesis.assume(outcome is None or outcome.launches or self.route != "triton")
        if repr(case) in self.failures:
            self.report.failure = self.failures[repr(case)]  # Hypothesis ends on the smallest.
            raise Mismatch

    def check(self, case: Case) -> Outcome | None:
        report = self.report
        report.cases += not self.failures
        try:
            outcome = check_case(self.entry, case, report.order, self.device, self.route)
        except Unsupported as error:
            report.failure = f"nothing was proved, because the emulator cannot run this kernel: {error}"
            report.is_unsupported = True
            return None
        except Exception as error:  # A kernel that does not compile or launch has failed too.
            what = str(error) if isinstance(error, (Mismatch, Fault)) else f"{type(error).__name__}: {error}"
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
    scope = Scope(dtype, order, large=device != "cpu" and not INTERPRETING)
    for case in entry.landmarks(scope):
        if not checker.check(case):
            report.failure = checker.failures.get(repr(case), report.failure)
            return report
    cases = entry.cases(scope)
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
    return f"{Row(report.operator, report.order, report.dtype).label()}: {report.failure}"


def emulating(chip: int | str | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if chip is None else emulated(chip)


class Row(NamedTuple):
    """A row of the commands' check."""

    operator: str
    order: int
    dtype: str

    def label(self) -> str:
        return f"{self.operator}, order {self.order}, {self.dtype}"


def rows_of(operators: Iterable[str], dtypes: Sequence[str] | None) -> list[Row]:
    return [
        Row(name, order, dtype)
        for name in operators
        for dtype in CATALOGUE[name].dtypes
        if dtype in (dtypes or [dtype])
        for order in CATALOGUE[name].orders(dtype)
    ]


def check_row(row: Row, examples: int, seed: int, device: str, chip: int | None = None) -> Report:
    with emulating(chip):
        return run_property(CATALOGUE[row.operator], row.order, row.dtype, examples, seed, device)


def check(
    entry: Entry,
    *,
    examples: int = 50,
    seed: int = 0,
    dtypes: Sequence[str] | None = None,
    device: str | None = None,
    emulate: int | str | None = None,
) -> list[Report]:
    """Checks every order and dtype of an entry against its reference.

    Args:
        entry: the operator, its reference and its cases.
        examples: how many cases are drawn for each order and dtype.
        seed: picks the cases.
        dtypes: names such as "float32"; by default the entry's.
        device: "cuda", "cuda:1" or "cpu"; by default a GPU if there is one. The CPU needs `emulate` or the interpreter.
        emulate: a chip such as "sm_90", whose compiled code is then run on the CPU.

    Returns:
        A report for each order and dtype. The first failure raises `Mismatch`, an `AssertionError`. A kernel that the
        emulator cannot run raises `Unsupported`.

    Example:
        >>> reports = check(CATALOGUE["channel_shuffle"], examples=1, dtypes=["int8"], emulate="sm_90")
    """
    is_emulated = emulate is not None or emulated_chip() is not None
    device = device or ("cpu" if is_emulated else default_device())
    if is_emulated and device != "cpu":
        raise ValueError(f"the emulator runs on the CPU, got device={device!r}")
    if device == "cpu" and not (is_emulated or INTERPRETING):
        raise RuntimeError(
            'checking kernels on the CPU needs emulate="sm_90", or TRITON_INTERPRET=1 set before Triton is imported'
        )
    reports = []
    with emulating(emulate):
        for dtype in dtypes or entry.dtypes:
            for order in entry.orders(dtype):
                reports.append(report := run_property(entry, order, dtype, examples, seed, device))
                if report.failure:
                    raise (Unsupported if report.is_unsupported else Mismatch)(describe_failure(report))
    return reports
