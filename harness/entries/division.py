"""Entries for division and for Paddle's forms of its gradients."""

from typing import Any

from hypothesis import strategies as st

from tilegrad import reference
from tilegrad.harness.cases import Array, Case
from tilegrad.harness.entry import FLOAT_DTYPES, Entry, Scope
from tilegrad.harness.strategies import arrays, cases_of, in_channels_last, rarely, shapes
from tilegrad.harness.tolerances import SumOfMagnitudes, Tolerance, Ulps
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.layout import Ints

DTYPES = (*FLOAT_DTYPES, "int32", "int64")
MAPS = (2, 4, 3, 5)


@st.composite
def broadcasts(draw: st.DrawFn, scope: Scope) -> tuple[Ints, Ints, Ints, int]:
    """The shapes of the quotient, x and y, and Paddle's axis."""
    shape = draw(shapes(scope))
    narrow = draw(st.sampled_from([("y", ""), ("",), ("x", ""), ("y", "x", ""), ("y",)]))
    sides = [draw(st.sampled_from(narrow)) for _ in shape]
    x, y = (tuple(1 if side == own else size for side, size in zip(sides, shape, strict=True)) for own in "xy")
    short_side, axis = draw(st.sampled_from("yx")), -1
    short = y if short_side == "y" else x
    while short[:1] == (1,) and not draw(rarely(3)):
        short = short[1:]
    if short[-1:] == (1,) and len(short) > 1 and draw(st.booleans()):
        short, axis = short[:-1], len(shape) - len(short)
    return (shape, x, short, axis) if short_side == "y" else (shape, short, y, axis)


@st.composite
def divide_cases(draw: st.DrawFn, scope: Scope) -> Case:
    _, x_shape, y_shape, axis = draw(broadcasts(scope))
    is_float = scope.dtype in FLOAT_DTYPES
    modes = [None, None, "trunc", "floor"] if is_float else ["trunc", "floor", None]
    mode = draw(st.sampled_from(modes)) if scope.order == 0 else None
    # A sum of extreme terms and a second derivative carry no promise of range.
    extreme = [("special",), ("special", "wide")][scope.order == 0 or x_shape == y_shape] if scope.order < 2 else ()
    values = ("whole",) if mode else (draw(st.sampled_from(["normal", *extreme])),)
    operands: list[Any] = [arrays(x_shape, scope.dtype, values), arrays(y_shape, scope.dtype, values)]
    if values != ("wide",) and draw(rarely(6)):
        operands[draw(st.sampled_from([1, 0]))] = st.sampled_from([3, -7] if mode or not is_float else [3, 0.1, -2.5])
    elif scope.dtype == "float32" and draw(rarely(4)):
        other = draw(st.sampled_from(["float16", "bfloat16"]))
        operands[1] = arrays(y_shape, other if x_shape else "float32", values)
    return draw(cases_of(operands, axis=axis, rounding_mode=mode))


@st.composite
def divide_grad_cases(draw: st.DrawFn, scope: Scope) -> Case:
    shape, x_shape, y_shape, axis = draw(broadcasts(scope))
    operands = [arrays(its_shape, scope.dtype) for its_shape in (shape, y_shape, shape)]
    return draw(cases_of(operands, x_shape=x_shape, axis=axis))


@st.composite
def divide_grad_grad_cases(draw: st.DrawFn, scope: Scope) -> Case:
    shape, x_shape, y_shape, axis = draw(broadcasts(scope))
    cotangents = [st.none() if draw(rarely(4)) else arrays(its, scope.dtype) for its in (x_shape, y_shape)]
    return draw(cases_of([*(arrays(its, scope.dtype) for its in (y_shape, shape, shape)), *cotangents], axis=axis))


def _divide_tolerance(case: Case, order: int) -> Tolerance:
    x, y = case.inputs
    are_arrays = isinstance(x, Array) and isinstance(y, Array)
    if order == 0:  # Correctly rounded, unless an operand has to be rounded first.
        return Ulps(0 if are_arrays else 2)
    if order == 1 and are_arrays and x.shape == y.shape:
        return Ulps(5)  # the reciprocal, which is used twice, and three products
    return SumOfMagnitudes(roundings=6 if order == 1 else 12)


def _divide_gradient(inputs: Any, grads: Any, axis: int, rounding_mode: None) -> Any:
    return reference.divide_backward(*inputs, *grads, axis=axis)


def _divide_second_gradient(inputs: Any, grads: Any, cotangents: Any, axis: int, rounding_mode: None) -> Any:
    return reference.divide_double_backward(*inputs, *grads, *cotangents, axis=axis)


def _divide_grad_gradient(inputs: Any, grads: Any, x_shape: Ints, axis: int) -> Any:
    """Paddle's second gradient is the gradient of its first."""
    grad, y, out = inputs
    dy, dout, ddout = reference.divide_grad_grad(y, out, reference.divide(grad, y, axis=axis), *grads, axis=axis)
    return ddout, dy, dout


def _divide_landmarks(scope: Scope) -> list[Case]:
    options = {"axis": -1, "rounding_mode": None}
    split_sum = Case((Array((700, 12), scope.dtype), Array((12,), scope.dtype, seed=1)), options)
    return [split_sum] if scope.order else in_channels_last(MAPS, MAPS, **options)(scope)


def _if_all_alike(*inputs: Any, **options: Any) -> list[Any]:
    """A broadcast operand has its own say in the order of the axes."""
    tensors = [value for value in inputs if hasattr(value, "shape")]
    return tensors if len({tensor.shape for tensor in tensors}) == 1 else []


ENTRIES = [
    Entry(
        "divide",
        TF.divide,
        reference.divide,
        divide_cases,
        _divide_tolerance,
        _divide_gradient,
        _divide_second_gradient,
        DTYPES,
        landmarks=_divide_landmarks,
        format_of=_if_all_alike,
    ),
    Entry(
        "divide_grad",
        TF.divide_grad,
        reference.divide_grad,
        divide_grad_cases,
        SumOfMagnitudes(6),
        _divide_grad_gradient,
        dtypes=DTYPES,
        landmarks=in_channels_last(*[MAPS] * 3),
        format_of=_if_all_alike,
    ),
    Entry(
        "divide_grad_grad",
        TF.divide_grad_grad,
        reference.divide_grad_grad,
        divide_grad_grad_cases,
        SumOfMagnitudes(4),
        dtypes=DTYPES,
        landmarks=in_channels_last(*[MAPS] * 5),
        format_of=_if_all_alike,
    ),
]
