"""What "auto" expects a run's kernels to save. A tuning table overrides it.

The basis is an estimate: on large maps the norm's kernels are within 1.2x of the memory floor. In half precision, on
planes that fill no vectors, they take 1.3x to 1.9x. That beats ATen's timed cost, but is not known to beat cuDNN.
A run with a convolution is judged as a whole. The sizes of the gains decide only when a model steps aside.
"""

from __future__ import annotations

import math

import torch

from tilegrad.triton_kernels.cards import BYTES_PER_US
from tilegrad.triton_kernels.layout import Layout
from tilegrad.triton_kernels.normalization.run import Norm, NormRun
from tilegrad.triton_kernels.normalization.walk import lacks_vectors

# What PyTorch's norm takes beyond the memory floor, as a part of it. ATen's kernels, which take bfloat16, were timed at
# over twice the floor. cuDNN's take the other dtypes, and get the benefit of the doubt.
ATEN_EXCESS, CUDNN_EXCESS = 1.0, 0.1


def _passes_saved(norm: Norm | None, dtype: torch.dtype, is_backward: bool, is_fused: bool) -> float:
    """PyTorch makes 3 passes forward and 5 backward for a norm, and 2 and 3 more for its activation."""
    if norm is None:
        return 0
    own = (5 if norm.uses_batch else 3) if is_backward else (3 if norm.uses_batch else 2)
    excess = ATEN_EXCESS if dtype == torch.bfloat16 else CUDNN_EXCESS
    return own * excess + (3 if is_backward else 2) * (norm.activation is not None) + is_fused


def expected_gain(run: NormRun, x: Layout, out: Layout, is_backward: bool) -> float:
    """In microseconds."""
    if x.dtype == torch.float64 or (x.dtype == torch.float16 and run.geometry is None and lacks_vectors(x)):
        return 0
    pairs = (run.before, x), (run.after, out)
    elements = sum(
        _passes_saved(norm, x.dtype, is_backward, run.geometry is not None) * math.prod(maps.shape)
        for norm, maps in pairs
    )
    return elements * x.dtype.itemsize / BYTES_PER_US
