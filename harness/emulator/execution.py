"""Runs a kernel: blocks in batches, and all threads of a batch that are at one instruction together."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilegrad.harness.emulator.global_memory import GlobalMemory
from tilegrad.harness.emulator.instructions import Meaning, meaning_of
from tilegrad.harness.emulator.machine import EVERY_THREAD, Machine
from tilegrad.harness.emulator.parser import Instruction, Kernel, parse
from tilegrad.harness.emulator.profiler import Profiler
from tilegrad.harness.emulator.report import EmulatedLaunch, Fault, Hazard, Place, Unsupported
from tilegrad.harness.emulator.shared_memory import SharedMemory

BATCH_THREADS = 2**14
MAX_JUMPS = 10**6  # in one batch; more is taken for an endless loop
MAX_GRID = (2**31 - 1, 65535, 65535)


class Options(NamedTuple):
    profile: bool = False
    max_blocks: int | None = None
    strict: bool = True  # whether a hazard is a fault


@functools.lru_cache(64)
def load(ptx: str) -> tuple[Kernel, list[Meaning]]:
    """Fails on an unknown instruction even if no thread would reach it."""
    kernel = parse(ptx)
    return kernel, [meaning_of(instruction) for instruction in kernel.instructions]


def _compact(mask: np.ndarray) -> np.ndarray:
    """The same mask, with length 1 on each axis along which it is uniform."""
    if mask.shape[1] > 1 and (mask == mask[:, :1]).all():
        mask = mask[:, :1]
    return mask[:1] if len(mask) > 1 and (mask == mask[:1]).all() else mask


class _Scheduler:
    """Always runs the threads that are furthest behind, which lets those that took different branches meet again."""

    def __init__(self, kernel: Kernel, meanings: list[Meaning], launch: EmulatedLaunch) -> None:
        self.kernel, self.meanings, self.launch = kernel, meanings, launch
        self.current: Instruction = kernel.instructions[0]
        self.ready: dict[int, np.ndarray] = {}
        self.waiting: dict[int, np.ndarray] = {}  # for the rest of their warp or block

    def warn(self, what: str) -> None:
        if not any(known.what == what and self.current.line in known.where for known in self.launch.hazards):
            self.launch.hazards.append(Hazard(what, str(self.current)))

    def run(self, machine: Machine) -> None:
        self.ready = {0: EVERY_THREAD}
        for _ in range(MAX_JUMPS):
            if not self.ready:
                break
            position = min(self.ready)
            self._run_straight(machine, position, self.ready.pop(position))
        if self.ready:
            raise Fault(f"no end after {MAX_JUMPS} jumps")
        if self.waiting:
            self.current = self.kernel.instructions[min(self.waiting)]
            raise Fault("only some threads of a warp or block reach an instruction that needs them all")

    def _send(self, position: int, mask: np.ndarray) -> None:
        if mask.any():
            self.ready[position] = _compact(mask | self.ready.get(position, False))

    def _complete_groups(self, position: int, mask: np.ndarray, size: int) -> np.ndarray:
        """The threads whose whole group has arrived. The others wait."""
        mask = mask | self.waiting.pop(position, False)
        groups = mask.reshape(len(mask), -1, min(size, self.kernel.threads))
        complete = np.broadcast_to(groups.all(2, keepdims=True), groups.shape).reshape(mask.shape)
        if (mask != complete).any():
            self.waiting[position] = mask & ~complete
        return complete

    def _warps_in(self, machine: Machine, mask: np.ndarray) -> int:
        return int(machine.spread(mask).reshape(-1, 32).any(1).sum())

    def _run_straight(self, machine: Machine, position: int, mask: np.ndarray) -> None:
        """Runs up to the next jump, or to where other threads are."""
        warps = self._warps_in(machine, mask)
        while position not in self.ready:
            instruction = self.current = self.kernel.instructions[position]
            execute, group = self.meanings[position]
            if group > 1 and mask.shape[1] > 1:
                mask = self._complete_groups(position, mask, group)
                if not (warps := self._warps_in(machine, mask)):
                    return
            machine.counts = self.launch.by_place[Place(instruction.line, instruction.is_in_loop)]
            machine.counts.warp_instructions += warps
            machine.active, machine.is_partial = mask, bool(self.ready or self.waiting)
            if instruction.predicate:
                machine.active = mask & (machine.read(instruction.predicate, "pred") != instruction.is_negated)
                machine.is_partial = machine.is_partial or not machine.active.all()
            position += 1
            if execute is None:
                if instruction.name == "bra":
                    self._send(self.kernel.labels[instruction.operands[0]], machine.active)
                mask = mask & ~machine.active
                break
            if not instruction.predicate or machine.active.any():
                execute(instruction, machine)
        self._send(position, mask)


def run(
    ptx: str,
    grid: tuple[int, int, int],
    shared_bytes: int,
    arguments: Sequence[int],
    spans: Sequence[tuple[int, int]],
    options: Options,
) -> EmulatedLaunch:
    """`arguments` are the bits of the parameters, and `spans` the ranges of addresses that the kernel may access."""
    kernel, meanings = load(ptx)
    if any(size > limit for size, limit in zip(grid, MAX_GRID, strict=True)):
        raise Fault(f"{kernel.name}: the grid {grid} exceeds {MAX_GRID}")
    total = math.prod(grid)
    count = min(total, options.max_blocks or total)
    blocks = np.arange(total) if count == total else np.sort(np.random.default_rng(0).choice(total, count, False))
    launch = EmulatedLaunch(kernel.name, grid, kernel.threads, count)
    scheduler, profiler = _Scheduler(kernel, meanings, launch), Profiler() if options.profile else None
    memory, parameters = GlobalMemory(spans, scheduler.warn), dict(zip(kernel.parameters, arguments, strict=True))
    step = BATCH_THREADS // kernel.threads
    try:
        with np.errstate(all="ignore"):
            for first in range(0, count, step):
                batch = blocks[first : first + step]
                shared = SharedMemory(len(batch), kernel.threads, shared_bytes, scheduler.warn)
                scheduler.run(Machine(batch, grid, parameters, memory, shared, profiler))
    except (Fault, Unsupported) as error:
        raise type(error)(f"{kernel.name}: {error}, in {scheduler.current}") from None
    if options.strict and launch.hazards:
        raise Fault("\n".join(f"{launch.name}: {what}, in {where}" for what, where in launch.hazards))
    if profiler:
        launch.distinct_loaded_sectors = profiler.distinct_sectors(store=False)
        launch.distinct_stored_sectors = profiler.distinct_sectors(store=True)
    return launch
