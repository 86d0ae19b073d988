"""Entries for the convolutions and the filter gradient."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from tilegrad import reference
from tilegrad.harness.cases import Array, Case
from tilegrad.harness.entry import Entry, Scope, first_input
from tilegrad.harness.strategies import CHANNELS_LAST, arrays, cases_of, rarely, sizes
from tilegrad.harness.tolerances import SumOfMagnitudes, Tolerance
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.layout import Ints, cdiv, is_channels_last, permuted

SMALL_FILTERS = ((3, 3), (2, 3), (1, 1), (5, 5), (7, 7), (4, 1), (1, 11))
LARGE_FILTERS = ((9, 9), (5, 13), (17, 4))
TRANSPOSED_VIEW = (0, 2, 1)
TAPS = (4, 3, 2, 7, 1, 9, 31, 65)
INTERPRETER_WORK = 2000  # programs times steps times taps, for about a second
REFERENCE_PRODUCTS = 50_000_000  # what NumPy does in about a second
PRODUCT_ROUNDINGS = 16  # Three TF32 products lose about as much as 8 float32 roundings, and tensor cores truncate.


class Layer(NamedTuple):
    x_shape: Ints
    filter_shape: Ints
    out_shape: Ints
    geometry: dict[str, Any]


@st.composite
def layers(draw: st.DrawFn, scope: Scope, depthwise: bool) -> Layer:
    """The interpreter pays for each program, row and tap, so there one size is large and the others small."""
    is_large_filter = depthwise and draw(rarely(3))
    filter_size = draw(st.sampled_from(LARGE_FILTERS if is_large_filter else SMALL_FILTERS[: None if depthwise else 4]))
    if scope.large and is_large_filter and draw(rarely(4)):
        filter_size = 31, 31
    pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
    stride = draw(st.just((2, 2)) | pairs) if draw(rarely(6 if is_large_filter else 2)) else (1, 1)
    dilation = draw(pairs) if draw(rarely(5)) else (1, 1)
    wide = draw(st.sampled_from(["columns", "groups", "rows", "images"]))
    limits = {"images": 3, "groups": 3, "rows": 8, "columns": 12}
    limits |= {"images": 17, "groups": 33, "rows": 33, "columns": 65} if scope.large else {}
    limits[wide] = {"images": 33, "groups": 33, "rows": 65, "columns": 129}[wide] * (2 if scope.large else 1)
    images, groups, rows, columns = (draw(sizes(scope, most)) for most in limits.values())
    if depthwise:
        group_channels, group_filters = 1, draw(st.sampled_from([1, 1, 1, 2, 3]))
    else:
        group_channels, group_filters = (draw(sizes(scope, max(2, 130 // groups))) for _ in range(2))

    if is_large_filter:  # Some columns must lie outside the window of others.
        columns = max(columns, draw(st.sampled_from([filter_size[1] + 2, 1])))
    extents = [spacing * (size - 1) + 1 for spacing, size in zip(dilation, filter_size, strict=True)]
    padding: Any = draw(st.sampled_from(["same", "valid", "pair", "sides"]))
    if padding in ("pair", "sides"):
        padding = tuple(draw(st.integers(0, e)) for e in extents for _ in range(2 if padding == "sides" else 1))
    if padding != "same":
        top, bottom, left, right = np.repeat(
            0 if padding == "valid" else padding, 4 if padding == "valid" else 4 // len(padding)
        )
        rows, columns = max(rows, int(extents[0] - top - bottom)), max(columns, int(extents[1] - left - right))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    out_size = reference.conv2d(np.zeros((0, 1, rows, columns)), np.zeros((1, 1, *filter_size)), **geometry).shape[2:]
    if scope.large:
        image_products = groups * group_channels * group_filters * math.prod((*out_size, *filter_size))
        images = max(1, min(images, REFERENCE_PRODUCTS // image_products))
        groups = max(1, min(groups, groups * REFERENCE_PRODUCTS // image_products))
    else:
        passes = max(cdiv(images * rows * columns, 512) * 4, cdiv(images * columns, 128) * (rows + filter_size[0]))
        work = group_filters * passes * filter_size[0] * filter_size[1]
        if depthwise and work > INTERPRETER_WORK:
            images = group_filters = 1
        groups = max(1, min(groups, INTERPRETER_WORK // work)) if depthwise else groups
    images = 0 if draw(rarely(16)) else images
    return Layer(
        (images, groups * group_channels, rows, columns),
        (groups * group_filters, group_channels, *filter_size),
        (images, groups * group_filters, *out_size),
        geometry | {"groups": groups},
    )


def _x_values(scope: Scope) -> tuple[str, ...]:
    """An infinite filter or gradient times padding is unspecified, so only x has special values."""
    return ("special", "normal") if scope.order < 2 else ("normal",)


@st.composite
def _calls(draw: st.DrawFn, scope: Scope, layer: Layer, x_values: tuple[str, ...]) -> Case:
    bias = st.none() if draw(st.booleans()) else arrays(layer.out_shape[1:2], scope.dtype)
    operands = [arrays(layer.x_shape, scope.dtype, x_values), arrays(layer.filter_shape, scope.dtype), bias]
    return replace(draw(cases_of(operands, **layer.geometry)), as_large=draw(st.booleans()))


def conv2d_cases(scope: Scope) -> st.SearchStrategy[Case]:
    """Depthwise only: for other filters, the forward pass and the input gradient are PyTorch's."""
    return layers(scope, depthwise=True).flatmap(lambda layer: _calls(scope, layer, _x_values(scope)))


