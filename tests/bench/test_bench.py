"""The benchmark's logic, with an injected clock. Nothing here measures speed."""

import csv
import functools

import pytest
import torch
from fake_clock import FakeClock
from support import DEVICE, python

from tilegrad.bench import cli, measure, operators, report, results, static, suite
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import Case, Workload
from tilegrad.bench.timing import GpuClock

SMALL = {
    "channel_shuffle": "2x6x3x3 --set groups=3",
    "cat_shuffle": "2x4x3x3 --set chunks=2",
    "pixel_shuffle": "1x8x3x3",
    "pixel_unshuffle": "1x2x4x4",
    "slice": "2x4x5x5 --set pattern=stride2",
    "slices": "1x3x4x4 --set pattern=focus",
    "slice_scatter": "2x4x5x5 --set pattern=crop_odd",
    "divide": "2x3x4x4 --set divisor=3x1x1",
    "divide_grad": "2x3x4x4 --set divisor=4",
    "divide_grad_grad": "2x3x4x4",
    "conv2d": "1x2x3x3 --set filter=2x3 bias=1",
}


def run(path, arguments, clock=None):
    return cli.main(f"run {arguments} --csv {path} --jobs 1 --no-compile".split(), clock or FakeClock())


@pytest.mark.parametrize("name", operators.OPERATIONS)
def test_each_operator_is_checked_and_timed_in_every_phase(name, tmp_path, launches, capsys):
    assert run(tmp_path / "out.csv", f"--op {name} --shape {SMALL[name]} --dtype fp32 --layout channels_last") == 0
    rows = results.read(tmp_path / "out.csv")
    assert launches and all(report.speed_up(row) == 3 and row["torch"] == torch.__version__ for row in rows)
    assert all(row["auto_spread"] == 0.1 and row["auto_gb_s"] == pytest.approx(row["bytes"] / 1e4) for row in rows)
    assert "The five worst cases" in capsys.readouterr().out


