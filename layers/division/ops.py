"""Division, its gradients and Paddle's forms of them, as operators. Each has the three results of a `Division`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core.operator import ONE, Operator, Results, spread, wanted, worth_computing
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.division import planning
from tilegrad.triton_kernels.division.planning import Division
from tilegrad.triton_kernels.launch import Needs
from tilegrad.triton_kernels.layout import with_item
from tilegrad.triton_kernels.primitives import accumulator

Divider = Callable[[Any, Any], Tensor]


def _as(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype != dtype else value


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    """`torch.div` on operands of one dtype, either of which may be a number. Integers truncate by default."""
    like = x if isinstance(x, Tensor) else y
    if not isinstance(x, Tensor):  # `x / y` would multiply by a rounded reciprocal.
        x = like.new_ones(()) * x if like.is_floating_point() else like.new_full((), x)
    if like.dtype.is_floating_point:
        return torch.div(x, y) if rounding_mode is None else torch.div(x, y, rounding_mode=rounding_mode)
    if like.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return _divide_unsigned(x.long(), y.long() if isinstance(y, Tensor) else x.new_full((), y).long()).to(
            like.dtype
        )
    return torch.div(x, y, rounding_mode=rounding_mode or "trunc")


def _divide_unsigned(x: Tensor, y: Tensor) -> Tensor:
    """Divides uint64 bit patterns held in int64. PyTorch has no division for its wider unsigned types."""
    sign = -(2**63)
    estimate = torch.where(y < 0, 0, ((x >> 1) & ~sign) // y * 2)  # at most one too small
    return estimate + (((x - estimate * y) ^ sign) >= (y ^ sign))


def _widened(division: Division, operands: Sequence[Any]) -> list[Any]:
    return [_as(operand, accumulator(division.dtypes[0])) for operand in operands]


def _finished(division: Division, needs: Needs, terms: Sequence[Any]) -> Results:
    """Sums or expands each needed term to its result's shape, and rounds it."""
    results = []
    for need, term, shape, dtype in zip(needs, terms, division.shapes, division.dtypes, strict=True):
        if need and term.shape != division.shapes[0] != shape:
            term = term.expand(division.shapes[0])
        if need and term.shape != shape:
            term = term.sum_to_size(shape) if shape != division.shapes[0] else term.expand(shape).clone()
        results.append(_as(term, dtype) if need else None)
    return tuple(results)


def _save(ctx: Any, *operands: Any) -> None:
    """Saves the operands. One of them may be a number, which autograd would refuse."""
    ctx.number = None
    for slot, operand in enumerate(operands):
        if not (operand is None or isinstance(operand, Tensor)):
            ctx.number, operands = (slot, operand), with_item(operands, slot, None)
    ctx.save_for_backward(*operands)


def _saved(ctx: Any) -> Sequence[Any]:
    return ctx.saved_tensors if ctx.number is None else with_item(ctx.saved_tensors, *ctx.number)


class Divide(Operator):
    planner = planning.plan_quotient

    def formula(self, division: Division, needs: Needs, x: Any, y: Any) -> Results:  # type: ignore[override]
        dtype, mode = division.dtypes[0], division.rounding_mode
        x, y = _widened(division, (x, y))
        if mode == "trunc" and dtype.is_floating_point and isinstance(y, Tensor):
            return (_divide(x, y).to(dtype).trunc(),)  # torch.div rounds a quotient of tensors to their dtype first.
        return (_as(_divide(x, y, mode), dtype),)

    def with_torch(self, division: Division, needs: Needs, x: Any, y: Any) -> Results:  # type: ignore[override]
        if division.is_uniform() and isinstance(x, Tensor) and isinstance(y, Tensor):
            return (x / y,)  # ATen widens and rounds once by itself.
        return self.formula(division, needs, x, y)

    def save(self, ctx: Any, x: Any, y: Any) -> None:  # type: ignore[override]
        """What ATen saves, in its order. Saving the quotient would forbid editing it in place."""
        if ctx.attrs.rounding_mode is None:
            _save(ctx, y, x if ctx.needs_input_grad[2] else None)

    def backward(self, ctx: Any, grad: Tensor) -> Results:  # type: ignore[override]
        division, needs = ctx.attrs, worth_computing(ctx, grad)
        if division.rounding_mode is not None:
            layouts = zip(needs, division.shapes[1:], division.dtypes[1:], strict=True)
            return tuple([grad.new_zeros(shape, dtype=dtype) if need else None for need, shape, dtype in layouts])
        y, x = _saved(ctx)
        return GRADIENTS(ctx.route, division, (False, *needs), grad, x if needs[1] else None, y)[1:]


