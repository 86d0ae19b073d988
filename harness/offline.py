"""Compiles what a call would launch, for a GPU that this machine need not have, and reads the result."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tilegrad.triton_kernels import compat
from tilegrad.triton_kernels.assembly.kernel import assemble_kernel
from tilegrad.triton_kernels.cards import CARDS, StandIn
from tilegrad.triton_kernels.launch import Launch, standing_in
from tilegrad.triton_kernels.layout import Ints


def tensor_bytes(values: Any) -> int:
    """The size of the distinct tensors in nested lists and tuples."""
    pending, sizes = [values], {}
    while pending:
        value = pending.pop()
        if isinstance(value, (list, tuple)):
            pending += value
        elif isinstance(value, torch.Tensor):
            sizes[id(value)] = value.numel() * value.itemsize
    return sum(sizes.values())


def touched_bytes(launch: Launch, tensors: tuple[Any, ...]) -> int:
    """Each argument counts once and whole, except that a copy reads no more from a source than it writes."""
    if launch.kernel is not assemble_kernel:
        return sum(map(tensor_bytes, tensors))
    outs, sources = tensors
    return tensor_bytes(outs) + min(tensor_bytes(sources), tensor_bytes(outs) * max(map(len, sources)))


class Compiled(NamedTuple):
    kernel: Any
    grid: Ints
    touched_bytes: int

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def ptx(self) -> str:
        return self.kernel.asm["ptx"]

    @property
    def shared_bytes(self) -> int:
        return self.kernel.metadata.shared

    def registers_and_stack(self) -> tuple[int, int]:
        return compat.registers_and_stack(self.kernel)

    def widest_access(self, kind: str) -> int:
        """In bytes, of the accesses to global memory of one kind: "ld" or "st"."""
        accesses = re.findall(rf"\b{kind}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", self.ptx)
        widths = [int(count or 1) * int(bits) // 8 for count, bits in accesses]
        if kind == "ld":
            widths += [
                int(size, 0) for size in re.findall(r"cp\.async\.c\w\.shared\.global[^;]*?\], (\w+)[,;]", self.ptx)
            ]
        return max(widths, default=0)


@contextlib.contextmanager
def compiling_for(capability: int) -> Iterator[list[Compiled]]:
    """Inside the block meta and CPU tensors are routed as CUDA tensors are, and kernels are compiled, not launched.

    Results hold nothing. This needs the compiler, so TRITON_INTERPRET must not be set.
    """
    if compat.INTERPRETING:
        raise RuntimeError("offline compiles need Triton's compiler; unset TRITON_INTERPRET")
    compiled: list[Compiled] = []

    def compile_only(launch: Launch, tensors: tuple[Any, ...]) -> None:
        compiled.append(Compiled(launch.compile(tensors), launch.grid, touched_bytes(launch, tensors)))

    stand_in = StandIn(CARDS[capability], compile_only, as_gpu=True)
    with compat.driver_for(capability, f"sm_{capability}"), standing_in(stand_in):
        yield compiled
