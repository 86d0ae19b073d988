"""The report's order, budget and files, with an injected clock."""

import json
import os
import time
from types import SimpleNamespace

import pytest
import torch
from fake_clock import FakeClock

from tilegrad.bench import cli, measure, report, results, suite
from tilegrad.harness import CATALOGUE, workers
from tilegrad.harness.workers import Workers
from tilegrad.triton_kernels import tuning

ARGUMENTS = "report --op channel_shuffle --shape 2x4x3x3 --dtype fp32 --match step --jobs 1 --out"


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(report, "CATALOGUE", {"channel_shuffle": CATALOGUE["channel_shuffle"]})
    monkeypatch.setattr(report, "DEFAULT_EXAMPLES", 1)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def run(folder, clock=None, *more):
    return cli.main([*ARGUMENTS.split(), str(folder), *more], clock or FakeClock())


def test_a_report_leaves_files_that_can_be_committed_and_the_users_table_alone(tmp_path, launches):
    own_tables, folder = os.environ["TILEGRAD_TUNING_DIR"], tmp_path / "new" / "report"
    assert run(folder) == 0
    table = tuning.user_table(tuning.device_name(torch.device(FakeClock.device)))
    names = {"README.md", "results.csv", "progress.json", "speed-up.png", "bandwidth.png", table.name}
    assert {path.name for path in folder.iterdir()} == names and launches
    assert len(results.read(folder / "results.csv")) == 4 and tuning.read_table(folder / table.name)
    assert os.environ["TILEGRAD_TUNING_DIR"] == own_tables and not table.exists()
    page = (folder / "README.md").read_text()
    assert "14 ran and 14 passed" in page and "Of 4 cases, 4 were timed" in page and str(tmp_path) not in page


def test_an_interrupted_report_is_whole_and_goes_on_where_it_stopped(tmp_path, monkeypatch):
    timed, measure_case = [], measure.measure

    def interrupted_once(case, *rest):
        timed.append(case)
        if len(timed) == 3:
            raise KeyboardInterrupt
        return measure_case(case, *rest)

    monkeypatch.setattr(measure, "measure", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    assert "Of 4 cases, 2 were timed" in (tmp_path / "README.md").read_text()
    monkeypatch.setattr(report, "check_row", lambda *_, **__: pytest.fail("a row was checked again"))
    assert run(tmp_path) == 0
    assert (len(timed), len({case.label() for case in timed}), len(results.read(tmp_path / "results.csv"))) == (5, 4, 4)


def test_no_job_starts_after_the_budget_and_the_check_has_only_its_share(tmp_path, monkeypatch):
    now = [0.0]

    def taking(seconds, work):
        def slow(*arguments, **options):
            now[0] += seconds
            return work(*arguments, **options)

        return slow

    for module in (report, workers):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(report, "check_row", taking(5, report.check_row))
    monkeypatch.setattr(measure, "measure", taking(25, measure.measure))
    assert run(tmp_path, None, "--minutes", "1") == 0
    page = (tmp_path / "README.md").read_text()
    assert "3 ran and 3 passed" in page and "Of 4 cases, 2 were timed" in page


def test_a_job_that_is_running_at_the_deadline_is_ended():
    with Workers(1) as one:
        assert list(one.finished(abs, [-1])) == [(0, 1)]
        assert list(one.finished(time.sleep, [10**6], time.monotonic() + 0.1)) == []
        assert list(one.finished(abs, [-2])) == [(0, 2)]


def test_a_failure_is_in_the_summary_as_text_and_in_the_exit_status(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "measure", lambda *_: int("<b>|"))
    assert run(tmp_path) == 1
    assert r"'\<b\>\|'" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("README.md", "mine", "would be overwritten"),
        ("progress.json", "{", "is damaged"),
        (
            "progress.json",
            json.dumps({"version": 1, "environment": {"gpu": "X"}, "checks": {}, "searches": {}}),
            "gpu X",
        ),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(name, content, message, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    with pytest.raises(SystemExit):
        run(tmp_path)
    assert message in capsys.readouterr().err and [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_the_rounds_hold_every_case_and_start_as_people_train():
    cases = suite.full(None, suite.LAYOUTS)
    layers, models, *others = suite.in_rounds(cases)
    assert {case.label() for this in (layers, models, *others) for case in this.cases} == {it.label() for it in cases}
    assert len(layers.cases) == 6 and all("autocast=1 bfloat16 channels_last step" in it.label() for it in layers.cases)
    assert [case.workload.family for case in models.cases] == ["model"] * 3 and not models.with_compile
