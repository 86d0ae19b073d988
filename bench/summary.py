"""A report as a short Markdown page."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from tilegrad.bench import results, text
from tilegrad.bench.suite import MODEL
from tilegrad.bench.variants import VARIANTS
from tilegrad.harness.catalogue import CATALOGUE
from tilegrad.harness.runner import rows_of

MOST_FAILURES = 10


def _plain(words: str) -> str:
    """Model names and errors stay text."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(words.split()))


def _table(lines: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    cells = [[_plain(cell) if isinstance(cell, str) else cell for cell in line] for line in lines]
    return tabulate(cells, [_plain(header) for header in headers], "github", floatfmt=".2f", missingval="-")


def _timings(rows: Sequence[results.Row]) -> list[str]:
    parts = [
        f'Speed-up of "auto" over {text.peers_in(rows)}, forward plus backward, as a geometric mean:',
        _table(text.means(rows), text.MEANS),
        "The five worst cases:",
        _table(text.worst(rows), text.WORST),
    ]
    if models := [row for row in rows if row["family"] == MODEL]:
        lines = [[results.label(row), *(_step(row, variant) for variant in VARIANTS)] for row in models]
        parts += ["A training step, in ms: as a CUDA graph / from Python.", _table(lines, ["model", *VARIANTS])]
    return parts


def _step(row: results.Row, variant: str) -> str | None:
    times = [row.get(f"{variant}_{measure}") for measure in ("device_us", "wall_us")]
    return " / ".join(f"{time / 1000:.1f}" for time in times if time) or None


def _tuning(searches: dict[str, dict[str, Any]], table: str) -> str:
    stored = [it for it in searches.values() if it["kernel_us"]]
    gains = [it["default_us"] / it["kernel_us"] for it in stored if it["default_us"]]
    return (
        f"The times are with [this tuning table]({table}) of {len(stored)} entries, in "
        f"{sum(it['kernel_us'] < it['torch_us'] for it in stored)} of which a kernel beat PyTorch. Tuning made the "
        f"kernels {statistics.geometric_mean(gains or [1]):.2f}x as fast. To use the table, copy it to `~/.tilegrad/`."
    )


def markdown(
    machine: dict[str, str],
    checks: dict[str, dict[str, Any]],
    searches: dict[str, dict[str, Any]],
    rows: Sequence[results.Row],
    cases: int,
    table: str | None,
    charts: Sequence[str],
) -> str:
    timed, passed = results.timed(rows), sum(not check["failure"] for check in checks.values())
    failures = [(name, check["failure"].splitlines()[0]) for name, check in checks.items() if check["failure"]]
    failures += [(key, min(it["discarded"].values())) for key, it in searches.items() if not it["kernel_us"]]
    failures += [(results.label(row), row["error"]) for row in rows if "error" in row]
    parts = [
        f"# tilegrad on {_plain(machine['gpu'])}",
        "From `tilegrad-bench report`, with "
        + _plain(", ".join(f"{name} {value}" for name, value in machine.items() if name != "gpu"))
        + ".",
        f"Of the check's {len(rows_of(CATALOGUE, None))} rows, {len(checks)} ran and {passed} passed. "
        f"Of {cases} cases, {len(timed)} were timed{'; [results.csv](results.csv) has each' if rows else ''}.",
    ]
    if failures:
        parts += [f"## Failures: {len(failures)}", _table(failures[:MOST_FAILURES], ["what", "error"])]
    if timed:
        parts += ["## Times", *_timings(timed), *(f"![{chart}]({chart})" for chart in charts)]
    if table:
        parts += ["## Tuning", _tuning(searches, table)]
    return "\n\n".join(parts) + "\n"
