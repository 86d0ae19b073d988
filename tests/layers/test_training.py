"""A long training run on real data, through the fused kernels as they are compiled for an H100."""

import collections
import contextlib
import copy
import runpy

import pytest
import torch
from support import CHANNELS_LAST, DEVICE, ROOT
from torch import nn

from tilegrad import backend, convert
from tilegrad.harness import emulated
from tilegrad.triton_kernels.compat import record_launches

STEPS, WINDOW = 300, 50


@pytest.mark.thorough
@pytest.mark.compiler
def test_three_hundred_steps_under_autocast_follow_the_untouched_models_loss_and_accuracy():
    """Rounding parts two runs, differently on each CPU. So losses, which start at 2.3, compare as means."""
    from torchvision.models import mobilenetv2

    example = runpy.run_path(str(ROOT / "examples/train_digits.py"))
    stem, head = nn.Conv2d(1, 8, 3, padding=1), [nn.Flatten(), nn.Linear(8 * 4 * 4, 10)]
    stock = nn.Sequential(stem, mobilenetv2.InvertedResidual(8, 8, 2, 2), *head).to(DEVICE, memory_format=CHANNELS_LAST)
    ours, (batches, tested) = convert(copy.deepcopy(stock)), example["digits"](8, 32, STEPS)
    with emulated(90) if DEVICE == "cpu" else contextlib.nullcontext(), backend("triton"):
        with record_launches() as launches:
            losses = example["train"](ours, batches, autocast=True)
        accuracy = example["accuracy"](ours, *tested)
    stock_losses, stock_accuracy = example["train"](stock, batches, autocast=True), example["accuracy"](stock, *tested)

    each_step = {"moments": 2, "table": 3, "sliding": 1, "norm": 2, "norm_gradient": 5, "corrections": 3}
    each_step |= {"sliding_backward": 1, "finish": 1}
    assert collections.Counter(launches) == {f"{name}_kernel": STEPS * count for name, count in each_step.items()}
    means = [its.view(-1, WINDOW).mean(1) for its in (losses, stock_losses)]
    torch.testing.assert_close(*means, rtol=0.02, atol=0.015)
    assert accuracy > 0.95 and abs(accuracy - stock_accuracy) < 0.02
