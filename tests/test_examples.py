"""The examples, as a user would run them. `make test-mock` runs them on the stand-in GPU too."""

import re

import pytest
from support import DEVICE, ROOT, python

from tilegrad.triton_kernels.compat import KERNEL_NAMES

pytestmark = pytest.mark.either


def example(name, *arguments):
    return python(ROOT / "examples" / name, *arguments).stdout


def test_the_digits_example_learns_through_every_family_of_kernels():
    out = example("train_digits.py", "--steps", "30", "--timed", "8", "8", "4")
    assert float(re.search(r"unseen digits: ([\d.]+)%", out)[1]) > 50
    assert set(re.findall(r"(\w+) x\d+", out)) == KERNEL_NAMES - {"transpose_kernel"}  # That is for maps of 1 MB.
    # On a GPU cuDNN uses TF32.
    assert float(re.search(r"30 steps: (\S+)", out)[1]) < (1e-4 if DEVICE == "cpu" else 0.1)
    assert ("an emulator runs that code" if DEVICE == "cpu" else "ms; plain PyTorch") in out


@pytest.mark.thorough
def test_the_digits_example_takes_the_interpreter_if_the_emulator_lacks_an_instruction(tmp_path):
    script = tmp_path / "newer_triton.py"
    script.write_text(
        "import runpy\n"
        "from tilegrad.harness.emulator.instructions import table\n"
        "table._TABLE[:] = [row for row in table._TABLE if not row[0].fullmatch('fma.rn.f32')]\n"
        "from unittest import mock\n"
        "with mock.patch('torch.cuda.is_available', lambda: False):\n"
        f"    runpy.run_path({str(ROOT / 'examples/train_digits.py')!r})['main']()\n"
    )
    out = python(script, "--steps", "1").stdout
    assert re.search("fma.rn.f32 is not emulated.*\nThe kernels run in Triton's interpreter(.|\n)*banded_kernel", out)


def test_the_conversion_example_times_both_models():
    out = example("convert_model.py", "--model", "shufflenet_v2_x0_5", "--batch", "2", "--side", "32")
    assert "InvertedResidual" in out and re.search(r"eager on \w+: [\d.]+ ms untouched", out)


def test_the_penalty_example_gets_the_same_penalty_from_fewer_convolutions():
    (stock, stock_calls), (ours, our_calls) = re.findall(r"penalty (\S+), (\d+) calls", example("gradient_penalty.py"))
    assert float(ours) == pytest.approx(float(stock), rel=1e-2) and int(our_calls) < int(stock_calls) / 4


def test_the_stencil_example_solves_its_equation():
    assert float(re.search(r"(\S+) at the end", example("stencil_loss.py"))[1]) < 1e-5
