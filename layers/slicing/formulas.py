"""Windows and their argument checks in plain PyTorch. Bounds stay as they were given, so they hold for any size.

TorchScript can compile what the modules need.
"""

import torch
from torch import Tensor

# One step of an index: its axis, its kind, then start, end and step. TorchScript cannot read the kinds by name.
Step = tuple[int, int, int, int, int]
SLICE, SELECT, NEW = range(3)
FAR = 2**62  # Exporters write "to the end" as a huge bound. Taken as that, it needs no guard on a symbolic size.


def slice_step(axis: int, start: int | None, end: int | None, step: int) -> Step:
    """PyTorch needs no guard for a first bound of 0 or a last one of 2^63 - 1. A negative step mirrors them."""
    first, last = (0, 2**63 - 1) if step > 0 else (-1, -(2**63))

    def near(bound: int | None, default: int) -> int:
        if type(bound) is int and abs(bound) >= FAR:
            return last if (bound > 0) == (step > 0) else first
        return default if bound is None else bound

    return axis, SLICE, near(start, first), near(end, last), max(-FAR, min(step, FAR)) if type(step) is int else step


def steps_of(entries: tuple[object, ...]) -> list[Step]:
    """The steps of an index. Entries before an ellipsis count axes from the front, those after it from the back."""
    split = next((place for place, item in enumerate(entries) if item is Ellipsis), len(entries))
    steps: list[Step] = []
    for items, axis, direction in ((entries[:split], 0, 1), (entries[:split:-1], -1, -1)):
        for item in items:
            if item is None or isinstance(item, tuple):
                steps.append((axis, NEW, 0, 0, 0) if item is None else slice_step(axis, *item))
                axis += direction
            else:
                steps.append((axis, SELECT, item, 0, 0))  # type: ignore[arg-type]
    return steps


def axis_in(name: str, axis: int, rank: int) -> int:
    if axis < -rank or axis >= rank:
        raise ValueError(f"{name} has {axis}, which is out of range for {rank} axes; allowed: {-rank} to {rank - 1}")
    return axis % rank


def distinct_axes(name: str, axes: list[int], rank: int) -> list[int]:
    wrapped = [axis_in(name, axis, rank) for axis in axes]
    for place, axis in enumerate(wrapped):
        if axis in wrapped[:place]:
            raise ValueError(f"{name} must not name an axis twice, got {axes} for {rank} axes")
    return wrapped


def check_decreased(axis: int, length: int) -> None:
    if length != 1:
        raise ValueError(f"decrease_axes has {axis}, which must have length 1 after slicing, got {length}")


def check_named(named: int, rank: int) -> None:
    if named > rank:
        raise ValueError(f"each of indices may name at most the {rank} axes of x, got {named}")


def _sliced(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    if torch.jit.is_tracing():  # Only an index follows bounds that were computed from sizes.
        return x.transpose(0, axis)[start:end:step].transpose(0, axis)
    return torch.ops.aten.slice(x, axis, start, end, step)


def _reversed(x: Tensor, axis: int) -> Tensor:
    if x.is_floating_point() and x.element_size() == 1:  # PyTorch cannot flip float8.
        return x.float().flip([axis]).to(x.dtype)
    return x.flip([axis])


def take(x: Tensor, steps: list[Step], view: bool) -> Tensor:
    """One window, as a view of `x` unless a step is negative or `view` is false."""
    for axis, kind, start, end, step in steps:
        if kind == 1:
            x = x.select(axis, start)
        elif kind == 2:
            x = x.unsqueeze(axis)
        elif step > 0:
            x = _sliced(x, axis, start, end, step)
        else:
            x = _sliced(_reversed(x, axis), axis, -1 - start, -1 - end, -step)
    return x if view else x.clone()


def one_window(x: Tensor, steps: list[Step], decrease_axes: list[int], view: bool) -> Tensor:
    distinct_axes("axes", [step[0] for step in steps], x.dim())
    out = take(x, steps, view)
    decreased = distinct_axes("decrease_axes", decrease_axes, x.dim())
    for axis in decreased:
        check_decreased(axis, out.size(axis))
    for axis in range(x.dim() - 1, -1, -1):
        out = out.select(axis, 0) if axis in decreased else out
    return out


def many_windows(x: Tensor, indices: list[list[Step]], view: bool) -> list[Tensor]:
    for steps in indices:
        check_named(sum([int(step[1] != 2) for step in steps]), x.dim())
    return [take(x, steps, view) for steps in indices]


def place(like: Tensor, values: Tensor, steps: list[Step]) -> Tensor:
    """The reverse of `take`, for slices only: zeros in the shape of `like`, with `values` in the window."""
    if values.is_complex():  # `slice_scatter` has no complex derivative.
        parts = values.real, values.imag
        return torch.complex(*[place(like, part, steps) for part in parts])
    if not steps:
        return values.reshape(like.shape).clone()
    (axis, _, start, end, step), *others = steps
    if step < 0:
        return _reversed(place(like, values, [(axis, SLICE, -1 - start, -1 - end, -step), *others]), axis)
    inner = place(_sliced(like, axis, start, end, step), values, others)
    return torch.slice_scatter(inner.new_zeros(like.shape), inner, axis, start, end, step)


def replace(x: Tensor, src: Tensor | None, steps: list[Step]) -> Tensor:
    """`torch.slice_scatter` into `x` itself gets the gradient wrong where a cotangent's elements overlap in memory."""
    window = torch.ones_like(take(x, steps, True), dtype=torch.bool)
    return torch.where(place(x, window, steps), torch.zeros_like(x) if src is None else place(x, src, steps), x)
