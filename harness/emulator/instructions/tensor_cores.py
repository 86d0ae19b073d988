"""Matrix products: `mma` of a warp, and Hopper's `wgmma` of four.

Products are exact and each instruction truncates its sum once. Real tensor cores also truncate the terms.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tilegrad.harness.emulator.floating import decode, encode
from tilegrad.harness.emulator.instructions.asynchrony import defer
from tilegrad.harness.emulator.instructions.table import WARP, WARP_GROUP, instruction
from tilegrad.harness.emulator.machine import Machine, dtype_of
from tilegrad.harness.emulator.parser import Instruction
from tilegrad.harness.emulator.report import Unsupported

CHUNK_BYTES = 16
_SWIZZLE_BYTES = np.array([CHUNK_BYTES, 128, 64, 32])  # by the descriptor's mode; 0 is none


def _shape(op: Instruction) -> list[int]:
    return [int(size) for size in re.findall(r"m(\d+)n(\d+)k(\d+)", op.opcode)[0]]


def _registers(machine: Machine, operands: list[Any], kind: str) -> np.ndarray:
    """Values by register, warp, lane // 4, and lane % 4 together with the place in the register."""
    bits = np.stack([machine.spread(machine.read(operand, "b64" if kind == "f64" else "b32")) for operand in operands])
    values = decode(bits.view(dtype_of(kind)), kind).astype(np.float64)
    return values.reshape(len(operands), bits.shape[1] // WARP, 8, -1)


def _factor(machine: Machine, operands: list[Any], kind: str, rows: int) -> np.ndarray:
    """Each warp's (rows, k) matrix. Registers hold tiles of 8 rows, first downwards and then along k."""
    values = _registers(machine, operands, kind)
    tiles = values.reshape(-1, rows // 8, *values.shape[1:])
    return tiles.transpose(2, 1, 3, 0, 4).reshape(values.shape[1], rows, -1)


def _accumulate(op: Instruction, machine: Machine, products: np.ndarray, addends: list[Any], keep: Any = True) -> None:
    """A lane holds two neighbours in each 8x8 tile of the result. Tiles run first downwards and then across."""
    warps, rows, columns = products.shape
    by_register = products.reshape(warps, rows // 8, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    earlier = _registers(machine, addends, op.types[0]).reshape(-1, *machine.shape)
    totals = by_register.reshape(earlier.shape) + np.where(keep, earlier, 0)
    if op.types[0] == "f32":  # It overflows to infinity, although it truncates.
        totals = np.where(np.abs(totals) >= 2.0**128, totals * np.inf, totals)
    for target, total in zip(op.operands[0], encode(totals, op.types[0], "rz"), strict=True):
        machine.write(target, total)


@instruction(r"mma\.sync\.aligned\.m16n8k(4|8|16)\.row\.col\.f32(\.(b?f16|tf32)){2}\.f32", WARP)
@instruction(r"mma\.sync\.aligned\.m(8|16)n8k(4|8|16)\.row\.col(\.f64){4}", WARP)
def warp_product(op: Instruction, machine: Machine) -> None:
    _, a, b, addends = op.operands
    left, right = _factor(machine, a, op.types[1], _shape(op)[0]), _factor(machine, b, op.types[2], 8)
    _accumulate(op, machine, left @ right.swapaxes(1, 2), addends)


def _chunk_addresses(descriptors: np.ndarray, rows: int, depth: int, itemsize: int, is_transposed: bool) -> np.ndarray:
    """Where the 16-byte chunks of each warp group's matrix lie: by (row, k), or if transposed by (k, row)."""
    descriptors = descriptors[:, None, None]
    start, leading, stride = ((descriptors >> shift & 0x3FFF) * CHUNK_BYTES for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptors >> 62 & 3]
    if (descriptors >> 49 & 7).any():
        raise Unsupported("matrix descriptors with a base offset are not emulated")
    lines, length = (depth, rows) if is_transposed else (rows, depth)
    line, byte = np.arange(lines)[:, None], np.arange(0, length * itemsize, CHUNK_BYTES)[None, :]
    if is_transposed:
        leading, stride = np.where(width == CHUNK_BYTES, (stride, leading), (leading, stride))
    addresses = start + line % 8 * width + line // 8 * stride + byte % width + byte // width * leading
    return addresses ^ (addresses >> 7 & width // CHUNK_BYTES - 1) << 4


def _shared_factor(op: Instruction, machine: Machine, descriptor: Any, rows: int, is_transposed: bool) -> np.ndarray:
    """Each warp group's (rows, k) matrix. It is read again when awaited, for until then it must not change."""
    kind, depth = op.type, _shape(op)[2]
    leaders = machine.active_threads()[::WARP_GROUP]
    descriptors = machine.spread(machine.read(descriptor, "s64"))[leaders]
    addresses = _chunk_addresses(descriptors, rows, depth, dtype_of(kind).itemsize, is_transposed)

    def read(chosen: Any) -> np.ndarray:
        threads = np.repeat(leaders[chosen], addresses[0].size)
        machine.shared.load(threads + WARP, addresses[chosen].ravel(), CHUNK_BYTES)  # More than one warp reads it.
        return machine.shared.load(threads, addresses[chosen].ravel(), CHUNK_BYTES).reshape(-1, addresses[0].size * 16)

    def verify(due: np.ndarray) -> None:
        if (read(due) != data[due]).any():
            machine.shared.warn("shared memory changed while a wgmma could still be reading it")

    data = read(slice(None))
    defer(op, machine, leaders, verify)
    values = decode(data.view(dtype_of(kind)), kind).reshape(len(leaders), addresses.shape[1], -1)
    matrices = np.zeros((machine.shape[0] * machine.shape[1] // WARP_GROUP, rows, depth))
    matrices[leaders // WARP_GROUP] = values.swapaxes(1, 2) if is_transposed else values
    return matrices


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k(8|16)\.f32(\.(b?f16|tf32)){2}", WARP_GROUP)
def warp_group_product(op: Instruction, machine: Machine) -> None:
    totals, a, b, keep, a_sign, b_sign, *transposes = op.operands
    rows, columns, depth = _shape(op)
    if isinstance(a, list):
        left = _factor(machine, a, op.type, 16).reshape(-1, rows, depth)
    else:
        left = _shared_factor(op, machine, a, rows, bool(transposes and transposes[0]))
    right = _shared_factor(op, machine, b, columns, bool(transposes and transposes[-1]))
    products = (a_sign * b_sign * left @ right.swapaxes(1, 2)).reshape(-1, 16, columns)
    _accumulate(op, machine, products, totals, machine.read(keep, "pred"))
