"""The competitors in each case."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilegrad.bench.suite import MODEL, BenchCase


class Variant(NamedTuple):
    backend: str
    options: dict[str, Any] | None = None  # Inductor's; None if it is not compiled
    is_for_models_only: bool = False

    @property
    def is_ours(self) -> bool:
        return self.backend != "torch"

    @property
    def is_compiled(self) -> bool:
        return self.options is not None

    def takes(self, case: BenchCase) -> bool:
        """torch.compile has no double backward."""
        if self.is_for_models_only and case.workload.family != MODEL:
            return False
        return not self.is_compiled or case.phase not in ("second", "penalty")

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.is_compiled:
            return function
        return torch.compile(lambda *inputs: function(*inputs), dynamic=False, options=self.options or None)


VARIANTS = {
    "kernels": Variant("triton"),
    "auto": Variant("auto"),
    "auto_compile": Variant("auto", {}),
    "eager": Variant("torch"),
    "compile": Variant("torch", {}),
    # By default Inductor's backward pass writes a recomputed batch norm to memory, and reads it twice.
    "compile_tuned": Variant("torch", {"realize_reads_threshold": 16}, is_for_models_only=True),
}
PEERS = tuple(name for name, variant in VARIANTS.items() if not variant.is_ours)
