"""Moves between registers."""

from __future__ import annotations

import numpy as np

from tilegrad.harness.emulator.instructions.table import instruction
from tilegrad.harness.emulator.machine import Machine, constant, dtype_of
from tilegrad.harness.emulator.parser import Instruction, bits_of


@instruction(r"mov\.(pred|[bsuf](16|32|64))|cvta(\.to)?\.global\.u64")
def move(op: Instruction, machine: Machine) -> None:
    """Also packs a vector of registers into one, and unpacks it."""
    target, source = op.operands
    if isinstance(source, list):
        width, value = bits_of(op.type) // len(source), constant(0, dtype_of(op.type))
        for place, part in enumerate(source):
            value = value | machine.read(part, f"b{width}").astype(value.dtype) << place * width
    else:
        value = machine.read(source, op.type)
    if isinstance(target, list):
        width = bits_of(op.type) // len(target)
        for place, part in enumerate(target):
            machine.write(part, (value >> place * width).astype(dtype_of(f"b{width}")))
    else:
        machine.write(target, value)


@instruction(r"selp\.[bsuf](16|32|64)")
def select(op: Instruction, machine: Machine) -> None:
    target, a, b, condition = op.operands
    machine.write(target, np.where(machine.read(condition, "pred"), machine.read(a, op.type), machine.read(b, op.type)))


@instruction(r"cvt(\.[su](8|16|32|64)){2}")
def resize(op: Instruction, machine: Machine) -> None:
    machine.write(op.operands[0], machine.read(op.operands[1], op.type).astype(dtype_of(op.types[0])))


@instruction(r"ld\.param(::entry)?\.[bsuf](8|16|32|64)")
def load_parameter(op: Instruction, machine: Machine) -> None:
    target, (name, offset) = op.operands
    machine.write(target, constant(machine.parameters[name] >> 8 * offset, dtype_of(op.type)))
