"""Models for the benchmark's commands, which take them as `small_models:NAME`."""

import os

import torch
from torch import nn


def tiny():
    return nn.Sequential(nn.Conv2d(2, 2, 2, groups=2), nn.ChannelShuffle(2))


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.empty_like(x[:, :1, :1, :1]).bernoulli_(0.5) if self.training else x


class Noise(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, training=True)


def with_dropout():
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), DropPath(), *tiny(), nn.Dropout2d(), Noise())


def without_gradients():
    return nn.Sequential(*tiny(), nn.Threshold(1e9, 0))


class Unruly(nn.Module):
    """In NCHW on a GPU, it does what ruins a process."""

    def __init__(self, deed):
        super().__init__()
        self.deed = deed

    def forward(self, x):
        if x.is_cuda and x.is_contiguous() and torch.cuda.is_current_stream_capturing():
            self.deed(x)
        return x


def waiting_in_a_capture():
    return nn.Sequential(Unruly(lambda x: x.sum().item()), *tiny())


def dying_in_a_capture():
    return nn.Sequential(Unruly(lambda x: os._exit(1)), *tiny())
