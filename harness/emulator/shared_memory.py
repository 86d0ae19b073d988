"""The shared memory of a batch of blocks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilegrad.harness.emulator.report import Fault
from tilegrad.harness.emulator.tracking import NOBODY, SETTLED, TrackedBytes, agents_of, gather, scatter

BASE = 1024  # as on a GPU, which reserves the first kilobyte
POISON = 0xFF  # NaN in every format


class SharedMemory:
    """Accesses name their threads by number through the batch, which gives both the block and the warp."""

    def __init__(self, blocks: int, threads: int, size: int, warn: Callable[[str], None]) -> None:
        self.threads, self.size, self.pitch, self.warn = threads, size, size + -size % 16, warn
        self.bytes = TrackedBytes(np.full(blocks * self.pitch, POISON, np.uint8))

    def _index(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        offsets = addresses - BASE
        if (misaligned := offsets & (size - 1)).any():
            raise Fault(f"misaligned shared access of {size} bytes, {misaligned.max()} bytes past a multiple of that")
        if (outside := (offsets < 0) | (offsets + size > self.size)).any():
            raise Fault(f"out-of-bounds shared access of {size} bytes at byte {offsets[outside][0]} of {self.size}")
        return (threads // self.threads * self.pitch + offsets) // size

    def load(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        index = self._index(threads, addresses, size)
        is_unwritten, is_racing = self.bytes.note_read(index, size, agents_of(threads // 32, size))
        if is_unwritten:
            self.warn("a read of shared memory that is uninitialised, or that a copy may not have reached")
        if is_racing:
            self.warn("a warp reads shared memory that another wrote, with no barrier between")
        return gather(self.bytes.data, index, size).reshape(-1, size)

    def store(self, threads: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> None:
        size = values.shape[1]
        index = self._index(threads, addresses, size)
        was_read, is_shared, differs = self.bytes.write(index, size, agents_of(threads // 32, size), values.ravel())
        if was_read:
            self.warn("a warp changes shared memory that another read, with no barrier between")
        if is_shared and differs:  # After a reduction a warp's own lanes may store results that are rounded apart.
            self.warn("different values are written to one shared address, with no barrier between")

    def begin_copy(self, threads: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> None:
        """An asynchronous copy may land at once, and yet its target is undefined until it is awaited."""
        self.store(threads, addresses, values)
        size = values.shape[1]
        index = self._index(threads, addresses, size)
        scatter(self.bytes.data, index, size, np.full(values.size, POISON, np.uint8))
        scatter(self.bytes.writer, index, size, np.full(values.size, NOBODY, np.uint16))

    def barrier(self, blocks: np.ndarray) -> None:
        """Orders all accesses so far, in the blocks of a mask."""
        writer, reader = (marks.reshape(len(blocks), self.pitch) for marks in (self.bytes.writer, self.bytes.reader))
        chosen = slice(None) if blocks.all() else blocks
        writer[chosen], reader[chosen] = np.minimum(writer[chosen], SETTLED), NOBODY
