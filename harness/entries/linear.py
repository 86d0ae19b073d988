"""Entries for operators that only move data, and so are linear."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegrad.harness.cases import Case
from tilegrad.harness.entry import FLOAT_DTYPES, Entry, Scope, as_tuple, every_input
from tilegrad.harness.tolerances import Exact

MOVED_VALUES = ("normal", "special", "wide")


def linear_entry(
    name: str,
    function: Callable[..., Any],
    reference: Callable[..., Any],
    cases: Callable[..., Any],
    gradient: Callable[..., Any],
    landmarks: Callable[[Scope], Sequence[Case]],
    tolerance: Any = None,
    format_of: Callable[..., Sequence[Any]] = every_input,
) -> Entry:
    """The second gradient of a linear operator is zero for its inputs, and the operator itself for `grads`."""

    def second_gradient(inputs: Any, grads: Any, cotangents: Any, **options: Any) -> list[Any]:
        return [*map(np.zeros_like, inputs), *as_tuple(reference(*cotangents, **options))]

    dtypes = (*FLOAT_DTYPES, "int8", "int64")
    known = name, function, reference, cases, tolerance or Exact(), gradient, second_gradient, dtypes
    return Entry(*known, landmarks=landmarks, format_of=format_of)