class Gradients(Operator):
    planner = planning.plan_gradients

    def formula(self, division: Division, needs: Needs, *operands: Any) -> Results:  # type: ignore[override]
        grad, x, y = _widened(division, operands)
        dx = _divide(grad, y)
        return _finished(division, needs, (None, dx, -dx * _divide(x, y) if needs[2] else None))

    def with_torch(self, division: Division, needs: Needs, *operands: Any) -> Results:  # type: ignore[override]
        """dy is computed in float64, where y * y is exact and no factor can leave the range."""
        if not needs[2] or division.fits_accumulator() or operands[0].is_mps:
            return self.formula(division, needs, *operands)
        grad, x, y = _widened(division, operands)
        dx = _divide(grad, y)
        dy = _divide(_as(x, torch.float64), y.double().square().neg_()) * grad
        return _finished(division, needs, (None, dx, dy))

    def save(self, ctx: Any, *operands: Any) -> None:
        _save(ctx, *operands)

    def backward(self, ctx: Any, _: None, ddx: Tensor | None, ddy: Tensor | None) -> Results:  # type: ignore[override]
        needs_grad, needs_x, needs_y = wanted(ctx)
        needs = needs_grad, needs_x and ddy is not None, needs_y
        return SECOND_GRADIENTS(ctx.route, ctx.attrs, needs, *_saved(ctx), ddx, ddy) if any(needs) else (None,) * 3


class Recomputed(Operator):
    """An operator that is differentiated by running its `terms` again on bound divisions."""

    def terms(self, divide: Divider, *operands: Any) -> Sequence[Any]:
        raise NotImplementedError

    def formula(self, division: Division, needs: Needs, *operands: Any) -> Results:  # type: ignore[override]
        return _finished(division, needs, self.terms(_divide, *_widened(division, operands)))

    def save(self, ctx: Any, *operands: Any) -> None:
        _save(ctx, *operands)

    def backward(self, ctx: Any, *grads: Tensor | None) -> Results:
        needs, create_graph = wanted(ctx), torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases make each operand a variable of its own, even where one was computed from another.
            operands = [value.view_as(value) if need else value for value, need in zip(_saved(ctx), needs, strict=True)]
            terms = self.terms(_bound_divider(ctx.route), *_widened(ctx.attrs, operands))
            results = _finished(ctx.attrs, tuple([grad is not None for grad in grads]), terms)
        pairs = [
            (out, grad) for out, grad in zip(results, grads, strict=True) if grad is not None and out.requires_grad
        ]
        if not pairs:
            return (None,) * len(needs)
        variables = [value for value, need in zip(operands, needs, strict=True) if need]
        outs, cotangents = zip(*pairs, strict=True)
        found = torch.autograd.grad(outs, variables, cotangents, create_graph=create_graph, allow_unused=True)
        return spread(found, needs)


def _bound_divider(route: Route) -> Divider:
    def divide(x: Any, y: Any) -> Tensor:
        x_shape, y_shape = (tuple(value.shape) if isinstance(value, Tensor) else () for value in (x, y))
        dtype = (x if isinstance(x, Tensor) else y).dtype
        shapes = tuple(torch.broadcast_shapes(x_shape, y_shape)), x_shape, y_shape
        return DIVIDE(route, Division(shapes, (dtype,) * 3), ONE, x, y)[0]

    return divide


class SecondGradients(Recomputed):
    planner = planning.plan_second_gradients

    def terms(self, divide: Divider, grad: Tensor, x: Any, y: Any, ddx: Any, ddy: Any) -> Sequence[Any]:  # type: ignore[override]
        dx = divide(grad, y)
        if ddy is None:
            for_grad = divide(ddx, y)
            return for_grad, None, -dx * for_grad
        moved = divide(x, y) * ddy
        change = -moved if ddx is None else ddx - moved
        return divide(change, y), -dx * divide(ddy, y), dx * divide(moved - change, y)


class RawGradients(Recomputed):
    planner = planning.plan_raw_gradients

    def terms(self, divide: Divider, grad: Tensor, out: Tensor, y: Tensor) -> Sequence[Any]:  # type: ignore[override]
        return None, divide(grad, y), -grad * divide(out, y) if y.is_floating_point() else divide(-grad * out, y)


class RawSecondGradients(Recomputed):
    planner = planning.plan_raw_second_gradients

    def terms(self, divide: Divider, dx: Tensor, out: Tensor, y: Tensor, ddx: Any, ddy: Any) -> Sequence[Any]:  # type: ignore[override]
        if ddy is None and ddx is None:
            return [torch.zeros_like(out) for _ in range(3)]
        if ddy is None:
            return divide(ddx, y), torch.zeros_like(out), -ddx * divide(dx, y)
        change = -(out * ddy) if ddx is None else ddx - out * ddy
        return divide(change, y), -dx * ddy, -change * divide(dx, y)


DIVIDE, GRADIENTS, SECOND_GRADIENTS = Divide(), Gradients(), SecondGradients()
RAW_GRADIENTS, RAW_SECOND_GRADIENTS = RawGradients(), RawSecondGradients()
