"""Reads PTX text into a list of instructions."""

from __future__ import annotations

import os
import re
import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilegrad.harness.emulator.report import Unsupported

_TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|bf16|b?f16x2|tf32")
_STATEMENT = re.compile(r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*|(?P<label>[$\w]+):\s|(?P<text>[@.a-z][^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")


class Register(NamedTuple):
    name: str
    bits: int  # 1 for a predicate


class Address(NamedTuple):
    base: Any
    offset: int


@dataclass
class Instruction:
    """An operand is a `Register`, an `Address`, a list of operands, the bits of a constant, or a symbol's name."""

    opcode: str
    operands: list[Any]
    predicate: Register | None
    is_negated: bool
    line: str  # of the kernel's Python source
    text: str
    is_in_loop: bool = False

    def __post_init__(self) -> None:
        self.name, *self.modifiers = self.opcode.split(".")
        self.types = [modifier for modifier in self.modifiers if _TYPE.fullmatch(modifier)]
        self.type = self.types[-1] if self.types else ""

    def __str__(self) -> str:
        return f"`{self.text}` ({self.line})"


class Kernel(NamedTuple):
    name: str
    parameters: list[str]
    threads: int
    instructions: list[Instruction]
    labels: dict[str, int]


def bits_of(kind: str) -> int:
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bsuft"))


def _operand(text: str, widths: dict[str, int]) -> Any:
    text = text.strip()
    if text[0] == "{":
        return [_operand(part, widths) for part in text[1:-1].split(",")]
    if "|" in text:
        return [_operand(part, widths) for part in text.split("|")]
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, widths), int(offset.strip() or "0", 0))
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|0b[01]+|\d+)U?", text):
        return int(text.rstrip("U"), 0)
    if re.fullmatch(r"-?\d+\.\d*", text):
        return int.from_bytes(struct.pack("<f", float(text)), "little")
    bits = widths.get(text) or widths.get(text.rstrip("0123456789") + "<")
    return Register(text, bits) if bits else text


def _instruction(text: str, widths: dict[str, int], line: str) -> Instruction:
    guard, _, rest = text.partition(" ") if text[0] == "@" else ("", "", text)
    opcode, _, operands = rest.partition(" ")
    predicate = _operand(guard.lstrip("@!"), widths) if guard else None
    parsed = [_operand(operand, widths) for operand in _OPERAND.findall(operands)]
    return Instruction(opcode, parsed, predicate, "!" in guard, line, text)


def parse(ptx: str) -> Kernel:
    files = {number: os.path.basename(path) for number, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)}
    ptx = re.sub(r"//[^\n]*", "", ptx)
    entry = re.search(r"\.entry\s+(\w+)\s*\((.*?)\)([^{]*)\{(.*?)\n\}\s*(?=\.file|\.section|\Z)", ptx, re.DOTALL)
    if entry is None or not (threads := re.search(r"\.(?:reqntid|maxntid)\s+(\d+)", entry[3])):
        raise Unsupported("the PTX does not end in one kernel with a fixed number of threads")
    kernel = Kernel(entry[1], re.findall(r"\w+_param_\d+", entry[2]), int(threads[1]), [], {})
    widths: dict[str, int] = {}
    line = "unknown line"
    for match in _STATEMENT.finditer(entry[4]):
        text = " ".join((match["text"] or "").split())
        if match["line"]:
            line = f"{files.get(match['file'])}:{match['line']}"
        elif match["label"]:
            kernel.labels[match["label"]] = len(kernel.instructions)
        elif declaration := re.fullmatch(r"\.reg ?\.(\w+) (.*)", text):
            for name in declaration[2].split(","):
                widths[re.sub(r"<\d+>", "<", name.strip())] = bits_of(declaration[1])
        elif not text.startswith(".pragma"):
            kernel.instructions.append(_instruction(text, widths, line))
    _mark_loops(kernel)
    return kernel


def _reachable(start: int, edges: dict[int, list[int]]) -> set[int]:
    seen, pending = {start}, [start]
    while pending:
        fresh = set(edges[pending.pop()]) - seen
        seen |= fresh
        pending += fresh
    return seen


def _mark_loops(kernel: Kernel) -> None:
    """An instruction is in a loop if it lies on a cycle. A backward jump alone is no proof: LLVM reorders blocks."""
    after, before = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for position, op in enumerate(kernel.instructions):
        targets = [kernel.labels[op.operands[0]]] if op.name == "bra" else []
        if op.predicate or op.name not in ("bra", "ret", "exit"):
            targets.append(position + 1)
        for target in targets:
            after[position].append(target)
            before[target].append(position)
    for position, target in [(at, target) for at, targets in after.items() for target in targets if target <= at]:
        for repeated in _reachable(target, after) & _reachable(position, before):
            kernel.instructions[repeated].is_in_loop = True
