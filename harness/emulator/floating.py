"""Floating-point formats: from bits to values and back, in every rounding mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

# The bits of the fraction, and the largest exponent.
_FORMATS = {"f16": (10, 15), "bf16": (7, 127), "tf32": (10, 127), "f32": (23, 127)}
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda value: np.trunc(value + np.copysign(0.5, value)),
}


def decode(bits: np.ndarray, kind: str) -> np.ndarray:
    """As float64 if it is that, and otherwise as float32."""
    if kind == "f16":
        return bits.view(np.float16).astype(np.float32)
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if kind == "tf32":  # Tensor cores ignore the low bits.
        return (bits & 0xFFFFE000).view(np.float32)
    return bits.view(np.float64 if kind == "f64" else np.float32)


def _rounded(value: np.ndarray, kind: str, rounding: str) -> np.ndarray:
    fraction_bits, top = _FORMATS[kind]
    value = value.astype(np.float64)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(value)[1] - 1, 1 - top) - fraction_bits)
    result = ROUNDINGS[rounding](value / spacing) * spacing
    largest = (2 - 2.0**-fraction_bits) * 2.0**top
    low, high = -largest if rounding in ("rz", "rp") else -np.inf, largest if rounding in ("rz", "rm") else np.inf
    return np.where(np.isinf(value), value, np.clip(result, low, high))


def encode(value: np.ndarray, kind: str, rounding: str = "rn") -> np.ndarray:
    """The bits of the rounded value. All NaNs get the same, so that `a + b` and `b + a` are never taken for a race."""
    if kind != "f64" and (rounding != "rn" or kind in ("bf16", "tf32")):
        value = _rounded(value, kind, rounding)
    bits: np.ndarray
    if kind == "f64":
        bits = value.astype(np.float64, copy=False).view(np.uint64)
    elif kind == "f16":
        bits = value.astype(np.float16).view(np.uint16)
    else:
        bits = value.astype(np.float32, copy=False).view(np.uint32)
        bits = (bits >> 16).astype(np.uint16) if kind == "bf16" else bits
    is_nan = np.isnan(value)
    return np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits) if is_nan.any() else bits


def flushed(value: np.ndarray, kind: str) -> np.ndarray:
    """With zeros for the subnormals of a format."""
    tiny = np.finfo(np.float64).tiny if kind == "f64" else 2.0 ** (1 - _FORMATS[kind][1])
    return np.where(np.abs(value) < tiny, value * 0, value)


def _two_sum(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = left + right
    right_part = total - left
    return total, (left - (total - right_part)) + (right - right_part)


def sticky_sum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A float64 sum whose last bit is set if it is inexact, so that a narrower format rounds it as the exact sum."""
    total, error = _two_sum(left.astype(np.float64, copy=False), right.astype(np.float64, copy=False))
    is_inexact = np.abs(error) > 0
    if not is_inexact.any():
        return total
    toward_zero = total.view(np.uint64) - (is_inexact & (np.signbit(error) != np.signbit(total)))
    return (toward_zero | is_inexact).view(np.float64)


def _halves(value: np.ndarray) -> tuple[Any, Any]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Good for one rounding to the operands' format. Near the ends of float64's range it rounds twice."""
    if a.dtype != np.float64:
        return sticky_sum(a.astype(np.float64) * b, c)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, error = _two_sum(product, c)
    rest = sticky_sum(error, product_error)
    return np.where(np.isfinite(rest) & (rest != 0), total + rest, total)
