"""Barriers, and exchanges between the lanes of a warp."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilegrad.harness.emulator.instructions.table import BLOCK, WARP, instruction
from tilegrad.harness.emulator.machine import Machine
from tilegrad.harness.emulator.parser import Instruction
from tilegrad.harness.emulator.report import Unsupported

REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _by_warp(machine: Machine, value: np.ndarray) -> np.ndarray:
    return machine.spread(value).reshape(-1, WARP)


def _require_whole_warp(machine: Machine, members: Any) -> None:
    if (machine.active & (machine.read(members, "s32") != -1)).any():
        raise Unsupported("operations on a part of a warp are not emulated")


def _write_to_all_lanes(op: Instruction, machine: Machine, value: np.ndarray) -> None:
    machine.write(op.operands[0], np.repeat(value, WARP).reshape(machine.shape))


@instruction(r"(bar|barrier)(\.cta)?\.sync(\.aligned)?", BLOCK)
def barrier(op: Instruction, machine: Machine) -> None:
    if len(op.operands) > 1:
        raise Unsupported("barriers for a part of a block are not emulated")
    machine.shared.barrier(np.broadcast_to(machine.active, machine.shape)[:, 0])


@instruction(r"bar\.warp\.sync|wgmma\.fence\.sync\.aligned", WARP)
@instruction(r"fence\.proxy\.async(\.shared::cta)?|membar\.(cta|gl|sys)|fence\.(sc|acq_rel)\.(cta|gpu|sys)")
def order(op: Instruction, machine: Machine) -> None:
    """Here lanes run in step and memory is coherent, so these have nothing to do."""


@instruction(r"shfl\.sync\.(bfly|idx|up|down)\.b32", WARP)
def shuffle(op: Instruction, machine: Machine) -> None:
    target, source, which, control, members = op.operands
    _require_whole_warp(machine, members)
    lane, mode = machine.read("%laneid", "s32"), op.modifiers[1]
    which, control = machine.read(which, "s32") & 31, machine.read(control, "s32")
    segment = control >> 8 & 31
    limit = lane & segment | control & 31 & ~segment
    other = {"bfly": lane ^ which, "idx": lane & segment | which & ~segment, "up": lane - which, "down": lane + which}
    is_valid = other[mode] >= limit if mode == "up" else other[mode] <= limit
    threads = machine.read("%tid.x", "s32") - lane + np.where(is_valid, other[mode], lane)
    value = np.broadcast_to(machine.read(source, "b32"), machine.shape)
    if isinstance(target, list):
        machine.write(target[1], is_valid)
        target = target[0]
    machine.write(target, value.take(threads[0], 1) if len(threads) == 1 else np.take_along_axis(value, threads, 1))


@instruction(r"redux\.sync\.((add|min|max)\.[su]32|(and|or|xor)\.b32)", WARP)
def reduce(op: Instruction, machine: Machine) -> None:
    _require_whole_warp(machine, op.operands[2])
    values = _by_warp(machine, machine.read(op.operands[1], op.type))
    _write_to_all_lanes(op, machine, REDUCTIONS[op.modifiers[1]].reduce(values, 1, values.dtype))


@instruction(r"vote\.sync\.((all|any)\.pred|ballot\.b32)", WARP)
def vote(op: Instruction, machine: Machine) -> None:
    _require_whole_warp(machine, op.operands[2])
    ballot = np.packbits(_by_warp(machine, machine.read(op.operands[1], "pred")), 1, "little").view(np.uint32)
    _write_to_all_lanes(op, machine, {"ballot": ballot, "any": ballot != 0, "all": ~ballot == 0}[op.modifiers[1]])
