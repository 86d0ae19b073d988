"""Integer arithmetic, logic and bit fields."""

from __future__ import annotations

import numpy as np

from tilegrad.harness.emulator.instructions.table import instruction
from tilegrad.harness.emulator.machine import Machine, dtype_of
from tilegrad.harness.emulator.parser import Instruction, bits_of

INTEGER, BITS = r"\.[su](16|32|64)", r"\.b(16|32|64)"
_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}


def _sources(op: Instruction, machine: Machine) -> list[np.ndarray]:
    return [machine.read(operand, op.type) for operand in op.operands[1:]]


@instruction(rf"(add|sub|min|max|neg|abs){INTEGER}|(and|or|xor|not)({BITS}|\.pred)")
def plain(op: Instruction, machine: Machine) -> None:
    machine.write(op.operands[0], _PLAIN[op.name](*_sources(op, machine)))


@instruction(r"(min|max)\.relu\.s32")
def clamped_extreme(op: Instruction, machine: Machine) -> None:
    machine.write(op.operands[0], np.maximum(_PLAIN[op.name](*_sources(op, machine)), 0))


@instruction(r"(add|min|max)\.[su]16x2")
def packed(op: Instruction, machine: Machine) -> None:
    a, b = (machine.read(operand, "u32") for operand in op.operands[1:])
    half = dtype_of(op.modifiers[0].removesuffix("x2"))
    low, high = (_PLAIN[op.name]((a >> at).astype(half), (b >> at).astype(half)).view(np.uint16) for at in (0, 16))
    machine.write(op.operands[0], high.astype(np.uint32) << 16 | low)


def _high_half(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    bits = 8 * a.itemsize
    if bits < 64:
        return (a.astype(f"{a.dtype.kind}8") * b >> bits).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = (np.divmod(value.view(np.uint64), 2**32) for value in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = (a_high * b_high + (middle >> 32) + ((a_low * b_high + middle % 2**32) >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


@instruction(rf"(mul|mad)\.(lo|hi|wide){INTEGER}")
def multiply(op: Instruction, machine: Machine) -> None:
    a, b, kind = machine.read(op.operands[1], op.type), machine.read(op.operands[2], op.type), op.type
    if "wide" in op.modifiers:
        kind = f"{kind[0]}{2 * bits_of(kind)}"
        a = a.astype(dtype_of(kind))
    product = _high_half(a, b) if "hi" in op.modifiers else a * b
    machine.write(op.operands[0], product + machine.read(op.operands[3], kind) if op.name == "mad" else product)


@instruction(rf"(div|rem){INTEGER}")
def divide(op: Instruction, machine: Machine) -> None:
    """Truncates. Division by zero does not trap, and its result is unspecified: here all ones."""
    a, b = _sources(op, machine)
    remainder = np.fmod(a, b)
    machine.write(op.operands[0], np.where(b == 0, ~b, remainder if op.name == "rem" else (a - remainder) // b))


@instruction(rf"shl{BITS}|shr({BITS}|{INTEGER})")
def shift(op: Instruction, machine: Machine) -> None:
    """NumPy, like PTX, shifts everything out when the count reaches the width."""
    value = machine.read(op.operands[1], op.type)
    count = np.minimum(machine.read(op.operands[2], "u32"), 64).astype(value.dtype)
    machine.write(op.operands[0], value << count if op.name == "shl" else value >> count)


@instruction(r"shf\.[lr]\.(wrap|clamp)\.b32")
def funnel_shift(op: Instruction, machine: Machine) -> None:
    low, high, count = (value.astype(np.uint64) for value in _sources(op, machine))
    count, both = count % 32 if "wrap" in op.modifiers else np.minimum(count, 32), high << 32 | low
    machine.write(op.operands[0], (both << count >> 32 if "l" in op.modifiers else both >> count).astype(np.uint32))


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge)({INTEGER}|{BITS})")
def compare(op: Instruction, machine: Machine) -> None:
    machine.write(op.operands[0], COMPARISONS[op.modifiers[0]](*_sources(op, machine)))


@instruction(r"bfe\.[su](32|64)")
def extract_field(op: Instruction, machine: Machine) -> None:
    value, bits = machine.read(op.operands[1], op.type), bits_of(op.type)
    start, length = ((machine.read(operand, "u32") & 0xFF).astype(value.dtype) for operand in op.operands[2:])
    spare = bits - np.minimum(length, bits)
    machine.write(op.operands[0], value >> start << spare >> spare)


@instruction(r"bfi\.b(32|64)")
def insert_field(op: Instruction, machine: Machine) -> None:
    field, value, start, length = _sources(op, machine)
    mask = ((np.ones_like(length) << (length & 0xFF)) - 1) << (start & 0xFF)
    machine.write(op.operands[0], value & ~mask | field << (start & 0xFF) & mask)


@instruction(r"prmt\.b32")
def permute_bytes(op: Instruction, machine: Machine) -> None:
    low, high, selectors = (value.astype(np.uint64) for value in _sources(op, machine))
    both, result = high << 32 | low, np.zeros((1, 1), np.uint64)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = both >> 8 * (selector & 7) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    machine.write(op.operands[0], result.astype(np.uint32))


@instruction(r"lop3\.b32")
def look_up_logic(op: Instruction, machine: Machine) -> None:
    a, b, c, _ = _sources(op, machine)
    result = np.zeros((1, 1), np.uint32)
    for row in range(8):
        if op.operands[4] >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    machine.write(op.operands[0], result)


@instruction(r"(popc|clz)\.b(32|64)")
def count_bits(op: Instruction, machine: Machine) -> None:
    [value], places = _sources(op, machine), range(bits_of(op.type))
    counted = (value >> place & 1 if op.name == "popc" else value >> place == 0 for place in places)
    machine.write(op.operands[0], np.asarray(sum(counted)).astype(np.uint32))
