"""Models for the benchmark's commands, which take them as `small_models:NAME`."""

from torch import nn


def tiny():
    return nn.Sequential(nn.Conv2d(2, 2, 2, groups=2), nn.ChannelShuffle(2))
