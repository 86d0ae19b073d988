"""What lets `explain` run a model and leave it as it was."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tilegrad.layers.core import compat
from tilegrad.layers.core.compat import tensors_in

T = TypeVar("T")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model that one device runs eagerly."""
    while True:
        is_parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
        if (inner := model.module if is_parallel else compat.uncompiled(model)) is model:
            return model
        model = inner  # type: ignore[assignment]


def held_tensors(model: nn.Module) -> list[Tensor]:
    """Parameters, buffers, and those that are plain attributes."""
    return tensors_in([vars(layer) for layer in model.modules()])


def copy_with(value: T, tensors: Iterable[Tensor], replace: Callable[[Tensor], Tensor], device: Any = None) -> T:
    """A deep copy, with a replacement for each of some tensors. Lazy ones cannot be copied, so are made anew."""

    def anew(lazy: Any) -> Tensor:
        return type(lazy)(lazy.requires_grad, device or lazy.device, lazy.dtype)

    memo = {id(it): anew(it) if is_lazy(it) else replace(it) for it in tensors}
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        raise TypeError(f"explain runs a copy of the model and its inputs, and could not make one: {error}") from error


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, inputs: Any = ()) -> Iterator[None]:
    """Buffers and every generator of random numbers are as they were after the block."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                if not is_lazy(buffer):
                    stack.callback(setattr, layer, name, buffer)
                    setattr(layer, name, buffer.clone())
        stack.enter_context(
            same_randomness({it.device for it in tensors_in([*model.parameters(), inputs]) if it.is_cuda})
        )
        yield


@contextlib.contextmanager
def same_randomness(gpus: Iterable[torch.device] = ()) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
