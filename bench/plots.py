"""Charts of results."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tilegrad.bench.results import Row, label
from tilegrad.bench.text import speed_up

SERIES = {
    "auto": ("tilegrad", "#0072B2", "o"),
    "compile": ("torch.compile", "#E69F00", "s"),
    "eager": ("eager", "#777777", "^"),
}


def _speed_ups(rows: Sequence[Row]) -> Figure:
    groups: dict[str, list[float]] = {}
    for row in rows:
        groups.setdefault(f"{row['family']}: {row['phase']}", []).append(speed_up(row))
    figure = Figure((8, 1.6 + 0.28 * len(groups)), layout="constrained")
    axes = figure.subplots()
    places = [place for place, values in enumerate(groups.values()) for _ in values]
    axes.scatter(
        [value for values in groups.values() for value in values], places, 14, "#0072B2", alpha=0.4, label="one case"
    )
    means = [statistics.geometric_mean(values) for values in groups.values()]
    axes.scatter(means, range(len(groups)), 160, "black", marker="|", label="geometric mean")
    axes.axvline(1, color="#D55E00", linewidth=1)
    axes.set_yticks(range(len(groups)), list(groups), parse_math=False)
    axes.set(
        xscale="log", ylim=(len(groups) - 0.5, -0.5), xlabel="speed-up over the better PyTorch peer, in device time"
    )
    axes.set_xlim(min(0.48, axes.get_xlim()[0]), max(2.1, axes.get_xlim()[1]))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _bandwidths(rows: Sequence[Row]) -> Figure:
    families = list(dict.fromkeys(row["family"] for row in rows))
    rows = sorted(rows, key=lambda row: row["bytes"])
    columns = min(3, len(families))
    lines = -(-len(families) // columns)
    figure = Figure((max(6, 3.6 * columns), 1 + 2.6 * lines), layout="constrained")
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).flatten()
    for axes, family in zip(panels, families, strict=False):
        for variant, (name, color, marker) in {"copy": ("plain copy", "black", ""), **SERIES}.items():
            timed = [row for row in rows if row.get(f"{variant}_device_us") and (not marker or row["family"] == family)]
            points = (
                [row["bytes"] / 1e6 for row in timed],
                [row["bytes"] / row[f"{variant}_device_us"] / 1e3 for row in timed],
            )
            axes.plot(*points, marker or "--", color=color, label=name, markersize=4, linewidth=1, alpha=0.7)
        axes.set_title(family, parse_math=False)
        axes.set_xscale("log")
        axes.set_xlim(rows[0]["bytes"] / 4e6, rows[-1]["bytes"] / 0.25e6)
        axes.set_xlabel("MB that must be moved")
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
    for axes in panels[len(families) :]:
        axes.set_visible(False)
    panels[0].set_ylim(bottom=0)
    figure.supylabel("GB/s")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot(rows: Sequence[Row], folder: Path) -> list[Path]:
    figures = {"speed-up.png": _speed_ups(rows)}
    if sized := [row for row in rows if row.get("bytes")]:
        figures["bandwidth.png"] = _bandwidths(sized)
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.suptitle(
            f"{rows[0].get('gpu', 'unknown GPU')}, torch {rows[0].get('torch', 'unknown')}", parse_math=False
        )
        figure.savefig(folder / name, dpi=120)
    return [folder / name for name in figures]


def plot_counts(rows: Sequence[Row], path: Path) -> None:
    """Under default settings, over eager PyTorch's."""
    counts = {"mb": "bytes moved", "saved_mb": "memory saved for backward", "launches": "launches"}
    words = [label(row).split() for row in rows]
    shared = [word for word in words[0] if all(word in its for its in words)] if len(rows) > 1 else []
    names = [" ".join(word.removeprefix("name=") for word in its if word not in shared) for its in words]
    figure = Figure((9, 1.3 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True)
    for axes, (column, title) in zip(panels, counts.items(), strict=True):
        ratios = [row[f"auto_{column}"] / (row[f"eager_{column}"] or math.nan) for row in rows]
        axes.bar_label(
            axes.barh(range(len(rows)), ratios, 0.7, color="#0072B2"), fmt="%.2f", padding=-28, color="white"
        )
        axes.axvline(1, color="#D55E00", linewidth=1)
        axes.set_title(title, size="medium")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), names, parse_math=False)
    panels[0].invert_yaxis()
    setting = " ".join(word.removeprefix("name=") for word in shared if word not in ("model", "module", "function"))
    figure.supxlabel(f"tilegrad over eager PyTorch, counted and not timed: {setting}", size="medium", parse_math=False)
    figure.savefig(path, dpi=110)
