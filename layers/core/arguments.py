"""Argument checks that the operators share."""

import operator
from typing import Any, cast

import numpy as np
import torch

from tilegrad.triton_kernels.layout import Ints
from tilegrad.triton_kernels.primitives import FLOATS


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, got one that is sparse, nested or quantized")


def check_floats(name: str, value: Any) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")


def check_beside(name: str, value: Any, other_name: str, other: torch.Tensor) -> None:
    """Checks that `value` is a tensor on the device of `other`."""
    check_tensor(name, value)
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} and {other_name} is on {other.device}; they must be on one device"
        )


def integer(name: str, value: Any) -> int:
    """A trace holds sizes as 0-d tensors. They stay such, so that it follows them."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return cast(int, value)
    if isinstance(value, torch.Tensor) and torch.jit.is_tracing() and value.dtype == torch.int64 and not value.dim():
        return cast(int, value)
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {value!r}")


def at_least(name: str, value: Any, least: int) -> int:
    value = integer(name, value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return value


def positive(name: str, value: Any) -> int:
    return at_least(name, value, 1)


def is_array(value: Any) -> bool:
    """With at least one axis."""
    return isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim > 0


def sequence(name: str, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, (tuple, list)) and (isinstance(values, str) or getattr(values, "ndim", 1) != 1):
        raise TypeError(f"{name} must be a sequence, got {values!r}")
    try:
        return tuple(values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence, got {values!r}") from None


def integers(name: str, values: Any) -> Ints:
    return tuple(
        [value if type(value) is int else integer(f"each of {name}", value) for value in sequence(name, values)]
    )


def shape_of(name: str, values: Any) -> Ints:
    shape = integers(name, values)
    for size in shape:
        if size < 0:
            raise ValueError(f"{name} must hold no negative size, got {shape}")
    return shape


def is_channels_last_format(data_format: object) -> bool:
    if data_format not in ("NCHW", "NHWC"):
        raise ValueError(f"data_format must be 'NCHW' or 'NHWC', got {data_format!r}")
    return data_format == "NHWC"
