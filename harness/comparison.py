"""Checks one case: runs an operator and its derivatives, and compares them with the reference."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilegrad.harness.cases import Array, Case
from tilegrad.harness.entry import Entry, as_tuple
from tilegrad.harness.form import Mismatch, check_results
from tilegrad.harness.memory import guarded_allocations, snapshot
from tilegrad.harness.tolerances import Tolerance, ulp
from tilegrad.layers import backend
from tilegrad.triton_kernels.compat import record_launches
from tilegrad.triton_kernels.launch import as_if_large
from tilegrad.triton_kernels.layout import dtype_name, memory_order

_RESULTS = "result", "gradient", "second gradient"


class Outcome(NamedTuple):
    launches: list[str]  # the kernels that computed the checked order
    worst: float  # the largest error, as a fraction of its bound


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def to_numpy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    return (value.double() if value.is_floating_point() else value).cpu().contiguous().numpy().copy()


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = previous


class _Choices:
    """The choices that a case's seed stands for."""

    def __init__(self, seed: int) -> None:
        self.is_plain, self.random = seed == 0, np.random.default_rng(seed)

    def some(self, eligible: Sequence[bool]) -> list[bool]:
        """Most of the eligible, and at least one."""
        picks = [is_eligible and (self.is_plain or self.random.random() < 0.75) for is_eligible in eligible]
        return picks if any(picks) else list(eligible)

    def cotangents(self, results: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A detached result gets one too, so that the reference counts what autograd would leave out."""
        used = self.some([_is_float(result) for result in results])
        return [self._like(result) if use else None for result, use in zip(results, used, strict=True)]

    def _like(self, result: Any) -> Tensor:
        axes = tuple(range(result.dim()))
        layouts: list[dict[str, Any]] = [{"order": memory_order(result.shape, result.stride())}, {}, {"step": 2}]
        layouts += [{"order": tuple(self.random.permutation(len(axes)))}, {"expanded": axes}, {"offset": 1}]
        layout = layouts[0 if self.is_plain else self.random.integers(len(layouts))]
        seed = int(self.random.integers(10**6, 10**7))
        return Array(tuple(result.shape), dtype_name(result.dtype), seed=seed, **layout).build(result.device)


def _differentiate(
    results: Sequence[Any], cotangents: Sequence[Any], variables: Sequence[Any], again: bool
) -> list[Any]:
    """A gradient for each of `variables`: None if it needs none, and zeros if the results do not depend on it."""
    pairs = [
        (out, grad) for out, grad in zip(results, cotangents, strict=True) if grad is not None and out.requires_grad
    ]
    needs = [isinstance(variable, Tensor) and variable.requires_grad for variable in variables]
    needed = [variable for variable, need in zip(variables, needs, strict=True) if need]
    found: Any = [None] * len(needed)
    if pairs:
        outputs, grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, needed, grads, create_graph=again, allow_unused=True)
    filled = (torch.zeros_like(v) if grad is None else grad for v, grad in zip(needed, found, strict=True))
    return [next(filled) if need else None for need in needs]


def _or_zeros(values: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    pairs = zip(values, likes, strict=True)
    return [np.zeros(np.shape(to_numpy(like))) if v is None and like is not None else to_numpy(v) for v, like in pairs]


def check_case(entry: Entry, case: Case, order: int = 0, device: str | None = None, route: str = "triton") -> Outcome:
    """Checks one case, and raises `Mismatch` if it fails. It returns the kernels that ran, and the worst error.

    Args:
        entry, case: the operator, and its inputs.
        order: of the derivative; 0 is the value.
        device: by default a GPU if there is one.
        route: the backend.

    Example:
        >>> check_case(CATALOGUE["channel_shuffle"], Case((Array((2, 4, 3)),), {"groups": 2}), route="torch").worst
        0.0
    """
    choices = _Choices(case.seed)
    inputs = [value.build(device or default_device()) if isinstance(value, Array) else value for value in case.inputs]
    if order:
        for value, need in zip(inputs, choices.some([_is_float(value) for value in inputs]), strict=True):
            if need:
                value.requires_grad_()
    arguments = [[to_numpy(value) for value in inputs]]
    before = [(value, snapshot(value)) for value in inputs if isinstance(value, Tensor)]

    tiles = as_if_large() if case.as_large else contextlib.nullcontext()
    with tiles, backend(route), without_tf32(), guarded_allocations() as guards:
        with record_launches() as launches:
            results: Sequence[Any] = as_tuple(entry.function(*inputs, **case.options))
        check_results(entry, inputs, case.options, results, with_format=route != "auto")
        variables, detached = inputs, []
        for step in range(1, order + 1):
            cotangents = choices.cotangents(results)
            detached += [
                f"{_RESULTS[step - 1]} {index}"
                for index, cotangent in enumerate(cotangents)
                if cotangent is not None and not results[index].requires_grad
            ]
            arguments.append(_or_zeros(cotangents, results if step == 1 else inputs))
            before += [(value, snapshot(value)) for value in cotangents if value is not None]
            again = [value if value is None or step == order else value.requires_grad_() for value in cotangents]
            with record_launches() as launches:
                results = _differentiate(results, again, variables, again=step < order)
            variables = [*inputs, *again]

    if breach := guards.breach():
        raise Mismatch(breach)
    for value, its_bytes in before:
        if not torch.equal(snapshot(value), its_bytes):
            raise Mismatch(f"an input of shape {tuple(value.shape)}, or the memory around it, was changed")
    try:
        with np.errstate(all="ignore"):
            return Outcome(launches, _compare_all(entry, case, results, arguments))
    except Mismatch as mismatch:
        if detached:
            raise Mismatch(f"{mismatch}\n  detached from autograd's graph: {', '.join(detached)}") from None
        raise


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _compare_all(entry: Entry, case: Case, results: Sequence[Any], arguments: list[list[Any]]) -> float:
    order = len(arguments) - 1
    last = max(index for index, value in enumerate(arguments[-1]) if value is not None)

    @functools.cache
    def evaluate(change: Callable[[Any], Any], sign: int) -> tuple[Any, ...]:
        changed: Any = [[value if value is None else change(value) for value in group] for group in arguments]
        if sign < 0:
            changed[-1][last] = -changed[-1][last]
        if order == 0:
            return as_tuple(entry.reference(*changed[0], **case.options))
        derivative: Any = entry.gradient if order == 1 else entry.second_gradient
        return as_tuple(derivative(*changed, **case.options))

    wanted = evaluate(lambda value: value, 1)
    if len(results) != len(wanted):
        raise Mismatch(f"there are {len(results)} results, and the reference has {len(wanted)}")
    tolerance = entry.tolerance(case, order) if callable(entry.tolerance) else entry.tolerance
    worst = 0.0
    for index, (got, want) in enumerate(zip(results, wanted, strict=True)):
        if got is not None:  # Only a gradient that was not asked for is None.
            name = f"{_RESULTS[order]} {index}"
            again = functools.partial(lambda index, *how: np.asarray(evaluate(*how)[index]), index)
            worst = max(worst, compare(name, got, np.asarray(want), tolerance, again))
    return worst


def compare(name: str, result: Tensor, want: np.ndarray, tolerance: Tolerance, reevaluate: Any) -> float:
    """The largest error as a fraction of its bound. Raises `Mismatch`, saying where and how, if that exceeds 1."""
    got = to_numpy(result)
    if got.shape != want.shape:
        raise Mismatch(f"{name} has shape {got.shape}, and the reference's has {want.shape}")
    bound: Any = 0.0
    ratio = np.where(got == want, 0.0, np.inf)
    if result.is_floating_point():
        bound = tolerance.bound(want, result.dtype, reevaluate)
        # Infinity counts as the number after the largest, so that a result on the edge of overflow may go either way.
        largest = np.array(torch.finfo(result.dtype).max)
        edge = largest + ulp(largest, result.dtype)
        error = np.abs(np.clip(got, -edge, edge) - np.clip(want, -edge, edge))
        is_same = (got == want) | (error == 0) | (np.isnan(got) & np.isnan(want))
        is_comparable = np.isfinite(want) & np.isfinite(bound) & np.isfinite(error)
        ratio = np.where(is_same, 0.0, np.where(is_comparable, error / bound, np.inf))
    wrong = np.argwhere(ratio > 1)
    if len(wrong):
        lines = [f"{name}, {dtype_name(result.dtype)} of shape {got.shape}: {len(wrong)} of {got.size} elements differ"]
        for place in map(tuple, wrong[:3].tolist()):
            limit = np.broadcast_to(bound, got.shape)[place]
            lines.append(f"  at {place}: got {got[place].item()!r}, want {want[place].item()!r} within {limit:.3g}")
        if result.is_floating_point() and np.isnan(got[ratio > 1]).any():
            lines.append("  NaN marks memory that was never written, and memory outside the inputs")
        raise Mismatch("\n".join(lines))
    return float(ratio.max(initial=0))
