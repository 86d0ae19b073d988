"""The reference check: runs kernels, tilegrad's or your own, on generated inputs against NumPy."""

from tilegrad.harness.cases import Array, Case
from tilegrad.harness.catalogue import CATALOGUE
from tilegrad.harness.comparison import check_case
from tilegrad.harness.emulator import Counts, EmulatedLaunch, Fault, Unsupported, emulated
from tilegrad.harness.entry import Entry, Scope
from tilegrad.harness.form import Mismatch
from tilegrad.harness.runner import check
from tilegrad.harness.strategies import arrays, elementwise, shapes
from tilegrad.harness.tolerances import Exact, Sensitivity, SumOfMagnitudes, Ulps

__all__ = [
    "CATALOGUE",
    "Array",
    "Case",
    "Counts",
    "EmulatedLaunch",
    "Entry",
    "Exact",
    "Fault",
    "Mismatch",
    "Scope",
    "Sensitivity",
    "SumOfMagnitudes",
    "Ulps",
    "Unsupported",
    "arrays",
    "check",
    "check_case",
    "elementwise",
    "emulated",
    "shapes",
]
