"""The reference check can fail, says why, and works as a command."""

import contextlib
import dataclasses
import io
import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE, python

from tilegrad.harness import (
    CATALOGUE,
    Array,
    Case,
    Entry,
    Exact,
    Fault,
    Mismatch,
    Ulps,
    Unsupported,
    check,
    check_case,
    cli,
    elementwise,
    runner,
)
from tilegrad.layers import functional as TF


@triton.jit
def double_kernel(x, out, count, FAULT: tl.constexpr):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    value = tl.load(x + index, index < count) * (2.0000002 if FAULT == "last bit" else 2.0)
    tl.store(out + index, value, index < count + (FAULT == "past the end") - (FAULT == "tail") * (count > 64))
    if FAULT == "before the start":
        tl.store(out - 1, 0.0)
    if FAULT == "input":
        tl.store(x, 0.0)
    if FAULT == "prints":
        tl.device_print("value", value)


def doubling(fault):
    def double(x):
        out = torch.empty_like(x)
        if x.numel():
            double_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), fault)
        return out

    return Entry(
        "double", double, lambda x: 2 * x, elementwise(values=["normal"], contiguous=True), Ulps(0), dtypes=["float32"]
    )


def test_a_right_kernel_passes_and_its_launches_are_counted():
    [report] = check(doubling("none"), examples=10)
    assert report.cases >= 8 and set(report.launches) == {"double_kernel"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("tail", "1 of \\d+ elements differ(.|\n)*never written"),
        ("past the end", "4 bytes were written past the end"),
        ("before the start", "4 bytes were written before the start"),
        ("input", "an input of shape .* was changed"),
        ("last bit", "got .* want .* within"),
    ],
)
def test_each_kind_of_fault_is_named_and_reproduces(fault, message):
    entry = doubling(fault)
    with pytest.raises(Mismatch, match=message) as failure:
        check(entry)
    code = re.sub("(?m)^    ", "", str(failure.value).split("To reproduce:\n")[1])
    with pytest.raises(Mismatch, match=message):
        exec(code, {"entry": entry})


def test_a_failure_shrinks_to_a_small_case():
    with pytest.raises(Mismatch, match=r"Case\(inputs=\(Array\(shape=\((|2,|2, 2)\)\),\)\)"):
        check(doubling("past the end"))


def test_a_function_that_launches_no_kernel_proves_nothing():
    with pytest.raises(Mismatch, match="no Triton kernel was launched"):
        check(Entry("negate", torch.neg, np.negative, elementwise(), Exact(), dtypes=["float32"]), examples=3)


def flawed(flaw, **fields):
    return dataclasses.replace(
        CATALOGUE["channel_shuffle"], function=lambda *a, **k: flaw(TF.channel_shuffle(*a, **k)), **fields
    )


@pytest.mark.parametrize(
    ("flaw", "dtype", "message"),
    [
        (lambda out: None, "float32", "result 0 is None, not a tensor"),
        (torch.Tensor.half, "float32", "float16, which is narrower than float32"),
        (torch.Tensor.half, "bfloat16", "float16, which is narrower than bfloat16"),
        (torch.Tensor.int, "int64", "int32, which is narrower than int64"),
        (torch.Tensor.detach, "float32", "detached from autograd's graph: result 0"),
        (torch.Tensor.contiguous, "float32", "must be channels_last like its input"),
    ],
)
def test_a_result_with_the_right_values_in_the_wrong_form_fails(flaw, dtype, message):
    with pytest.raises(Mismatch, match=message), mock.patch.object(runner, "MAX_SHRINK_RUNS", 0):
        check(flawed(flaw), examples=1, dtypes=[dtype])


def test_a_gradient_that_cannot_be_differentiated_again_fails():
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad.detach())

    with pytest.raises(Mismatch, match="detached from autograd's graph: gradient 0"):
        check_case(flawed(Identity.apply), Case((Array((2, 4, 3)),), {"groups": 2}), order=2)


def test_a_narrow_result_that_is_declared_passes():
    assert check(flawed(torch.Tensor.int, result_dtype="int32"), examples=2, dtypes=["int64"])[0].launches


