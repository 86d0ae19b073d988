"""Turns the two ways of naming a window, Paddle's lists and Python's indices, into checked `Window`s."""

from collections.abc import Sequence
from typing import Any

from tilegrad.layers.core.arguments import integer, integers, is_array, sequence
from tilegrad.layers.slicing.formulas import FAR, axis_in, check_decreased, check_named, distinct_axes
from tilegrad.triton_kernels.layout import Ints, Span, memory_order, with_item
from tilegrad.triton_kernels.slicing import NEW_AXIS, Window, Windows

Bounds = tuple[tuple[int, int | None, int | None, int], ...]  # axis, start, end and step
Index = tuple[Any, ...]  # integers, None, Ellipsis, and (start, end, step) for slices, which have no hash


def _step(name: str, step: int) -> int:
    if step == 0:
        raise ValueError(f"{name} must not be 0")
    return step


def bounds_of(axes: Any, starts: Any, ends: Any, steps: Any, view: bool = False) -> Bounds:
    axes, starts, ends = integers("axes", axes), sequence("starts", starts), sequence("ends", ends)
    steps = (1,) * len(axes) if steps is None else integers("steps", steps)
    if not len(axes) == len(starts) == len(ends) == len(steps):
        raise ValueError(f"axes, starts, ends and steps must have one length, got {axes}, {starts}, {ends} and {steps}")
    if view:
        _check_view(steps)
    return tuple(
        [
            (axis, _bound("each of starts", start), _bound("each of ends", end), _step("each of steps", step))
            for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
        ]
    )


def _bound(name: str, value: Any) -> int | None:
    return value if value is None or type(value) is int else integer(name, value)


def indices_of(indices: Any) -> tuple[Index, ...]:
    def entry(item: Any) -> Any:
        if isinstance(item, slice):
            step = 1 if item.step is None else _step("a slice's step", integer("a slice's step", item.step))
            return _bound("a slice's start", item.start), _bound("a slice's stop", item.stop), step
        if item is None or item is Ellipsis:
            return item
        if is_array(item):
            raise TypeError("indices may hold slices, integers, None and ..., got an array")
        return integer("an entry of indices that is not a slice, None or ...", item)

    if isinstance(indices, tuple) and len(indices) > 1 and not any([isinstance(it, tuple) for it in indices]):  # noqa: C419
        raise TypeError(f"indices must be a list of indices, and the tuple {indices} could be one index or several")
    indices = [index if isinstance(index, tuple) else (index,) for index in sequence("indices", indices)]
    for index in indices:
        if len([item for item in index if item is Ellipsis]) > 1:
            raise ValueError(f"each of indices may have one ..., got {index}")
    return tuple([tuple([entry(item) for item in index]) for index in indices])


def _span(size: int, start: int | None, end: int | None, step: int) -> Span:
    """`slice(start, end, step).indices(size)`, written out so that `size` may be symbolic."""
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if bound < 0:
            return lowest if bound <= -FAR or bound + size < lowest else bound + size
        return highest if bound >= FAR or bound > highest else bound

    first = clamped(start, lowest if step > 0 else highest)
    distance = clamped(end, highest if step > 0 else lowest) - first
    distance = distance if step > 0 else -distance
    if distance <= 0:
        return Span(0, 0)
    return (
        Span(first, 1)
        if abs(step) >= FAR or abs(step) >= distance
        else Span(first, (distance - 1) // abs(step) + 1, step)
    )


def _bounded_window(shape: Ints, bounds: Bounds, decrease_axes: Ints) -> Window:
    spans = [Span(0, size) for size in shape]
    axes = distinct_axes("axes", [bound[0] for bound in bounds], len(shape))
    for axis, (_, start, end, step) in zip(axes, bounds, strict=True):
        spans[axis] = _span(shape[axis], start, end, step)
    decreased = distinct_axes("decrease_axes", list(decrease_axes), len(shape))
    for axis in decreased:
        check_decreased(axis, spans[axis].length)
    return Window(tuple(spans), tuple([axis for axis in range(len(shape)) if axis not in decreased]))


def _indexed_window(shape: Ints, index: Index) -> Window:
    named = len([item for item in index if item is not None and item is not Ellipsis])
    check_named(named, len(shape))
    spans, axes, axis = [Span(0, size) for size in shape], [], 0
    for item in index:
        if item is None:
            axes.append(NEW_AXIS)
            continue
        if item is Ellipsis:
            axes += list(range(axis, axis + len(shape) - named))
            axis += len(shape) - named
            continue
        if isinstance(item, tuple):
            spans[axis] = _span(shape[axis], *item)
            axes.append(axis)
        elif -shape[axis] <= item < shape[axis]:
            spans[axis] = Span(item if item >= 0 else item + shape[axis], 1)
        else:
            raise ValueError(f"indices has {item}, which is out of range for axis {axis} of length {shape[axis]}")
        axis += 1
    return Window(tuple(spans), (*axes, *range(axis, len(shape))))


def _check_view(steps: Sequence[int]) -> None:
    for step in steps:
        if step < 0:
            raise ValueError(f"view=True needs positive steps, got {step}")


def check_view_of(indices: tuple[Index, ...], cat_dim: int | None, view: bool) -> None:
    if view:
        if cat_dim is not None:
            raise ValueError(f"view=True cannot be joined with cat_dim, got cat_dim={cat_dim}")
        _check_view([item[2] for index in indices for item in index if isinstance(item, tuple)])


def one_window(shape: Ints, strides: Ints, bounds: Bounds, decrease_axes: Ints, view: bool) -> Windows:
    window = _bounded_window(shape, bounds, decrease_axes)
    return Windows(tuple(shape), memory_order(shape, strides), (window,), None, view)


def window_of_gradient(shape: Ints, bounds: Bounds, grad_shape: Ints, grad_strides: Ints) -> Windows:
    """The window that a gradient fills. The gradient may lack axes of length 1, and gives the result its order."""
    spans = _bounded_window(shape, bounds, ()).spans
    axes: list[int] = []
    for axis, span in enumerate(spans):
        if len(axes) < len(grad_shape) and span.length == grad_shape[len(axes)]:
            axes.append(axis)
    if len(axes) != len(grad_shape) or any([span.length != 1 for axis, span in enumerate(spans) if axis not in axes]):  # noqa: C419
        expected = tuple([span.length for span in spans])
        raise ValueError(
            f"grad must have the window's shape {expected}, less any axes of length 1, got {tuple(grad_shape)}"
        )
    moved = iter([axes[axis] for axis in memory_order(grad_shape, grad_strides)])
    order = tuple([next(moved) if axis in axes else axis for axis in range(len(shape))])
    return Windows(shape, order, (Window(spans, tuple(axes)),))


def many_windows(shape: Ints, strides: Ints, indices: tuple[Index, ...], cat_dim: int | None, view: bool) -> Windows:
    windows = tuple([_indexed_window(shape, index) for index in indices])
    if cat_dim is not None:
        if not windows:
            raise ValueError("indices must hold at least one index when cat_dim is given, got none")
        first = windows[0].shape()
        cat_dim = axis_in("cat_dim", cat_dim, len(first))
        for window in windows:
            if len(window.axes) != len(first) or with_item(window.shape(), cat_dim, 0) != with_item(first, cat_dim, 0):
                raise ValueError(f"windows may differ only along cat_dim={cat_dim}, got {first} and {window.shape()}")
    return Windows(tuple(shape), memory_order(shape, strides), windows, cat_dim, view)
