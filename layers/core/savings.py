"""What kernels save on the device, against what a call through Python costs the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# A call costs twice as much inside a model as alone, some hosts are half as fast as the one that was measured, and
# device time that is saved counts only while the device is what a step waits for.
MARGIN = 5


class HostCost(NamedTuple):
    """Microseconds that a call alone costs the host beyond PyTorch's own, as `tilegrad-bench host` measures them."""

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
        return saved > MARGIN * needed
