"""PyTorch's own sample inputs through our functions, gradients included."""

import pytest
import torch
from support import DEVICE

from tilegrad.layers import functional as TF


def aten_slice(x, dim=0, start=None, end=None, step=1):
    return TF.slice(x, [dim], [start], [end], [step])


def aten_slice_scatter(x, src, dim=0, start=None, end=None, step=1):
    return TF.slice_scatter(x, src, [dim], [start], [end], [step])


OURS = {
    "div": TF.divide,
    "slice": aten_slice,
    "slice_scatter": aten_slice_scatter,
    "nn.functional.channel_shuffle": TF.channel_shuffle,
    "nn.functional.pixel_shuffle": lambda x, upscale_factor: TF.pixel_shuffle(x, upscale_factor),
    "nn.functional.pixel_unshuffle": lambda x, downscale_factor: TF.pixel_unshuffle(x, downscale_factor),
    "nn.functional.conv2d": TF.conv2d,
}


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    # Importing PyTorch's test library freezes the backend flags for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return op_db


@pytest.mark.parametrize("name", OURS)
def test_pytorchs_samples_give_pytorchs_results(name, op_db, each_backend):
    infos = [info for info in op_db if info.name == name]
    assert infos
    for info in infos:
        for sample in info.sample_inputs(DEVICE, torch.float64, requires_grad=True):
            arguments = sample.input, *sample.args
            got, want = OURS[name](*arguments, **sample.kwargs), info.op(*arguments, **sample.kwargs)
            torch.testing.assert_close(got, want)
            leaves = [value for value in arguments if isinstance(value, torch.Tensor)]
            grad = torch.randn_like(want)
            torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad) for out in (got, want)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.uint8])
def test_pytorchs_integer_samples_give_pytorchs_quotients(dtype, op_db, each_backend):
    for info in (info for info in op_db if info.name == "div"):
        for sample in info.sample_inputs(DEVICE, dtype):
            arguments = sample.input, *sample.args
            torch.testing.assert_close(TF.divide(*arguments, **sample.kwargs), info.op(*arguments, **sample.kwargs))
