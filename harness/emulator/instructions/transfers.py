"""Loads, stores, asynchronous copies and atomics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegrad.harness.emulator.floating import decode, encode
from tilegrad.harness.emulator.instructions.asynchrony import defer
from tilegrad.harness.emulator.instructions.table import WARP, instruction
from tilegrad.harness.emulator.instructions.warps import REDUCTIONS
from tilegrad.harness.emulator.machine import Machine, dtype_of
from tilegrad.harness.emulator.parser import Instruction

SHARED = r"\.shared(::cta)?"
CACHING = r"(\.(nc|ca|cg|cs|cv|wb|wt|L1::evict_\w+|L2::\d+B|L2::cache_hint))*"
SPACE_AND_TYPE = rf"(\.volatile)?({SHARED}|\.global{CACHING})(\.v[24])?\.[bsuf](8|16|32|64)"
MATRICES = rf"\.sync\.aligned\.m8n8(\.x[124](\.trans)?|\.trans\.x[124]){SHARED}\.b16"
ORDERING = r"(\.(global|gpu|sys|cta|relaxed|acquire|release|acq_rel))+"
_UPDATES: dict[str, Callable[..., np.ndarray]] = {**REDUCTIONS, "exch": lambda old, new: new}


def _as_list(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _count(machine: Machine, space: str, threads: np.ndarray, addresses: np.ndarray, size: int, store: bool) -> None:
    if machine.profiler and space == "shared":
        machine.profiler.shared_access(machine.counts, threads, addresses, size)
    elif machine.profiler:
        machine.profiler.global_access(machine.counts, threads, addresses, size, store)


def _load(machine: Machine, space: str, threads: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
    _count(machine, space, threads, addresses, size, store=False)
    if space == "shared":
        return machine.shared.load(threads, addresses, size)
    return machine.memory.load(addresses, size, machine.blocks_of(threads))


def _store(machine: Machine, space: str, threads: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> None:
    values = np.ascontiguousarray(values).view(np.uint8)
    _count(machine, space, threads, addresses, values.shape[1], store=True)
    if space == "shared":
        machine.shared.store(threads, addresses, values)
    else:
        machine.memory.store(addresses, values, machine.blocks_of(threads))


def _collect(machine: Machine, sources: list[Any], kind: str, threads: np.ndarray) -> np.ndarray:
    """A row for each thread, and a column for each register."""
    return np.stack([machine.spread(machine.read(source, kind))[threads] for source in sources], 1)


def _deliver(machine: Machine, targets: list[Any], threads: np.ndarray, values: np.ndarray) -> None:
    for target, column in zip(targets, values.T, strict=True):
        whole = np.zeros(machine.shape, values.dtype)
        whole.reshape(-1)[threads if len(threads) < whole.size else slice(None)] = column
        machine.write(target, whole)


@instruction(r"createpolicy\.fractional\.L2::evict_\w+\.b64")
def create_policy(op: Instruction, machine: Machine) -> None:
    """There are no caches, so the accesses that are given a policy never read it."""


@instruction(f"ld{SPACE_AND_TYPE}")
def load(op: Instruction, machine: Machine) -> None:
    targets, threads, dtype = _as_list(op.operands[0]), machine.active_threads(), dtype_of(op.type)
    space, addresses = "global" if "global" in op.modifiers else "shared", machine.addresses(op.operands[1], threads)
    values = _load(machine, space, threads, addresses, len(targets) * dtype.itemsize)
    _deliver(machine, targets, threads, values.view(dtype))


@instruction(f"st{SPACE_AND_TYPE}")
def store(op: Instruction, machine: Machine) -> None:
    space, threads = "global" if "global" in op.modifiers else "shared", machine.active_threads()
    values = _collect(machine, _as_list(op.operands[1]), op.type, threads)
    _store(machine, space, threads, machine.addresses(op.operands[0], threads), values)


def _row_owners(threads: np.ndarray, matrices: int) -> np.ndarray:
    """The lanes that give the addresses of the matrices' rows."""
    return threads[threads % WARP < 8 * matrices]


