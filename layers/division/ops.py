"""Division, its gradients and Paddle's forms of them, as operators. Each has the three results of a `Division`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad.layers.core import compat
from tilegrad.layers.core.decision import Results
from tilegrad.layers.core.operator import THE_RESULT, Operator, spread, wanted
from tilegrad.layers.core.routing import Route
from tilegrad.layers.division import formulas
from tilegrad.layers.division.wide_range import divisor_gradient
from tilegrad.triton_kernels.division import planning
from tilegrad.triton_kernels.division.planning import Division, Terms
from tilegrad.triton_kernels.launch import Needs
from tilegrad.triton_kernels.layout import with_item

Divider = Callable[[Any, Any], Tensor]


def _as(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype != dtype else value


def _beside(value: Any, like: Tensor, dtype: torch.dtype) -> Tensor:
    """A number as a 0-d tensor. PyTorch multiplies by a rounded reciprocal if it divides one, or on CUDA by one."""
    if isinstance(value, Tensor):
        return value
    return like.new_ones((), dtype=dtype) * value if dtype.is_floating_point else like.new_full((), value, dtype=dtype)


def _divide(x: Any, y: Any) -> Tensor:
    """`torch.div` on operands of one dtype, either of which may be a number. Integers truncate."""
    like = x if isinstance(x, Tensor) else y
    x, y = _beside(x, like, like.dtype), _beside(y, like, like.dtype)
    return x / y if like.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _divide_unsigned(x: Tensor, y: Tensor) -> Tensor:
    """Divides uint64 bit patterns held in int64. PyTorch has no division for its wider unsigned types."""
    sign = -(2**63)
    estimate = torch.where(y < 0, 0, ((x >> 1) & ~sign) // y * 2)  # at most one too small
    return estimate + (((x - estimate * y) ^ sign) >= (y ^ sign))


def _widened(division: Division, operands: Sequence[Any]) -> list[Any]:
    return [_as(operand, division.computed_in()) for operand in operands]


def _finished(division: Division, needs: Needs, terms: Sequence[Any]) -> Results:
    """Sums or expands each needed term to its result's shape, and rounds it."""
    results = []
    for need, term, shape, dtype in zip(needs, terms, division.shapes, division.dtypes, strict=True):
        # Sizes that are equal in a recording may not be when it is run.
        if need and (compat.is_recording() or shape != division.shapes.out):
            term = term.expand(division.shapes.out).sum_to_size(shape)
        elif need and term.shape != shape:
            term = term.expand(shape).clone()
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


class Quotient(Operator):
    planner = planning.plan_quotient

    def formula(self, division: Division, needs: Needs, x: Any, y: Any) -> Results:
        like, is_by_number, dtype = x if isinstance(x, Tensor) else y, not isinstance(y, Tensor), division.dtypes.out
        x, y = _beside(x, like, division.computed_in()), _beside(y, like, division.computed_in())
        if dtype in (torch.uint16, torch.uint32, torch.uint64):
            return (_divide_unsigned(x.to(dtype).long(), y.to(dtype).long()).to(dtype),)
        return (formulas.quotient(x, y, dtype, division.rounding_mode, is_by_number),)

    def with_torch(self, division: Division, needs: Needs, x: Any, y: Any) -> Results:
        if _atens_quotient_is_right(division, x, y):
            return (x / y,)
        return self.formula(division, needs, x, y)

    def save(self, ctx: Any, operands: tuple[Any, ...], results: Results) -> None:
        """What ATen saves, in its order. Saving the quotient would forbid editing it in place."""
        if ctx.attrs.rounding_mode is None:
            x, y = operands
            _save(ctx, y, x if ctx.needs_input_grad[-1] else None)

    def backward(self, ctx: Any, grad: Tensor) -> Results:
        division, needs = ctx.attrs, Terms(False, *wanted(ctx))
        if division.rounding_mode is not None:
            layouts = zip(needs, division.shapes, division.dtypes, strict=True)
            return tuple([grad.new_zeros(shape, dtype=dtype) if need else None for need, shape, dtype in layouts])[1:]
        y, x = _saved(ctx)
        return QUOTIENT_GRADIENTS(ctx.route, division, needs, grad, x if needs.y else None, y)[1:]


def _atens_quotient_is_right(division: Division, x: Any, y: Any) -> bool:
    """ATen widens and rounds once by itself; on a CPU, for a number too."""
    if not isinstance(x, Tensor) or division.rounding_mode is not None or division.is_wide:
        return False
    return x.dtype == division.dtypes.out and (y.dtype == x.dtype if isinstance(y, Tensor) else x.is_cpu)


