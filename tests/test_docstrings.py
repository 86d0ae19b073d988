"""`help()` is many users' only manual."""

import contextlib
import doctest
import inspect

import numpy as np
import pytest
import torch

from tilegrad import harness, layers, reference
from tilegrad.layers import functional

PACKAGES = {"layers": layers, "functional": functional, "harness": harness, "reference": reference}


@pytest.mark.compiler
@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_its_arguments_and_an_example_that_runs(package):
    module = PACKAGES[package]
    names = {"contextlib": contextlib, "np": np, "torch": torch, "nn": torch.nn, "TF": functional}
    names |= {"backend": layers.backend} | {name: getattr(module, name) for name in module.__all__}
    report = []
    for name in filter(lambda name: callable(names[name]), module.__all__):
        text = inspect.getdoc(names[name])
        is_called = name not in ("Counts", "EmulatedLaunch", "Exact") and not is_an_error(names[name])
        assert "Example:" in text and ("Args:" in text or not is_called), name
        test = doctest.DocTestParser().get_doctest(text, dict(names), name, None, None)
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append).attempted
    assert not report, "".join(report)


def is_an_error(value):
    return isinstance(value, type) and issubclass(value, Exception)
