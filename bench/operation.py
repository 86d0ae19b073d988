"""An operator as the benchmark calls it: as a function, as a module, and as PyTorch users write it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilegrad.triton_kernels.layout import Ints

Function = Callable[..., Any]


class Operation(NamedTuple):
    shapes: Sequence[Ints]  # of the inputs
    function: Function
    eager: Function
    module: Callable[..., Function] | None = None  # from the inputs, a module to call with them
    phases: tuple[str, ...] = ("forward", "backward", "step")
    autocast: bool = False  # with its parameters in float32
    maps: int = 1  # the first inputs, which are no parameters
