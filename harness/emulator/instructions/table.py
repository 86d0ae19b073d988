"""Finds the function for an opcode. Patterns match whole opcodes, so no modifier is ever ignored unknowingly."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from tilegrad.harness.emulator.machine import Machine
from tilegrad.harness.emulator.parser import Instruction
from tilegrad.harness.emulator.report import Unsupported

Execute = Callable[[Instruction, Machine], None]
WARP, WARP_GROUP, BLOCK = 32, 128, 1024


class Meaning(NamedTuple):
    execute: Execute | None  # None for jumps, which the scheduler does
    group: int  # how many threads must execute it together


_TABLE = [(re.compile(r"bra(\.uni)?|ret|exit"), Meaning(None, 1))]


def instruction(pattern: str, group: int = 1) -> Callable[[Execute], Execute]:
    def enter(execute: Execute) -> Execute:
        _TABLE.append((re.compile(pattern), Meaning(execute, group)))
        return execute

    return enter


@functools.cache
def _find(opcode: str) -> Meaning | None:
    return next((meaning for pattern, meaning in _TABLE if pattern.fullmatch(opcode)), None)


def meaning_of(op: Instruction) -> Meaning:
    if (meaning := _find(op.opcode)) is None:
        raise Unsupported(f"the instruction {op.opcode} is not emulated, in {op}")
    return meaning
