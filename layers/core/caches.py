"""Caches of what has been worked out for a call. They stay small, and are emptied when a tuning table changes."""

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core import compat
from tilegrad.triton_kernels.launch import ALIGNMENT, on_clear

MAX_WEIGHT = 4096  # of what one cache keeps. A plan weighs 1, and more if it has many windows.
MAX_ALIKE = 8  # calls that differ only in what a guard checks


class Memo(dict[Hashable, Any]):
    """A cache that is read as a plain dict, and that drops its oldest entries when they weigh too much."""

    def __init__(self) -> None:
        super().__init__()
        self._weights: dict[Hashable, int] = {}
        self._total, self._lock = 0, threading.Lock()
        on_clear(self.clear)

    def keep(self, key: Hashable, value: Any, weight: int) -> None:
        with self._lock:
            self._total += weight - self._weights.pop(key, 0)
            while self._total > MAX_WEIGHT and self._weights:
                oldest = next(iter(self._weights))
                self._total -= self._weights.pop(oldest)
                del self[oldest]
            self[key], self._weights[key] = value, weight

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self._weights, self._total = {}, 0


class WarmCalls(Memo):
    """Finds a call by its shapes. A guard in C++ then checks the rest in a fifth of the time that Python would take.

    A call that is found has the signature, the need for gradients and the dispatcher's state of the one that was kept.
    """

    def find(self, settings: Hashable, operands: tuple[Any, ...]) -> tuple[Hashable, Any]:
        """The call's key, and its value or None."""
        tensors = []
        parts: list[Any] = [settings, torch.is_grad_enabled(), compat.forward_level()]
        try:
            for operand in operands:
                if type(operand) in compat.PLAIN_TYPES:
                    tensors.append(operand)
                    parts += operand.shape, operand.data_ptr() % ALIGNMENT
                else:
                    parts.append(type(operand))
        except RuntimeError:  # sparse, nested or batched
            return None, None
        for matches, value in self.get(key := tuple(parts), ()):
            if matches(*tensors):
                return key, value
        return key, None

    def remember(self, key: Hashable, operands: tuple[Any, ...], value: Any, weight: int) -> None:
        if key and weight:
            guard = compat.guard_of([operand for operand in operands if isinstance(operand, Tensor)])
            alike = (guard, value), *self.get(key, ())[: MAX_ALIKE - 1]
            self.keep(key, alike, weight * len(alike))
