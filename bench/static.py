"""What can be said of a case with no GPU: launches, bytes moved and saved, and how each kernel compiled."""

from collections.abc import Callable

from tilegrad.bench.results import Row, identity
from tilegrad.bench.subjects import subject_of
from tilegrad.bench.suite import BenchCase
from tilegrad.bench.variants import VARIANTS
from tilegrad.harness.offline import Compiled, compiling_for
from tilegrad.layers import backend
from tilegrad.layers.core.counting import CallCounter, saved_bytes
from tilegrad.layers.core.hollow import Hollow
from tilegrad.triton_kernels.launch import clear_caches

CAPABILITY = 90
MERGING_KERNELS = ("finish_kernel", "table_kernel", "corrections_kernel")  # They move next to nothing.


def inspect(case: BenchCase) -> Row:
    """Each launch, ATen's inner ones included, counts as reading and writing each of its tensors once, whole."""
    clear_caches()
    subject, row = subject_of(case, "cpu"), identity(case)
    for variant in ("kernels", "auto", "eager"):
        with compiling_for(CAPABILITY) as kernels, backend(VARIANTS[variant].backend), Hollow():
            data = subject.new_data()
            saved = saved_bytes(subject.outputs(variant, data))
            call = subject.call(variant, data)
            kernels.clear()
            with CallCounter() as aten:
                call()
        touched = sum(kernel.touched_bytes for kernel in kernels) + aten.bytes
        row |= {f"{variant}_launches": len(kernels) + aten.launches, f"{variant}_mb": touched / 1e6}
        row[f"{variant}_saved_mb"] = saved / 1e6
        if variant == "kernels":
            row |= _resources(kernels)
    return row


def _resources(kernels: list[Compiled]) -> Row:
    distinct = list({kernel.kernel.hash: kernel for kernel in kernels}.values())
    usage = [kernel.registers_and_stack() for kernel in distinct]

    def each(describe: Callable[[Compiled], object]) -> str:
        return " ".join(sorted({str(describe(kernel)) for kernel in distinct if kernel.name not in MERGING_KERNELS}))

    return {
        "registers": max((registers for registers, _ in usage), default=0),
        "spilled_bytes": max((stack for _, stack in usage), default=0),
        "shared_bytes": max((kernel.shared_bytes for kernel in distinct), default=0),
        "load_bytes": each(lambda kernel: kernel.widest_access("ld")),
        "store_bytes": each(lambda kernel: kernel.widest_access("st")),
    }
