"""Depthwise convolution, its input gradient, and the filter gradient of every convolution."""
