"""`explain`: which layers of a model run kernels, what that saves, and what would save more."""

import textwrap
from collections import Counter
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from torch.nn.parameter import is_lazy

from tilegrad.layers.conversion.advice import advise, counted, with_kernels
from tilegrad.layers.conversion.converting import check_model
from tilegrad.layers.conversion.forecast import Forecaster, Inputs, Step, card_named
from tilegrad.layers.conversion.isolation import copy_with, held_tensors, leaving_no_trace, unwrapped
from tilegrad.layers.conversion.verdicts import Tracer, Verdict, Verdicts
from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.compat import tensors_in
from tilegrad.triton_kernels.cards import Card
from tilegrad.triton_kernels.layout import dtype_name, is_channels_last

WIDTH = 116
ESTIMATES = "Every figure is an estimate, from counting what would be launched."


def _size(count: int) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:.1f} {unit}"


def _share(verdicts: Verdicts, fused_runs: int, verb: str) -> str:
    if not verdicts:
        return "No layer is of a kind that tilegrad has."
    ours, known = len(with_kernels(verdicts)), len(verdicts)
    runs = f", with {counted(fused_runs, 'fused run')}" * bool(fused_runs)
    layers = f"{ours} of {counted(known, 'layer')} of the kinds that tilegrad has ({ours / known:.0%})"
    return f"Kernels {verb} {layers}{runs}."


def _rows(model: nn.Module, verdicts: Verdicts) -> str:
    """One for the layers that share a verdict, kernels first."""
    groups: dict[Verdict, list[str]] = {}
    for name, its in verdicts.items():
        for verdict in its:
            groups.setdefault(verdict, []).append(name)
    layers, rows = dict(model.named_modules()), []
    for verdict, names in sorted(groups.items(), key=lambda group: not group[0].is_kernel):
        kinds = Counter(type(layers[name]).__name__ for name in names)
        words = (textwrap.fill(it, 36) for it in verdict)
        rows.append(("\n".join(f"{count} {kind}" for kind, count in kinds.items()), names[0] or "(model)", *words))
    headers = ["layers", "the first", "route", "why"]
    return tabulate(rows, headers, disable_numparse=True) if rows else ""


def _what_ran(model: nn.Module, inputs: Inputs) -> list[str]:
    if any(map(is_lazy, tensors := held_tensors(model))):  # Running it would settle their sizes.
        model = copy_with(model, filter(is_lazy, tensors), torch.clone)
    tracer = Tracer(model)
    with tracer.following(), leaving_no_trace(model, inputs):
        model(*inputs[0], **inputs[1])
    verdicts = tracer.verdicts()
    devices = [tensor.device for tensor in (*tensors_in(inputs), *tensors)]
    has_gpu = any(routing.may_run_kernels(routing.current().backend, device) for device in devices)
    hint = 'For the bytes that this saves, pass gpu="cuda".' if has_gpu else 'For what a GPU would do, pass gpu="H100".'
    return [f"{_share(verdicts, tracer.fused_runs, 'ran')}\n{hint}", _rows(model, verdicts)]


def _heading(forecaster: Forecaster, step: Step) -> str:
    what = "a training step" if step.is_training else "a forward pass"
    for x in tensors_in(forecaster.inputs)[:1]:
        layout = " channels_last" * is_channels_last(x.shape, x.stride())
        what += f" on {'x'.join(map(str, x.shape))} {dtype_name(x.dtype)}{layout}"
    what += f", under {dtype_name(forecaster.autocast)} autocast" if forecaster.autocast else ", with no autocast"
    return f"Forecast for {forecaster.card.name}: {what}.\n{ESTIMATES}"


def _counts(before: Step, after: Step) -> str:
    rows = [
        (label, text(theirs), text(ours), f"{ours / theirs:.2f}")
        for label, text, theirs, ours in (
            ("bytes moved", _size, before.moved_bytes, after.moved_bytes),
            ("saved for backward", _size, before.saved_bytes, after.saved_bytes),
            ("launches", str, before.launches, after.launches),
        )
        if theirs
    ]
    headers, sides = ["estimate", "PyTorch", "tilegrad", "ratio"], ("left", "right", "right", "right")
    return tabulate(rows, headers, disable_numparse=True, colalign=sides) if rows else ""


def _forecast(model: nn.Module, inputs: Inputs, card: Card, is_compiled: bool) -> list[str]:
    forecaster = Forecaster(model, inputs, card)
    with leaving_no_trace(model):  # A closure may lead the copy back to it.
        before, step = forecaster.step("torch"), forecaster.step()
        changes, verdicts = advise(forecaster, before, step)
    summary = [_share(verdicts, step.fused_runs, "would run")]
    if step.kernel_bytes and before.moved_bytes:
        replaced = max(0, 1 - (step.moved_bytes - step.kernel_bytes) / before.moved_bytes)
        summary.append(f"Those layers account for {replaced:.0%} of the bytes that PyTorch moves.")
    if any(
        verdict.route.endswith(("gradient", "gradients", "forward")) for its in verdicts.values() for verdict in its
    ):
        summary.append("A convolution by itself gains time and not bytes: `tilegrad-bench run --model` measures that.")
    if is_compiled:
        summary.append(
            'This is for the model run eagerly. For the compiled one, give a backend options={"explain": True}.'
        )
    if forecaster.hollow.was_read:
        summary.append("The model reads values that it computes. They were taken as zeros.")
    advice = [textwrap.fill(change, WIDTH, initial_indent="- ", subsequent_indent="  ") for change in changes]
    parts = (
        "\n".join(summary),
        _counts(before, step) * bool(step.kernel_bytes),
        "\n".join(["To gain more:", *advice]) * bool(advice),
    )
    return [_heading(forecaster, step), *parts, _rows(forecaster.model, verdicts)]


def explain(model: nn.Module, /, *inputs: Any, gpu: str | torch.device | None = None, **keyword_inputs: Any) -> None:
    """Prints which of a model's layers run kernels and why, here or on another GPU.

    The model, its gradients and all random state are left as they were.

    Args:
        model: any `nn.Module`, converted or not. It may be compiled, wrapped for data parallelism, or lazy.
        inputs, keyword_inputs: what the model is called with. For a forecast they may be on any device, "meta" too.
        gpu: None runs the model as it is. "H100", "A100", "B200", "RTX 3090", "RTX 4090" or "cuda", for this machine's
            own, gives a forecast for that card, at these sizes, dtypes and layouts, and under the autocast round the
            call. It estimates the bytes moved and saved, says what would gain more, and computes no activation.

    Example:
        >>> block = convert(nn.Sequential(nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64)))
        >>> explain(block, torch.empty(256, 64, 56, 56, device="meta"), gpu="H100")
        Forecast for NVIDIA H100 80GB HBM3: a training step on 256x64x56x56 float32, with no autocast.
        ...
    """
    check_model(model)
    card, inner = None if gpu is None else card_named(gpu), unwrapped(model)
    if card is None:
        parts = _what_ran(inner, (inputs, keyword_inputs))
    else:
        parts = _forecast(inner, (inputs, keyword_inputs), card, is_compiled=compat.is_compiled(model))
    print(*filter(None, parts), sep="\n\n")