@st.composite
def conv1d_cases(draw: st.DrawFn, scope: Scope) -> Case:
    taps, multiplier = draw(st.sampled_from(TAPS)), draw(st.sampled_from([1, 1, 1, 2]))
    stride, dilation = (draw(st.sampled_from([2, 3, most])) if draw(rarely(4)) else 1 for most in (5, 40))
    extent = dilation * (taps - 1) + 1
    padding: Any = draw(st.sampled_from(["causal", "same", extent - 1, "valid", "sides"]))
    if padding == "sides":
        padding = draw(st.integers(0, extent)), draw(st.integers(0, extent))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    room = REFERENCE_PRODUCTS // taps // multiplier if scope.large else 2**15 // taps // multiplier
    steps = draw(sizes(scope, room))
    if padding == "valid" or isinstance(padding, tuple):
        steps = max(steps, extent - (0 if padding == "valid" else sum(padding)))
    groups = draw(sizes(scope, max(1, min(2049 if scope.large else 65, room // max(steps, 256)))))
    images = 0 if draw(rarely(16)) else draw(sizes(scope, max(1, min(5, room // max(steps, 256) // groups))))
    out_steps = reference.conv1d(np.zeros((0, 1, steps)), np.zeros((1, 1, taps)), **geometry).shape[2]
    shapes = (images, groups, steps), (groups * multiplier, 1, taps), (images, groups * multiplier, out_steps)
    return draw(_calls(scope, Layer(*shapes, geometry | {"groups": groups}), _x_values(scope)))


@st.composite
def transposed_cases(draw: st.DrawFn, scope: Scope) -> Case:
    """From a depthwise layer's output back to about its input. There x has the place of a gradient."""
    layer = draw(layers(scope, depthwise=True))
    padding, extra = [], []
    for steps, taps, stride, dilation in zip(
        layer.out_shape[2:], layer.filter_shape[2:], layer.geometry["stride"], layer.geometry["dilation"], strict=True
    ):
        extent = dilation * (taps - 1) + 1
        extra.append(draw(st.integers(0, max(stride, dilation) - 1)))
        padding.append(draw(st.integers(0, min(extent, ((steps - 1) * stride + extent + extra[-1] - 1) // 2))))
    geometry = layer.geometry | {"padding": tuple(padding), "output_padding": tuple(extra)}
    back = Layer(layer.out_shape, layer.filter_shape, layer.x_shape, geometry)
    return draw(_calls(scope, back, _x_values(scope) if scope.order == 0 else ("normal",)))


@st.composite
def filter_cases(draw: st.DrawFn, scope: Scope) -> Case:
    layer = draw(layers(scope, depthwise=scope.order > 0 or draw(st.booleans())))
    data_format, filter_format = draw(st.sampled_from(["NCHW", "NHWC"])), draw(st.sampled_from(["KCHW", "KHWC"]))
    x_shape, out_shape = (_in_format(shape, data_format) for shape in (layer.x_shape, layer.out_shape))
    operands = [arrays(x_shape, scope.dtype, _x_values(scope)), arrays(out_shape, scope.dtype)]
    options = {"data_format": data_format, "filter_format": filter_format, **layer.geometry}
    case = draw(cases_of(operands, filter_shape=_in_format(layer.filter_shape, filter_format), **options))
    return replace(case, as_large=draw(st.booleans()))


def depthwise_case(shape: Ints, size: Ints, dtype: str, order: Ints | None = None, **options: Any) -> Case:
    operands = Array(shape, dtype, order), Array((shape[1], 1, *size), dtype, seed=1), Array(shape[1:2], dtype, seed=2)
    return Case(operands, {"padding": "same", "groups": shape[1]} | options)


def _conv2d_landmarks(scope: Scope) -> list[Case]:
    """Between them they launch every convolution kernel."""
    if scope.order > 1:
        return []
    cases = [
        replace(depthwise_case((2, 16, 4, 8), (3, 3), scope.dtype, CHANNELS_LAST), as_large=True),  # wide lanes
        depthwise_case((1, 1, 6, 12), (5, 11), scope.dtype),  # banded
        depthwise_case((1, 2, 5, 5), (2, 2), scope.dtype, dilation=2),  # direct and GEMM
        depthwise_case((1, 2, 7, 5), (3, 3), scope.dtype, dilation=(3, 2)),  # sliding, in phases
    ]
    if (scope.dtype, scope.order) == ("float32", 0):  # large enough to be transposed for the banded kernel
        cases.append(depthwise_case((2, 8, 512, 32), (1, 17), scope.dtype, CHANNELS_LAST))
    return cases


def _conv1d_landmarks(scope: Scope) -> list[Case]:
    """Each layout, in which a short filter has one pass for both gradients, and a filter that has two.

    Sequences of odd length start anywhere in a vector, and those of the output start elsewhere.
    """
    calls = (40, None, 4, 3), (531, None, 4, 3), (40, TRANSPOSED_VIEW, 4, "causal"), (40, TRANSPOSED_VIEW, 9, "same")
    return [
        depthwise_case((2, 4, steps), (taps,), scope.dtype, order, padding=padding)
        for steps, order, taps, padding in calls
    ]


def _in_format(shape: Ints, name: str) -> Ints:
    return permuted(shape, (0, 2, 3, 1)) if name.endswith("C") else shape


def format_leader(x: Any, weight: Any, bias: Any, **geometry: Any) -> list[Any]:
    """As in PyTorch, a channels_last filter makes the result channels_last too."""
    return [] if is_channels_last(weight.shape, weight.stride()) and x.stride(1) != 1 else [x]


def _tolerance(case: Case, order: int) -> Tolerance:
    """A second gradient is the sum of two results, each of which has been rounded."""
    return SumOfMagnitudes(PRODUCT_ROUNDINGS, partial_results=2 if order == 2 else 0)


def _grad_filter(x: np.ndarray, grad: np.ndarray, **options: Any) -> np.ndarray:
    return reference.conv2d_grad_filter(x, grad=grad, **options)


def _filter_gradient(
    inputs: Any, grads: Any, filter_shape: Ints, data_format: str, filter_format: str, **geometry: Any
) -> list[np.ndarray]:
    x, grad = (np.moveaxis(array, 3, 1) if data_format == "NHWC" else array for array in inputs)
    ddw = np.moveaxis(grads[0], 3, 1) if filter_format == "KHWC" else grads[0]
    results = reference.conv2d_grad_input(grad, ddw, x.shape, **geometry), reference.conv2d(x, ddw, **geometry)
    return [np.moveaxis(array, 1, 3) if data_format == "NHWC" else array for array in results]


def _filter_second_gradient(inputs: Any, grads: Any, cotangents: Any, **options: Any) -> list[np.ndarray]:
    for_ddw = _grad_filter(cotangents[0], inputs[1], **options) + _grad_filter(inputs[0], cotangents[1], **options)
    return [*_filter_gradient(cotangents, grads, **options), for_ddw]


def _convolution(name: str, cases: Any, **fields: Any) -> Entry:
    backward, double_backward = (getattr(reference, f"{name}_{order}") for order in ("backward", "double_backward"))
    return Entry(
        name,
        getattr(TF, name),
        getattr(reference, name),
        cases,
        _tolerance,
        lambda inputs, grads, **geometry: backward(*inputs[:2], *grads, **geometry),
        lambda inputs, grads, cotangents, **geometry: double_backward(*inputs[:2], *grads, *cotangents, **geometry),
        **fields,
    )


ENTRIES = [
    _convolution("conv1d", conv1d_cases, landmarks=_conv1d_landmarks, format_of=first_input),
    _convolution("conv2d", conv2d_cases, landmarks=_conv2d_landmarks, format_of=format_leader),
    _convolution("conv_transpose2d", transposed_cases, format_of=format_leader),
    Entry(
        "conv2d_grad_filter",
        lambda x, grad, **options: TF.conv2d_grad_filter(x, grad=grad, **options),
        _grad_filter,
        filter_cases,
        _tolerance,
        _filter_gradient,
        _filter_second_gradient,
    ),
]
