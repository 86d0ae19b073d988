"""Cases that reach particular kernels, each with the name of its entry in the catalogue."""

import dataclasses

from tilegrad.harness import CATALOGUE, Array, Case, check_case
from tilegrad.harness.entries.convolution import depthwise_case
from tilegrad.harness.entries.normalization import norm_case

NHWC, NLC = (0, 2, 3, 1), (0, 2, 1)


def convolution(shape, size, dtype="float16", order=None, as_large=False, x=None, **options):
    """`x` has further fields of the input."""
    case = depthwise_case(shape, size, dtype, order, **options)
    inputs = dataclasses.replace(case.inputs[0], **x or {}), *case.inputs[1:]
    return f"conv{len(size)}d", dataclasses.replace(case, inputs=inputs, as_large=as_large)


def grouped(dtype, order=None, far=False):
    operands = Array((2, 40, 9, 7), dtype, order=order, far=far), Array((2, 72, 9, 7), dtype, order=order, seed=1)
    return "conv2d_grad_filter", Case(operands, {"filter_shape": (72, 10, 2, 2), "groups": 4, "padding": "same"})


def division(x, y, dtype="float32", far=False):
    return "divide", Case((Array(x, dtype, far=far), Array(y, dtype, seed=1)), {"axis": -1, "rounding_mode": None})


def norm(shape, dtype="bfloat16", order=None, side=0, x=None, residual=False, **options):
    """With a depthwise convolution, if its filter has a `side`. `x` has further fields of the input."""
    case = norm_case(shape, dtype, order, side, **options)
    first = dataclasses.replace(case.inputs[0], **x or {})
    inputs = first, *case.inputs[1:5], *([Array(shape, dtype, order, seed=7)] if residual else case.inputs[5:])
    return "batch_norm_act_conv2d" if side else "batch_norm_act", dataclasses.replace(case, inputs=inputs)


def shuffle(dtype="float16", **layout):
    return "channel_shuffle", Case((Array((3, 6, 11, 13), dtype, **layout),), {"groups": 2})


def check(name, case, device=None):
    """The value and, where it has other kernels, the gradient. Returns the kernels that ran."""
    is_one_pass = name == "conv2d_grad_filter" or case.options.get("rounding_mode") or case.inputs[0].dtype == "int8"
    outcomes = [check_case(CATALOGUE[name], case, order, device) for order in range(1 if is_one_pass else 2)]
    assert all(outcome.launches for outcome in outcomes)
    return [kernel for outcome in outcomes for kernel in outcome.launches]


FAR = {
    "assemble_kernel": shuffle("int8", far=True),
    "division_kernel": division((4, 3), (3,), "float16", far=True),
    "sliding_filter_kernel": convolution((3, 2, 4, 5), (3, 3), x={"far": True}),
    "banded_filter_kernel": convolution((4, 3, 2, 5), (9, 9), x={"far": True}),
    "direct_kernel": convolution((3, 3, 4, 2), (2, 2), x={"far": True}, dilation=2),
    "sequence_filter_kernel": convolution((3, 4, 9), (4,), x={"far": True}),
    "moments_kernel": norm((2, 3, 5), x={"far": True}),
    "gemm_filter_kernel": grouped("float16", far=True),
}
