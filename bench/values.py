"""The values that cases run on, and how close their results must be."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class WrongResult(Exception):
    """A case that must not be timed."""


def fill(tensor: Tensor) -> Tensor:
    """Values of either sign and of magnitude 0.5 to 1.5, so that they are safe divisors."""
    if not tensor.is_floating_point():
        return tensor.random_(1, 100)
    return tensor.uniform_(-1, 1).add_(torch.where(tensor < 0, -0.5, 0.5))


def coarsen(tensor: Tensor) -> Tensor:
    """Rounds to halves, in place. Of millions of distinct values, some would lie within rounding of a ReLU's knee."""
    return tensor.mul_(2).round_().div_(2) if tensor.is_floating_point() else tensor


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """The largest error in any result, over that result's largest magnitude. A NaN counts as infinite."""
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(got, want, strict=True) if b.numel()]
    errors = [float((a - b).abs().max() / b.abs().max().clamp(min=1e-30)) for a, b in pairs]
    return max((math.inf if math.isnan(error) else error for error in errors), default=0.0)


def allowed_error(dtype: torch.dtype, allow_tf32: bool) -> float:
    """A few roundings to the dtype, or what a float32 sum of millions of terms may lose."""
    return max(4 * torch.finfo(torch.float16 if allow_tf32 and dtype == torch.float32 else dtype).eps, 1e-4)
