"""The slices as `nn.Module`s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilegrad.layers.core.arguments import integer, integers
from tilegrad.layers.slicing import formulas, functions
from tilegrad.layers.slicing.windows import bounds_of, check_view_of, indices_of


class Slice(nn.Module):
    """One window of its input; see `functional.slice`.

    Args:
        axes, starts, ends, steps: one integer for each sliced axis, by Python's rules.
        decrease_axes: axes of length 1 to drop.
        view: whether to return a view, and not a copy.

    Shape:
        Any, to the window's.

    Example:
        >>> Slice(axes=[1], starts=[0], ends=[2])(torch.rand(3, 4)).shape
        torch.Size([3, 2])
    """

    _script: list[tuple[int, int, int, int, int]]
    decrease_axes: list[int]

    def __init__(
        self,
        axes: Sequence[int],
        starts: Sequence[int | None],
        ends: Sequence[int | None],
        steps: Sequence[int] | None = None,
        *,
        decrease_axes: Sequence[int] = (),
        view: bool = False,
    ) -> None:
        super().__init__()
        self._bounds = bounds_of(axes, starts, ends, steps, view)
        self.decrease_axes, self.view = list(integers("decrease_axes", decrease_axes)), bool(view)
        self._script = [formulas.slice_step(*bound) for bound in self._bounds]

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return formulas.one_window(x, self._script, self.decrease_axes, self.view)
        else:
            window = tuple(zip(*self._bounds, strict=True)) if self._bounds else ((),) * 4
            return functions.slice(x, *window, decrease_axes=self.decrease_axes, view=self.view)

    def extra_repr(self) -> str:
        window = ", ".join(f"axis {axis}: {start}:{end}:{step}" for axis, start, end, step in self._bounds)
        return f"{window}, decrease_axes={self.decrease_axes}, view={self.view}"


class Slices(nn.Module):
    """Many windows of its input, with one backward pass; see `functional.slices`.

    Args:
        indices: a list of indices, each of slices, integers, None and `...`.
        cat_dim: the axis along which to join the windows.
        view: whether to return views, and not copies.

    Shape:
        Any, to a tuple of windows, or with `cat_dim` to one tensor.

    Example:
        >>> Slices([np.s_[:, ::2], np.s_[:, 1::2]], cat_dim=0)(torch.rand(3, 4)).shape
        torch.Size([6, 2])
    """

    _script: list[list[tuple[int, int, int, int, int]]]

    def __init__(self, indices: Sequence[Any], *, cat_dim: int | None = None, view: bool = False) -> None:
        super().__init__()
        self._indices, self.view = indices_of(indices), bool(view)
        self.cat_dim = None if cat_dim is None else integer("cat_dim", cat_dim)
        check_view_of(self._indices, self.cat_dim, self.view)
        self._script = [formulas.steps_of(index) for index in self._indices]

    # TorchScript infers the result's type only if none is given.
    def forward(self, x: Tensor):  # type: ignore[no-untyped-def]
        if torch.jit.is_scripting():
            if self.cat_dim is None:
                return formulas.many_windows(x, self._script, self.view)
            else:
                return torch.cat(formulas.many_windows(x, self._script, True), self.cat_dim)
        else:
            return functions.take_slices(x, self._indices, self.cat_dim, self.view)

    def extra_repr(self) -> str:
        return f"{len(self._indices)} windows, cat_dim={self.cat_dim}, view={self.view}"
