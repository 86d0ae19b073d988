"""What the emulator tells its user: errors, hazards and counts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

SECTOR_BYTES = 32


class Fault(AssertionError):
    """The kernel did something that fails, or is undefined, on a GPU. It fails a test as an `assert` would.

    Example:
        >>> issubclass(Fault, AssertionError)
        True
    """


class Unsupported(NotImplementedError):
    """The kernel needs something that is not emulated. This says nothing of the kernel.

    Example:
        >>> with contextlib.suppress(Unsupported), emulated(90), backend("triton"):
        ...     out = TF.channel_shuffle(torch.rand(2, 8, 4, 4), 2)
    """


class Hazard(NamedTuple):
    """An access whose outcome a GPU does not define. The kernel runs on after it."""

    what: str
    where: str


class Place(NamedTuple):
    line: str  # of the kernel's Python source, as in "kernel.py:12"
    is_in_loop: bool


@dataclass
class Counts:
    """What a kernel, or a part of one, did. None of it is a time.

    Example:
        >>> Counts(loaded_bytes=64, loaded_sectors=4).load_efficiency
        0.5
    """

    warp_instructions: int = 0  # of PTX, which ptxas may yet merge or expand
    loaded_bytes: int = 0  # of global memory; those that threads of a warp share count once
    loaded_sectors: int = 0  # summed over the requests of each warp, as if there were no cache
    stored_bytes: int = 0
    stored_sectors: int = 0
    shared_wavefronts: int = 0  # passes over the banks
    bank_conflicts: int = 0  # the wavefronts beyond the fewest possible

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(left + right for left, right in zip(astuple(self), astuple(other), strict=True)))

    @property
    def load_efficiency(self) -> float:
        return self.loaded_bytes / (SECTOR_BYTES * self.loaded_sectors) if self.loaded_sectors else 1.0

    @property
    def store_efficiency(self) -> float:
        return self.stored_bytes / (SECTOR_BYTES * self.stored_sectors) if self.stored_sectors else 1.0


@dataclass
class EmulatedLaunch:
    """One launch. Its counts cover `blocks_run` blocks, and but for instructions they need `profile=True`.

    Example:
        >>> with emulated(90, profile=True) as launches, backend("triton"):
        ...     out = TF.channel_shuffle(torch.rand(2, 8, 4, 4), 2)
        >>> launches[0].counts.stored_bytes
        1024
    """

    name: str
    grid: tuple[int, int, int]
    threads: int
    blocks_run: int
    hazards: list[Hazard] = field(default_factory=list)
    by_place: dict[Place, Counts] = field(default_factory=lambda: defaultdict(Counts), repr=False)
    distinct_loaded_sectors: int = 0
    distinct_stored_sectors: int = 0

    @property
    def counts(self) -> Counts:
        return sum(self.by_place.values(), Counts())

    @property
    def counts_in_loops(self) -> Counts:
        return sum((counts for place, counts in self.by_place.items() if place.is_in_loop), Counts())

    @property
    def by_line(self) -> dict[str, Counts]:
        lines: dict[str, Counts] = {}
        for place, counts in self.by_place.items():
            lines[place.line] = lines.get(place.line, Counts()) + counts
        return lines
