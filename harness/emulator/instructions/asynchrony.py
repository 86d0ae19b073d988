"""Groups of asynchronous work, which each thread commits and awaits by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilegrad.harness.emulator.instructions.table import instruction
from tilegrad.harness.emulator.machine import Machine
from tilegrad.harness.emulator.parser import Instruction


class _Work(NamedTuple):
    threads: np.ndarray
    groups: np.ndarray
    is_open: np.ndarray
    finish: Callable[[np.ndarray], None]


def defer(op: Instruction, machine: Machine, threads: np.ndarray, finish: Callable[[np.ndarray], None]) -> None:
    """`finish` is called as late as PTX allows, with a mask of those of `threads` that wait."""
    groups = machine.spread(machine.committed[op.name])[threads]
    machine.in_flight[op.name].append(_Work(threads, groups, np.ones(len(threads), bool), finish))


@instruction(r"cp\.async\.commit_group|wgmma\.commit_group\.sync\.aligned")
def commit(op: Instruction, machine: Machine) -> None:
    machine.committed[op.name] = machine.committed[op.name] + machine.active


@instruction(r"cp\.async\.wait_(group|all)|wgmma\.wait_group\.sync\.aligned")
def wait(op: Instruction, machine: Machine) -> None:
    if "wait_all" in op.modifiers:
        commit(op, machine)
    may_stay_open = op.operands[0] if op.operands else 0
    first_open = machine.spread(np.where(machine.active, machine.committed[op.name] - may_stay_open, 0))
    for work in machine.in_flight[op.name]:
        if (is_due := work.is_open & (work.groups < first_open[work.threads])).any():
            work.finish(is_due)
            work.is_open[is_due] = False
    machine.in_flight[op.name] = [work for work in machine.in_flight[op.name] if work.is_open.any()]
