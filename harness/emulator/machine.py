"""The state of a batch of blocks, as instructions see it.

A register is an array of unsigned integers that broadcasts to (blocks, threads), so what is uniform stays small.
Arrays are never changed in place.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import numpy as np

from tilegrad.harness.emulator.global_memory import GlobalMemory
from tilegrad.harness.emulator.parser import Address, Register, bits_of
from tilegrad.harness.emulator.profiler import Profiler
from tilegrad.harness.emulator.report import Counts, Unsupported
from tilegrad.harness.emulator.shared_memory import BASE, SharedMemory

EVERY_THREAD = np.ones((1, 1), bool)
UNDEFINED = 0x7FFD7FFD7FFD7FFD  # in a register that was never written: NaN in every format


@functools.cache
def dtype_of(kind: str) -> np.dtype:
    """What holds a PTX type. Floats are held as their bits."""
    return np.dtype(bool if kind == "pred" else f"{'i' if kind[0] == 's' else 'u'}{bits_of(kind) // 8}")


@functools.cache
def _storage(bits: int) -> np.dtype:
    return dtype_of("pred" if bits == 1 else f"b{bits}")


@functools.lru_cache(4096)
def constant(value: int, dtype: np.dtype) -> np.ndarray:
    return np.full((1, 1), value % 2**64, np.uint64).astype(dtype)


class Machine:
    def __init__(
        self,
        blocks: np.ndarray,
        grid: tuple[int, int, int],
        parameters: dict[str, int],
        memory: GlobalMemory,
        shared: SharedMemory,
        profiler: Profiler | None,
    ) -> None:
        self.blocks, self.shape = blocks, (len(blocks), shared.threads)
        self.parameters, self.memory, self.shared, self.profiler = parameters, memory, shared, profiler
        self.registers: dict[str, np.ndarray] = {}
        self.active = EVERY_THREAD  # the threads that execute the current instruction
        self.is_partial = False  # whether others still need their registers
        self.counts = Counts()  # of the current line of source
        self.in_flight: defaultdict[str, list[Any]] = defaultdict(list)  # asynchronous work, by instruction
        # How many groups of that work each thread has closed.
        self.committed: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros((1, 1), np.int64))
        thread = np.arange(shared.threads)[None, :]
        symbols = {"%tid.x": thread, "%laneid": thread % 32, "%warpid": thread // 32, "%ntid.x": shared.threads}
        symbols |= {"%tid.y": 0, "%tid.z": 0, "global_smem": BASE}
        for axis, size, place in zip("xyz", grid, np.unravel_index(blocks, grid, order="F"), strict=True):
            symbols |= {f"%nctaid.{axis}": size, f"%ctaid.{axis}": place[:, None] if size > 1 else 0}
        self.symbols = {name: np.array(value, np.uint32, ndmin=2) for name, value in symbols.items()}

    def read(self, operand: Any, kind: str) -> np.ndarray:
        dtype = dtype_of(kind)
        if isinstance(operand, Register):
            value = self.registers.get(operand.name)
            if value is None:
                return constant(UNDEFINED, dtype)
            return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
        if isinstance(operand, int):
            return constant(operand, dtype)
        if not isinstance(operand, str) or operand not in self.symbols:
            raise Unsupported(f"the operand {operand} is not emulated")
        return self.symbols[operand].astype(dtype)

    def write(self, target: Register | str, value: np.ndarray) -> None:
        """A value that is narrower than the register is extended as its dtype says."""
        if target == "_":
            return
        if not isinstance(target, Register):
            raise Unsupported(f"the target {target} is not emulated")
        dtype = _storage(target.bits)
        value = value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
        if self.is_partial:
            value = np.where(self.active, value, self.registers.get(target.name, constant(UNDEFINED, dtype)))
        self.registers[target.name] = value

    def spread(self, value: np.ndarray) -> np.ndarray:
        """One entry for each thread of the batch, flat."""
        return (value if value.shape == self.shape else np.broadcast_to(value, self.shape)).ravel()

    def active_threads(self) -> np.ndarray:
        return np.flatnonzero(self.spread(self.active))

    def addresses(self, operand: Address, threads: np.ndarray) -> np.ndarray:
        is_wide = isinstance(operand.base, Register) and operand.base.bits == 64
        kind = "s64" if is_wide else "s32"
        return self.spread(self.read(operand.base, kind) + operand.offset)[threads].astype(np.int64, copy=False)

    def blocks_of(self, threads: np.ndarray) -> np.ndarray:
        return self.blocks[threads // self.shape[1]]
