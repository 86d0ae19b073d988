"""Global memory: the tensors of a launch, accessed in place at their real addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tilegrad.harness.emulator.report import Fault
from tilegrad.harness.emulator.tracking import TrackedBytes, agents_of, gather, scatter

WIDEST_ACCESS = 16
MAX_TRACKED_BYTES = 2**30


class _Region:
    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, self.origin = start, end, start - start % WIDEST_ACCESS
        length = end + -end % WIDEST_ACCESS - self.origin
        self.data = np.frombuffer(memoryview((ctypes.c_uint8 * length).from_address(self.origin)), np.uint8)
        self.tracked = TrackedBytes(self.data) if length <= MAX_TRACKED_BYTES else None


class GlobalMemory:
    def __init__(self, spans: Sequence[tuple[int, int]], warn: Callable[[str], None]) -> None:
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        self.regions, self.warn = [_Region(start, end) for start, end in merged], warn
        self.starts = np.array([region.start for region in self.regions], np.int64)
        self.ends = np.array([*(region.end for region in self.regions), 0], np.int64)  # The last is for "before all".

    def _locate(self, addresses: np.ndarray, size: int) -> Iterator[tuple[_Region, slice | np.ndarray, np.ndarray]]:
        """Each region that is accessed, which of the accesses fall in it, and where, in units of `size`."""
        if (misaligned := addresses & (size - 1)).any():
            raise Fault(f"misaligned access of {size} bytes, {misaligned.max()} bytes past a multiple of that")
        first = np.searchsorted(self.starts, addresses.min(), "right") - 1
        if first >= 0 and addresses.max() + size <= self.ends[first]:
            yield self.regions[first], slice(None), (addresses - self.regions[first].origin) // size
            return
        numbers = np.searchsorted(self.starts, addresses, "right") - 1
        if (outside := (numbers < 0) | (addresses + size > self.ends[numbers])).any():
            raise Fault(f"out-of-bounds access of {size} bytes {self._describe(int(addresses[outside][0]))}")
        for number in np.unique(numbers):
            chosen = np.flatnonzero(numbers == number)
            yield self.regions[number], chosen, (addresses[chosen] - self.regions[number].origin) // size

    def _describe(self, address: int) -> str:
        if not self.regions:
            return "with no tensor to access"
        nearest = min(self.regions, key=lambda region: max(region.start - address, address - region.end))
        return f"at byte {address - nearest.start} of the nearest tensor, which spans {nearest.end - nearest.start}"

    def load(self, addresses: np.ndarray, size: int, blocks: np.ndarray | None) -> np.ndarray:
        """A row of bytes for each address. With no `blocks` the access is atomic, and so races with nothing."""
        values = np.empty((len(addresses), size), np.uint8)
        for region, chosen, index in self._locate(addresses, size):
            values[chosen] = gather(region.data, index, size).reshape(-1, size)
            if not region.tracked or blocks is None:
                continue
            if region.tracked.note_read(index, size, agents_of(blocks[chosen], size))[1]:
                self.warn("a block reads global memory that another wrote")
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray, blocks: np.ndarray | None) -> None:
        size = values.shape[1]
        for region, chosen, index in self._locate(addresses, size):
            if not region.tracked or blocks is None:
                scatter(region.data, index, size, values[chosen].ravel())
                continue
            agents = agents_of(blocks[chosen], size)
            was_read, is_shared, differs = region.tracked.write(index, size, agents, values[chosen].ravel())
            if was_read:
                self.warn("a block changes global memory that another read")
            if is_shared:
                self.warn(f"two blocks write {'different values' if differs else 'the same value'} to one address")
            elif differs:
                self.warn("two threads write different values to one address")
