"""What the modules compute under TorchScript, which can compile none of the routing.

Traced slices come here too: a trace would keep a window that was resolved for one shape for all others.
"""

import torch
from torch import Tensor

# One step of an index: its axis; 0 for a slice, 1 for an integer, 2 for a new axis; then start, end and step.
Step = tuple[int, int, int, int, int]
SLICE, SELECT, NEW = range(3)


def channel_shuffle(x: Tensor, groups: int, channels_last: bool) -> Tensor:
    axis = x.dim() - 1 if channels_last else 1
    moved = x.unflatten(axis, [groups, x.size(axis) // groups]).transpose(axis, axis + 1)
    return moved.clone(memory_format=torch.contiguous_format).flatten(axis, axis + 1)


def pixel_shuffle(x: Tensor, factor: int, channels_last: bool, inverse: bool) -> Tensor:
    x = x.movedim(-1, -3) if channels_last else x
    out = torch.pixel_unshuffle(x, factor) if inverse else torch.pixel_shuffle(x, factor)
    return out.movedim(-3, -1) if channels_last else out


def index(x: Tensor, steps: list[Step], view: bool) -> Tensor:
    for axis, kind, start, end, step in steps:
        if kind == 1:
            x = x.select(axis, start)
        elif kind == 2:
            x = x.unsqueeze(axis)
        elif step > 0:
            x = torch.ops.aten.slice(x, axis, start, end, step)
        else:
            x = torch.ops.aten.slice(x.flip([axis]), axis, -1 - start, -1 - end, -step)
    return x if view else x.clone()


def one_window(x: Tensor, steps: list[Step], decrease_axes: list[int], view: bool) -> Tensor:
    out = index(x, steps, view)
    return out.squeeze(decrease_axes) if len(decrease_axes) > 0 else out


def joined_windows(x: Tensor, indices: list[list[Step]], cat_dim: int) -> Tensor:
    return torch.cat([index(x, steps, True) for steps in indices], cat_dim)


def replace(x: Tensor, src: Tensor, steps: list[Step]) -> Tensor:
    if not steps:
        return src.clone()
    (axis, _, start, end, step), *others = steps
    if step < 0:
        return replace(x.flip(axis), src, [(axis, SLICE, -1 - start, -1 - end, -step), *others]).flip(axis)
    return torch.slice_scatter(x.clone(), replace(index(x, steps[:1], True), src, others), axis, start, end, step)


def slice_step(axis: int, start: int | None, end: int | None, step: int) -> Step:
    far = 2**62 if step > 0 else -(2**62)
    start, end = -far if start is None else start, far if end is None else end
    return axis, SLICE, *(max(-(2**62), min(bound, 2**62)) for bound in (start, end, step))  # type: ignore[return-value]


def steps_of(entries: tuple[object, ...]) -> list[Step]:
    """The steps of an index. Entries before an ellipsis count axes from the front, those after it from the back."""
    split = entries.index(Ellipsis) if Ellipsis in entries else len(entries)
    steps: list[Step] = []
    for items, axis, direction in ((entries[:split], 0, 1), (entries[:split:-1], -1, -1)):
        for item in items:
            if isinstance(item, int):
                steps.append((axis, SELECT, item, 0, 0))
                continue
            steps.append(slice_step(axis, *item) if isinstance(item, tuple) else (axis, NEW, 0, 0, 0))
            axis += direction
    return steps


def align(operand: Tensor, other: Tensor, axis: int) -> Tensor:
    """Gives the operand of lower rank the trailing ones that start it at `axis`."""
    if axis == -1 or operand.dim() >= other.dim():
        return operand
    return operand.reshape((list(operand.shape) + [1] * other.dim())[: other.dim() - axis])
