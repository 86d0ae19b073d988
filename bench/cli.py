"""`tilegrad-bench`: run, count, tune, report, host, traffic, plot and compare."""

import argparse
import contextlib
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from tilegrad.bench import host, measure, models, results, static, suite, text, traffic, tune
from tilegrad.bench.comparison import compare
from tilegrad.bench.operators import OPERATIONS
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import LAYOUTS, MODEL, BenchCase, Workload
from tilegrad.bench.timing import CpuClock, GpuClock
from tilegrad.harness.commands import count, dtype_named, environment, writable
from tilegrad.harness.workers import in_parallel, worker_count
from tilegrad.triton_kernels import tuning
from tilegrad.triton_kernels.compat import HAS_TRITON, INTERPRETING


def _shape(words: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", words.lower()):
        raise argparse.ArgumentTypeError(f"must be positive sizes such as 128x96x56x56, got {words!r}")
    return tuple(map(int, re.split("[x,]", words.lower())))


def _setting(words: str) -> tuple[str, Any]:
    name, _, value = words.partition("=")
    if not value:
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, got {words!r}")
    if value.isdecimal() and name != "divisor":
        return name, int(value)
    return name, _shape(value) if value[0].isdigit() else value


def _minutes(words: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(words) < 10**6:
            return float(words)
    raise argparse.ArgumentTypeError(f"must be a positive number, got {words!r}")


def _parser() -> argparse.ArgumentParser:
    choice = argparse.ArgumentParser(add_help=False)
    what = choice.add_mutually_exclusive_group()
    what.add_argument("--suite", choices=("quick", "full"), help="default: quick, and for a report full")
    what.add_argument("--op", choices=OPERATIONS, help="one operator, on --shape")
    what.add_argument(
        "--model", nargs="+", help="a torchvision name, timm/NAME, or MODULE:FUNCTION that returns your model"
    )
    choice.add_argument("--shape", type=_shape, help="of the input, such as 128x96x56x56")
    choice.add_argument(
        "--set",
        type=_setting,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="settings of --op, such as filter=7 stride=2",
    )
    choice.add_argument("--dtype", type=dtype_named, choices=suite.DTYPES, nargs="+", action="extend")
    choice.add_argument("--layout", choices=LAYOUTS, nargs="+", action="extend")
    choice.add_argument("--match", default="", metavar="REGEX", help="keeps the cases whose label it matches")
    choice.add_argument("--list", action="store_true", help="print the cases, in their order, and run nothing")
    choice.add_argument("--jobs", type=count, metavar="N", help="processes that compile; default: one for each core")

    parser = argparse.ArgumentParser(prog="tilegrad-bench", description="Times and tunes tilegrad's kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[choice], help="time tilegrad against PyTorch")
    run.add_argument("--csv", type=writable, metavar="FILE", help="default: a new results*.csv in this folder")
    run.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    run.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu times what gains with no kernel")
    counts = commands.add_parser("count", parents=[choice], help="count launches and bytes; it needs no GPU")
    counts.add_argument("--csv", type=writable, metavar="FILE", help="default: a new results*.csv in this folder")
    counts.add_argument("--chart", type=writable, metavar="FILE", help="draw the default's counts over eager's")
    commands.add_parser("host", parents=[choice], help="time what Python costs, against PyTorch's own calls")
    commands.add_parser("traffic", parents=[choice], help="count the bytes that compiled models move")
    commands.add_parser("tune", parents=[choice], help="find and store the best configurations for this GPU")
    report = commands.add_parser("report", parents=[choice], help="check, tune and time as much as a budget allows")
    report.add_argument("--minutes", type=_minutes, default=8, help="default: 8")
    report.add_argument(
        "--out", type=Path, default=Path("report"), metavar="FOLDER", help="a run resumes what it holds"
    )
    plot = commands.add_parser("plot", help="draw a result file")
    plot.add_argument("file", type=Path)
    plot.add_argument("--out", type=Path, default=Path(), metavar="FOLDER")
    both = commands.add_parser("compare", help="show two result files side by side; exits with 1 on a regression")
    both.add_argument("before", type=Path)
    both.add_argument("after", type=Path)
    return parser


def _own_cases(options: argparse.Namespace, layouts: Sequence[str]) -> list[BenchCase]:
    if options.shape is None:
        raise ValueError("--op and --model need --shape")
    settings = dict(options.set)
    allowed = list(inspect.signature(OPERATIONS[options.op]).parameters)[1:] if options.op else []
    if unknown := settings.keys() - allowed:
        raise ValueError(f"--set takes {', '.join(allowed) or 'nothing'} here, got {', '.join(sorted(unknown))}")
    workloads = [Workload(MODEL, options.shape, {"name": name}) for name in dict.fromkeys(options.model or ())]
    workloads = workloads or [Workload(options.op, options.shape, settings)]
    return [case for workload in workloads for case in _tried(workload, options.dtype or suite.DTYPES[:1], layouts)]


def _tried(workload: Workload, dtypes: Sequence[str], layouts: Sequence[str]) -> list[BenchCase]:
    """After a dry run, so that a bad shape is an error now and not in a worker."""
    try:
        cases = list(suite.cases_of([workload], dtypes, layouts))
        for case in cases[:1]:
            if workload.family == MODEL:
                models.check_input(models.build(workload.settings["name"]), workload.shape)
            else:
                subject = subject_of(case, "meta")
                subject.call("auto", subject.new_data())()
    except ModuleNotFoundError:
        raise
    except Exception as error:  # A model may raise anything.
        raise ValueError(f"{workload.family} cannot run on {workload.label()}: {measure.one_line(error)}") from error
    return cases


def _is_for_a_cpu(options: argparse.Namespace) -> bool:
    return options.command == "run" and options.device == "cpu"


def _cases(options: argparse.Namespace) -> list[BenchCase]:
    layouts = options.layout or LAYOUTS
    if options.op or options.model:
        cases = _own_cases(options, layouts)
    elif options.shape or options.set:
        raise ValueError("--shape and --set need --op or --model")
    elif not options.suite and options.command == "host":
        cases = suite.for_the_host(options.dtype, layouts)
    elif not options.suite and options.command == "traffic":
        cases = suite.for_traffic(options.dtype, layouts)
    elif not options.suite and _is_for_a_cpu(options):
        cases = suite.for_a_cpu(options.dtype, layouts)
    else:
        is_full = options.suite == "full" or (options.command == "report" and not options.suite)
        cases = (suite.full if is_full else suite.quick)(options.dtype, layouts)
    if options.command == "host":
        cases = [case for case in cases if case.phase in ("forward", "step")]
    if options.command == "traffic":
        cases = [case for case in cases if (case.workload.family, case.phase) == (suite.MODEL, "step")]
    cases = [case for case in cases if re.search(options.match, case.label())]
    if not cases:
        raise ValueError("no case is left by --match, --dtype and --layout")
    return cases


def _new_file() -> Path:
    paths = (Path(f"results{f'-{number}' if number > 1 else ''}.csv") for number in range(1, sys.maxsize))
    return next(path for path in paths if not path.exists())


def _count(options: argparse.Namespace, clock: GpuClock | None) -> int:
    cases, path, chart = _cases(options), options.csv or _new_file(), getattr(options, "chart", None)
    if chart:
        from tilegrad.bench.plots import plot_counts  # matplotlib is optional.

        if chart.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--chart must end in .png, .svg or .pdf, got {chart}")
    print("There is no GPU, so there are no timings. " * (options.command == "run"), end="")
    print(f"These figures are counts, from compiling for sm_{static.CAPABILITY}.\n")
    rows = in_parallel(static.inspect, cases, options.jobs or worker_count(16), "compiling")
    rows = [row | environment("cpu") for row in rows]
    print(text.static_table(results.write(path, list(rows[0]), rows)), f"\nWrote {path}.", sep="\n")
    if chart:
        plot_counts(rows, chart)
    return 0


def _run(options: argparse.Namespace, clock: GpuClock | None) -> int:
    if clock is None:
        return _count(options, clock)
    cases, path, workers = _cases(options), options.csv or _new_file(), options.jobs or worker_count(16)
    has_existed = path.exists()
    rows = results.write(
        path, results.TIMED_COLUMNS, measure.measure_all(cases, clock, workers, not options.no_compile)
    )
    timed, failed = [row for row in rows if "error" not in row], [row for row in rows if "error" in row]
    if timed:
        print(text.table(timed), text.summary(timed), sep="\n\n")
    for row in failed:
        print(f"NOT TIMED {results.label(row)}: {row['error']}")
    print(f"\nWrote {path}." if timed or not has_existed else f"\nNothing was timed, so {path} is as it was.")
    return 1 if failed else 0


def _tune(options: argparse.Namespace, clock: GpuClock | None) -> int:
    cases = [case for case in _cases(options) if not case.workload.held_out]
    if clock is None:
        raise ValueError("tuning times kernels, which needs a GPU, and there is none")
    searches = tune.tune(cases, clock, options.jobs or worker_count(16))
    lines = [
        (
            key,
            default_us,
            best.kernel_us,
            best.torch_us,
            "kernel" if best.kernel_us < best.torch_us else "PyTorch",
            tune.describe(best.config),
        )
        for key, default_us, best, _ in searches
        if best
    ]
    print(
        tabulate(
            lines,
            ["bucket", "default us", "tuned us", "PyTorch us", "auto", "configuration"],
            floatfmt=".1f",
            missingval="-",
        )
    )
    for search in searches:
        for config, reason in search.discarded.items():
            print(f"Discarded {config} for {search.key}: {reason}")
    print(f"\nStored {len(lines)} entries in {tuning.user_table(tuning.device_name(torch.device(clock.device)))}.")
    return 0 if len(lines) == len(searches) else 1


def _report(options: argparse.Namespace, clock: GpuClock | None) -> int:
    from tilegrad.bench.report import report  # It needs matplotlib, which is optional.

    rounds = suite.in_rounds(_cases(options))
    if clock is None:
        raise ValueError("a report times kernels, which needs a GPU, and there is none")
    is_right = report(options.out, rounds, options.minutes, clock, options.jobs or worker_count(16))
    print(f"\n{(options.out / 'README.md').read_text(encoding='utf-8')}\nWrote {options.out}. Run this again to go on.")
    return 0 if is_right else 1


def _host(options: argparse.Namespace, clock: GpuClock | None) -> int:
    cases = _cases(options)
    if clock is None:
        raise ValueError("host time is that of launching kernels, which needs a GPU, and there is none")
    print(host.table(list(host.measure(cases))))
    return 0


def _traffic(options: argparse.Namespace, clock: GpuClock | None) -> int:
    cases = _cases(options)
    if clock is None:
        raise ValueError("what Inductor does depends on the card, which needs a GPU, and there is none")
    print(traffic.table(list(traffic.measure(cases))))
    return 0


def _list(options: argparse.Namespace) -> int:
    cases = _cases(options)
    if options.command == "report":
        cases = [case for this in suite.in_rounds(cases) for case in this.cases]
    print(*dict.fromkeys(it.label() for it in cases if options.command != "tune" or not it.workload.held_out), sep="\n")
    return 0


def _plot(options: argparse.Namespace) -> int:
    from tilegrad.bench.plots import plot  # matplotlib is optional.

    if not (rows := results.timed(results.read(options.file))):
        raise ValueError(f"{options.file} holds no timings")
    print("Wrote", " and ".join(map(str, plot(rows, options.out))))
    return 0


def main(argv: Sequence[str] | None = None, clock: GpuClock | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        if options.command == "compare":
            comparison = compare(results.read(options.before), results.read(options.after))
            print(comparison.text)
            return 1 if comparison.regressions else 0
        if options.command == "plot":
            return _plot(options)
        if options.list:
            return _list(options)
        if _is_for_a_cpu(options):
            return _run(options, CpuClock())
        if clock is None and (INTERPRETING or not HAS_TRITON):
            raise ValueError("benchmarks need Triton's compiler: install Triton, and do not set TRITON_INTERPRET")
        clock = clock or (GpuClock() if torch.cuda.is_available() else None)
        commands = {"run": _run, "count": _count, "tune": _tune, "report": _report, "host": _host, "traffic": _traffic}
        return commands[options.command](options, clock)
    except BrokenPipeError:  # as after `--list | head`
        return 0
    except ModuleNotFoundError as error:
        message = f"{error}. Charts and stock models need the `bench` extra: pip install '.[bench]'"
    except (OSError, ValueError, re.error) as error:
        message = str(error)
    parser.exit(2, f"{parser.prog}: error: {message}\n")


if __name__ == "__main__":
    sys.exit(main())
