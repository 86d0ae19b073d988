"""`torch.compile(model, backend="tilegrad")` and `backend="tilegrad_eager"`. PyTorch finds both by name."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate
from torch.fx import GraphModule

from tilegrad.layers.compiler.rewriting import REPLACED, rewrite
from tilegrad.layers.compiler.search import NOT_MATCHED, Finding, Target
from tilegrad.layers.core import compat, compiler_compat, routing
from tilegrad.layers.core.decision import notify

# By default Inductor's backward pass writes each recomputed norm to memory, and reads it twice.
TUNING_FOR_NORMS = {"realize_reads_threshold": 16}


def _flags(options: dict[str, Any], *names: str) -> list[bool]:
    """Takes ours out of the options."""
    flags = [options.pop(name, False) for name in names]
    for name, flag in zip(names, flags, strict=True):
        if not isinstance(flag, bool):
            raise TypeError(f"the option {name} must be True or False, got {flag!r}")
    return flags


def _rewritten(module: GraphModule, target: Target) -> list[Finding]:
    findings: list[Finding] = []
    compiler_compat.recompile_when_changed(routing.__name__, "state", "route", "backend")
    rewrite(module, target, findings)
    return findings


def _gains_by_tuning(findings: Sequence[Finding]) -> bool:
    """The tuning spares a pass for each activation that must be recomputed, as a ReLU need not be.

    It also stops the gradients along a chain of residuals from being stored, which costs ResNet-50 17% more bytes.
    """
    matched = (finding.pattern for finding in findings if not finding.outcome.startswith(NOT_MATCHED))
    steps = collections.Counter(step for pattern in matched for step in pattern.split(", "))
    return sum(steps[name] for name in ("relu6", "silu", "hardswish", "gelu")) > steps["add"]


def _report(findings: Sequence[Finding], explain: bool) -> None:
    findings = [it for whole in findings for it in (whole, *(part for part in whole.parts if part.outcome == REPLACED))]
    for finding in findings:
        notify(finding)
    if explain:
        rows = [(finding.place, finding.pattern, finding.outcome) for finding in findings]
        print(
            tabulate(rows, ["where", "pattern", "outcome"], disable_numparse=True)
            if rows
            else "This graph has none of tilegrad's patterns."
        )


def with_inductor(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """tilegrad's operators where they beat Inductor's code, and then Inductor. Options are its own, and `explain`."""
    options = dict(options or {})
    [explain] = _flags(options, "explain")
    settings = compiler_compat.inductor_settings(mode, options)
    has_cuda_graphs = compiler_compat.inductor_setting("triton.cudagraphs", settings)
    findings = _rewritten(module, Target(is_inductor=True, has_cuda_graphs=has_cuda_graphs))
    settings = (TUNING_FOR_NORMS if _gains_by_tuning(findings) else {}) | settings
    compiled = compiler_compat.compile_with_inductor(module, inputs, settings)
    _report(findings, explain)
    return compiled


with_inductor.reset = compiler_compat.forget_cuda_graphs  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.


def eagerly(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """tilegrad's operators alone. With no AOTAutograd, the result can be differentiated any number of times."""
    options = dict(options or {})
    explain, double_backward = _flags(options, "explain", "double_backward")
    if mode or options:
        given = f"mode={mode!r}" if mode else f"the option {next(iter(options))!r}"
        raise ValueError(f'backend "tilegrad_eager" takes only the options explain and double_backward, got {given}')
    unreported = [_rewritten(module, Target(is_inductor=False, double_backward=double_backward))]

    def run(*inputs: Any) -> Any:
        results = module.forward(*inputs)
        if unreported and not compat.dispatch_mode_count():  # DDP first runs it on fake tensors.
            _report(unreported.pop(), explain)
        return results

    return run
