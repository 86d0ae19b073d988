"""The competitors in each case."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilegrad.bench.suite import MODEL, BenchCase
from tilegrad.layers.compiler.backends import TUNING_FOR_NORMS


class Variant(NamedTuple):
    backend: str
    settings: dict[str, Any] | None = None  # of `torch.compile`; None if it is not compiled
    is_for_models_only: bool = False

    @property
    def is_ours(self) -> bool:
        return self.backend != "torch"

    @property
    def is_compiled(self) -> bool:
        return self.settings is not None

    @property
    def is_converted(self) -> bool:
        """tilegrad's own compile backends take the untouched model."""
        return self.is_ours and "backend" not in (self.settings or {})

    @property
    def has_own_graphs(self) -> bool:
        """Those cannot be captured again, so it has a wall time only."""
        return "mode" in (self.settings or {})

    def takes(self, case: BenchCase) -> bool:
        """Inductor has no double backward."""
        if self.is_for_models_only and case.workload.family != MODEL:
            return False
        has_inductor = self.settings is not None and self.settings.get("backend") != "tilegrad_eager"
        return not has_inductor or case.phase not in ("second", "penalty")

    def wrap(self, function: Callable[..., Any], is_penalty: bool = False) -> Callable[..., Any]:
        if self.settings is None:
            return function
        settings: dict[str, Any] = self.settings | ({"options": {"double_backward": True}} if is_penalty else {})
        return torch.compile(lambda *inputs: function(*inputs), dynamic=False, **settings)


VARIANTS = {
    "kernels": Variant("triton"),
    "auto": Variant("auto"),
    "auto_compile": Variant("auto", {}),
    "backend": Variant("auto", {"backend": "tilegrad"}, is_for_models_only=True),
    "backend_eager": Variant("auto", {"backend": "tilegrad_eager"}, is_for_models_only=True),
    "backend_graphs": Variant("auto", {"backend": "tilegrad", "mode": "reduce-overhead"}, is_for_models_only=True),
    "eager": Variant("torch"),
    "compile": Variant("torch", {}),
    "compile_tuned": Variant("torch", {"options": TUNING_FOR_NORMS}, is_for_models_only=True),
    "compile_graphs": Variant("torch", {"mode": "reduce-overhead"}, is_for_models_only=True),
}
PEERS = tuple(name for name, variant in VARIANTS.items() if not variant.is_ours and not variant.has_own_graphs)
