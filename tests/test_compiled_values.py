"""The values that compiled kernels compute, found with no GPU by evaluating their IR."""

import contextlib
from unittest import mock

import pytest
import torch
import triton
import ttir
from test_variants import FAR, NHWC, TUNED, convolution

from tilegrad.harness import CATALOGUE, Array, Case, check_case
from tilegrad.harness.offline import compiling_for
from tilegrad.harness.runner import run_property
from tilegrad.triton_kernels.launch import Launch, clear_caches


def run_time_values(argument):
    if isinstance(argument, tuple):
        return [value for part in argument for value in run_time_values(part)]
    if isinstance(argument, torch.Tensor):
        return [argument.data_ptr()]
    return [argument] if isinstance(argument, int) else []


@contextlib.contextmanager
def evaluating_ir():
    def evaluate(launch, values):
        tensors = launch.tensors_of(values)
        compiled = launch.compile(tensors)
        arguments = zip((*tensors, *launch.scalars), launch.kernel.params, strict=True)
        flat = run_time_values(tuple(argument for argument, parameter in arguments if not parameter.is_constexpr))
        triton.knobs.runtime.launch_enter_hook(mock.Mock(get=lambda: {"name": compiled.name}))
        ttir.run(compiled.asm["ttir"], launch.grid, flat)

    clear_caches()
    with compiling_for(90), mock.patch.object(Launch, "run", evaluate):
        yield


def failures_of(name, dtype):
    with evaluating_ir():
        return [
            run_property(CATALOGUE[name], order, dtype, 3, 0, "cpu").failure for order in CATALOGUE[name].orders(dtype)
        ]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, ("bfloat16", "float32")[index % 2]) for index, name in enumerate(CATALOGUE) if "conv" not in name]
    + [("divide", "float16"), ("divide", "int64")],
)
def test_compiled_kernels_match_the_reference(name, dtype, with_compiler):
    assert set(with_compiler(failures_of, name, dtype)) == {None}


def transposed_division(dtype, mode=None):
    operands = Array((4, 3), dtype, values="whole"), Array((4, 3), dtype, order=(1, 0), values="whole", seed=1)
    return "divide", Case(operands, {"axis": -1, "rounding_mode": mode})


CASES = TUNED | {f"far, {name}": case for name, case in FAR.items() if name != "banded_filter_kernel"}
CASES |= {
    # Two operands whose constant and run-time strides lie the other way round must not share compiled helpers.
    "operands of opposite layouts": transposed_division("float32"),
    "floored": transposed_division("float64", "floor"),
    "maps of opposite layouts": convolution((1, 2, 9, 3), (3, 3), order=NHWC, dilation=(2, 1), stride=2),
    "uneven padding, stride 3": convolution((1, 2, 70, 7), (4, 5), "float64", stride=3, padding=(5, 0, 1, 6)),
    "wide bands": convolution((1, 2, 4, 130), (9, 9), "bfloat16", padding=(4, 4, 11, 0)),
    "bands with NaN": (
        "conv2d",
        Case((Array((1, 1, 9, 20), values="special"), Array((1, 1, 9, 9)), None), {"padding": 2}),
    ),
}


def launches_of(label):
    name, case = CASES[label]
    is_differentiable = (
        name != "conv2d_grad_filter" and not case.options.get("rounding_mode") and case.inputs[0].dtype != "int8"
    )
    with evaluating_ir():
        return [check_case(CATALOGUE[name], case, order, "cpu").launches for order in range(1 + is_differentiable)]


@pytest.mark.parametrize("label", CASES)
def test_each_compiled_kernel_is_right(label, with_compiler):
    assert all(with_compiler(launches_of, label))
