"""Evaluates the IR that Triton's compiler makes of a kernel, with NumPy, on the host's memory.

The interpreter runs a kernel's Python, so it cannot see what the compiler's front end makes of constants, tuples and
calls. This can. It knows only the operations that tilegrad's kernels compile to.
"""

import ctypes
import functools
import re
from typing import NamedTuple

import numpy as np
import torch

# bfloat16 is held in float32, and pointers in int64.
DTYPES = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES |= {"f16": np.float16, "bf16": np.float32, "f32": np.float32, "f64": np.float64}


def unsigned(value):
    return value.astype(np.uint8) if value.dtype == bool else value.view(value.dtype.str.replace("i", "u"))


# fmt: off
ELEMENTWISE = {
    "addi": np.add, "addf": np.add, "subi": np.subtract, "subf": np.subtract, "muli": np.multiply, "mulf": np.multiply,
    "divf": np.divide, "precise_divf": np.divide, "divsi": lambda a, b: (a - np.fmod(a, b)) // b, "remsi": np.fmod,
    "andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor, "shrsi": np.right_shift,
    "maxsi": np.maximum, "minsi": np.minimum, "absf": np.abs, "negf": np.negative, "floor": np.floor, "ceil": np.ceil,
    "extf": np.asarray, "truncf": np.asarray, "extsi": np.asarray, "trunci": np.asarray, "sitofp": np.asarray,
    "fptosi": np.asarray, "extui": unsigned, "uitofp": unsigned, "select": np.where, "__nv_fmodf": np.fmod,
    "divui": lambda a, b: unsigned(a) // unsigned(b), "remui": lambda a, b: unsigned(a) % unsigned(b),
    "__nv_fmod": np.fmod, "dot": lambda a, b, total: total + a.astype(total.dtype) @ b.astype(total.dtype),
}
PREDICATES = {
    "eq": np.equal, "oeq": np.equal, "ne": np.not_equal, "une": np.not_equal, "slt": np.less, "olt": np.less,
    "sle": np.less_equal, "sgt": np.greater, "ogt": np.greater, "sge": np.greater_equal,
}
# fmt: on


class Operation(NamedTuple):
    result: str | None
    name: str
    text: str
    operands: list[str]
    regions: list[list["Operation"]]


def parse_block(lines):
    """The operations up to the next closing brace, and the line that holds it."""
    operations = []
    while not (line := next(lines)).startswith("}"):
        regions, end = [], line
        while end.endswith("{"):
            region, end = parse_block(lines)
            regions.append(region)
        if not line.startswith("^"):
            result, name, text = re.match(r'(?:(%\S+) = )?"?\w+\.([\w.]+)"?(.*)', line).groups()
            name = re.search(r'symbol = "(\w+)"', text)[1] if name == "extern_elementwise" else name
            text += end if name == "reduce" else ""
            operations.append(Operation(result, name, text, re.findall(r"%[\w.#$-]+", text), regions))
    return operations, line


@functools.cache
def parse(ttir):
    """The kernel's parameters, as names and types, and its body."""
    _, header, *body = (line.strip() for line in ttir.splitlines() if not line.startswith("#"))
    lines = (line if line.endswith("{") else re.sub(r" loc\(.*", "", line) for line in body)
    return re.findall(r"(%[\w.]+): (\S+)", header), parse_block(lines)[0]


def cast(value, element):
    if element == "bf16":
        return torch.from_numpy(np.array(value, np.float32)).bfloat16().float().numpy()
    return np.asarray(value).astype(DTYPES.get(element, np.int64))


def constant(literal, element):
    if literal.startswith("0x"):  # the bits of a float
        return np.array(int(literal, 16), f"u{np.dtype(DTYPES[element]).itemsize}").view(DTYPES[element])
    if literal.isalpha():
        return np.array(literal == "true")
    return cast(float(literal) if "f" in element else int(literal), element)


def stored_dtype(text):
    element = re.search(r"ptr<(\w+)", text)[1]
    return np.dtype(np.uint16 if element == "bf16" else DTYPES[element])


