"""Makes memory faults visible: unwritten outputs, stores out of bounds, and changed inputs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

MARGIN_BYTES = 2**14
GUARD = 0xA5
_ALLOCATORS = [(torch, name) for name in ("empty", "empty_like", "empty_strided")]
_ALLOCATORS += [(torch.Tensor, name) for name in ("new_empty", "new_empty_strided")]  # type: ignore[misc]


def _poison_byte(dtype: torch.dtype) -> int:
    """All ones is NaN in every floating-point type. As an integer it is -1, which could be the right answer."""
    return 0xFF if dtype.is_floating_point or dtype.is_complex else 1 if dtype == torch.bool else 0x5A


def poison(buffer: torch.Tensor) -> torch.Tensor:
    buffer.view(torch.uint8).fill_(_poison_byte(buffer.dtype))
    return buffer


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor's whole buffer; if that is huge, those of its elements."""
    if tensor.untyped_storage().nbytes() > 2**30:
        return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return tensor.new_zeros(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone()


class Guards:
    """The buffers that were allocated under `guarded_allocations`."""

    def __init__(self) -> None:
        self.buffers: list[tuple[torch.Tensor, torch.Size]] = []

    def around(self, allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def guarded(*args: Any, **kwargs: Any) -> torch.Tensor:
            tensor = allocate(*args, **kwargs)
            size = tensor.untyped_storage().nbytes()
            if size and not tensor.is_meta:
                buffer = torch.full((size + 2 * MARGIN_BYTES,), GUARD, dtype=torch.uint8, device=tensor.device)
                buffer[MARGIN_BYTES:-MARGIN_BYTES] = _poison_byte(tensor.dtype)
                with torch.no_grad():
                    tensor.set_(
                        buffer.untyped_storage(), MARGIN_BYTES // tensor.itemsize, tensor.shape, tensor.stride()
                    )  # type: ignore[call-overload]
                self.buffers.append((buffer, tensor.shape))
            return tensor

        return guarded

    def breach(self) -> str | None:
        for buffer, shape in self.buffers:
            for side, margin in (("before the start", buffer[:MARGIN_BYTES]), ("past the end", buffer[-MARGIN_BYTES:])):
                if count := int((margin != GUARD).sum()):
                    return f"{count} bytes were written {side} of a buffer of shape {tuple(shape)}"
        return None


@contextlib.contextmanager
def guarded_allocations() -> Iterator[Guards]:
    """Poisons what `torch.empty` and its kin return, on any thread, and puts a guard band on each side of it."""
    guards = Guards()
    with contextlib.ExitStack() as stack:
        for owner, name in _ALLOCATORS:
            stack.enter_context(mock.patch.object(owner, name, guards.around(getattr(owner, name))))
        yield guards
