"""What kernels save on the device, against what a call through Python costs the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class HostCost(NamedTuple):
    """Microseconds that a call costs the host beyond PyTorch's own, from `tilegrad-bench host`."""

    inference: float
    training: float  # forward and backward


class Savings(NamedTuple):
    """Microseconds of device time."""

    forward: float
    gradients: tuple[float, ...]  # for the first operands, each its own

    def has_kernels(self) -> bool:
        return bool(self.forward or any(self.gradients))

    def exceed(self, cost: HostCost, operands: Sequence[Any], is_grad_enabled: bool) -> bool:
        saved, needed = self.forward, cost.inference
        if is_grad_enabled:
            for operand, gain in zip(operands, self.gradients, strict=False):
                if operand.requires_grad:
                    saved, needed = saved + gain, cost.training
        return saved > needed
