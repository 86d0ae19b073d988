"""The benchmark's logic, with an injected clock. Nothing here measures speed."""

import contextlib
import csv
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from fake_clock import FakeClock, timings
from support import DEVICE, python
from triton.runtime.errors import OutOfResources

from tilegrad.bench import cli, measure, operators, results, static, suite, text, timing
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import BenchCase, Workload
from tilegrad.bench.values import WrongResult
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels.launch import Launch, Plan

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
    "conv1d": "2x3x9 --set filter=3",
    "conv_transpose2d": "1x2x3x3 --set filter=3 bias=1",
    "conv2d": "1x2x3x3 --set filter=2x3 bias=1",
    "batch_norm_act": "3x2x4x4 --set activation=relu residual=1",
    "batch_norm_act_conv2d": "2x2x4x4 --set stride=2",
}


def run(path, arguments, clock=None):
    return cli.main(f"run {arguments} --csv {path} --jobs 1 --no-compile".split(), clock or FakeClock())


@pytest.mark.parametrize("name", operators.OPERATIONS)
def test_each_operator_is_checked_and_timed_in_every_phase(name, tmp_path, launches, capsys):
    assert run(tmp_path / "out.csv", f"--op {name} --shape {SMALL[name]} --dtype fp32 --layout channels_last") == 0
    rows = results.read(tmp_path / "out.csv")
    assert launches and all(text.speed_up(row) == 3 and row["torch"] == torch.__version__ for row in rows)
    assert all(row["auto_spread"] == 0.1 and row["auto_gb_s"] == pytest.approx(row["bytes"] / 1e4) for row in rows)
    out = capsys.readouterr().out
    assert "The five worst cases" in out and "3.00x / 2.00x" in out


def test_torch_compile_is_a_column_wherever_it_can_differentiate(monkeypatch):
    monkeypatch.setattr(
        torch, "compile", lambda function, compile=torch.compile, **_: compile(function, backend="aot_eager")
    )
    case = BenchCase(Workload("divide", (4, 4), {}), "float32", "nchw", "backward", "function")
    assert {"compile_device_us", "auto_compile_device_us"} < measure.measure(case, FakeClock()).keys()
    assert "compile_tuned_device_us" in measure.measure(model_case("tiny"), FakeClock())
    assert "compile_device_us" not in measure.measure(case._replace(phase="second"), FakeClock())


@pytest.mark.parametrize("phase", ["step", "penalty"])
def test_a_whole_model_is_checked_and_timed(phase, launches):
    case = BenchCase(
        Workload("model", (2, 2, 3, 3), {"name": "small_models:tiny"}), "bfloat16", "nchw", phase, "module"
    )
    assert text.speed_up(measure.measure(case, FakeClock(), with_compile=False)) == 3 and launches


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


@pytest.mark.compiler
def test_counts_are_drawn_as_a_chart():
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"count --op divide --shape 64x64 --jobs 1 --csv {folder}/a.csv --chart {folder}/a.svg"
        assert cli.main(arguments.split()) == 0
        assert "counted and not timed: divide 64x64" in Path(folder, "a.svg").read_text()


def test_the_summary_is_a_geometric_mean_over_the_better_peer(tmp_path):
    rows = results.read(
        timings(tmp_path / "a.csv", 20.0, 5.0, compile_device_us=20.0, auto_wall_us=1.0, eager_wall_us=3.0)
    )
    assert [line.split()[-3:] for line in text.summary(rows).splitlines() if line.startswith("all operators")] == [
        ["2", "2.00", "3.00"]
    ]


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


def test_a_model_that_does_not_fit_its_input_gets_one_line(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path / "out.csv", "--model small_models:tiny --shape 1x3x4x4")
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot run on 1x3x4x4" in line and "to have 2 channels" in line


def test_listing_prints_the_cases_and_runs_nothing(capsys):
    clock = FakeClock()
    assert cli.main(["run", "--list", "--match", "^conv2d.*step"], clock) == 0
    lines = capsys.readouterr().out.splitlines()
    assert clock.timed == 0 and all(line.startswith("conv2d") for line in lines)
    assert sum("autocast=1" in line for line in lines) == len(lines) / 2


