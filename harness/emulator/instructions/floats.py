"""Floating-point arithmetic, comparisons and conversions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegrad.harness.emulator.floating import ROUNDINGS, decode, encode, flushed, fused_multiply_add, sticky_sum
from tilegrad.harness.emulator.instructions.integers import COMPARISONS
from tilegrad.harness.emulator.instructions.table import instruction
from tilegrad.harness.emulator.machine import Machine, dtype_of
from tilegrad.harness.emulator.parser import Instruction, bits_of

FLOAT, NARROW, INTEGER = r"\.(b?f16(x2)?|f32|f64)", r"\.(b?f16(x2)?|f32)", r"\.[su](8|16|32|64)"
SCALAR, ROUND, FTZ, SAT = r"\.(b?f16|f32|f64)", r"\.r[nzmp]", r"(\.ftz)?", r"(\.sat)?"
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _rounding(op: Instruction) -> str:
    return next((modifier for modifier in op.modifiers if modifier in ROUNDINGS), "rn")


def _values(op: Instruction, machine: Machine, operand: Any, kind: str) -> list[np.ndarray]:
    """One value, or the low and the high one of a packed pair."""
    bits, scalar = machine.read(operand, kind), kind.removesuffix("x2")
    parts = [bits] if scalar == kind else [bits.astype(np.uint16), (bits >> 16).astype(np.uint16)]
    values = [decode(part, scalar) for part in parts]
    return [flushed(value, scalar) for value in values] if "ftz" in op.modifiers else values


def _write(op: Instruction, machine: Machine, values: list[np.ndarray], kind: str) -> None:
    scalar = kind.removesuffix("x2")
    if "sat" in op.modifiers:
        values = [np.clip(np.nan_to_num(value), 0, 1) for value in values]
    if "ftz" in op.modifiers:
        values = [flushed(value, scalar) for value in values]
    low, *high = (encode(value, scalar, _rounding(op)) for value in values)
    machine.write(op.operands[0], high[0].astype(np.uint32) << 16 | low if high else low)


def _apply(op: Instruction, machine: Machine, function: Callable[..., np.ndarray]) -> None:
    sources = (_values(op, machine, operand, op.type) for operand in op.operands[1:])
    _write(op, machine, [function(*values) for values in zip(*sources, strict=True)], op.type)


@instruction(rf"(add|sub|mul)(\.rn)?{FTZ}{SAT}\.f(32|64)|(div|rcp|sqrt)\.rn{FTZ}\.f(32|64)")
def native(op: Instruction, machine: Machine) -> None:
    _apply(op, machine, _FUNCTIONS[op.name])


@instruction(rf"(add|sub)({ROUND})?{FTZ}{SAT}{NARROW}")
def rounded_sum(op: Instruction, machine: Machine) -> None:
    _apply(op, machine, lambda a, b: sticky_sum(a, b if op.name == "add" else -b))


@instruction(rf"(mul|div|rcp|sqrt)({ROUND})?{FTZ}{SAT}{NARROW}")
@instruction(rf"(rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh)\.approx{FTZ}{FLOAT}")
def through_float64(op: Instruction, machine: Machine) -> None:
    """The approximate functions come out correctly rounded, which is better than a GPU's."""
    _apply(op, machine, lambda *values: _FUNCTIONS[op.name](*(value.astype(np.float64) for value in values)))


@instruction(rf"fma{ROUND}{FTZ}{SAT}{NARROW}|fma\.rn\.f64")
def multiply_add(op: Instruction, machine: Machine) -> None:
    _apply(op, machine, fused_multiply_add)


@instruction(rf"div\.(approx|full){FTZ}\.f32")
def approximate_division(op: Instruction, machine: Machine) -> None:
    """A product with a rounded reciprocal: as inexact as a GPU's, though not in the same bits."""

    def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if "approx" in op.modifiers:
            a = np.where(np.abs(b) > 2.0**126, a * 0, a)
        fraction, exponent = np.frexp(b)
        return np.ldexp(a.astype(np.float64) * (1 / fraction), -exponent)

    _apply(op, machine, divide)


@instruction(rf"(neg|abs){FTZ}{FLOAT}")
def change_sign(op: Instruction, machine: Machine) -> None:
    _apply(op, machine, np.negative if op.name == "neg" else np.abs)


@instruction(r"copysign\.f(32|64)")
def copy_sign(op: Instruction, machine: Machine) -> None:
    _apply(op, machine, lambda sign, value: np.copysign(value, sign))


@instruction(rf"(min|max){FTZ}(\.NaN)?{FLOAT}")
def extreme(op: Instruction, machine: Machine) -> None:
    def pick(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        is_less = (a < b) | ((a == b) & np.signbit(a))
        chosen = np.where(is_less == (op.name == "min"), a, b)
        return np.where(np.isnan(a) | np.isnan(b), np.nan if "NaN" in op.modifiers else np.fmax(a, b), chosen)

    _apply(op, machine, pick)


@instruction(rf"setp\.((eq|ne|lt|le|gt|ge)u?|num|nan){FTZ}{FLOAT}")
def compare(op: Instruction, machine: Machine) -> None:
    test, targets = op.modifiers[0], op.operands[0] if op.type.endswith("x2") else op.operands[:1]
    left, right = (_values(op, machine, operand, op.type) for operand in op.operands[1:])
    for target, a, b in zip(targets, left, right, strict=True):
        is_unordered = np.isnan(a) | np.isnan(b)
        if test in ("num", "nan"):
            machine.write(target, is_unordered == (test == "nan"))
        else:
            machine.write(target, np.where(is_unordered, test.endswith("u"), COMPARISONS[test[:2]](a, b)))


@instruction(rf"cvt({ROUND})?{FTZ}{SAT}{NARROW}{SCALAR}|cvt{FTZ}\.f64{SCALAR}|cvt\.rna?\.tf32\.f32")
def float_to_float(op: Instruction, machine: Machine) -> None:
    """Of two sources, the first goes to the high half."""
    _write(op, machine, [_values(op, machine, operand, op.type)[0] for operand in op.operands[:0:-1]], op.types[0])


@instruction(rf"cvt{ROUND}i{FTZ}{SAT}({SCALAR}|{INTEGER}){SCALAR}")
def float_to_whole(op: Instruction, machine: Machine) -> None:
    [value], kind = _values(op, machine, op.operands[1], op.type), op.types[0]
    whole = ROUNDINGS[op.modifiers[0][:2]](value.astype(np.float64))
    if kind[0] not in "su":
        _write(op, machine, [whole], kind)
        return
    limits, is_wide = np.iinfo(dtype_of(kind)), op.type == "f64" or bits_of(kind) == 64
    result = np.where(whole >= limits.max, limits.max, np.maximum(whole, limits.min).astype(limits.dtype))
    for_nan = np.array(is_wide << limits.bits - 1, np.uint64).astype(limits.dtype)
    machine.write(op.operands[0], np.where(np.isnan(whole), for_nan, result))


@instruction(rf"cvt{ROUND}{NARROW}{INTEGER}|cvt\.rn\.f64{INTEGER}")
def integer_to_float(op: Instruction, machine: Machine) -> None:
    value = machine.read(op.operands[1], op.type)
    if value.itemsize == 8 and op.types[0] != "f64":
        value = sticky_sum(value >> 32 << 32, value & 0xFFFFFFFF)
    _write(op, machine, [value.astype(np.float64)], op.types[0])