@pytest.mark.compiler
def test_a_kernel_of_the_users_is_checked_as_compiled_code():
    assert check(doubling("none"), examples=5, emulate="sm_80")[0].launches["double_kernel"] >= 5
    entry = doubling("past the end")
    with pytest.raises(Mismatch, match="double_kernel: out-of-bounds access") as failure:
        check(entry, emulate="sm_90")
    with pytest.raises(Fault, match="out-of-bounds"):
        exec(re.sub("(?m)^    ", "", str(failure.value).split("To reproduce:\n")[1]), {"entry": entry})


@pytest.mark.compiler
def test_an_instruction_that_the_emulator_lacks_is_named_and_never_a_pass():
    with pytest.raises(Unsupported, match=r"nothing was proved.* is not emulated"):
        check(doubling("prints"), emulate=90)
    with mock.patch.dict(CATALOGUE, double=doubling("prints")), contextlib.redirect_stdout(io.StringIO()) as out:
        assert cli.main(["double", "--emulate", "sm_90", "--jobs", "1"]) == 1
    assert "NOT CHECKED double, order 0, float32: nothing was proved" in out.getvalue()


def test_the_command_emulates_even_if_the_interpreter_was_asked_for():
    arguments = "divide", "--dtype", "int32", "--examples", "1", "--emulate", "SM_80"
    out = python("-m", "tilegrad.harness.cli", *arguments, TRITON_INTERPRET="1").stdout
    assert "gpu none (emulated sm_80)" in out and "1 of 1 rows passed" in out


def test_a_full_run_fails_if_some_kernel_was_never_launched(capsys):
    with mock.patch.dict(CATALOGUE, double=doubling("none"), clear=True):
        assert cli.main(["--jobs", "1"]) == 1
    assert re.search("1 of 1 rows passed.*\nNever launched: .*banded_kernel", capsys.readouterr().out)


def test_a_wrong_shape_is_a_mismatch():
    entry = Entry("flat", lambda x: TF.divide(x, 1).flatten(), lambda x: x, elementwise(), Exact())
    with pytest.raises(Mismatch, match=r"has shape \(6,\)"):
        check_case(entry, Case((Array((2, 3)),)))


def test_arrays_have_the_layout_that_they_describe():
    x = Array((2, 3, 4), order=(0, 2, 1), gap=2, step=2, offset=1, expanded=(0,)).build(DEVICE)
    assert x.stride() == (0, 2, 6) and x.data_ptr() % 16 == 4
    assert x.isfinite().all() and x.as_strided((1,), (1,), x.storage_offset() + 1).isnan()


def test_the_command_arranges_the_interpreter_and_reports_each_row(tmp_path):
    arguments = "divide", "SLICE_grad", "--dtype", "bf16", "int32", "--examples", "2", "--device", "cpu"
    out = python("-m", "tilegrad.harness.cli", *arguments, "--json", tmp_path / "report.json").stdout
    assert "Triton's interpreter" in out and f"torch {torch.__version__}" in out and "7 of 7 rows passed" in out
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["passed"] and all(row["launches"] and row["worst"] <= 1 for row in report["results"])


def test_the_command_fails_when_a_kernel_does(monkeypatch, capsys):
    monkeypatch.setitem(CATALOGUE, "double", doubling("tail"))
    assert cli.main(["double", "--examples", "40", "--jobs", "1"]) == 1
    assert "check_case(CATALOGUE['double'], case, order=0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shuffle"], "no operator is named shuffle"),
        (["--examples", "0"], "at least 1"),
        (["--dtype", "fp8"], "must be one of fp16"),
        (["conv2d", "--dtype", "int8"], "none of conv2d is checked in int8"),
        (["--device", "cuda:99"], "--device must be one of"),
        (["--emulate", "sm_75"], "the emulated chips are sm_80"),
        (["--json", "no/such/folder.json"], "in a folder that exists"),
    ],
)
def test_the_command_names_a_bad_argument(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err
