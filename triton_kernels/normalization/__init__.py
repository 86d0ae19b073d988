"""Batch norm with its activation and residual, alone and fused with a depthwise convolution."""
