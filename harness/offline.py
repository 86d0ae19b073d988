"""Compiles what a call would launch, for a GPU that this machine need not have, and reads the result."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilegrad.layers.core.counting import touched_bytes
from tilegrad.triton_kernels import compat
from tilegrad.triton_kernels.cards import CARDS, StandIn
from tilegrad.triton_kernels.launch import Launch, standing_in
from tilegrad.triton_kernels.layout import Ints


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