def test_an_autocast_case_has_float32_parameters_and_half_precision_results(launches):
    workload = Workload("conv2d", (1, 2, 3, 3), {"bias": 1, "autocast": 1})
    for interface in ("function", "module"):
        subject = subject_of(BenchCase(workload, "bfloat16", "channels_last", "step", interface), DEVICE)
        subject.check(["kernels"])
        dtypes = [grad.dtype for grad in subject.call("eager", subject.new_data())()]
        assert dtypes == [torch.bfloat16, torch.float32, torch.float32] and launches


def model_case(name, layout="nchw"):
    return BenchCase(
        Workload("model", (4, 2, 3, 3), {"name": f"small_models:{name}"}), "bfloat16", layout, "step", "module"
    )


def test_a_model_that_draws_random_numbers_passes_its_check(launches):
    subject_of(model_case("with_dropout"), DEVICE).check(["kernels"])
    assert launches


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["the timed step", "the whole model"])
def test_zero_gradients_fail_the_check_of_a_model_with_dropout(dtype, monkeypatch):
    run_plan = Plan.run

    def without_filter_gradients(plan, operands):
        is_broken = any("filter_grad" in it.key for it in plan.choices) and operands[0].dtype == dtype
        return tuple(it.zero_() if is_broken and it is not None else it for it in run_plan(plan, operands))

    monkeypatch.setattr(Plan, "run", without_filter_gradients)
    with pytest.raises(WrongResult, match="of the largest value"):
        subject_of(model_case("with_dropout"), DEVICE).check(["kernels"])


def test_a_model_whose_gradients_are_all_zero_is_not_taken_for_checked():
    with pytest.raises(WrongResult, match="can prove nothing"):
        subject_of(model_case("without_gradients"), DEVICE).check(["kernels"])


def test_an_error_of_tritons_own_becomes_a_row_and_the_run_goes_on(tmp_path, monkeypatch):
    run_launch = Launch.run

    def too_large_for_half(launch, values):
        if values[0].dtype == torch.float16:
            raise OutOfResources(300_000, 232_448, "shared memory")
        run_launch(launch, values)

    monkeypatch.setattr(Launch, "run", too_large_for_half)
    assert run(tmp_path / "out.csv", "--op channel_shuffle --shape 1x2x3 --dtype fp16 fp32 --match forward") == 1
    failed, timed = results.read(tmp_path / "out.csv")
    assert "OutOfResources: out of resource: shared memory" in failed["error"] and timed["auto_device_us"]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_an_earlier_result_file_stays_until_something_has_been_timed(fault, tmp_path, monkeypatch):
    path = timings(tmp_path / "out.csv", 10.0)
    before = path.read_bytes()
    monkeypatch.setattr(measure, "measure", mock.Mock(side_effect=fault))
    with contextlib.suppress(KeyboardInterrupt):
        run(path, "--op channel_shuffle --shape 1x2x3")
    assert measure.measure.called and path.read_bytes() == before


@pytest.mark.compiler
@pytest.mark.parametrize("layout", suite.LAYOUTS)
def test_a_whole_model_is_counted_without_a_gpu_in_its_layout_under_autocast(layout):
    decisions = []
    with observe(decisions.append):
        row = static.inspect(model_case("with_dropout", layout))
    assert row["registers"] > 0 and row["auto_launches"] == row["eager_launches"] > 0
    maps = [
        decision.operands[0] for decision in decisions if decision.plan and "forward" in decision.plan.choices[0].key
    ]
    assert maps and all((it.dtype, it.stride(1) == 1) == (torch.bfloat16, layout == "channels_last") for it in maps)


def test_a_cpu_is_timed_without_kernels(tmp_path, launches, monkeypatch):
    monkeypatch.setattr(timing.timeit.Timer, "autorange", lambda timer: (1, 0))
    arguments = f"run --device cpu --op divide --shape 4x4 --match second --no-compile --jobs 1 --csv {tmp_path}/a.csv"
    assert cli.main(arguments.split()) == 0
    [row] = results.read(tmp_path / "a.csv")
    assert row["auto_device_us"] > 0 and row["gpu"].startswith("none") and "kernels_device_us" not in row
    assert not launches
