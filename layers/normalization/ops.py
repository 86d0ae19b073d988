"""A whole run as one operator, which saves each norm's input and never its output; and its gradients as another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.core import routing
from tilegrad.layers.core.decision import Decision, Results, Run
from tilegrad.layers.core.operator import Operator, wanted
from tilegrad.layers.core.routing import Route
from tilegrad.layers.core.savings import Savings
from tilegrad.layers.normalization import formulas, with_aten
from tilegrad.triton_kernels.launch import Signature, layouts_of, signature_for
from tilegrad.triton_kernels.layout import Layout, layout_of, same_addresses
from tilegrad.triton_kernels.normalization.channels import table_layout
from tilegrad.triton_kernels.normalization.planning import layouts_of_run, plan_run, plan_run_gradients
from tilegrad.triton_kernels.normalization.run import NormRun, Outputs, Variables, split_operands
from tilegrad.triton_kernels.normalization.walk import pitch_of


def _copies(run: NormRun, given: Variables, grad: Layout | None = None) -> dict[int, Layout]:
    """By slot, the layouts to which maps must be copied that the kernels cannot walk. ATen copies these too."""
    x, out = layouts_of_run(run, given.x, given.conv_weight)
    maps = [*([(grad, out)] if grad else []), (given.x, x), (given.residual, x)]
    copies = {slot: due for slot, (it, due) in enumerate(maps) if it and pitch_of(it.strides, due) is None}
    if run.geometry and not same_addresses(x, given.x.strides):
        copies[1 if grad else 0] = x
    return copies


def _kept(run: NormRun, given: Variables, outputs: Outputs) -> tuple[Any, ...]:
    """What the backward pass gets."""
    gate = None
    if run.after and run.after.activation:
        gate = outputs.out if run.after.keeps_output else given.residual
    return given.x, gate, *given[2:], *outputs[1:]


class BatchNormRun(Operator):
    planner = plan_run
    not_differentiable = (1, 2, 3)
    with_torch = staticmethod(with_aten.forward)

    def formula(self, run: NormRun, needs: Outputs, *operands: Any) -> Results:
        return Outputs(formulas.compute(routing.state.route, run, *split_operands(operands)))

    def __call__(self, route: Route, run: NormRun, needs: Any, *operands: Any) -> Results:
        """Dynamo gets the formula, which tilegrad's backends find again."""
        return (
            self.formula(run, needs, *operands)
            if is_dynamo_compiling()
            else super().__call__(route, run, needs, *operands)
        )

    def decide(self, route: Route, run: NormRun, needs: Any, signature: Signature) -> Decision:
        given = Variables(*layouts_of(signature)[:8])
        if 0 in given.x.shape:
            return self.declined(route, run, needs, signature, "the input is empty")
        return self.decide_on_copies(route, run, needs, signature, _copies(run, given))

    def bound(self, decision: Decision, operands: tuple[Any, ...]) -> Run:
        if operands[0].numel():
            return super().bound(decision, operands)
        return lambda operands: self.formula(decision.attrs, Outputs(True), *operands)  # ATen's kernels refuse it.

    def save(self, ctx: Any, operands: tuple[Any, ...], results: Results) -> None:
        ctx.save_for_backward(*_kept(ctx.attrs, Variables(*operands[:8]), Outputs(*results)))

    def backward(self, ctx: Any, grad: Tensor, *_: None) -> Results:
        run, needs = ctx.attrs, Variables(*wanted(ctx, None if torch.is_grad_enabled() else 2)[:8])
        passes_on = needs.residual and run.after.activation is None
        if passes_on:
            needs = needs._replace(residual=False)
        found: Sequence[Any] = Variables()
        if torch.is_grad_enabled():
            found = formulas.gradients(ctx.route, run, needs, grad, *ctx.saved_tensors)
        elif any(needs):
            found = RUN_GRADIENTS(ctx.route, run, needs, grad, *ctx.saved_tensors)
        return found[0], grad if passes_on else found[1], *found[2:], None, None, None, None, None, None


class BatchNormRunGradients(Operator):
    """Never differentiated: where that is wanted, a run's backward pass takes the formula."""

    planner = plan_run_gradients
    with_torch = staticmethod(with_aten.backward)

    def formula(self, run: NormRun, needs: Variables, grad: Tensor, *saved: Any) -> Results:
        return formulas.gradients(Route("torch"), run, needs, grad, *saved)

    def decide(self, route: Route, run: NormRun, needs: Any, signature: Signature) -> Decision:
        grad, *saved = layouts_of(signature)
        return self.decide_on_copies(route, run, needs, signature, _copies(run, Variables(*saved[:8]), grad))


RUN, RUN_GRADIENTS = BatchNormRun(), BatchNormRunGradients()


def outputs_needed(run: NormRun, variables: Sequence[Any]) -> Outputs:
    is_recorded = torch.is_grad_enabled() and any([it is not None and it.requires_grad for it in variables])  # noqa: C419
    has_middle = is_recorded and run.geometry is not None and run.after is not None
    return Outputs(True, has_middle, run.before is not None, run.after is not None)


def savings_of(route: Route, run: NormRun, *operands: Any) -> Savings:
    """It takes the gradient to lie like the output."""
    layouts, device = [it if it is None else layout_of(it) for it in operands], operands[0].device
    given, needs = Variables(*layouts[:8]), outputs_needed(run, operands[:8])
    [forward] = RUN.decision(route, run, needs, signature_for(layouts, device)).parts
    if not (forward.plan and torch.is_grad_enabled() and operands[0].requires_grad):
        return Savings(forward.saved_us, ())
    out, table = layouts_of_run(run, given.x, given.conv_weight)[1], table_layout(given.x.shape[1], given.x.dtype)
    saved = _kept(run, given, Outputs(out, out if needs.middle else None, run.before and table, run.after and table))
    wanted = Variables(*(it is not None and it.requires_grad for it in operands[:8]))
    wanted = wanted._replace(residual=wanted.residual and saved[1] is not None)
    [backward] = RUN_GRADIENTS.decision(route, run, wanted, signature_for([out, *saved], device)).parts
    return Savings(forward.saved_us, (backward.saved_us,))
