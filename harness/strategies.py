"""Hypothesis strategies for shapes, layouts and values. They shrink towards small, dense and ordinary."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from hypothesis import strategies as st

from tilegrad.harness.cases import Array, Case
from tilegrad.harness.entry import Scope
from tilegrad.triton_kernels.layout import Ints

# On each side of the sizes of vectors, warps and tiles.
SIZES = (2, 3, 1, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 63, 64, 65, 129, 257, 1025)
LARGE_SIZES = (*SIZES, 56, 196, 784, 1024, 2049, 4096, 70001)

CHANNELS_LAST = (0, 2, 3, 1)

seeds = st.integers(0, 999)


def rarely(one_in: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (one_in - 1) + [True])


def sizes(scope: Scope, most: int | None = None) -> st.SearchStrategy[int]:
    return st.sampled_from([size for size in (LARGE_SIZES if scope.large else SIZES) if most is None or size <= most])


@st.composite
def shapes(draw: st.DrawFn, scope: Scope, min_rank: int = 0, max_rank: int = 5, scale: int = 1) -> Ints:
    """Shapes of a few tiles in the interpreter and many on a GPU, when multiplied by `scale`. Some are empty.

    Args:
        scope: says whether the device can afford large ones.
        min_rank, max_rank: bound the number of axes.
        scale: how many times its size the operator makes of one.

    Example:
        >>> matrices = shapes(Scope("float32", 0, large=False), min_rank=2, max_rank=2)
    """
    room = (2**21 if scope.large else 2**13) // scale
    ranks = sorted(range(min_rank, max_rank + 1), key=lambda rank: abs(rank - 2.4))
    shape: list[int] = []
    for _ in range(draw(st.sampled_from(ranks))):
        shape.append(draw(sizes(scope, max(1, room // math.prod(shape)))))
    is_empty = draw(rarely(16))
    return tuple(draw(st.permutations([0, *shape[1:]] if shape and is_empty else shape)))


@st.composite
def arrays(draw: st.DrawFn, shape: Sequence[int], dtype: str, values: Sequence[str] = ("normal",)) -> Array:
    """An array of this shape in any layout, with one of the given kinds of values.

    Args:
        shape, dtype: of each `Array`.
        values: kinds, as `Array` has them.

    Example:
        >>> operands = arrays((2, 3), "float16", values=["normal", "special"])
    """
    rank, layout = len(shape), dict[str, Any]()
    axes = st.integers(0, rank - 1) if rank else st.nothing()
    if rank > 1 and draw(st.booleans()):
        channels_last = (0, *range(2, rank), 1)
        layout["order"] = tuple(draw(st.permutations(range(rank)))) if draw(rarely(3)) else channels_last
    if rank and draw(st.booleans()):
        kind = draw(st.sampled_from(["gap", "offset", "step", "expanded", "far"]))
        if kind == "gap":
            layout.update(gap=draw(axes), offset=draw(st.sampled_from([0, 8, 1])))
        elif kind == "expanded":
            layout["expanded"] = tuple(sorted(draw(st.sets(axes, min_size=1))))
        elif kind == "far":
            layout["far"] = dtype in ("float16", "bfloat16", "int8", "uint8")  # 4 GB at most
        else:
            layout[kind] = draw(st.integers(2, 3))
    return Array(tuple(shape), dtype, values=draw(st.sampled_from(values)), seed=draw(seeds), **layout)


@st.composite
def cases_of(draw: st.DrawFn, inputs: Sequence[Any], **options: Any) -> Case:
    """A case with a value from each of the strategies in `inputs`. Their arrays get seeds that differ."""
    drawn = [draw(strategy) for strategy in inputs]
    for index, value in enumerate(drawn):
        if isinstance(value, Array):
            drawn[index] = dataclasses.replace(value, seed=value.seed + 1000 * index)
    return Case(tuple(drawn), options, draw(seeds))


def in_channels_last(*all_shapes: Ints, **options: Any) -> Callable[[Scope], list[Case]]:
    """A landmark for the value: inputs of these shapes in channels_last, a format that the results must keep."""

    def landmarks(scope: Scope) -> list[Case]:
        inputs = (Array(shape, scope.dtype, CHANNELS_LAST, seed=seed) for seed, shape in enumerate(all_shapes))
        return [] if scope.order else [Case(tuple(inputs), options)]

    return landmarks


def elementwise(
    inputs: int = 1, values: Sequence[str] = ("normal", "special"), contiguous: bool = False
) -> Callable[[Scope], st.SearchStrategy[Case]]:
    """An entry's `cases`, for a function of tensors of one shape.

    Args:
        inputs: how many tensors.
        values: kinds, as `Array` has them.
        contiguous: for a function that takes no strides.

    Example:
        >>> entry = Entry("maximum", torch.maximum, np.maximum, elementwise(inputs=2), Exact())
    """

    def operand(shape: Ints, dtype: str) -> st.SearchStrategy[Array]:
        if contiguous:
            return st.builds(Array, st.just(shape), st.just(dtype), values=st.sampled_from(values), seed=seeds)
        return arrays(shape, dtype, values)

    return lambda scope: shapes(scope).flatmap(lambda shape: cases_of([operand(shape, scope.dtype)] * inputs))
