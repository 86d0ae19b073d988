"""Result files: CSV with one row for each case, and the card and versions on every row."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tilegrad.bench.subjects import VARIANTS
from tilegrad.bench.suite import Case

Row = dict[str, Any]

KEY = ("family", "case", "dtype", "layout", "phase", "interface")
MACHINE = ("gpu", "tilegrad", "torch", "triton", "cudnn", "numpy", "python")
MEASURES = ("device_us", "wall_us", "gb_s", "peak_mb", "spread")
NUMBERS = ("bytes", "copy_device_us", *(f"{variant}_{measure}" for measure in MEASURES for variant in VARIANTS))
TIMED_COLUMNS = (*KEY, "held_out", *NUMBERS, "error", *MACHINE)


class ResultsError(ValueError):
    """A file that does not hold timings from `tilegrad-bench run`."""


def identity(case: Case) -> Row:
    workload = case.workload
    return dict(zip(KEY, (workload.family, workload.label(), *case[1:]), strict=True)) | {"held_out": workload.held_out}


def label(row: Row) -> str:
    return " ".join(row[column] for column in KEY)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value


def write(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> list[Row]:
    """Writes each row as it arrives, so that an interrupted run keeps what it measured."""
    written = []
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow({column: _cell(value) for column, value in row.items()})
            file.flush()
            written.append(row)
    return written


def read(path: Path) -> list[Row]:
    """The timed rows of a file."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.reader(file, strict=True)
            lines = [
                (reader.line_num, [" ".join(cell.split()) for cell in cells])
                for cells in reader
                if "".join(cells).strip()
            ]
    except (OSError, UnicodeError, csv.Error) as error:
        raise ResultsError(f"{path} cannot be read as CSV in UTF-8: {error}") from error
    header = [name.lower() for name in lines[0][1]] if lines else []
    if missing := [column for column in (*KEY, "auto_device_us", "eager_device_us") if column not in header]:
        raise ResultsError(
            f"{path} must start with the comma-separated header of a timed run; it lacks {', '.join(missing)}"
        )
    rows = [_parsed(f"{path}, line {number}", header, cells) for number, cells in lines[1:]]
    rows = [row for row in rows if row.get("auto_device_us") and row.get("eager_device_us")]
    if not rows:
        raise ResultsError(f"{path} holds no timings")
    return rows


def _parsed(place: str, header: list[str], cells: list[str]) -> Row:
    if len(cells) != len(header):
        raise ResultsError(f"{place} has {len(cells)} cells, and the header has {len(header)}")
    row: Row = {column: cell for column, cell in zip(header, cells, strict=True) if cell}
    if missing := [column for column in KEY if column not in row]:
        raise ResultsError(f"{place} is not the row of a case: it has no {', '.join(missing)}")
    for column in row.keys() & NUMBERS:
        try:
            number = float(row[column])
        except ValueError:
            number = math.nan
        if not 0 <= number < math.inf:
            raise ResultsError(f"{place}: {column} must be a number such as 12.5, got {row[column]!r}")
        row[column] = number
    return (
        row | {column: row[column].lower() for column in KEY} | {"held_out": row.get("held_out", "").lower() == "true"}
    )
