"""The commands with their real clock. On the stand-in runtime its times are invented, so none is asserted."""

import re

import pytest
import torch
from support import ROOT, python

from tilegrad.bench import measure, results
from tilegrad.bench.suite import BenchCase, Workload
from tilegrad.bench.timing import GpuClock

pytestmark = pytest.mark.gpu


def bench(arguments, folder, **options):
    return python(
        "-m", "tilegrad.bench.cli", *arguments.split(), cwd=ROOT / "tests", TILEGRAD_TUNING_DIR=str(folder), **options
    )


def test_the_real_clock_times_a_case_and_a_launch():
    case = BenchCase(Workload("divide", (256, 256), {}), "float32", "nchw", "backward", "function")
    row = measure.measure(case, GpuClock(), with_compile=False)
    assert all(row[f"kernels_{name}"] > 0 for name in ("device_us", "wall_us", "peak_mb"))
    assert GpuClock().launch_us([torch.ones(9, device="cuda").neg]) > 0


def test_the_peak_is_not_lowered_by_what_autograds_thread_still_holds():
    x = torch.ones(2**16, device="cuda", requires_grad=True)
    out = x * 2
    peaks = set()
    for _ in range(200):
        torch.autograd.grad(out, x, x, retain_graph=True)
        peaks.add(GpuClock().peak_bytes(lambda: torch.autograd.grad(out, x, x, retain_graph=True)))
    assert peaks == {x.nbytes}


@pytest.mark.parametrize(("model", "error"), [("waiting_in_a_capture", "captur"), ("dying_in_a_capture", "died")])
def test_a_case_that_ruins_its_process_gets_its_error_and_the_next_is_timed(model, error, tmp_path):
    arguments = f"run --model small_models:{model} --shape 2x2x4x4 --no-compile --jobs 1 --csv {tmp_path}/out.csv"
    assert bench(arguments, tmp_path, check=False).returncode == 1
    failed, timed = results.read(tmp_path / "out.csv")
    assert error in failed["error"] and "previous error" not in failed["error"] and timed["auto_device_us"]


def test_tune_stores_a_table_and_run_times_every_competitor(tmp_path):
    case = "--op conv2d --shape 2x16x4x8 --set autocast=1 --layout channels_last --match step.function --jobs 2"
    assert "Stored 3 entries" in bench(f"tune {case}", tmp_path).stdout
    assert (
        "kernels / auto / auto_compile / eager / compile"
        in bench(f"run {case} --csv {tmp_path}/a.csv", tmp_path).stdout
    )


def test_a_report_checks_tunes_and_times_a_model(tmp_path):
    arguments = (
        f"report --model small_models:with_dropout --shape 4x2x4x4 --layout channels_last --out {tmp_path}/report"
    )
    code = "from tilegrad.bench import cli, report; report.CATALOGUE = ['slice']; report.DEFAULT_EXAMPLES = 0; "
    python("-c", code + f"raise SystemExit(cli.main({arguments.split()}))")
    [row] = results.read(tmp_path / "report" / "results.csv")
    assert (
        row["compile_tuned_device_us"] and row["auto_compile_device_us"] and row["gpu"] == torch.cuda.get_device_name()
    )
    assert all(row[f"{name}_wall_us"] for name in ("backend", "backend_eager", "backend_graphs", "compile_graphs"))
    assert re.search("14 ran and 14 passed(.|\n)*this tuning table", (tmp_path / "report" / "README.md").read_text())


def test_the_check_runs_on_the_gpu():
    out = python("-m", "tilegrad.harness.cli", "channel_shuffle", "conv2d", "--dtype", "bf16", "--examples", "1").stdout
    assert f"gpu {torch.cuda.get_device_name()}" in out and "6 of 6 rows passed" in out


def test_host_time_is_set_beside_pytorchs_and_a_bare_functions(tmp_path):
    code = "from tilegrad.bench import cli, host; host.ROUNDS = host.CALLS_IN_A_ROUND = 1; "
    out = python("-c", code + "cli.main('host --op conv2d --shape 2x8x4x4 --layout nchw'.split())").stdout
    assert [len(re.findall(r" \d+\.\d", line)) for line in out.splitlines()[3:]] == [5, 5, 4]


def test_compiled_by_tilegrad_mobilenet_moves_far_fewer_bytes_than_by_inductor_alone(tmp_path):
    """In NCHW, which Inductor turns to channels_last: an operator that kept its format would add transposes."""
    out = bench("traffic --layout nchw", tmp_path, MOCKCUDA_VALUES=None).stdout  # Values would take minutes.
    _, converted, with_backend = map(float, re.findall(r"\(([\d.]+)\)", out))
    assert 0.4 < with_backend <= (0.62 if torch.__version__ >= "2.14" else 0.70) and converted <= 1
