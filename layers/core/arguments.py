"""Argument checks that the operators share."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import compat
from tilegrad.triton_kernels.launch import MAX_PLANS
from tilegrad.triton_kernels.layout import Ints

Function = TypeVar("Function", bound=Callable[..., Any])


def remembered(check: Function) -> Function:
    """Caches a pure function of shapes and settings, so that a repeated call pays one look-up for all its checks."""
    cached = functools.lru_cache(MAX_PLANS, typed=True)(check)

    @functools.wraps(check)
    def call(*arguments: Any) -> Any:
        if not (is_dynamo_compiling() or compat.is_jit_tracing()):
            try:
                return cached(*arguments)
            except TypeError:  # Symbolic sizes have no hash. A TypeError of the check's own is raised again below.
                pass
        return check(*arguments)

    return cast(Function, call)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, got one that is sparse, nested or quantized")


def check_beside(name: str, value: Any, other_name: str, other: torch.Tensor) -> None:
    """Checks that `value` is a tensor on the device of `other`."""
    check_tensor(name, value)
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} and {other_name} is on {other.device}; they must be on one device"
        )


def integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return cast(int, value)
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {value!r}")


def positive(name: str, value: Any) -> int:
    value = integer(name, value)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return value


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


def axis_in(name: str, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"{name} has {axis}, which is out of range for {rank} axes; allowed: {-rank} to {rank - 1}")
    return axis % rank


def is_channels_last_format(data_format: object) -> bool:
    if data_format not in ("NCHW", "NHWC"):
        raise ValueError(f"data_format must be 'NCHW' or 'NHWC', got {data_format!r}")
    return data_format == "NHWC"
