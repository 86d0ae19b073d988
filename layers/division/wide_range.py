"""The gradient for a divisor in PyTorch, finite whenever it is representable."""

import math

import torch
from torch import Tensor

# Both sides of grad * x / y**2 are scaled by it. Divisors from 1e-9 to 1e10 then have a finite square of at least 1,
# which cannot magnify what a product has lost to underflow.
_SCALE = 2.0**60
_NOTHING = torch.tensor(-0.0, dtype=torch.float32, device="cpu")  # Adding it keeps the sign of a zero.


def _summed(terms: Tensor, y: Tensor) -> Tensor:
    return terms if terms.shape == y.shape else terms.sum_to_size(y.shape)


def _in_float32(grad: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    """None if a value on the way was out of range. Only a CPU can tell without waiting for a device."""
    y = y.float()
    square = torch.addcmul(_NOTHING, y, y, value=_SCALE)
    least, most = square.aminmax()
    if not 1 <= least.item() <= most.item() < math.inf:
        return None
    dy = _summed(torch.addcmul(_NOTHING, grad.float(), x.float(), value=-_SCALE), y).div_(square)
    return dy if math.isfinite(dy.sum().item()) else None


def _in_float64(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Products of float32 numbers are exact there."""
    square = y.to(torch.float64, copy=True).square_().neg_()
    return _summed(grad.to(torch.float64, copy=True).mul_(x).div_(square), y)


def divisor_gradient(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """-grad * x / y**2 for operands no wider than float32, summed to the shape of `y` and rounded to its dtype."""
    dy = _in_float32(grad, x, y) if grad.is_cpu and grad.numel() else None
    return (_in_float64(grad, x, y) if dy is None else dy).to(y.dtype)
