"""What a result must be apart from its values: a tensor, wide enough, and in the right memory format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.harness.entry import Entry
from tilegrad.triton_kernels.layout import dtype_name

_CONTIGUOUS = {"contiguous": torch.contiguous_format}
_FORMATS = {  # by rank
    4: _CONTIGUOUS | {"channels_last": torch.channels_last},
    5: _CONTIGUOUS | {"channels_last_3d": torch.channels_last_3d},
}


class Mismatch(AssertionError):
    """A kernel gave a wrong result, or touched memory that is not its own.

    Example:
        >>> case = Case((Array((2,)),))
        >>> check_case(Entry("wrong", torch.neg, np.positive, elementwise(), Exact()), case, device="cpu")
        Traceback (most recent call last):
        tilegrad.harness.form.Mismatch: result 0, float32 of shape (2,): 2 of 2 elements differ...
    """


def check_results(
    entry: Entry, inputs: Sequence[Any], options: dict[str, Any], results: Sequence[Any], with_format: bool
) -> None:
    for index, result in enumerate(results):
        if not isinstance(result, Tensor):
            raise Mismatch(f"result {index} is {result!r}, not a tensor")
        due = _due_dtype(entry, inputs, result.dtype)
        if _is_narrower(result.dtype, due):
            raise Mismatch(
                f"result {index} is {dtype_name(result.dtype)}, which is narrower than {dtype_name(due)}; "
                "if that is meant, say so with the entry's result_dtype"
            )
        if with_format and entry.format_of:
            _check_format(index, result, entry.format_of(*inputs, **options))


def _due_dtype(entry: Entry, inputs: Sequence[Any], got: torch.dtype) -> torch.dtype:
    if entry.result_dtype:
        return getattr(torch, entry.result_dtype)
    dtypes = [value.dtype for value in inputs if isinstance(value, Tensor)]
    alike = (dtype for dtype in dtypes if dtype.is_floating_point == got.is_floating_point)
    return next(alike, torch.float32 if got.is_floating_point else got)


def _is_narrower(got: torch.dtype, due: torch.dtype) -> bool:
    """A narrow float would be held to a wider bound, and a narrow integer would pass on small values."""
    if got.is_floating_point and due.is_floating_point:
        return torch.finfo(got).eps > torch.finfo(due).eps or torch.finfo(got).max < torch.finfo(due).max
    return got != torch.bool and got.itemsize < due.itemsize


def _check_format(index: int, result: Tensor, leaders: Sequence[Any]) -> None:
    tensors = [leader for leader in leaders if isinstance(leader, Tensor)]
    if (
        not tensors
        or not result.numel()
        or any(tensor.dim() != result.dim() or min(tensor.shape, default=0) < 2 for tensor in tensors)
    ):
        return  # An axis of length 1 may lie anywhere, and so leaves the format open.
    for name, memory_format in _FORMATS.get(result.dim(), _CONTIGUOUS).items():
        is_due = all(tensor.is_contiguous(memory_format=memory_format) for tensor in tensors)
        if is_due and not result.is_contiguous(memory_format=memory_format):
            raise Mismatch(f"result {index} has strides {result.stride()}, and must be {name} like its input")
