"""The search, the store and the look-up, with an injected clock."""

import dataclasses
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fake_clock import FakeClock
from support import DEVICE, rand

from tilegrad.bench import cli, tune
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import BenchCase, Workload
from tilegrad.harness import CATALOGUE, check_case
from tilegrad.harness.entries.convolution import depthwise_case
from tilegrad.layers import backend
from tilegrad.layers import functional as TF
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels import files, tuning
from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.launch import Plan, clear_caches

GPU = tuning.device_name(torch.device(DEVICE))
SHUFFLE = BenchCase(Workload("channel_shuffle", (2, 4, 4, 4), {}), "float32", "nchw", "forward", "function")
KEY = "channel_shuffle/pieces1/vector4/float32/2^7"
ENTRY = {"tile": {"block": 2048}, "num_warps": 8, "num_stages": 3, "kernel_us": 2.5, "torch_us": 4.0}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGRAD_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path / "shipped")
    return tuning.user_table(GPU)


def text_of(entries, version=1):
    return json.dumps({"version": version, "gpu": GPU, "entries": entries}, indent=1)


def decision(route="triton", batch=2):
    clear_caches()
    decisions = []
    with backend(route), observe(decisions.append):
        TF.channel_shuffle(rand(batch, 4, 4, 4), 2)
    return decisions[0]


def prefers(block, warps=4):
    return lambda config: 5.0 if (config.kwargs["block"], config.num_warps) == (block, warps) else 10.0


def test_the_fastest_configuration_is_stored_and_then_used_for_its_bucket_only():
    [search] = tune.tune([SHUFFLE], FakeClock(prefers(512, 8)))
    assert (search.key, search.default_us, search.best.kernel_us, search.best.torch_us) == (KEY, 10, 5, 30)
    assert [decision(batch=batch).plan.choices[0].config for batch in (2, 3, 4)] == [Config({"block": 512}, 8)] * 2 + [
        Config({"block": 1024})
    ]


def test_a_gain_within_the_noise_keeps_the_rule():
    [search] = tune.tune([SHUFFLE], FakeClock(lambda config: 10 - 0.1 * (config.kwargs["block"] == 512)))
    assert search.best.config == Config({"block": 1024})


def test_auto_takes_pytorch_where_tuning_found_it_faster(as_if_on_gpu):
    assert decision("auto").plan
    tune.tune([SHUFFLE], FakeClock(torch_us=9.0))
    assert decision("auto").plan is None and decision("triton").plan


def test_tuning_turns_on_a_kernel_that_the_rules_leave_to_pytorch(as_if_on_gpu, launches):
    x, weight = rand(1, 2, 4, 4), rand(2, 1, 1, 2)
    TF.conv2d(x, weight, padding=(0, 1), groups=2)
    assert not launches
    tune.tune([SHUFFLE._replace(workload=Workload("conv2d", x.shape, {"filter": (1, 2)}))], FakeClock())
    launches.clear()
    TF.conv2d(x, weight, padding=(0, 1), groups=2)
    assert launches == ["sliding_kernel"]


def test_a_run_is_tuned_stage_by_stage_and_then_left_to_pytorch_if_that_was_faster(as_if_on_gpu, launches):
    case = BenchCase(Workload("batch_norm_act_conv2d", (2, 2, 4, 4), {}), "float32", "nchw", "step", "function")

    def auto_runs_kernels():
        launches.clear()
        subject = subject_of(case, DEVICE)
        subject.call("auto", subject.new_data())()
        return bool(launches)

    assert auto_runs_kernels()
    searches = tune.tune([case], FakeClock(lambda config: 10.0, torch_us=1.0))
    stages = {"norm_forward", "norm_backward", "norm_conv2d_forward", "norm_conv2d_backward"}
    assert {it.key.split("/")[0] for it in searches} == stages and not any(it.discarded for it in searches)
    assert not auto_runs_kernels()


def test_configurations_that_are_wrong_or_do_not_fit_are_discarded(monkeypatch):
    run = Plan.run

    def faulty(plan, operands):
        block = plan.choices[0].config.kwargs["block"]
        if block == 2048:
            raise RuntimeError("out of resource: shared memory")
        return tuple(result.flip(0) if block == 512 else result for result in run(plan, operands))

    monkeypatch.setattr(Plan, "run", faulty)
    [search] = tune.tune([SHUFFLE], FakeClock(prefers(512)))
    assert search.best.config.kwargs == {"block": 1024}
    assert (
        "wrong by" in search.discarded["block=512 warps=4 stages=3"]
        and "out of resource" in search.discarded["block=2048 warps=4 stages=3"]
    )


def test_an_interrupted_search_keeps_what_it_had_stored(table):
    def until_something_is_stored(config):
        if table.exists():
            raise KeyboardInterrupt
        return 10.0

    clock = FakeClock(until_something_is_stored)
    with pytest.raises(KeyboardInterrupt):
        tune.tune([SHUFFLE, SHUFFLE._replace(dtype="float16")], clock)
    assert list(tuning.read_table(table)) == [KEY]


