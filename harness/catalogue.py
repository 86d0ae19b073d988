"""One entry for each operator. The tests and `tilegrad-check` both run from here."""

from tilegrad.harness.entries import convolution, division, shuffle, slicing

CATALOGUE = {entry.name: entry for module in (shuffle, slicing, division, convolution) for entry in module.ENTRIES}
