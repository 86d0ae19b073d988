"""Plans the forward and the backward pass of a run."""

from __future__ import annotations

from typing import Any

from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.convolution import sliding, sliding_tiles
from tilegrad.triton_kernels.convolution.geometry import gradient_layouts, output_layout, stencil_of
from tilegrad.triton_kernels.convolution.problem import BothGradients, Correlation, Fusion
from tilegrad.triton_kernels.launch import Operand, Plan, Planner
from tilegrad.triton_kernels.layout import Layout, next_power_of_2
from tilegrad.triton_kernels.normalization import walk
from tilegrad.triton_kernels.normalization.merging import make_table
from tilegrad.triton_kernels.normalization.passes import NormGradients, Passes
from tilegrad.triton_kernels.normalization.routes import expected_gain
from tilegrad.triton_kernels.normalization.run import Norm, NormRun, Outputs, Variables, input_layout, split_operands
from tilegrad.triton_kernels.tuning import bucket


def layouts_of_run(run: NormRun, x: Layout, conv_weight: Any) -> tuple[Layout, Layout]:
    """Those of x as it is taken, and of the output."""
    layout = input_layout(run, x)
    return layout, output_layout(run.geometry, x, conv_weight.shape) if run.geometry else layout


def _kind(norm: Norm | None) -> str:
    return "none" if norm is None else ("batch" if norm.uses_batch else "frozen") + f"-{norm.activation or 'linear'}"


class _Stages:
    """Chooses the tiles of a plan. A table's times are those of whole runs, so each key describes the whole run."""

    def __init__(self, plan: Plan, run: NormRun, given: Variables, is_backward: bool) -> None:
        self.plan, x = plan, given.x
        self.x, self.out = layouts_of_run(run, x.layout, given.conv_weight)
        self.gain = expected_gain(run, self.x, self.out, is_backward)
        self.direction = "backward" if is_backward else "forward"
        self.traits = [_kind(run.after) + "-residual" * bool(given.residual)]
        if run.geometry:
            self.traits[:0] = _kind(run.before), f"k{given.conv_weight.shape[2]}s{run.geometry.row_stride}"
        sizes = f"w{next_power_of_2(x.shape[-1])}c{next_power_of_2(x.shape[1])}"
        self.traits += "nhwc" if self.x.strides[1] == 1 else "nchw", sizes
        self.norm_config = self.choose("norm", walk.candidates(plan.card))

    def choose(self, stage: str, candidates: list[Config]) -> Config:
        x: Any = self.plan.operands[self.direction == "backward"]
        key = bucket(f"{stage}_{self.direction}", x.dtype, x.numel, *self.traits)
        return self.plan.choose(key, candidates, self.gain)

    def passes(self, layout: Layout) -> Passes:
        return Passes(self.plan, self.norm_config, layout)


@Planner
def plan_run(plan: Plan, run: NormRun, needs: Outputs, *operands: Any) -> Outputs:
    """With a convolution, x must be dense. If its output is not needed, the norm that follows works in place."""
    given, before, after = split_operands(operands)
    stages, x = _Stages(plan, run, given, is_backward=False), given.x
    before_table = moments = None
    takes_moments = run.after is not None and run.after.uses_batch
    if run.before:
        first = stages.passes(stages.x).moments(x, before.counter) if run.before.uses_batch else None
        before_table = make_table(plan, run.before, before, x, first)
    if run.geometry:
        stencil, x = stencil_of(run.geometry, given.conv_weight.shape), plan.allocate(stages.out)
        fusion = Fusion(before_table, run.before and run.before.activation, takes_moments, after.counter)
        problem = Correlation(given.x, given.conv_weight, given.conv_bias, x, stencil, False, plan.card, fusion)
        moments = sliding.correlate(
            plan, problem, stages.choose("norm_conv2d", sliding_tiles.correlation_candidates(problem))
        )
    elif takes_moments:
        moments = stages.passes(stages.x).moments(x, after.counter)
    if not run.after:
        return Outputs(x, None, before_table)
    after_table = make_table(plan, run.after, after, x, moments)
    out = x if run.geometry and not needs.middle else plan.allocate(stages.out)
    stages.passes(stages.out).normalize(run.after, after_table, x, given.residual, out)
    return Outputs(out, x if needs.middle else None, before_table, after_table)


def gradient_layouts_of_run(run: NormRun, given: Variables) -> Variables:
    """From the layouts of the operands."""
    x = input_layout(run, given.x)
    filters = gradient_layouts(run.geometry, x, given.conv_weight).weight if run.geometry else None
    return Variables(x, x, filters, *(it and Layout(it.shape, (1,), it.dtype) for it in given[3:]))


@Planner
def plan_run_gradients(plan: Plan, run: NormRun, needs: Variables, grad: Operand, *saved: Any) -> Variables:
    """`saved` are `Variables`, with the gate for the residual, and then all `Outputs` but the first."""
    given, (_, middle, before_table, after_table) = Variables(*saved[:8]), Outputs(None, *saved[8:])
    stages = _Stages(plan, run, given, is_backward=True)
    layouts = gradient_layouts_of_run(run, Variables(*(it and it.layout for it in given)))
    results = Variables(*(plan.allocate(it) if need else None for it, need in zip(layouts, needs, strict=True)))
    reaches_convolution = run.geometry is not None and any(needs[:6])
    if run.after:
        dx = plan.allocate(stages.out) if reaches_convolution else None if run.geometry else results.x
        into = NormGradients(dx, results.residual, results.after_weight, results.after_bias)
        stages.passes(stages.out).gradients(run.after, after_table, grad, middle or given.x, given.residual, into)
        grad = dx  # type: ignore[assignment]
    if run.geometry and reaches_convolution:
        into = NormGradients(results.x, None, results.before_weight, results.before_bias)
        norm, stencil = run.before, stencil_of(run.geometry, given.conv_weight.shape).transposed()
        fusion = Fusion(before_table, norm and norm.activation, norm is not None and into.needs_sums(norm))
        # The kernel gives both parameters' gradients or neither.
        dw = results.conv_weight or (plan.allocate(layouts.conv_weight) if needs.conv_bias else None)
        is_final = norm is None or not norm.uses_batch
        tensors = grad, given.x, given.conv_weight, results.x, dw, results.conv_bias
        problem = BothGradients(*tensors, stencil, plan.card, fusion, is_final)
        config = stages.choose("norm_conv2d", sliding_tiles.both_gradients_candidates(problem))
        if (parts := sliding.both_gradients(plan, problem, config)) and norm:
            linear = norm._replace(activation=None)
            stages.passes(stages.x).finish_gradients(linear, before_table, parts, results.x, given.x, None, into)
    return results
