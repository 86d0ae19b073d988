"""What each PTX instruction does. Importing a module enters its instructions in the table."""

from tilegrad.harness.emulator.instructions import floats, integers, moves, tensor_cores, transfers, warps
from tilegrad.harness.emulator.instructions.table import Meaning, meaning_of

__all__ = ["Meaning", "floats", "integers", "meaning_of", "moves", "tensor_cores", "transfers", "warps"]
