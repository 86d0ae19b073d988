"""Two result files side by side."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from tilegrad.bench.results import ResultsError, Row, label

REGRESSION = 0.05


class Comparison(NamedTuple):
    text: str
    regressions: int


def _by_label(rows: Sequence[Row], when: str) -> dict[str, Row]:
    if twice := [name for name, count in Counter(map(label, rows)).items() if count > 1]:
        raise ResultsError(f"the file of results {when} has {twice[0]} twice; keep one row for each case")
    return {label(row): row for row in rows}


def _line(before: Row, after: Row) -> tuple[list[float | None], str]:
    """A case has regressed if it now fails, or "auto" lost more than 5% and more than either run's own spread."""
    noise = max(REGRESSION, before.get("auto_spread", 0), after.get("auto_spread", 0))
    cells, worse = [], []
    for name, column in (("device", "auto_device_us"), ("wall", "auto_wall_us")):
        ratio = after[column] / before[column] if before.get(column) and after.get(column) else None
        cells += [before.get(column), after.get(column), ratio]
        worse += [name] if ratio and ratio > 1 + noise else []
    if "error" in after:
        return cells, f"{'still fails' if 'error' in before else 'REGRESSION'} ({after['error']})"
    return cells, f"REGRESSION ({', '.join(worse)})" if worse else "mended" if "error" in before else ""


def compare(before: Sequence[Row], after: Sequence[Row]) -> Comparison:
    old, new = _by_label(before, "before"), _by_label(after, "after")
    lines = {name: _line(old[name], new[name]) for name in new if name in old}
    regressions = sum(verdict.startswith("REGRESSION") for _, verdict in lines.values())
    headers = [f"{name}\n{what}" for name in ("device us", "wall us") for what in ("before", "after", "ratio")]
    notes = [f"{regressions} of {len(lines)} cases regressed."]
    for when, mine, other in (("before", old, new), ("after", new, old)):
        for name, row in mine.items():
            if name not in other:
                notes.append(f"Only {when}: {name}" + (f" ({row['error']})" if "error" in row else ""))
    if len(cards := {row.get("gpu", "unknown") for row in (*before, *after)}) > 1:
        notes.append(f"The rows are from different cards: {' and '.join(sorted(cards))}.")
    body = [(name, *cells, verdict) for name, (cells, verdict) in lines.items()]
    table = tabulate(body, ["case", *headers, ""], floatfmt=".2f", missingval="-")
    return Comparison("\n".join([table, "", *notes]), regressions)