def test_torch_compile_is_a_column_wherever_it_can_differentiate(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    case = Case(Workload("divide", (4, 4), {}), "float32", "nchw", "backward", "function")
    assert "compile_device_us" in measure.measure(case, FakeClock())
    assert "compile_device_us" not in measure.measure(case._replace(phase="second"), FakeClock())


@pytest.mark.parametrize("phase", ["step", "penalty"])
def test_a_whole_model_is_checked_and_timed(phase, launches):
    case = Case(Workload("model", (2, 2, 3, 3), {"name": "small_models:tiny"}), "bfloat16", "nchw", phase, "module")
    assert report.speed_up(measure.measure(case, FakeClock(), with_compile=False)) == 3 and launches


def test_a_wrong_result_is_reported_and_not_timed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(operators.TF, "channel_shuffle", operators.TF.channel_shuffle_grad)
    clock = FakeClock()
    assert (
        run(tmp_path / "out.csv", f"--op channel_shuffle --shape {SMALL['channel_shuffle']} --match function", clock)
        == 1
    )
    assert "NOT TIMED" in capsys.readouterr().out and clock.timed == 0


def test_every_operator_case_of_the_suites_is_well_formed_and_a_third_is_held_out():
    workloads = {
        case.workload.label() + case.workload.family: case
        for case in suite.full(["bfloat16"], ["nchw"])
        if case.workload.family != "model"
    }
    for case in [*workloads.values(), *suite.quick(None, ["nchw"])]:
        subject = subject_of(case, "meta")
        assert subject.floor_bytes() > 0 and subject.call("auto", subject.new_data())()
    assert 0.28 < sum(case.workload.held_out for case in workloads.values()) / len(workloads) < 0.36
    assert len({case.label() for case in suite.full(None, suite.LAYOUTS)}) == len(suite.full(None, suite.LAYOUTS))


def test_without_a_gpu_the_command_reports_what_needs_none(tmp_path):
    arguments = "run --op divide --shape 512x1024 --set divisor=1024 --match backward --jobs 1"
    out = python("-m", "tilegrad.bench.cli", *arguments.split(), cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout
    [row] = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert "there are no timings" in out and not any(column.endswith("_us") for column in row)
    assert (row["kernels_launches"], row["load_bytes"], row["spilled_bytes"]) == ("2", "16", "0")
    assert float(row["kernels_mb"]) < float(row["eager_mb"]) / 2


def timings(path, *times, **extra):
    base = (
        dict.fromkeys(results.KEY, "x") | {"phase": "step", "eager_device_us": 40.0, "bytes": 1e6, "gpu": "A"} | extra
    )
    rows = [base | {"case": f"case{index}", "auto_device_us": time} for index, time in enumerate(times)]
    results.write(path, results.TIMED_COLUMNS, rows)
    return path


def test_the_summary_is_a_geometric_mean_over_the_better_peer(tmp_path):
    rows = results.read(
        timings(tmp_path / "a.csv", 20.0, 5.0, compile_device_us=20.0, auto_wall_us=1.0, eager_wall_us=3.0)
    )
    assert [line.split()[-3:] for line in report.summary(rows).splitlines() if line.startswith("all operators")] == [
        ["2", "2.00", "3.00"]
    ]


def test_compare_marks_regressions_beyond_the_noise(tmp_path, capsys):
    cli.main(
        [
            "compare",
            str(timings(tmp_path / "a.csv", 10.0, 10.0, 10.0)),
            str(timings(tmp_path / "b.csv", 10.3, 12.0, gpu="B")),
        ]
    )
    out = capsys.readouterr().out
    assert [line.split()[1] for line in out.splitlines() if "REGRESSION" in line] == ["case1"]
    assert "Only before: x case2" in out and "different cards" in out


def test_plot_draws_both_charts(tmp_path):
    pytest.importorskip("matplotlib")
    assert (
        cli.main(
            ["plot", str(timings(tmp_path / "a.csv", 10.0, 50.0, gpu="$\\bad{$")), "--out", str(tmp_path / "charts")]
        )
        == 0
    )
    assert all(
        (tmp_path / "charts" / name).read_bytes().startswith(b"\x89PNG") for name in ("speed-up.png", "bandwidth.png")
    )


def test_a_file_that_a_spreadsheet_saved_reads_like_a_clean_one(tmp_path):
    path = timings(tmp_path / "a.csv", 10.0)
    clean, (header, rest) = results.read(path), path.read_text().split("\n", 1)
    path.write_text(f"{header.upper()}\n\n{rest},,,\n", encoding="utf-8-sig", newline="\r\n")
    assert results.read(path) == clean


def test_text_that_looks_like_a_formula_stays_text(tmp_path):
    assert ",'=1+1," in timings(tmp_path / "a.csv", 10.0, gpu="=1+1").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(",", ";").encode(), "comma-separated header"),
        (lambda text: text.replace("10.5", '"10,5"').encode(), "line 2: auto_device_us must be a number"),
        (lambda text: text.encode("utf-16"), "cannot be read as CSV in UTF-8"),
        (lambda text: text[:-9].encode(), "line 2 has"),
        (
            lambda text: (text + "Total" + "," * (len(results.TIMED_COLUMNS) - 1)).encode(),
            "line 3 is not the row of a case",
        ),
        (lambda text: text.splitlines()[0].encode(), "holds no timings"),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_message_that_names_the_cause(change, message, tmp_path, capsys):
    path = timings(tmp_path / "a.csv", 10.5)
    path.write_bytes(change(path.read_text()))
    with pytest.raises(SystemExit):
        cli.main(["compare", str(path), str(path)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op divide", "need --shape"),
        ("--shape 2x2", "need --op or --model"),
        ("--op divide --shape 2x0", "positive sizes"),
        ("--op conv2d --shape 1x2x3x3 --set size=3", "--set takes filter, stride"),
        ("--op channel_shuffle --shape 1x5x3x3", "channel_shuffle cannot run on 1x5x3x3"),
        ("--model small_models:nothing --shape 1x2", "must be a function"),
        ("--match nothing", "no case is left"),
    ],
)
def test_a_bad_argument_is_named_and_no_file_is_written(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(tmp_path / "out.csv", arguments)
    assert message in capsys.readouterr().err and not (tmp_path / "out.csv").exists()


@pytest.mark.gpu
def test_the_real_clock_times_a_case_and_a_launch():
    case = Case(Workload("divide", (256, 256), {}), "float32", "nchw", "backward", "function")
    row = measure.measure(case, GpuClock(), with_compile=False)
    assert all(row[f"kernels_{name}"] > 0 for name in ("device_us", "wall_us", "peak_mb"))
    assert GpuClock().launch_us([torch.ones(9, device=DEVICE).neg]) > 0


@pytest.mark.compiler
def test_a_whole_model_is_counted_without_a_gpu():
    case = Case(Workload("model", (2, 2, 3, 3), {"name": "small_models:tiny"}), "bfloat16", "nchw", "step", "module")
    row = static.inspect(case)
    assert row["registers"] > 0 and row["auto_launches"] == row["eager_launches"] > 0
