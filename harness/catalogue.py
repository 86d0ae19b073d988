"""One entry for each operator. The tests and `tilegrad-check` both run from here."""

from tilegrad.harness.entries import convolution, division, normalization, shuffle, slicing

_MODULES = shuffle, slicing, division, convolution, normalization
CATALOGUE = {entry.name: entry for module in _MODULES for entry in module.ENTRIES}
