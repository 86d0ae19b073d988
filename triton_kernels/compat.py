"""Every use of a private Triton name, and stand-ins that let the package import and plan where Triton is missing."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import re
import subprocess
import tempfile
import threading
from collections import namedtuple
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

__all__ = ["Config", "libdevice", "tl"]

try:
    import triton
    import triton.language as tl
    from triton import Config
    from triton.language.extra import libdevice
except ImportError:
    # Planners still run, so that `explain` can forecast.
    _TYPES = "int32", "int64", "float16", "bfloat16", "float32", "float64"
    tl = SimpleNamespace(constexpr=namedtuple("constexpr", "value"), **{name: name for name in _TYPES})
    _OPTIONS = [(name, Any, default) for name, default in (("num_warps", 4), ("num_stages", 3), ("maxnreg", None))]
    Config = dataclasses.make_dataclass("Config", ["kwargs", *_OPTIONS], eq=False)
    triton = libdevice = None

HAS_TRITON = triton is not None
INTERPRETING: bool = HAS_TRITON and triton.knobs.runtime.interpret
TRITON_VERSION: str = triton.__version__ if HAS_TRITON else "none"
_interpreter_lock = threading.Lock()
missing_sources: list[str] = []
KERNEL_NAMES: set[str] = set()  # of all that the host can launch


def _jit(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return triton.jit(function, **options)
    except (OSError, ValueError):  # as in a frozen application
        missing_sources[:] = ["Triton needs the source files of tilegrad's kernels, and they are not installed"]
        return function


def kernel(function: Callable[..., None], do_not_specialize: tuple[str, ...] = ()) -> Any:
    """Declares a function that the host launches."""
    KERNEL_NAMES.add(function.__name__)
    return _jit(function, do_not_specialize=do_not_specialize) if HAS_TRITON else function


def inline(function: Callable[..., Any]) -> Any:
    """Declares a function that kernels call.

    The interpreter takes it undecorated: it spends a millisecond patching the language on each call of a jitted one.
    """
    return _jit(function) if HAS_TRITON and not INTERPRETING else function


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Holds off the cyclic collector. It unloads the kernels that anyone has dropped, which ruins a graph's capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def usage_when_loaded(compiled: Any) -> tuple[int, int]:
    """A thread's registers, and the words that it spills."""
    compiled._init_handles()
    return compiled.n_regs, compiled.n_spills


def runner_of(compiled: Any, grid: tuple[int, ...]) -> Callable[[tuple[Any, ...]], None]:
    """`compiled[grid]` for the current GPU, less the record that it makes on each call even if no hook is set."""
    with_hooks, launch, knobs = compiled[grid], compiled.run, triton.knobs.runtime
    function, metadata, (x, y, z) = compiled.function, compiled.packed_metadata, grid
    device, stream_of = (
        triton.runtime.driver.active.get_current_device(),
        triton.runtime.driver.active.get_current_stream,
    )

    def run(arguments: tuple[Any, ...]) -> None:
        if getattr(knobs.launch_enter_hook, "calls", True) or getattr(knobs.launch_exit_hook, "calls", True):
            with_hooks(*arguments)
        else:
            launch(x, y, z, stream_of(device), function, metadata, None, None, None, *arguments)

    return run


@contextlib.contextmanager
def interpreted_launch() -> Iterator[None]:
    """Surrounds a launch in the interpreter, which keeps its state in globals and computes with NumPy."""
    from triton.runtime import interpreter

    def patch_tensor(tensor: type, scope: Any) -> None:
        """Triton 3.6 reads a loop's bound in a way that NumPy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with _interpreter_lock, np.errstate(all="ignore"):
        builder, patch = interpreter.interpreter_builder, interpreter._patch_lang_tensor
        # The overflow checks are computed on every integer operation, and read only in debug mode.
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        with _replaced(builder, "options", options), _replaced(interpreter, "_patch_lang_tensor", patch_tensor):
            yield


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def record_launches() -> Iterator[list[str]]:
    """Yields the names of the Triton kernels, anyone's, that any thread launches inside the block."""
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        if INTERPRETING:
            from triton.runtime.interpreter import GridExecutor

            execute = GridExecutor.__call__

            def record_and_execute(executor: Any, *args: Any, **kwargs: Any) -> None:
                names.append(executor.fn.__name__)
                execute(executor, *args, **kwargs)

            stack.enter_context(_replaced(GridExecutor, "__call__", record_and_execute))
        elif HAS_TRITON:

            def record(metadata: Any) -> None:
                names.append(metadata.get()["name"])

            triton.knobs.runtime.launch_enter_hook.add(record)
            stack.callback(triton.knobs.runtime.launch_enter_hook.remove, record)
        yield names


@contextlib.contextmanager
def driver_for(capability: int, name: str, **methods: Any) -> Iterator[None]:
    """Makes Triton compile for an NVIDIA architecture, such as 90, that this machine need not have.

    Triton keeps one cache of kernels for each `name`. To launch them too, it needs further `methods` of a driver.
    """
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: name,
        get_current_stream=lambda device: 0,
        **methods,
    )
    with _replaced(triton.runtime.driver, "_active", driver):
        yield


@contextlib.contextmanager
def ptx_as_binary() -> Iterator[None]:
    """Stops compiles before ptxas, so that a kernel's binary is its PTX. Those stay out of Triton's usual cache."""
    from triton.backends.nvidia.compiler import CUDABackend

    cache = triton.knobs.cache
    with _replaced(CUDABackend, "make_cubin", lambda self, ptx, *rest: ptx.encode()), cache.scope():
        if os.path.basename(cache.dir) != "ptx":
            cache.dir = os.path.join(cache.dir, "ptx")
        yield


def dump_binary(compiled: Any, *options: str) -> str:
    """What `cuobjdump` prints for a compiled kernel."""
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [tools.cuobjdump.path, *options, cubin.name]
        env = {"PATH": os.path.dirname(tools.nvdisasm.path)}
        return subprocess.run(command, capture_output=True, check=True, text=True, env=env).stdout


def registers_and_stack(compiled: Any) -> tuple[int, int]:
    """Registers and bytes of stack that a thread of a compiled kernel uses. Spilled registers go to the stack."""
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", dump_binary(compiled, "-res-usage"))
    return int(registers), int(stack)
