"""Entries for operators that only move data, and so are linear."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegrad.harness.entry import FLOAT_DTYPES, Entry, as_tuple
from tilegrad.harness.tolerances import Exact

MOVED_VALUES = ("normal", "special", "wide")


def linear_entry(
    name: str,
    function: Callable[..., Any],
    reference: Callable[..., Any],
    cases: Callable[..., Any],
    gradient: Callable[..., Any],
    tolerance: Any = None,
) -> Entry:
    """The second gradient of a linear operator is zero for its inputs, and the operator itself for `grads`."""

    def second_gradient(inputs: Any, grads: Any, cotangents: Any, **options: Any) -> list[Any]:
        return [*map(np.zeros_like, inputs), *as_tuple(reference(*cotangents, **options))]

    dtypes = (*FLOAT_DTYPES, "int8", "int64")
    return Entry(name, function, reference, cases, tolerance or Exact(), gradient, second_gradient, dtypes)