def memory_at(pointers, dtype):
    """An array over the memory that the pointers span, and their indices in it."""
    low, high = (int(pointers.min()), int(pointers.max())) if pointers.size else (0, -dtype.itemsize)
    return np.frombuffer((ctypes.c_char * (high + dtype.itemsize - low)).from_address(low or 8), dtype), (
        pointers - low
    ) // dtype.itemsize


def load(dtype, pointers, mask, other):
    memory, indices = memory_at(pointers[mask], dtype)
    values = np.array(other)
    values[mask] = (memory[indices].astype(np.uint32) << 16).view(np.float32) if dtype == np.uint16 else memory[indices]
    return values


def store(dtype, pointers, values, mask=None):
    mask = np.ones(pointers.shape, bool) if mask is None else mask
    memory, indices = memory_at(pointers[mask], dtype)
    memory[indices] = values[mask].view(np.uint32) >> 16 if dtype == np.uint16 else values[mask]


def evaluate(operation, values, program, grid):
    """The result of an operation that has no control flow."""
    _, name, text, _, regions = operation
    types = text.rsplit(" : ", 1)[-1]
    *shape, element = re.sub(r"^tensor<(.*)>$", r"\1", re.split(r" -> | to |, ", types)[-1].strip()).split("x")
    shape, word = tuple(map(int, shape)), text.split()[0].rstrip(",")
    axis = int(found[1]) if (found := re.search(r"axis = (\d)", text)) else None
    match name:
        case "constant":
            return np.broadcast_to(constant(word.removeprefix("dense<").removesuffix(">"), element), shape)
        case "cmpi" | "cmpf":
            return PREDICATES[word](*values)
        case "get_program_id" | "get_num_programs":
            return np.int32((program if name == "get_program_id" else grid)["xyz".index(word)])
        case "make_range":
            return np.arange(shape[0], dtype=np.int32)
        case "splat" | "broadcast":
            return np.broadcast_to(values[0], shape)
        case "expand_dims" | "reshape":
            return values[0].reshape(shape)
        case "bitcast":
            return np.array(values[0]).view(DTYPES.get(element, np.int64))
        case "trans":
            return values[0].T
        case "gather":
            return np.take_along_axis(*values, axis)
        case "reduce":
            return cast(ELEMENTWISE[regions[0][0].name].reduce(values[0], axis, dtype=values[0].dtype), element)
        case "addptr":
            return values[0] + values[1].astype(np.int64) * stored_dtype(types).itemsize
        case "load":  # The compiler drops a mask that is always true.
            return load(
                stored_dtype(types),
                *values,
                *(() if values[1:] else (np.ones(shape, bool), cast(np.zeros(shape), element[8:-1]))),
            )
        case "store":
            return store(stored_dtype(types), *values)
    return cast(ELEMENTWISE[name](*values), element)


def run_block(operations, scope, program, grid):
    for operation in operations:
        names, regions = operation.operands, operation.regions
        if operation.name == "for":
            results = [scope[name] for name in names[5::2]]
            for index in np.arange(*(scope[name] for name in names[1:4]), dtype=scope[names[1]].dtype):
                scope.update(zip([names[0], *names[4::2]], [np.asarray(index), *results], strict=True))
                results = run_block(regions[0], scope, program, grid)
        elif operation.name == "if":
            results = run_block([*regions, []][0 if scope[names[0]] else 1], scope, program, grid)
        elif operation.name in ("yield", "return"):
            return [scope[name] for name in names]
        else:
            results = [evaluate(operation, [np.asarray(scope[name]) for name in names], program, grid)]
        if operation.result:
            name, *count = operation.result.split(":")
            scope.update((f"{name}#{index}" if count else name, value) for index, value in enumerate(results))
    return []


def run(ttir, grid, arguments):
    """Runs every program, last first, on the kernel's run-time arguments: addresses and integers."""
    parameters, body = parse(ttir)
    scope = {name: cast(value, kind) for (name, kind), value in zip(parameters, arguments, strict=True)}
    with np.errstate(all="ignore"):
        for program in reversed(list(np.ndindex(*grid))):
            run_block(body, dict(scope), program, grid)
