"""Results as text: the table, the summary, and two runs side by side."""

import statistics
from collections.abc import Sequence

from tabulate import tabulate

from tilegrad.bench.results import KEY, Row, label
from tilegrad.bench.subjects import VARIANTS
from tilegrad.bench.suite import MODEL

REGRESSION = 0.05


def speed_up(row: Row, measure: str = "device_us") -> float:
    """Of "auto" over the better of eager PyTorch and torch.compile."""
    return (
        min(row[f"{peer}_{measure}"] for peer in ("eager", "compile") if row.get(f"{peer}_{measure}"))
        / row[f"auto_{measure}"]
    )


def table(rows: Sequence[Row]) -> str:
    def times(row: Row, measure: str) -> str:
        return " / ".join(
            f"{row[column]:.1f}" if (column := f"{variant}_{measure}") in row else "-" for variant in VARIANTS
        )

    order = " / ".join(VARIANTS)
    headers = [
        "case",
        f"device us\n{order}",
        "copy\nus",
        "auto\nGB/s",
        f"wall us\n{order}",
        "peak MB\nauto / eager",
        "spread",
        "speed-up",
    ]
    lines = [
        (
            label(row),
            times(row, "device_us"),
            row.get("copy_device_us"),
            row.get("auto_gb_s"),
            times(row, "wall_us"),
            f"{row['auto_peak_mb']:.0f} / {row['eager_peak_mb']:.0f}",
            f"{row['auto_spread']:.0%}",
            f"{speed_up(row):.2f}x",
        )
        for row in rows
    ]
    return tabulate(lines, headers, floatfmt=".1f", missingval="-")


def summary(rows: Sequence[Row]) -> str:
    """Geometric means of forward plus backward, then the worst cases of any phase."""
    steps = [row for row in rows if row["phase"] in ("step", "penalty")]
    operators = [row for row in steps if row["family"] != MODEL]
    groups = {
        family: [row for row in steps if row["family"] == family]
        for family in dict.fromkeys(row["family"] for row in steps)
    }
    groups |= {"held out from tuning": [row for row in operators if row["held_out"]], "all operators": operators}
    means = [
        (
            name,
            len(group),
            *(statistics.geometric_mean(speed_up(row, m) for row in group) for m in ("device_us", "wall_us")),
        )
        for name, group in groups.items()
        if group
    ]
    worst = [(label(row), speed_up(row), speed_up(row, "wall_us")) for row in sorted(rows, key=speed_up)[:5]]
    peers = "the better of eager and torch.compile" if any("compile_device_us" in row for row in rows) else "eager"
    return "\n\n".join(
        [
            f'Geometric mean of "auto" over {peers}, forward plus backward:',
            tabulate(means, ["family", "cases", "device time", "wall time"], floatfmt=".2f"),
            "The five worst cases:",
            tabulate(worst, ["case", "device time", "wall time"], floatfmt=".2f"),
        ]
    )


def static_table(rows: Sequence[Row]) -> str:
    order = "kernels", "auto", "eager"
    headers = [
        "case",
        "launches\n" + " / ".join(order),
        "MB moved\n" + " / ".join(order),
        "registers",
        "spilled\nbytes",
        "shared\nbytes",
        "bytes in\na load",
        "bytes in\na store",
    ]
    lines = [
        (
            label(row),
            " / ".join(str(row[f"{variant}_launches"]) for variant in order),
            " / ".join(f"{row[f'{variant}_mb']:.0f}" for variant in order),
            *(row[column] for column in ("registers", "spilled_bytes", "shared_bytes", "load_bytes", "store_bytes")),
        )
        for row in rows
    ]
    return tabulate(lines, headers)


def comparison(before: Sequence[Row], after: Sequence[Row]) -> str:
    """A case has regressed if "auto" lost more than 5%, and more than either run's own spread."""
    old, new = ({tuple(row[column] for column in KEY): row for row in rows} for rows in (before, after))
    lines, regressions = [], 0
    for a, b in ((old[key], new[key]) for key in new if key in old):
        noise = max(REGRESSION, a.get("auto_spread", 0), b.get("auto_spread", 0))
        cells, worse = [], []
        for name, column in (("device", "auto_device_us"), ("wall", "auto_wall_us")):
            ratio = b[column] / a[column] if a.get(column) and b.get(column) else None
            cells += [a.get(column), b.get(column), ratio]
            worse += [name] if ratio and ratio > 1 + noise else []
        regressions += bool(worse)
        lines.append((label(b), *cells, f"REGRESSION ({', '.join(worse)})" if worse else ""))
    headers = [
        "case",
        *(f"{name}\n{what}" for name in ("device us", "wall us") for what in ("before", "after", "ratio")),
        "",
    ]
    notes = [f"{regressions} of {len(lines)} cases regressed."]
    notes += [
        f"Only {when}: {label(mine[key])}"
        for when, mine, other in (("before", old, new), ("after", new, old))
        for key in mine
        if key not in other
    ]
    if before[0].get("gpu") != after[0].get("gpu"):
        notes.append(f"The runs are from different cards: {before[0].get('gpu')} and {after[0].get('gpu')}.")
    return "\n".join([tabulate(lines, headers, floatfmt=".2f", missingval="-"), "", *notes])
