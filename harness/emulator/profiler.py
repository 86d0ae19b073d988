"""Counts sectors of global memory and passes over the banks of shared memory."""

from __future__ import annotations

import numpy as np

from tilegrad.harness.emulator.report import SECTOR_BYTES, Counts

BANKS, BANK_BYTES = 32, 4
_ADDRESS_BITS = 48


def _distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)
    return values[np.concatenate(([True], values[1:] != values[:-1]))]


class Profiler:
    def __init__(self) -> None:
        self._sectors: dict[bool, list[np.ndarray]] = {False: [], True: []}

    def global_access(self, counts: Counts, threads: np.ndarray, addresses: np.ndarray, size: int, store: bool) -> None:
        requests = _distinct(threads // 32 << _ADDRESS_BITS | addresses)
        sectors = _distinct(requests // SECTOR_BYTES)
        self._sectors[store].append(_distinct(sectors % (2**_ADDRESS_BITS // SECTOR_BYTES)))
        if store:
            counts.stored_bytes += len(requests) * size
            counts.stored_sectors += len(sectors)
        else:
            counts.loaded_bytes += len(requests) * size
            counts.loaded_sectors += len(sectors)

    def distinct_sectors(self, store: bool) -> int:
        return len(_distinct(np.concatenate(self._sectors[store]))) if self._sectors[store] else 0

    def shared_access(self, counts: Counts, threads: np.ndarray, addresses: np.ndarray, size: int) -> None:
        """A warp is served in phases of at most 128 bytes. Each takes as many passes as its busiest bank has words."""
        width = max(size, BANK_BYTES)
        slots = BANKS * BANK_BYTES // width
        requests = _distinct(threads // slots << 32 | addresses // width)
        phases = requests >> 32
        depths = np.bincount(phases * slots + requests % slots, minlength=(phases[-1] + 1) * slots)
        passes = depths.reshape(-1, slots).max(1)
        counts.shared_wavefronts += int(passes.sum())
        counts.bank_conflicts += int(passes.sum() - np.count_nonzero(passes))