@instruction(f"ldmatrix{MATRICES}", WARP)
def load_matrices(op: Instruction, machine: Machine) -> None:
    targets, threads = op.operands[0], machine.active_threads()
    owners = _row_owners(threads, len(targets))
    rows = _load(machine, "shared", owners, machine.addresses(op.operands[1], owners), 16)
    matrices = rows.view(np.uint16).reshape(-1, len(targets), 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3)) if "trans" in op.modifiers else matrices
    by_lane = matrices.view(np.uint32).reshape(-1, len(targets), WARP).swapaxes(1, 2)
    _deliver(machine, targets, threads, by_lane.reshape(-1, len(targets)))


@instruction(f"stmatrix{MATRICES}", WARP)
def store_matrices(op: Instruction, machine: Machine) -> None:
    sources, threads = op.operands[1], machine.active_threads()
    by_lane = _collect(machine, sources, "b32", threads).reshape(-1, WARP, len(sources))
    matrices = np.ascontiguousarray(by_lane.swapaxes(1, 2)).view(np.uint16).reshape(-1, len(sources), 8, 8)
    matrices = matrices.swapaxes(2, 3) if "trans" in op.modifiers else matrices
    owners = _row_owners(threads, len(sources))
    _store(machine, "shared", owners, machine.addresses(op.operands[0], owners), matrices.reshape(-1, 8))


@instruction(rf"cp\.async\.c[ag]{SHARED}\.global(\.L2::\d+B)?")
def copy(op: Instruction, machine: Machine) -> None:
    """What lies beyond the source's size is filled with zeros."""
    target, source, size, *source_size = op.operands
    threads = machine.active_threads()
    lengths = _collect(machine, source_size or [size], "u32", threads)
    values, reads = np.zeros((len(threads), size), np.uint8), lengths[:, 0] > 0
    if reads.any():
        loaded = _load(machine, "global", threads[reads], machine.addresses(source, threads[reads]), size)
        values[reads] = np.where(np.arange(size) < lengths[reads], loaded, 0)
    addresses = machine.addresses(target, threads)
    _count(machine, "shared", threads, addresses, size, store=True)
    machine.shared.begin_copy(threads, addresses, values)
    defer(op, machine, threads, lambda due: machine.shared.store(threads[due], addresses[due], values[due]))


@instruction(rf"atom{ORDERING}\.(add|min|max|and|or|xor|exch|cas)(\.noftz)?(\.v[24])?\.([bsuf](32|64)|b?f16)")
def atomic(op: Instruction, machine: Machine) -> None:
    """Threads that meet at one address take turns, in the order of their numbers."""
    threads, dtype = machine.active_threads(), dtype_of(op.type)
    addresses = machine.addresses(op.operands[1], threads)
    given = [_collect(machine, _as_list(operand), op.type, threads) for operand in op.operands[2:]]
    [update] = [modifier for modifier in op.modifiers if modifier in (*_UPDATES, "cas")]
    olds, size, remaining = np.empty_like(given[0]), given[0].shape[1] * dtype.itemsize, np.arange(len(threads))
    _count(machine, "global", threads, addresses, size, store=True)
    while len(remaining):
        firsts = np.unique(addresses[remaining], return_index=True)[1]
        turn, remaining = remaining[firsts], np.delete(remaining, firsts)
        old = olds[turn] = machine.memory.load(addresses[turn], size, None).view(dtype)
        if update == "cas":
            new = np.where(old == given[0][turn], given[1][turn], old)
        elif "f" in op.type:
            new = encode(_UPDATES[update](decode(old, op.type), decode(given[0][turn], op.type)), op.type)
        else:
            new = _UPDATES[update](old, given[0][turn])
        machine.memory.store(addresses[turn], new.view(np.uint8), None)
    _deliver(machine, _as_list(op.operands[0]), threads, olds)
