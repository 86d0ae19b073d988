"""What the harness needs to know of an operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hypothesis.strategies import SearchStrategy

from tilegrad.harness.cases import Case
from tilegrad.harness.tolerances import Tolerance

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Scope(NamedTuple):
    """What a strategy is to draw cases for.

    Args:
        dtype, order, large: as each field below says.

    Example:
        >>> cases = CATALOGUE["divide"].cases(Scope("float32", order=1, large=False))
    """

    dtype: str
    order: int  # of the derivative; 0 is the value
    large: bool  # whether the device can afford sizes of many tiles


@dataclass(frozen=True)
class Entry:
    """An operator, with what it takes to check it.

    Args:
        name: for reports.
        function: takes a case's inputs as tensors.
        reference: takes them as arrays, with floats in float64.
        cases: from a `Scope`, a Hypothesis strategy of `Case`s.
        tolerance: one, or a function of the case and the order that gives one.
        gradient: `(inputs, grads, **options)` gives an array for each input. Without it, no gradient is checked.
        second_gradient: `(inputs, grads, cotangents, **options)` gives the gradients of sum(first gradients *
            cotangents): one for each input, then one for each of `grads`.
        dtypes: to check it in.
        result_dtype: no result may be narrower. By default it is the dtype of the first input of its kind.
        landmarks: from a `Scope`, cases that are checked before the drawn ones.
        format_of: picks the inputs whose memory format the results must have, if those agree on one.

    Example:
        >>> entry = Entry("negative", torch.neg, np.negative, elementwise(), Exact())
    """

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    cases: Callable[[Scope], SearchStrategy[Case]]
    tolerance: Tolerance | Callable[[Case, int], Tolerance]
    gradient: Callable[..., Sequence[Any]] | None = None
    second_gradient: Callable[..., Sequence[Any]] | None = None
    dtypes: Sequence[str] = FLOAT_DTYPES
    result_dtype: str | None = None
    landmarks: Callable[[Scope], Sequence[Case]] = lambda scope: ()
    format_of: Callable[..., Sequence[Any]] | None = None  # takes what `function` takes

    def orders(self, dtype: str) -> range:
        if dtype not in FLOAT_DTYPES or self.gradient is None:
            return range(1)
        return range(3 if self.second_gradient else 2)


def every_input(*inputs: Any, **options: Any) -> Sequence[Any]:
    return inputs


def first_input(*inputs: Any, **options: Any) -> Sequence[Any]:
    return inputs[:1]


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)
