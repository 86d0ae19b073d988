import copy
import random

import numpy as np
import pytest
import torch
from layer_cases import Plain
from support import DEVICE, rand
from torch import nn

from tilegrad import backend, convert, explain


def test_explain_gives_each_layers_route_and_changes_nothing(capsys, kernels):
    class Special(nn.ChannelShuffle):
        pass

    replaced = nn.Conv2d(4, 4, 1, groups=2)
    replaced._conv_forward = lambda x, *_: x
    stages = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, groups=4), nn.Dropout(), nn.BatchNorm2d(4), nn.ChannelShuffle(2)
    model, x = convert(nn.Sequential(*stages, Special(2), replaced)).to(DEVICE), rand(2, 4, 4, 4)
    state = copy.deepcopy(model.state_dict())
    explain(model, x)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "left alone: a dense convolution" in lines["0"]
    assert "kernel: forward, input gradient, filter gradient" in lines["1"]
    assert 'the backend is "triton"' in lines["4"]
    assert "left alone: Special is a subclass" in lines["5"]
    assert "left alone: its _conv_forward is not PyTorch's own" in lines["6"]
    with backend("auto"):
        explain(model, x)
    assert capsys.readouterr().out.count("steps aside") == 2
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_explain_leaves_all_random_state_alone():
    def state():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    x, before = rand(1), state()
    explain(Plain(lambda x: x * random.random() * np.random.rand() * torch.rand(())), x)
    assert state() == before


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda model: torch.compile(model, backend="eager"), "kernel: fused"),
        (nn.DataParallel, "kernel: fused"),
        (torch.jit.script, "TorchScript runs no kernels"),
    ],
)
def test_explain_takes_wrapped_models(wrap, words, capsys):
    with backend("triton"):
        explain(
            wrap(convert(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4))).to(DEVICE)), rand(2, 4, 5, 5)
        )
    assert words in capsys.readouterr().out


def test_explain_leaves_a_lazy_model_lazy(capsys, kernels):
    model = convert(nn.Sequential(nn.LazyConv2d(4, 3, groups=4), nn.LazyBatchNorm2d())).to(DEVICE)
    explain(model, rand(2, 4, 5, 5))
    assert "kernel: forward" in capsys.readouterr().out and all(layer.has_uninitialized_params() for layer in model)
