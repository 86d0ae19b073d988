"""Each layer beside the same thing in plain PyTorch."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from support import DEVICE, rand
from torch import nn

from tilegrad import layers


class Plain(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class WithPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = layers.CatShuffle(chunks=2)

    def forward(self, x):
        return self.layer([x, x.sin()])


class WithDivisor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = layers.Divide()

    def forward(self, x):
        return self.layer(x, x.square() + 1)


class OnRows(nn.Module):
    """Takes a map's rows as the steps of a sequence, in a transposed view."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.sum(1).transpose(1, 2))


def _convolutions(groups, size=3, kind="Conv2d", **options):
    stock = getattr(nn, kind)(4, 4, size, groups=groups, device=DEVICE, **options)
    ours = copy.deepcopy(stock)
    ours.__class__ = getattr(layers, kind)
    return ours, stock


PAIRS = {
    "ChannelShuffle": lambda: (layers.ChannelShuffle(2), Plain(lambda x: x[:, [0, 2, 1, 3]])),
    "CatShuffle": lambda: (WithPair(), Plain(lambda x: torch.stack([x, x.sin()], 2).flatten(1, 2).chunk(2, 1))),
    "PixelShuffle": lambda: (layers.PixelShuffle(2), Plain(lambda x: F.pixel_shuffle(x, 2))),
    "PixelUnshuffle": lambda: (layers.PixelUnshuffle(2), Plain(lambda x: F.pixel_unshuffle(x, 2))),
    "Slice": lambda: (
        layers.Slice([1, 2, -1], [1, -1, 1], [2, 0, 2**63 - 1], [1, -2, 2], decrease_axes=[1]),
        Plain(lambda x: x[:, 1, 1:, 1::2].flip(1)[:, ::2]),
    ),
    "Slices": lambda: (
        layers.Slices([np.s_[:, :3], np.s_[:, 1, ..., None, ::2]]),
        Plain(lambda x: (x[:, :3], x[:, 1, ..., None, ::2])),
    ),
    "Slices, joined": lambda: (
        layers.Slices([np.s_[..., ::2], np.s_[..., 1::2]], cat_dim=1),
        Plain(lambda x: torch.cat([x[..., ::2], x[..., 1::2]], 1)),
    ),
    "Divide": lambda: (WithDivisor(), Plain(lambda x: x / (x.square() + 1))),
    "Conv1d": lambda: tuple(map(OnRows, _convolutions(4, 4, "Conv1d", padding="same"))),
    "ConvTranspose2d": lambda: _convolutions(4, 3, "ConvTranspose2d", stride=2, padding=1, output_padding=(1, 0)),
    "Conv2d": lambda: _convolutions(4, padding=1),
    "Conv2d, uneven padding": lambda: _convolutions(4, size=(2, 3), padding="same"),
    "Conv2d, grouped": lambda: _convolutions(2, stride=2),
}


def sample(batch=2, side=4, **options):
    return rand(batch, 4, side, 4, **options)


def loss_of(outs):
    return sum(out.sin().sum() for out in (outs if isinstance(outs, (tuple, list)) else [outs]))


def step(model, x):
    """The outputs, and the gradients for x and the parameters."""
    x = x.detach().requires_grad_()
    outs = model(x)
    return outs, torch.autograd.grad(loss_of(outs), [x, *model.parameters()])


def agree(pair, scenario, **tolerance):
    """Runs a scenario on our layer and on PyTorch's, from one seed."""
    results = []
    for model in pair:
        torch.manual_seed(0)
        results.append(scenario(model))
    torch.testing.assert_close(*results, **tolerance)
