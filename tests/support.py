import contextlib
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from hypothesis.internal.conjecture import providers

# Hypothesis also draws the constants of whichever modules a process has imported, so a seed alone would fix nothing.
providers._get_local_constants = providers.Constants

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_STAND_IN = "MOCKCUDA" in os.environ  # The GPU is that of mockcuda/run, and must have small tensors.
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CHANNELS_LAST = torch.channels_last


def thorough(*values):
    """Parameters that only `make test-thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def tensor(values, dtype=torch.float32, grad=False):
    return torch.tensor(values, dtype=dtype, device=DEVICE).requires_grad_(grad)


def rand(*shape, dtype=torch.float32, grad=False, channels_last=False):
    """Values from 0.5 to 1.5, which are safe divisors."""
    values = (torch.rand(shape, dtype=torch.float64, device=DEVICE) + 0.5).to(dtype)
    return (values.to(memory_format=CHANNELS_LAST) if channels_last else values).requires_grad_(grad)


def ones(*shape, dtype=torch.float32, grad=False):
    return torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def arange(*shape, dtype=torch.float32, grad=False):
    return torch.arange(torch.Size(shape).numel(), device=DEVICE).to(dtype).reshape(shape).clone().requires_grad_(grad)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def pretending():
    """Routes CPU tensors as an H100's would be, and lists the launches in place of making them."""
    from tilegrad.triton_kernels.cards import H100, StandIn
    from tilegrad.triton_kernels.launch import standing_in

    names = []
    with standing_in(StandIn(H100, lambda launch, _: names.append(launch.kernel.fn.__name__), as_gpu=True)):
        yield names


def failure_of(test, arguments):
    """Runs a test outside pytest."""
    torch.manual_seed(0)
    try:
        test(**arguments)
    except BaseException:  # What `pytest.raises` raises is no Exception, and cannot be pickled.
        return traceback.format_exc()
    return None


def python(*arguments, cwd=None, check=True, **variables):
    """Runs Python as a user would: without the settings that the tests make for themselves."""
    settings = {**os.environ, "TRITON_INTERPRET": None, **variables}
    env = {name: value for name, value in settings.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd or ROOT / "tests", env=env, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def explained_rows(capsys):
    """By the name of each row's first layer: its layers, its route and its reason."""
    lines = capsys.readouterr().out.rpartition("\n\n")[2].splitlines()
    columns, rows = [slice(*it.span()) for it in re.finditer("-+", lines[1])], []
    for line in lines[2:]:
        rows += [[] for _ in range(bool(line[columns[1]].strip()))]
        rows[-1].append([line[column] for column in columns])
    cells = [[" ".join(" ".join(column).split()) for column in zip(*row, strict=True)] for row in rows]
    return {name: " | ".join([layers, *verdict]) for layers, name, *verdict in cells}
