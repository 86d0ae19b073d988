"""`tilegrad-check`: proves the kernels against the NumPy references on this machine."""

import argparse
import dataclasses
import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from tilegrad.harness.catalogue import CATALOGUE
from tilegrad.harness.commands import count, dtype_named, environment, restart, writable
from tilegrad.harness.comparison import default_device
from tilegrad.harness.emulator.driver import chip_named
from tilegrad.harness.runner import DEFAULT_EXAMPLES, Report, check_row, describe_failure, rows_of
from tilegrad.harness.workers import in_parallel, worker_count
from tilegrad.triton_kernels.compat import HAS_TRITON, INTERPRETING, KERNEL_NAMES


def _chip(text: str) -> int:
    try:
        return chip_named(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilegrad-check", description="Checks tilegrad's kernels against NumPy.")
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=f"any of {', '.join(CATALOGUE)}; default: all")
    parser.add_argument("--examples", type=count, default=DEFAULT_EXAMPLES, metavar="N", help="cases in each row")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    parser.add_argument(
        "--dtype", type=dtype_named, nargs="+", action="extend", help="such as bf16 or float32; default: all"
    )
    parser.add_argument(
        "--device", help="cuda, cuda:1 or cpu, which is Triton's interpreter; default: a GPU if there is one"
    )
    parser.add_argument(
        "--emulate", type=_chip, metavar="CHIP", help="sm_80 or sm_90: runs the code compiled for it, on the CPU"
    )
    parser.add_argument("--json", type=writable, metavar="FILE", help="also write the results to FILE")
    parser.add_argument("--jobs", type=count, metavar="N", help="processes; default: one for each core, up to 8")
    return parser


def _device(parser: argparse.ArgumentParser, name: str) -> str:
    allowed = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    allowed += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name.lower() not in allowed:
        parser.error(f"--device must be one of this machine's: {', '.join(allowed)}; got {name!r}")
    return name.lower()


def _verdict(report: Report) -> str:
    return "NOT CHECKED" if report.is_unsupported else "FAILED" if report.failure else f"{report.worst:.3f}"


def _table(reports: Sequence[Report]) -> str:
    rows = [(r.operator, r.order, r.dtype, r.cases, sum(r.launches.values()), _verdict(r)) for r in reports]
    return tabulate(
        rows, ["operator", "order", "dtype", "cases", "launches", "worst error / bound"], disable_numparse=True
    )


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    options = parser.parse_args(argv)
    names = list(dict.fromkeys(name.lower() for name in options.operators)) or list(CATALOGUE)
    if unknown := [name for name in names if name not in CATALOGUE]:
        parser.error(f"no operator is named {', '.join(unknown)}; there are {', '.join(CATALOGUE)}")
    chip = options.emulate
    device = _device(parser, options.device or ("cpu" if chip else default_device()))
    if chip and device != "cpu":
        parser.error(f"--emulate runs on the CPU, so it cannot be joined with --device {device}")
    rows = rows_of(names, options.dtype)
    if not rows:
        parser.error(f"none of {', '.join(names)} is checked in {', '.join(options.dtype)}")
    if not HAS_TRITON:
        parser.error("Triton is not installed, so there are no kernels to check")
    if device == "cpu" and bool(chip) == INTERPRETING:
        restart(["-P", "-m", "tilegrad.harness.cli", *argv], interpreting=not chip)
    if chip:
        print(f"No GPU is in use: the kernels are compiled for sm_{chip}, and an emulator runs their PTX.\n")
    elif INTERPRETING:
        print(
            "No GPU is in use: the kernels run in Triton's interpreter. That checks their logic; "
            "--emulate sm_90 checks compiled code.\n"
        )

    work = functools.partial(check_row, examples=options.examples, seed=options.seed, device=device, chip=chip)
    reports = in_parallel(work, rows, options.jobs or worker_count(8), "checking")
    failures = [report for report in reports if report.failure]
    machine = environment(device) | ({"gpu": f"none (emulated sm_{chip})"} if chip else {})
    print(_table(reports), "", ", ".join(f"{name} {value}" for name, value in machine.items()), sep="\n")
    for report in failures:
        print(f"\n{_verdict(report)}", describe_failure(report))
    print(f"\n{len(reports) - len(failures)} of {len(reports)} rows passed, with seed {options.seed}.")
    missed = []
    if not options.operators and not options.dtype:
        missed = sorted(KERNEL_NAMES.difference(*(report.launches for report in reports)))
        print(f"Never launched: {', '.join(missed)}." if missed else f"All {len(KERNEL_NAMES)} kernels were launched.")
    has_passed = not failures and not missed
    if options.json:
        results = [dataclasses.asdict(report) for report in reports]
        summary = {"passed": has_passed, "seed": options.seed, "environment": machine, "results": results}
        Path(options.json).write_text(json.dumps(summary, indent=1), encoding="utf-8")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
