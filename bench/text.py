"""Results as text: the table and the summary."""

import statistics
from collections.abc import Sequence

from tabulate import tabulate

from tilegrad.bench.results import Row, label
from tilegrad.bench.suite import MODEL
from tilegrad.bench.variants import PEERS, VARIANTS

MEANS, WORST = ("family", "cases", "device time", "wall time"), ("case", "device time", "wall time")


def speed_up(row: Row, measure: str = "device_us") -> float:
    """Of "auto" over the best of eager PyTorch and torch.compile."""
    return min(row[f"{peer}_{measure}"] for peer in PEERS if row.get(f"{peer}_{measure}")) / row[f"auto_{measure}"]


def table(rows: Sequence[Row]) -> str:
    shown = [
        variant
        for variant in VARIANTS
        if any(f"{variant}_wall_us" in row or f"{variant}_device_us" in row for row in rows)
    ]

    def times(row: Row, measure: str) -> str:
        return " / ".join(
            f"{row[column]:.1f}" if (column := f"{variant}_{measure}") in row else "-" for variant in shown
        )

    order = " / ".join(shown)
    headers = [
        "case",
        f"device us\n{order}",
        "copy\nus",
        "auto\nGB/s",
        f"wall us\n{order}",
        "peak MB\nauto / eager",
        "spread",
        "speed-up\ndevice / wall",
    ]
    lines = [
        (
            label(row),
            times(row, "device_us"),
            row.get("copy_device_us"),
            row.get("auto_gb_s"),
            times(row, "wall_us"),
            f"{row['auto_peak_mb']:.0f} / {row['eager_peak_mb']:.0f}" if "auto_peak_mb" in row else None,
            f"{row['auto_spread']:.0%}",
            f"{speed_up(row):.2f}x / {speed_up(row, 'wall_us'):.2f}x",
        )
        for row in rows
    ]
    return tabulate(lines, headers, floatfmt=".1f", missingval="-")


def means(rows: Sequence[Row]) -> list[tuple[object, ...]]:
    """Geometric means of forward plus backward."""
    steps = [row for row in rows if row["phase"] in ("step", "penalty")]
    operators = [row for row in steps if row["family"] != MODEL]
    groups = {
        family: [row for row in steps if row["family"] == family]
        for family in dict.fromkeys(row["family"] for row in steps)
    }
    groups |= {"held out from tuning": [row for row in operators if row["held_out"]], "all operators": operators}
    return [
        (
            name,
            len(group),
            *(statistics.geometric_mean(speed_up(row, m) for row in group) for m in ("device_us", "wall_us")),
        )
        for name, group in groups.items()
        if group
    ]


def worst(rows: Sequence[Row]) -> list[tuple[str, float, float]]:
    """Of any phase, by the worse of its two speed-ups."""
    cases = [(label(row), speed_up(row), speed_up(row, "wall_us")) for row in rows]
    return sorted(cases, key=lambda case: min(case[1:]))[:5]


def peers_in(rows: Sequence[Row]) -> str:
    count = sum("compile_device_us" in row for row in rows)
    where = "" if count == len(rows) else f" (eager alone in {len(rows) - count} of {len(rows)} cases)"
    return f"the best of eager and torch.compile{where}" if count else "eager"


def summary(rows: Sequence[Row]) -> str:
    return "\n\n".join(
        [
            f'Geometric mean of "auto" over {peers_in(rows)}, forward plus backward:',
            tabulate(means(rows), MEANS, floatfmt=".2f"),
            "The five worst cases:",
            tabulate(worst(rows), WORST, floatfmt=".2f"),
        ]
    )


def static_table(rows: Sequence[Row]) -> str:
    order = "kernels", "auto", "eager"
    headers = [
        "case",
        "launches\n" + " / ".join(order),
        "MB moved\n" + " / ".join(order),
        "MB saved\n" + " / ".join(order),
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
            *(" / ".join(f"{row[f'{variant}_{size}']:.0f}" for variant in order) for size in ("mb", "saved_mb")),
            *(row[column] for column in ("registers", "spilled_bytes", "shared_bytes", "load_bytes", "store_bytes")),
        )
        for row in rows
    ]
    return tabulate(lines, headers)
