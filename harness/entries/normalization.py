"""Entries for the fused batch norms. Their results are the output and, in training, the new running statistics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from hypothesis import assume
from hypothesis import strategies as st

from tilegrad import reference
from tilegrad.harness.cases import Array, Case
from tilegrad.harness.comparison import to_numpy
from tilegrad.harness.entries.convolution import format_leader
from tilegrad.harness.entry import Entry, Scope, first_input
from tilegrad.harness.strategies import CHANNELS_LAST, arrays, cases_of, rarely, sizes
from tilegrad.harness.tolerances import Sensitivity, Tolerance
from tilegrad.layers import functional as TF
from tilegrad.reference.normalization import ACTIVATIONS
from tilegrad.triton_kernels.layout import Ints

KNEE_MARGIN = 1e-3
ROUNDINGS = 32
NORM_OPTIONS = "training", "momentum", "eps"


def _vectors(draw: st.DrawFn, channels: int, dtype: str, training: bool) -> list[st.SearchStrategy[Any]]:
    """Running mean, running variance, weight and bias."""
    dtype = draw(st.sampled_from([dtype, "float32"])) if "16" in dtype else dtype
    vector = arrays((channels,), dtype).map(lambda array: replace(array, far=False))
    statistics = st.none() if training and draw(rarely(4)) else vector
    return [statistics, statistics, *(st.none() if draw(rarely(5)) else vector for _ in range(2))]


def _options(draw: st.DrawFn, scope: Scope, values: int) -> dict[str, Any]:
    """Two values always become -1 and 1. Their gradient is all rounding, which no change of input reveals."""
    return {
        "training": not 0 < values <= 1 + scope.order and not draw(rarely(3)),
        "momentum": draw(st.sampled_from([0.1, 1.0, 0.0])),
        "eps": draw(st.sampled_from([1e-5, 0.1])),
        "activation": draw(st.sampled_from(list(ACTIVATIONS))),
    }


def _values(scope: Scope, options: dict[str, Any]) -> tuple[str, ...]:
    """Few distinct values keep clear of the knees. In training, one infinity spoils a channel in more ways than one."""
    if scope.order and ACTIVATIONS[options["activation"]].knees:
        return ("whole",)
    return ("normal", "distant") if options["training"] or scope.order else ("normal", "special")


def _clear_of_knees(case: Case, scope: Scope, has_residual: bool) -> Case:
    """Rounding decides on which side of a knee a value falls, and there its gradient jumps."""
    if scope.order and (knees := ACTIVATIONS[case.options["activation"]].knees):
        inputs = [to_numpy(it and replace(it, far=False).build("cpu")) for it in case.inputs]
        settings = {name: case.options[name] for name in NORM_OPTIONS}
        z = reference.batch_norm_act(*_norm_arguments(inputs), **settings, residual=inputs[5] if has_residual else None)
        assume(all((abs(z - knee) > KNEE_MARGIN).all() for knee in knees))
    return case


def _with_a_gradient(case: Case) -> Case:
    """A broadcast cotangent gives a plain norm none. Far from zero, even the reference then returns only rounding."""
    is_plain = case.options["training"] and case.options["activation"] is None
    return replace(case, seed=0) if is_plain and getattr(case.inputs[0], "values", "") == "distant" else case


@st.composite
def norm_cases(draw: st.DrawFn, scope: Scope) -> Case:
    """The interpreter pays for each program, and in NCHW each channel has one."""
    channels, rank = draw(sizes(scope, 257 if scope.large else 33)), draw(st.sampled_from([4, 2, 3, 5]))
    others: list[int] = []
    for _ in range(rank - 1):
        others.append(draw(sizes(scope, max(1, (2**19 if scope.large else 2**13) // channels // math.prod(others)))))
    images, *plane = draw(st.permutations(others))
    shape = (0 if draw(rarely(16)) else images, channels, *plane)
    options = _options(draw, scope, shape[0] * math.prod(plane))
    x = draw(arrays(shape, scope.dtype, _values(scope, options)))
    residual = st.none() | st.just(replace(x, far=False)) | arrays(shape, scope.dtype, _values(scope, options)[:1])
    case = draw(
        cases_of([st.just(x), *_vectors(draw, channels, scope.dtype, options["training"]), residual], **options)
    )
    return _clear_of_knees(replace(_with_a_gradient(case), as_large=draw(st.booleans())), scope, has_residual=True)


@st.composite
def convolution_cases(draw: st.DrawFn, scope: Scope) -> Case:
    """Mostly the filters that fuse."""
    side, stride = draw(st.sampled_from([3, 3, 5, 3, 2])), draw(st.sampled_from([1, 2]))
    top, left = draw(st.integers(0, side - 1)), draw(st.integers(0, side - 1))
    uneven = top, draw(st.integers(0, side - 1 - top)), left, draw(st.integers(0, side - 1 - left))
    padding = draw(st.sampled_from([(side // 2,) * 4, uneven]))
    limits = (17, 65, 33, 65) if scope.large else (3, 3, 7, 17)
    images, channels, rows, columns = (draw(sizes(scope, most)) for most in limits)
    shape = images, channels, max(rows, side - sum(padding[:2])), max(columns, side - sum(padding[2:]))
    options = _options(draw, scope, images * shape[2] * shape[3])
    options |= {"stride": stride, "padding": padding, "groups": channels}
    operands = [
        arrays(shape, scope.dtype, _values(scope, options)),
        *_vectors(draw, channels, scope.dtype, options["training"]),
        arrays((channels, 1, side, side), scope.dtype),
        st.none() | arrays((channels,), scope.dtype),
    ]
    case = _with_a_gradient(draw(cases_of(operands, **options)))
    return _clear_of_knees(replace(case, as_large=draw(st.booleans())), scope, False)


def norm_case(shape: Ints, dtype: str, order: Ints | None = None, side: int = 0, **options: Any) -> Case:
    """In training, with SiLU unless told otherwise; and with a depthwise convolution, if its filter has a `side`."""
    vectors = [Array(shape[1:2], "float64" if dtype == "float64" else "float32", seed=seed) for seed in range(1, 5)]
    options = {"training": True, "momentum": 0.1, "eps": 1e-5, "activation": "silu"} | options
    others = (Array((shape[1], 1, side, side), dtype, seed=5), Array(shape[1:2], dtype, seed=6)) if side else (None,)
    geometry = {"padding": side // 2, "groups": shape[1]} if side else {}
    return Case((Array(shape, dtype, order), *vectors, *others), geometry | options)


def _landmarks(side: int) -> Callable[[Scope], list[Case]]:
    return lambda scope: [replace(norm_case((2, 16, 4, 8), scope.dtype, CHANNELS_LAST, side), as_large=True)]


def _norm_arguments(inputs: Sequence[Any]) -> list[Any]:
    """x and the four vectors. The variance is the magnitude of its input, and both statistics are copies."""
    x, mean, variance, weight, bias = inputs[:5]
    return [x, None, None, weight, bias] if mean is None else [x, mean + 0, abs(variance), weight, bias]


def _entry(
    name: str, names: Sequence[str], cases: Callable[..., Any], side: int, format_of: Callable[..., Sequence[Any]]
) -> Entry:
    """`names` are those of the inputs after the norm's."""

    def function(*inputs: Any, **options: Any) -> tuple[Any, ...]:
        arguments = _norm_arguments(
            [inputs[0], *(it if it is None else it.detach() for it in inputs[1:3]), *inputs[3:]]
        )
        out = getattr(TF, name)(*arguments, **dict(zip(names, inputs[5:], strict=True)), **options)
        return out, *(arguments[1:3] if inputs[1] is not None else ())

    def expected(*inputs: Any, **options: Any) -> tuple[Any, ...]:
        x, mean, variance = (arguments := _norm_arguments(inputs))[:3]
        out = getattr(reference, name)(*arguments, **dict(zip(names, inputs[5:], strict=True)), **options)
        if mean is not None and options["training"]:
            mean, variance = reference.running_statistics(x, mean, variance, options["momentum"])
        return (out,) if mean is None else (out, mean, variance)

    def gradient(inputs: Any, grads: Any, **options: Any) -> list[Any]:
        backward = getattr(reference, f"{name}_backward")
        dx, *others = backward(*_norm_arguments(inputs), grads[0], **{names[0]: inputs[5]}, **options)
        return [dx, np.zeros(dx.shape[1]), np.zeros(dx.shape[1]), *others]

    def tolerance(case: Case, order: int) -> Tolerance:
        """Between two passes a gradient is stored, and so is the activated tensor if the convolution does not fuse."""
        stores = 2 if side or (order and case.inputs[5]) else 0
        return Sensitivity(ROUNDINGS, stores, getattr(torch, case.inputs[0].dtype))

    return Entry(name, function, expected, cases, tolerance, gradient, landmarks=_landmarks(side), format_of=format_of)


def _format_leader(x: Any, *others: Any, **options: Any) -> list[Any]:
    return format_leader(x, *others[4:])


ENTRIES = [
    _entry("batch_norm_act", ["residual"], norm_cases, 0, first_input),
    _entry("batch_norm_act_conv2d", ["conv_weight", "conv_bias"], convolution_cases, 3, _format_leader),
]
