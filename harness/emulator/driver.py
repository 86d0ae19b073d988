"""Stands in for Triton's CUDA driver, so that kernels launched on CPU tensors are compiled for a chip and emulated."""

from __future__ import annotations

import contextlib
import functools
import operator
import struct
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilegrad.harness.emulator.execution import Options, run
from tilegrad.harness.emulator.report import EmulatedLaunch, Fault, Unsupported
from tilegrad.triton_kernels import compat
from tilegrad.triton_kernels.cards import CARDS, StandIn
from tilegrad.triton_kernels.launch import standing_in

CHIPS = (80, 86, 89, 90)
MAX_THREADS = 1024
SCRATCH_POINTERS = (0, 0)  # Triton adds these two parameters to every kernel.

_open: list[tuple[int, Options, list[EmulatedLaunch]]] = []  # one for each `emulated` block, the innermost last


def parameters_of(kinds: Sequence[Any], path: tuple[int, ...] = ()) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The type of each PTX parameter, and its place among the kernel's nested arguments. Constants have none."""
    for index, kind in enumerate(kinds):
        if isinstance(kind, tuple):
            yield from parameters_of(kind, (*path, index))
        elif kind != "constexpr":
            yield kind, (*path, index)


def _bits(kind: str, value: Any) -> int:
    if kind[0] == "*":
        return value.data_ptr()
    if kind in ("fp32", "fp64"):
        return int.from_bytes(struct.pack("<f" if kind == "fp32" else "<d", value), "little")
    if kind[0] not in "iu":
        raise Unsupported(f"arguments of type {kind} are not emulated")
    return int(value)


def _span(tensor: Any) -> tuple[int, int]:
    """From a tensor's first byte to its last, which is stricter than its allocation."""
    if tensor.device.type != "cpu":
        raise ValueError(f"emulated kernels take CPU tensors, got one on {tensor.device}")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _launcher(source: Any, metadata: Any) -> Any:
    if metadata.num_ctas != 1 or metadata.global_scratch_size:
        raise Unsupported("clusters and global scratch memory are not emulated")
    return functools.partial(_launch, source, metadata)


def _launch(source: Any, metadata: Any, *call: Any) -> None:
    """Takes what Triton's own launcher takes. Callers may keep it, so it looks for the open block on each call."""
    x, y, z, _stream, ptx, _packed_metadata, hook_argument, enter_hook, exit_hook, *values = call
    if not _open or _open[-1][0] != metadata.target.arch:
        raise RuntimeError(f"{metadata.name} was launched outside `emulated({metadata.target.arch})`")
    _, options, launches = _open[-1]
    if enter_hook is not None:
        enter_hook(hook_argument)
    flat: list[tuple[str, Any]] = [
        (kind, functools.reduce(operator.getitem, path, values))
        for kind, path in parameters_of(source.signature.values())
    ]
    arguments = [_bits(kind, value) for kind, value in flat]
    check_multiples(source, arguments)
    spans = [_span(value) for kind, value in flat if kind[0] == "*" and value.numel()]
    launches.append(run(ptx, (x, y, z), metadata.shared, [*arguments, *SCRATCH_POINTERS], spans, options))
    if exit_hook is not None:
        exit_hook(hook_argument)


def check_multiples(source: Any, arguments: Sequence[int]) -> None:
    """A kernel that is launched without Triton's look-up may meet arguments that it was not compiled for."""
    for (_, path), value in zip(parameters_of(source.signature.values()), arguments, strict=True):
        for attribute, multiple in source.attrs.get(path, ()):
            if attribute == "tt.divisibility" and value % multiple:
                raise Fault(f"{source.name} was compiled for a multiple of {multiple} at {path}, and got {value}")


def chip_named(chip: int | str) -> int:
    """The compute capability that 90, "90" or "sm_90" stands for."""
    digits = str(chip).lower().removeprefix("sm_")
    if digits not in map(str, CHIPS):
        raise ValueError(f"the emulated chips are {', '.join(f'sm_{known}' for known in CHIPS)}, got {chip!r}")
    return int(digits)


@contextlib.contextmanager
def emulated(
    chip: int | str = 90, profile: bool = False, *, strict: bool = True, max_blocks: int | None = None
) -> Iterator[list[EmulatedLaunch]]:
    """Runs each Triton kernel that is launched on CPU tensors inside the block as the PTX compiled for `chip`.

    That holds for your own kernels, and for tilegrad's under `backend("triton")`.

    Args:
        chip: 80, 86, 89 or 90, or a name such as "sm_90".
        profile: also counts sectors of global memory and bank conflicts, which is slower.
        strict: whether a race raises `Fault`. Otherwise it is listed in the launch's `hazards`.
        max_blocks: runs only a sample of each grid. That gives the counts of a large call, but not its values.

    Yields:
        A list that gains an `EmulatedLaunch` for each launch.

    Example:
        >>> with emulated(90) as launches, backend("triton"):
        ...     out = TF.channel_shuffle(torch.rand(2, 8, 4, 4), 2)
        >>> launches[0].name
        'assemble_kernel'
    """
    capability = chip_named(chip)
    if max_blocks is not None and max_blocks < 1:
        raise ValueError(f"max_blocks must be at least 1, got {max_blocks}")
    if not compat.HAS_TRITON or compat.INTERPRETING:
        raise RuntimeError("emulation needs Triton's compiler: install Triton, and do not set TRITON_INTERPRET")
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":  # NumPy 1 widens integers by their values.
        raise RuntimeError(f"emulation needs NumPy 2, and {np.__version__} is installed")
    card, launches = CARDS[capability], list[EmulatedLaunch]()
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": card.shared_bytes},
        # With no module, Triton has nothing to unload once the real driver is back.
        load_binary=lambda name, ptx, shared, device: (None, ptx.decode(), 0, 0, MAX_THREADS),
    )
    driver = compat.driver_for(capability, f"emulated sm_{capability}", utils=utils, launcher_cls=_launcher)
    with driver, compat.ptx_as_binary(), standing_in(StandIn(card)):
        _open.append((capability, Options(profile, max_blocks, strict), launches))
        try:
            yield launches
        finally:
            _open.pop()


def emulated_chip() -> int | None:
    """The chip of the innermost `emulated` block, if there is one."""
    return _open[-1][0] if _open else None
