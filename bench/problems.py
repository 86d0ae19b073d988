"""The kernel calls that a case makes, each apart from the case: to be checked, or tuned, on fresh operands."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilegrad.bench.values import WrongResult, allowed_error, coarsen, fill, relative_error
from tilegrad.harness.memory import guarded_allocations
from tilegrad.layers.core.decision import Part, observe
from tilegrad.layers.core.operator import present
from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.launch import Choice, Plan
from tilegrad.triton_kernels.layout import span_of
from tilegrad.triton_kernels.normalization.planning import plan_run, plan_run_gradients


class Problem(NamedTuple):
    """A call of a planner, without its tensors."""

    part: Part

    @property
    def with_torch(self) -> Callable[..., tuple[Any, ...]]:
        return functools.partial(self.part.with_torch, self.part.attrs, self.part.needs)

    def plans(self, choice: Choice) -> Iterator[tuple[Config, Plan]]:
        """One for each candidate of one of the plan's stages."""
        question = self.part.attrs, self.part.needs, self.part.signature
        return ((config, self.part.planner.build(*question, {choice.key: config})) for config in choice.candidates)

    def new_operands(self) -> tuple[Any, ...]:
        is_run = self.part.planner in (plan_run, plan_run_gradients)
        return tuple(_operand(entry, is_run) for entry in self.part.signature)


def _operand(entry: Any, is_of_a_run: bool) -> Any:
    if not isinstance(entry, tuple):
        return None if entry is type(None) else entry(3)
    shape, strides, dtype, device, misalignment = entry
    first = misalignment // dtype.itemsize
    memory = fill(torch.empty(first + span_of(shape, strides), dtype=dtype, device=device))
    if is_of_a_run:  # A vector may be a variance.
        coarsen(memory.abs_() if len(shape) == 1 else memory)
    return memory.as_strided(shape, strides, first)


@contextlib.contextmanager
def collecting() -> Iterator[dict[Plan, Problem]]:
    """Yields the problems of the plans that run inside the block."""
    problems: dict[Plan, Problem] = {}

    def note(part: Part) -> None:
        if part.plan:
            problems.setdefault(part.plan, Problem(part._replace(operands=())))

    with observe(note):
        yield problems


def check_plan(plan: Plan, operands: Sequence[Any], want: Sequence[torch.Tensor | None]) -> None:
    """`want` is what PyTorch gives for the operands."""
    key = plan.choices[0].key if plan.choices else "an empty call"
    with guarded_allocations() as guards:
        got = present(plan.run(operands))
    tensors = [
        tensor for tensor in (*operands, *got) if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    ]
    allowed = max(
        (allowed_error(it.dtype, allow_tf32=any("conv" in it.key for it in plan.choices)) for it in tensors),
        default=0,
    )
    if breach := guards.breach():
        raise WrongResult(f"{key}: {breach}")
    if (error := relative_error(got, present(want))) > allowed:
        raise WrongResult(f"{key} is wrong by {error:.3g} of the largest value")