class QuotientGradients(Operator):
    planner = planning.plan_gradients

    def formula(self, division: Division, needs: Terms, *operands: Any) -> Results:
        """In PyTorch's order, which is in range wherever PyTorch's result is."""
        grad, x, y = _widened(division, operands)
        terms = Terms(
            None, _divide(grad, y) if needs.x else None, -grad * _divide(_divide(x, y), y) if needs.y else None
        )
        return _finished(division, needs, terms)

    def with_torch(self, division: Division, needs: Terms, grad: Tensor, x: Any, y: Any) -> Results:
        if grad.is_mps:  # It has no float64.
            return self.formula(division, needs, grad, x, y)
        dx = dy = None
        if needs.x and division.shapes.x == grad.shape and _atens_quotient_is_right(division, grad, y):
            dx = _as(grad / y, division.dtypes.x)
        elif needs.x:
            dx = Terms(*self.formula(division, Terms(x=True), grad, None, y)).x
        if needs.y and division.computed_in() == torch.float64:
            dy = Terms(*self.formula(division, Terms(y=True), grad, x, y)).y
        elif needs.y:
            dy = divisor_gradient(grad, _beside(x, grad, torch.float64), y)
        return Terms(None, dx, dy)

    def save(self, ctx: Any, operands: tuple[Any, ...], results: Results) -> None:
        _save(ctx, *operands)

    def backward(self, ctx: Any, _: None, ddx: Tensor | None, ddy: Tensor | None) -> Results:
        needs_grad, needs_x, needs_y = wanted(ctx)
        needs = Terms(needs_grad, needs_x and ddy is not None, needs_y)
        return SECOND_GRADIENTS(ctx.route, ctx.attrs, needs, *_saved(ctx), ddx, ddy) if any(needs) else (None,) * 3


class Recomputed(Operator):
    """An operator that is differentiated by running its `terms` again on bound divisions."""

    terms: Callable[..., Sequence[Any]]  # from a `Divider` and the operands

    def formula(self, division: Division, needs: Needs, *operands: Any) -> Results:
        return _finished(division, needs, self.terms(_divide, *_widened(division, operands)))

    def save(self, ctx: Any, operands: tuple[Any, ...], results: Results) -> None:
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
        shapes = Terms(tuple(torch.broadcast_shapes(x_shape, y_shape)), x_shape, y_shape)
        return QUOTIENT(route, Division(shapes, Terms(dtype, dtype, dtype)), THE_RESULT, x, y)[0]

    return divide


class SecondGradients(Recomputed):
    planner = planning.plan_second_gradients

    def terms(self, divide: Divider, grad: Tensor, x: Any, y: Any, ddx: Any, ddy: Any) -> Sequence[Any]:
        """In the order of the kernel, which is PyTorch's."""
        for_grad = for_x = for_y = None
        if ddx is not None:
            for_grad, for_y = divide(ddx, y), -ddx * divide(divide(grad, y), y)
        if ddy is not None:
            slope, pushed = divide(divide(x, y), y), grad * ddy
            pushed_once = divide(pushed, y)
            curve, for_x = pushed * divide(slope, y) + pushed_once * slope, -divide(pushed_once, y)
            for_grad, for_y = (-ddy * slope, curve) if ddx is None else (for_grad - ddy * slope, for_y + curve)
        return for_grad, for_x, for_y


class RawGradients(Recomputed):
    planner = planning.plan_raw_gradients

    def terms(self, divide: Divider, grad: Tensor, out: Tensor, y: Tensor) -> Sequence[Any]:
        return None, divide(grad, y), -grad * divide(out, y) if y.is_floating_point() else divide(-grad * out, y)


class RawSecondGradients(Recomputed):
    planner = planning.plan_raw_second_gradients

    def terms(self, divide: Divider, dx: Tensor, out: Tensor, y: Tensor, ddx: Any, ddy: Any) -> Sequence[Any]:
        if ddy is None and ddx is None:
            return [torch.zeros_like(out) for _ in range(3)]
        if ddy is None:
            return divide(ddx, y), torch.zeros_like(out), -ddx * divide(dx, y)
        change = -(out * ddy) if ddx is None else ddx - out * ddy
        return divide(change, y), -dx * ddy, -change * divide(dx, y)


QUOTIENT, QUOTIENT_GRADIENTS, SECOND_GRADIENTS = Quotient(), QuotientGradients(), SecondGradients()
RAW_GRADIENTS, RAW_SECOND_GRADIENTS = RawGradients(), RawSecondGradients()
