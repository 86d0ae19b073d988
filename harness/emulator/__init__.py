"""Runs the compiled PTX of Triton kernels on CPU tensors, checks its memory accesses, and counts its work."""

from tilegrad.harness.emulator.driver import emulated
from tilegrad.harness.emulator.report import Counts, EmulatedLaunch, Fault, Hazard, Unsupported

__all__ = ["Counts", "EmulatedLaunch", "Fault", "Hazard", "Unsupported", "emulated"]
