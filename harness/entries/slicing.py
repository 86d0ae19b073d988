"""Entries for the slices."""

from typing import Any

from hypothesis import strategies as st

from tilegrad import reference
from tilegrad.harness.cases import Case
from tilegrad.harness.entries.linear import MOVED_VALUES, linear_entry
from tilegrad.harness.entry import Scope, first_input
from tilegrad.harness.strategies import arrays, cases_of, in_channels_last, rarely, shapes
from tilegrad.harness.tolerances import Exact, SumOfMagnitudes, Tolerance
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.layout import Ints

INT64_MAX = 2**63 - 1
steps = st.sampled_from([1, 1, 1, 2, -1, 3, -2, 7])


@st.composite
def cuts(draw: st.DrawFn, size: int) -> slice:
    """Mostly a part of an axis, named from either end; sometimes bounds that are out of range or backwards."""
    step = draw(steps)
    if size == 0 or draw(rarely(6)):
        bounds = st.integers(-size - 2, size + 2) | st.sampled_from([INT64_MAX, -INT64_MAX - 1])
        return slice(draw(bounds), draw(bounds), step)
    low = draw(st.integers(0, size // 2))
    high = size - draw(st.integers(0, (size - 1) // 2))
    if step < 0:
        return slice(high - 1, low - 1 - size, step)
    return slice(low - size if draw(st.booleans()) else low, high, step)


@st.composite
def windows(draw: st.DrawFn, scope: Scope) -> tuple[Ints, Ints, dict[str, Any]]:
    """A shape, the shape of a window in it, and the arguments that name the window."""
    shape = draw(shapes(scope))
    chosen = {axis: draw(cuts(shape[axis])) for axis in draw(st.permutations(range(len(shape)))) if not draw(rarely(3))}
    options = {
        "axes": [axis - len(shape) * draw(st.booleans()) for axis in chosen],
        "starts": [cut.start for cut in chosen.values()],
        "ends": [cut.stop for cut in chosen.values()],
        "steps": [cut.step for cut in chosen.values()],
    }
    return shape, tuple(len(range(size)[chosen.get(axis, slice(None))]) for axis, size in enumerate(shape)), options


@st.composite
def decreased(draw: st.DrawFn, window: Ints) -> list[int]:
    return [axis for axis, length in enumerate(window) if length == 1 and draw(st.booleans())]


@st.composite
def slice_cases(draw: st.DrawFn, scope: Scope) -> Case:
    shape, window, options = draw(windows(scope))
    view = scope.order == 1 and min(options["steps"], default=1) > 0 and draw(rarely(4))
    x = arrays(shape, scope.dtype, MOVED_VALUES)
    return draw(cases_of([x], **options, decrease_axes=draw(decreased(window)), view=view))


@st.composite
def slice_grad_cases(draw: st.DrawFn, scope: Scope) -> Case:
    shape, window, options = draw(windows(scope))
    dropped = draw(decreased(window))
    grad = arrays([length for axis, length in enumerate(window) if axis not in dropped], scope.dtype, MOVED_VALUES)
    return draw(cases_of([grad], input_shape=shape, **options))


@st.composite
def slice_scatter_cases(draw: st.DrawFn, scope: Scope) -> Case:
    shape, window, options = draw(windows(scope))
    return draw(cases_of([arrays(its, scope.dtype, MOVED_VALUES) for its in (shape, window)], **options))


@st.composite
def indices(draw: st.DrawFn, shape: Ints) -> tuple[Any, ...]:
    index: list[Any] = [
        draw(st.integers(-size, size - 1) if size and draw(rarely(6)) else cuts(size)) for size in shape
    ]
    if draw(rarely(3)):
        start = draw(st.integers(0, len(index)))
        index[start : start + draw(st.integers(0, 2))] = [...]
    if draw(rarely(6)):
        index.insert(draw(st.integers(0, len(index))), None)
    return tuple(index)


@st.composite
def slices_cases(draw: st.DrawFn, scope: Scope) -> Case:
    count = draw(st.sampled_from([2, 3, 1, 5, 9, 40]))
    shape = draw(shapes(scope, 1, 4 if count < 9 else 2, scale=count))
    x = arrays(shape, scope.dtype, MOVED_VALUES)
    if not draw(rarely(3)):
        return draw(cases_of([x], indices=[draw(indices(shape)) for _ in range(count)], cat_dim=None))
    axis, common = draw(st.integers(0, len(shape) - 1)), [draw(cuts(size)) for size in shape]
    joined = [(*common[:axis], draw(cuts(shape[axis])), *common[axis + 1 :]) for _ in range(count)]
    return draw(cases_of([x], indices=joined, cat_dim=axis))


def _slice_gradient(inputs: Any, grads: Any, decrease_axes: Any, view: bool, **window: Any) -> Any:
    return reference.slice_grad(grads[0], inputs[0].shape, **window)


def _slice_grad_gradient(inputs: Any, grads: Any, input_shape: Ints, **window: Any) -> Any:
    return reference.slice(grads[0], **window).reshape(inputs[0].shape)


def _slices_tolerance(case: Case, order: int) -> Tolerance:
    """Overlapping windows add their gradients."""
    return SumOfMagnitudes(roundings=0) if order == 1 else Exact()


def _unless_viewed(x: Any, view: bool = False, **window: Any) -> list[Any]:
    return [] if view else [x]


def _unless_axes_move(x: Any, indices: Any, **options: Any) -> list[Any]:
    """With one axis dropped and another added, the channels may no longer be the second."""
    return [] if any(item is None for index in indices for item in index) else [x]


WHOLE, PART = (2, 4, 5, 6), (2, 4, 3, 6)
WINDOW: dict[str, Any] = {"axes": [2], "starts": [1], "ends": [4]}

ENTRIES = [
    linear_entry(
        "slice",
        TF.slice,
        reference.slice,
        slice_cases,
        _slice_gradient,
        in_channels_last(WHOLE, **WINDOW),
        format_of=_unless_viewed,
    ),
    linear_entry(
        "slice_grad",
        TF.slice_grad,
        reference.slice_grad,
        slice_grad_cases,
        _slice_grad_gradient,
        in_channels_last(PART, input_shape=WHOLE, **WINDOW),
    ),
    linear_entry(
        "slice_scatter",
        TF.slice_scatter,
        reference.slice_scatter,
        slice_scatter_cases,
        lambda inputs, grads, **window: reference.slice_scatter_backward(*grads, **window),
        in_channels_last(WHOLE, PART, **WINDOW),
        format_of=first_input,
    ),
    linear_entry(
        "slices",
        TF.slices,
        reference.slices,
        slices_cases,
        lambda inputs, grads, **options: reference.slices_backward(grads, inputs[0].shape, **options),
        in_channels_last(WHOLE, indices=[(..., slice(column, None, 2)) for column in (0, 1)], cat_dim=1),
        _slices_tolerance,
        _unless_axes_move,
    ),
]
