"""`tilegrad-bench report`: checks, tunes and times within a budget, and leaves a folder that can be committed."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch

from tilegrad.bench import measure, results, tune
from tilegrad.bench.plots import plot
from tilegrad.bench.suite import BenchCase, Round
from tilegrad.bench.summary import markdown
from tilegrad.bench.timing import GpuClock
from tilegrad.harness.catalogue import CATALOGUE
from tilegrad.harness.commands import environment
from tilegrad.harness.runner import DEFAULT_EXAMPLES, check_row, rows_of
from tilegrad.harness.workers import Workers
from tilegrad.triton_kernels import tuning
from tilegrad.triton_kernels.files import replacing
from tilegrad.triton_kernels.launch import clear_caches

CHECK_SHARE = 0.2  # of the budget, before anything is timed. Rows that are left get the time that timing leaves.
COMPILE_SHARE = 0.6  # of the time that remains, so that a round that cannot finish still times some of its cases
CLOSING_SECONDS = 15  # for the imports before the start, and for the charts and the summary
FORMAT_VERSION = 1


class Folder:
    """A report's files. Each is whole at every moment, and a run starts from what they hold."""

    def __init__(self, path: Path, device: str) -> None:
        self.path, self.machine = path, environment(device)
        self.table = path / tuning.table_name(tuning.device_name(torch.device(device)))
        self.rows: dict[str, results.Row] = {}
        self.checks: dict[str, dict[str, Any]] = {}
        self.searches: dict[str, dict[str, Any]] = {}
        if (path / "progress.json").exists():
            self._resume()
        elif taken := [name for name in ("results.csv", "README.md") if (path / name).exists()]:
            raise ValueError(f"{path / taken[0]} is not from a report, and would be overwritten; choose another --out")
        tuning.read_table(self.table)  # One that cannot be added to is reported now.
        path.mkdir(parents=True, exist_ok=True)
        self.save_progress()

    def _resume(self) -> None:
        try:
            progress = json.loads((self.path / "progress.json").read_bytes())
            version, machine = progress["version"], dict(progress["environment"])
            self.checks, self.searches = dict(progress["checks"]), dict(progress["searches"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.path / 'progress.json'} is damaged ({measure.one_line(error)})") from None
        changes = [
            f"{name} {machine.get(name)}, not {now}" for name, now in self.machine.items() if machine.get(name) != now
        ]
        if changes or version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} holds a report with {'; '.join(changes) or f'format {version}'}; choose another --out"
            )
        if (self.path / "results.csv").exists():
            self.rows = {results.label(row): row for row in results.read(self.path / "results.csv")}

    def save_progress(self) -> None:
        progress = {
            "version": FORMAT_VERSION,
            "environment": self.machine,
            "checks": self.checks,
            "searches": self.searches,
        }
        with replacing(self.path / "progress.json") as file:
            json.dump(progress, file, indent=1)

    def add_row(self, row: results.Row) -> None:
        """If only the compiled competitors fail, the times of the others stay beside the error."""
        name = results.label(row).lower()
        self.rows[name] = self.rows.get(name, {}) | row if "error" in row else row
        with replacing(self.path / "results.csv") as file:
            results.write_to(file, results.TIMED_COLUMNS, self.rows.values())

    def has(self, case: BenchCase, with_compile: bool) -> bool:
        row = self.rows.get(case.label().lower(), {})
        return "error" in row or all(f"{name}_wall_us" in row for name in measure.variants_of(case, with_compile))

    def close(self, cases: int) -> bool:
        """Draws the charts and writes the summary. Returns whether all that ran was right."""
        self.table.with_suffix(".lock").unlink(missing_ok=True)
        rows = list(self.rows.values())
        charts = plot(timed, self.path) if (timed := results.timed(rows)) else []
        table = self.table.name if self.table.exists() else None
        with replacing(self.path / "README.md") as file:
            file.write(
                markdown(self.machine, self.checks, self.searches, rows, cases, table, [it.name for it in charts])
            )
        has_failed = any(check["failure"] for check in self.checks.values()) or any("error" in row for row in rows)
        return not has_failed and all(search["kernel_us"] for search in self.searches.values())


@contextlib.contextmanager
def _tables_in(path: Path) -> Iterator[None]:
    """Here and in the workers, the report's table takes the place of the user's."""
    previous = os.environ.get("TILEGRAD_TUNING_DIR")
    os.environ["TILEGRAD_TUNING_DIR"] = str(path.resolve())
    try:
        yield
    finally:
        os.environ.pop("TILEGRAD_TUNING_DIR")
        os.environ.update({} if previous is None else {"TILEGRAD_TUNING_DIR": previous})
        clear_caches()


def _check(folder: Folder, workers: Workers, device: str, deadline: float) -> None:
    """bfloat16 and convolutions first, since most is timed on them."""
    rows = sorted(rows_of(CATALOGUE, None), key=lambda row: (row.dtype != "bfloat16", "conv" not in row.operator))
    rows = [row for row in rows if row.label() not in folder.checks]
    work = functools.partial(check_row, examples=DEFAULT_EXAMPLES, seed=0, device=device)
    try:
        for number, outcome in workers.finished(work, rows, deadline):
            folder.checks[rows[number].label()] = dataclasses.asdict(outcome)
            folder.save_progress()
    except BrokenProcessPool:
        folder.checks["a process of the check"] = {"failure": "it died; tilegrad-check --jobs 1 shows where"}
        folder.save_progress()


def _run_round(folder: Folder, this: Round, compilers: Workers, timer: Workers, clock: GpuClock, end: float) -> None:
    cases = [case for case in this.cases if not folder.has(case, this.with_compile)]
    tuned = [case for case in cases if this.is_tuned and not case.workload.held_out]
    jobs = [job for case in cases for job in measure.warm_ups(case, clock, this.with_compile)]
    jobs += [job for case in tuned for job in tune.warm_ups(case, clock)]
    if jobs:
        measure.warm(compilers, jobs, end - (1 - COMPILE_SHARE) * (end - time.monotonic()))
    for case in cases:
        if case in tuned:
            folder.searches |= {
                it.key: it.as_record() for it in tune.tune_case(case, timer, clock, folder.searches, end)
            }
            folder.save_progress()
        if row := measure.row_of(case, timer, clock, this.with_compile, end):
            folder.add_row(row)
            print(f"{'NOT TIMED' if 'error' in row else 'timed'} {case.label()} {row.get('error', '')}", flush=True)


def report(path: Path, rounds: Sequence[Round], minutes: float, clock: GpuClock, workers: int) -> bool:
    """Returns whether all that ran was right."""
    start, folder = time.monotonic(), Folder(path, clock.device)
    end = start + 60 * minutes - min(CLOSING_SECONDS, 6 * minutes)
    try:
        with _tables_in(path), Workers(workers * clock.processes) as compilers, Workers(clock.processes) as timer:
            _check(folder, compilers, clock.device, start + 60 * minutes * CHECK_SHARE)
            print(f"checked {len(folder.checks)} rows", flush=True)
            for this in itertools.takewhile(lambda _: time.monotonic() < end, rounds):
                _run_round(folder, this, compilers, timer, clock, end)
            _check(folder, compilers, clock.device, end)
    finally:
        is_right = folder.close(len({case.label() for this in rounds for case in this.cases}))
    return is_right
