"""Result files: CSV with one row for each case, and the card and versions on every row."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from tilegrad.bench.suite import BenchCase
from tilegrad.bench.variants import VARIANTS

Row = dict[str, Any]

KEY = ("family", "case", "dtype", "layout", "phase", "interface")
MACHINE = ("gpu", "tilegrad", "torch", "triton", "cudnn", "numpy", "python")
MEASURES = ("device_us", "wall_us", "gb_s", "peak_mb", "spread")
NUMBERS = ("bytes", "copy_device_us", *(f"{variant}_{measure}" for measure in MEASURES for variant in VARIANTS))
TIMED_COLUMNS = (*KEY, "held_out", *NUMBERS, "error", *MACHINE)
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


class ResultsError(ValueError):
    """A file that does not hold timings from `tilegrad-bench run`."""


def identity(case: BenchCase) -> Row:
    workload = case.workload
    return dict(zip(KEY, (workload.family, workload.label(), *case[1:]), strict=True)) | {"held_out": workload.held_out}


def label(row: Row) -> str:
    return " ".join(row[column] for column in KEY)


def timed(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row.get("auto_device_us") and row.get("eager_device_us")]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"'{value}" if isinstance(value, str) and value.lstrip("'").startswith(_FORMULA) else value


def _text(cell: str) -> str:
    cell = cell.removeprefix("'") if cell.lstrip("'").startswith(_FORMULA) else cell
    return " ".join(cell.split())


def write_to(file: TextIO, columns: Sequence[str], rows: Iterable[Row]) -> list[Row]:
    """Writes each row as it arrives, so that an interrupted run keeps what it measured."""
    written, writer = [], csv.DictWriter(file, columns)
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _cell(value) for column, value in row.items()})
        file.flush()
        written.append(row)
    return written


def write(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> list[Row]:
    """A file that exists is left as it is until a case has given a result, and not just an error."""
    rows, first = iter(rows), []
    for row in rows:
        first.append(row)
        if "error" not in row:
            break
    if path.exists() and all("error" in row for row in first):
        return first
    with path.open("w", newline="", encoding="utf-8") as file:
        return write_to(file, columns, itertools.chain(first, rows))


def read(path: Path) -> list[Row]:
    """The rows of a file, those of failed cases included. Its separator is the one between the header's names."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        lines = [(reader.line_num, [_text(cell) for cell in cells]) for cells in reader if "".join(cells).strip()]
    except (OSError, UnicodeError, csv.Error) as error:
        raise ResultsError(f"{path} cannot be read as CSV in UTF-8: {error}") from error
    header = [name.lower() for name in lines[0][1]] if lines else []
    if missing := [column for column in (*KEY, "auto_device_us", "eager_device_us") if column not in header]:
        raise ResultsError(f"{path} must start with the header of a timed run; it lacks {', '.join(missing)}")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ResultsError(f"{path} has the column {twice[0]} twice")
    places = {f"{path}, line {number}": cells for number, cells in lines[1:]}
    rows = {place: _named(place, header, cells) for place, cells in places.items()}
    mark = _decimal_mark(path, rows.values(), delimiter)
    parsed = [_parsed(place, row, mark) for place, row in rows.items()]
    if not any("error" in row for row in parsed) and not timed(parsed):
        raise ResultsError(f"{path} holds no timings")
    return parsed


def _named(place: str, header: list[str], cells: list[str]) -> Row:
    if len(cells) != len(header):
        raise ResultsError(f"{place} has {len(cells)} cells, and the header has {len(header)}")
    row: Row = {column: cell for column, cell in zip(header, cells, strict=True) if cell}
    if missing := [column for column in KEY if column not in row]:
        raise ResultsError(f"{place} is not the row of a case: it has no {', '.join(missing)}")
    return row


def _decimal_mark(path: Path, rows: Iterable[Row], delimiter: str) -> str:
    """Where commas do not separate cells, they may be the decimal mark. 1,234 alone does not say whether they are."""
    numbers = [row[column] for row in rows for column in row.keys() & NUMBERS]
    with_comma = [number for number in numbers if "," in number]
    if delimiter == "," or not with_comma:
        return "."
    if all(re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", number) for number in with_comma):
        raise ResultsError(
            f"{path} has {with_comma[0]}, whose comma may mark decimals or thousands; save it with neither"
        )
    return ","


def _parsed(place: str, row: Row, mark: str) -> Row:
    for column in row.keys() & NUMBERS:
        try:
            number = float(row[column].translate(str.maketrans(",.", ".,")) if mark == "," else row[column])
        except ValueError:
            number = math.nan
        if not 0 <= number < math.inf:
            raise ResultsError(f"{place}: {column} must be a number such as 12{mark}5, got {row[column]!r}")
        row[column] = number
    is_held_out = row.get("held_out", "").lower() == "true"
    return row | {column: row[column].lower() for column in KEY} | {"held_out": is_held_out}