def test_a_write_that_fails_leaves_the_table_whole(table, monkeypatch):
    table.write_text(text_of({KEY: ENTRY}))
    monkeypatch.setattr(files.os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tuning.save(GPU, "other", tuning.Tuned(Config({}), 1, 2))
    assert table.read_text() == text_of({KEY: ENTRY})


def test_a_table_that_is_a_link_stays_one(table):
    tuning.save("shared", "old", tuning.Tuned(Config({}), 1, 2))
    table.symlink_to(table.with_name("shared.json"))
    tuning.save(GPU, "new", tuning.Tuned(Config({}), 1, 2))
    assert table.is_symlink() and set(tuning.read_table(table.with_name("shared.json"))) == {"old", "new"}


# What the first release stored for these layers, on a card of any size. The counts of programs are an H100's.
FIRST_RELEASE = {
    "conv2d_forward/1to1/k3x3s2x2d1x1/nhwc/w8c16/float32/2^11": ({"lanes": 16, "channels": 16, "unroll": 2}, 4, 1),
    "conv2d_input_grad/1to1/k3x3s2x2d1x1/nhwc/w8c16/float32/2^11": ({"lanes": 32, "channels": 16, "unroll": 3}, 4, 1),
    "conv2d_filter_grad/1to1/k3x3s2x2d1x1/nhwc/w8c16/float32/2^11": (
        {"lanes": 8, "channels": 16, "programs": 8448},
        1,
        1,
    ),
}


def test_tiles_that_the_first_release_stored_are_launched_on_a_card_of_another_size(table, kernels):
    entries = {
        key: ENTRY | {"tile": {"kernel": "sliding", **tile}, "num_warps": warps, "num_stages": stages}
        for key, (tile, warps, stages) in FIRST_RELEASE.items()
    }
    table.write_text(text_of(entries))
    case, decisions = depthwise_case((2, 16, 8, 8), (3, 3), "float32", (0, 2, 3, 1), stride=2), []
    with observe(decisions.append):
        check_case(CATALOGUE["conv2d"], dataclasses.replace(case, as_large=True), order=1)
    assert {it.plan.choices[0].key: it.plan.choices[0].config.kwargs for it in decisions} == {
        key: it["tile"] for key, it in entries.items()
    }


def test_concurrent_writers_lose_nothing(table):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: tuning.save(GPU, f"key{index}", tuning.Tuned(Config({}), 1, 2)), range(24)))
    assert len(tuning.read_table(table)) == 24


def test_the_users_table_wins_over_the_shipped_one_and_that_over_the_rules(table):
    tuning.SHIPPED.mkdir()
    (tuning.SHIPPED / table.name).write_text(text_of({KEY: ENTRY}))
    assert decision().plan.choices[0].config == Config({"block": 2048}, 8)
    table.write_text(text_of({KEY: ENTRY | {"tile": {"block": 512}}}))
    assert decision().plan.choices[0].config == Config({"block": 512}, 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_of_format_1_opens_however_it_was_saved(encoding, table):
    table.write_text(text_of({KEY: ENTRY}), encoding=encoding, newline="\r\n")
    plan = decision().plan
    assert (plan.choices[0].config, plan.saved_us) == (Config({"block": 2048}, 8), 1.5)


def test_a_stored_configuration_that_is_no_candidate_is_never_launched(table):
    table.write_text(text_of({KEY: ENTRY | {"tile": {"block": [1000]}}}))
    assert decision().plan.choices[0].config == Config({"block": 1024})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (text_of({KEY: ENTRY})[:-9], "is damaged"),
        ("", "is damaged"),
        ("[]", "is damaged"),
        (text_of({KEY: ENTRY | {"kernel_us": -1}}), "is damaged"),
        (text_of({KEY: ENTRY | {"kernel_us": 10**400}}), "is damaged"),
        (text_of({KEY: ENTRY}, version=2), "has format 2"),
    ],
)
def test_a_damaged_or_newer_table_gives_one_warning_and_the_rules_and_is_kept(text, message, table, capsys):
    table.write_text(text)
    with warnings.catch_warnings(record=True) as caught, backend("triton"):
        warnings.simplefilter("always")
        assert decision().plan.choices[0].config == Config({"block": 1024})
        TF.channel_shuffle(rand(5, 4, 4, 4), 2)
    assert [message in str(warning.message) for warning in caught if "tilegrad" in str(warning.message)] == [True]
    clock = FakeClock()
    with pytest.raises(SystemExit):
        cli.main(["tune", "--op", "channel_shuffle", "--shape", "2x4x4x4", "--jobs", "1"], clock)
    assert message in capsys.readouterr().err and clock.timed == 0 and table.read_text() == text


def test_the_command_tunes_the_layers_of_a_users_model(table, capsys):
    arguments = "tune --model small_models:tiny --shape 1x2x3x3 --dtype fp32 --layout nchw --jobs 1"
    assert cli.main(arguments.split(), FakeClock()) == 0
    assert {key.split("/")[0] for key in tuning.read_table(table)} == {
        "conv2d_forward",
        "conv2d_filter_grad",
        "channel_shuffle",
    }
    assert "default us" in capsys.readouterr().out
