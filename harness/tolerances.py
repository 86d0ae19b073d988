"""How far a result may lie from the float64 reference. Every bound follows from the roundings that produce it."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from tilegrad.triton_kernels.primitives import accumulator

# Evaluates the same result of the reference again, with a function applied to each of its arguments, and with the last
# of them times a sign.
Reevaluate = Callable[[Callable[[Any], Any], int], np.ndarray]


class Tolerance(Protocol):
    def bound(self, want: np.ndarray, dtype: torch.dtype, reevaluate: Reevaluate) -> Any:
        """The largest error allowed in each element."""


def ulp(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The spacing of `dtype` at each value."""
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** (np.frexp(np.clip(np.nan_to_num(np.abs(values)), info.tiny, info.max))[1] - 1)


def _roundoff(dtype: torch.dtype) -> float:
    """The relative error of one operation in the dtype that is computed in, and of one in the reference."""
    return (torch.finfo(accumulator(dtype)).eps + torch.finfo(torch.float64).eps) / 2


@dataclass(frozen=True)
class Exact:
    """For data movement and integers.

    Example:
        >>> entry = Entry("negative", torch.neg, np.negative, elementwise(), Exact())
    """

    def bound(self, want: np.ndarray, dtype: torch.dtype, reevaluate: Reevaluate) -> Any:
        return 0.0


@dataclass(frozen=True)
class Ulps:
    """For elementwise results: half an ulp for the last rounding, plus `roundings` earlier ones before it.

    Args:
        roundings: in the dtype that is computed in.

    Example:
        >>> entry = Entry("square", torch.square, np.square, elementwise(), Ulps(1))
    """

    roundings: int = 0

    def bound(self, want: np.ndarray, dtype: torch.dtype, reevaluate: Reevaluate) -> Any:
        earlier = self.roundings * (_roundoff(dtype) * np.abs(want) + ulp(np.zeros(()), accumulator(dtype)))
        return ulp(np.abs(want) + earlier, dtype) / 2 + earlier


@dataclass(frozen=True)
class SumOfMagnitudes:
    """For sums of n terms that each carry `roundings` errors: (roundings + 2 sqrt(n)) * roundoff * sum(|term|).

    That is the probabilistic bound on a floating-point sum in any order. The worst-case one, with n for 2 sqrt(n),
    would let a half-precision accumulator pass. `partial_results` counts roundings to the result's dtype on the way.

    The magnitudes come from the reference on absolute values, with the last argument taken with either sign, so that
    a difference of two kinds of term counts as their sum. n comes from the reference on ones.

    Args:
        roundings, partial_results: as above.

    Example:
        >>> entry = Entry("sum", torch.sum, np.sum, elementwise(), SumOfMagnitudes())
    """

    roundings: int = 1
    partial_results: int = 0

    def bound(self, want: np.ndarray, dtype: torch.dtype, reevaluate: Reevaluate) -> Any:
        def largest(change: Callable[[Any], Any]) -> np.ndarray:
            return np.fmax(np.abs(reevaluate(change, 1)), np.abs(reevaluate(change, -1)))

        magnitude, terms = largest(np.abs), largest(np.ones_like)
        earlier = (self.roundings + 2 * np.sqrt(terms)) * _roundoff(dtype) * magnitude
        earlier = earlier + self.partial_results * ulp(magnitude, dtype) / 2
        return ulp(np.abs(want) + earlier, dtype) / 2 + earlier


NUDGE = 2.0**-30


def _nudging(trial: int) -> Callable[[Any], Any]:
    def nudge(values: Any) -> Any:
        random = np.random.default_rng([trial, zlib.crc32(np.asarray(values).tobytes())])
        return values * (1 + NUDGE * random.standard_normal(np.shape(values)))

    return nudge


_NUDGES = [_nudging(trial) for trial in range(4)]


@dataclass(frozen=True)
class Sensitivity:
    """For results that are no plain sum: as far as `roundings` errors in each argument would move them.

    That is measured on the reference, with small random changes to its arguments. Each element gets the mean of all
    added to its own, which chance may have made small. `partial_results` counts roundings to the dtype of the
    computation's narrowest tensor, `stored`; by default that is the result's.

    Args:
        roundings, partial_results, stored: as above.

    Example:
        >>> entry = Entry("sine", torch.sin, np.sin, elementwise(), Sensitivity(2))
    """

    roundings: int = 1
    partial_results: int = 0
    stored: torch.dtype | None = None

    def bound(self, want: np.ndarray, dtype: torch.dtype, reevaluate: Reevaluate) -> Any:
        moves = np.max([np.abs(reevaluate(nudge, 1) - want) for nudge in _NUDGES], axis=0) / NUDGE + np.abs(want)
        moves = np.nan_to_num(moves, posinf=0)
        roundoff = self.roundings * _roundoff(dtype) + self.partial_results * torch.finfo(self.stored or dtype).eps / 2
        earlier = roundoff * (moves + moves.sum() / max(1, moves.size))
        return ulp(np.abs(want) + earlier, dtype) / 2 + earlier
