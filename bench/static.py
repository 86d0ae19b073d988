"""What can be said of a case with no GPU: launches, bytes moved, and what the compiler made of each kernel."""

from collections.abc import Callable

from tilegrad.bench.results import Row, identity
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import BenchCase
from tilegrad.bench.variants import VARIANTS
from tilegrad.harness.offline import Compiled, compiling_for, tensor_bytes
from tilegrad.layers import backend
from tilegrad.layers.core.modes import CallCounter, Hollow
from tilegrad.triton_kernels.launch import clear_caches

CAPABILITY = 90


def inspect(case: BenchCase) -> Row:
    """An ATen call counts as one launch, and each launch as touching each of its tensors once, whole."""
    clear_caches()
    subject, row = subject_of(case, "cpu"), identity(case)
    for variant in ("kernels", "auto", "eager"):
        with compiling_for(CAPABILITY) as kernels, backend(VARIANTS[variant].backend), Hollow():
            call = subject.call(variant, subject.new_data())
            kernels.clear()
            with CallCounter() as aten:
                call()
        aten.calls = [call for call in aten.calls if tensor_bytes(call[1])]
        touched = sum(kernel.touched_bytes for kernel in kernels) + sum(tensor_bytes(used) for _, used in aten.calls)
        row |= {f"{variant}_launches": len(kernels) + len(aten.calls), f"{variant}_mb": touched / 1e6}
        if variant == "kernels":
            row |= _resources(kernels)
    return row


def _resources(kernels: list[Compiled]) -> Row:
    distinct = list({kernel.kernel.hash: kernel for kernel in kernels}.values())
    usage = [kernel.registers_and_stack() for kernel in distinct]

    def each(describe: Callable[[Compiled], object]) -> str:
        return " ".join(sorted({str(describe(kernel)) for kernel in distinct if kernel.name != "finish_kernel"}))

    return {
        "registers": max((registers for registers, _ in usage), default=0),
        "spilled_bytes": max((stack for _, stack in usage), default=0),
        "shared_bytes": max((kernel.shared_bytes for kernel in distinct), default=0),
        "load_bytes": each(lambda kernel: kernel.widest_access("ld")),
        "store_bytes": each(lambda kernel: kernel.widest_access("st")),
    }
