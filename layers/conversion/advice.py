"""What would make a model gain more. Each change is forecast, and named only if it would help."""

from typing import NamedTuple

from torch import nn

from tilegrad.layers.conversion.converting import convert, is_converted
from tilegrad.layers.conversion.forecast import Forecaster, Step
from tilegrad.layers.conversion.members import NORM_RANKS, is_depthwise
from tilegrad.layers.conversion.verdicts import DIRECT_CALL, NOT_FUSED, PYTORCH, Verdict, Verdicts
from tilegrad.layers.convolution.redirect import is_redirected, may_step_aside
from tilegrad.layers.core.entrance import TOO_SMALL

LARGER = 4  # times the batch
STEPS_ASIDE = Verdict(PYTORCH, f"steps aside: {TOO_SMALL}")
OUT_OF_REACH = Verdict(
    PYTORCH, "not fused: it is in a hand-written block, a checkpoint, or a Sequential that was not to fuse"
)


class Advice(NamedTuple):
    changes: list[str]
    verdicts: Verdicts  # with the reason why each norm is not fused


def with_kernels(verdicts: Verdicts) -> set[str]:
    return {name for name, its in verdicts.items() if any(verdict.is_kernel for verdict in its)}


def _share(step: Step, before: Step) -> float:
    return step.moved_bytes / max(before.moved_bytes, 1)


def _outcome(step: Step, before: Step) -> str:
    layers = counted(len(with_kernels(step.verdicts)), "layer")
    return f"kernels would run {layers}, and the step would move {_share(step, before):.2f} of PyTorch's bytes."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _out_of_reach(model: nn.Module, verdicts: Verdicts) -> set[str]:
    """Layers that only a compile backend can take, or can fuse with the norm beside them."""
    names = {name for name, its in verdicts.items() if its[0].reason in (NOT_FUSED, DIRECT_CALL)}
    for name, layer in model.named_modules():
        if name and is_depthwise(layer) and not any(verdict.is_fused for verdict in verdicts.get(name, ())):
            parent = model.get_submodule(name.rpartition(".")[0])
            if not isinstance(parent, nn.Sequential) and any(type(it) in NORM_RANKS for it in parent.children()):
                names.add(name)
    return names


def _larger_batch(forecaster: Forecaster, before: Step, now: Step) -> list[str]:
    try:
        theirs, ours = (forecaster.step(backend, times=LARGER) for backend in ("torch", None))
    except Exception:  # The model may take no other batch, or have it on another axis.
        return []
    gained = with_kernels(ours.verdicts) - with_kernels(now.verdicts)
    has_convolutions = any(not ours.verdicts[name][0].is_fused for name in gained)
    if not forecaster.batch or not (has_convolutions or _share(ours, theirs) < _share(now, before) - 0.02):
        return []
    return [f"At batch {LARGER * forecaster.batch}, {_outcome(ours, theirs)}"]


def advise(forecaster: Forecaster, before: Step, step: Step) -> Advice:
    """It may convert the forecaster's copy of the model."""
    changes, now, model = [], step, forecaster.model
    if is_untouched := not any(map(is_converted, model.modules())):
        convert(model)
        now = forecaster.step()
    captured = forecaster.step(is_captured=True)
    if is_untouched and with_kernels(captured.verdicts) > with_kernels(step.verdicts):
        changes.append(f"After tilegrad.convert(model), {_outcome(now, before)}")
    if with_kernels(captured.verdicts) - with_kernels(now.verdicts):
        if not forecaster.hollow.was_read:  # Such a model cannot be captured.
            changes.append(f"In a CUDA graph, {_outcome(captured, before)}")
        changes += _larger_batch(forecaster, before, now)
    is_for_penalties = any(is_redirected(layer) and not may_step_aside(layer) for layer in model.modules())
    if not is_for_penalties and (far := _out_of_reach(model, captured.verdicts)):  # Inductor has no double backward.
        layers = counted(len(far), "layer")
        changes.append(f'torch.compile(model, backend="tilegrad") sees {layers} that convert cannot reach or fuse.')

    def settled(name: str, verdict: Verdict) -> Verdict:
        if verdict.reason != NOT_FUSED:
            return verdict
        if is_untouched:
            return Verdict(PYTORCH, "left alone: the model has not been converted")
        [free, *_] = captured.verdicts[name]
        return STEPS_ASIDE if free.is_kernel else OUT_OF_REACH if free.reason == NOT_FUSED else free

    return Advice(changes, {name: [settled(name, it) for it in its] for name, its in step.verdicts.items()})
