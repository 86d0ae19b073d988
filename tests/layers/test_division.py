import itertools
import math
from fractions import Fraction

import pytest
import torch
from support import DEVICE, FLOATS, arange, assert_equal, ones, rand, tensor

from tilegrad.harness.memory import guarded_allocations
from tilegrad.layers import backend
from tilegrad.layers import functional as TF
from tilegrad.layers.core.compat import TorchDispatchMode
from tilegrad.layers.core.decision import observe

INF, NAN = math.inf, math.nan
FP16, BF16, FP32, FP64 = FLOATS


def gradients(x, y, grad=1.0, dtype=FP32):
    x, y = tensor(x, dtype, grad=True), tensor(y, dtype, grad=True)
    out = TF.divide(x, y)
    return torch.autograd.grad(out, (x, y), tensor(grad, dtype).expand_as(out))


@pytest.mark.parametrize("length", [1, 3], ids=["alone", "summed"])
@pytest.mark.parametrize(
    ("dtype", "x", "y", "grad"),
    [
        (FP16, 300, 300, 1),
        (FP16, 1e-4, 1e-4, 1),
        (FP16, 1, 1e-3, 1e-3),
        (FP16, 1000, 0.01, 1e-3),
        (FP16, 1e-6, 40, 6e4),
        (FP32, 1e20, 1e20, 1),
        (FP32, 1e-30, 1e-30, 1),
        (FP32, 1e-30, 1e-30, 0),
        (FP32, 1e-30, 1e-10, 1e30),
        (FP32, 1, 1e-20, 1e-10),
        (BF16, 1, 1e-20, 1e-10),
        (FP32, 1e30, 1e10, 1e20),
        (FP32, 1e-40, 1e-40, 1e-5),
        (FP32, 1e-44, 2e-45, 1e-44),
        (FP32, 3e38, 1e-45, 0),
        (FP32, 0, 1e-45, 3e38),
        (FP32, 3e38, 2e38, 1e38),
        (FP32, 1e-30, 1e-8, 1e-20),
        (FP32, 1e-42, 0.7, 1e15),
        (FP32, 1e15, 1e9, 1e15),
    ],
)
def test_dy_is_right_whenever_it_is_representable(dtype, x, y, grad, length, each_backend):
    _, dy = gradients([x] + [0] * (length - 1), [y], grad, dtype)
    x, y, grad = (tensor(value, dtype).item() for value in (x, y, grad))
    torch.testing.assert_close(dy, tensor([-grad * x / y**2], dtype), rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_the_broadcast_sum_does_not_overflow_half_precision(each_backend):
    assert gradients([6e4, 6e4, -6e4, -6e4], [1], 2, FP16)[1].item() == 0


def test_a_second_derivative_does_not_square_the_divisor(each_backend):
    x, y = tensor(1e-8, grad=True), tensor(1e-8, grad=True)
    [dy] = torch.autograd.grad(TF.divide(x, y), y, create_graph=True)
    assert torch.autograd.grad(dy, y)[0].item() == pytest.approx(2e16, rel=1e-6)


def derivatives(divide, x, y, grad):
    """Both gradients on the eager route and under transforms, and the gradients of each."""
    x, y, grad = (value.clone().requires_grad_() for value in (x, y, grad))
    first = torch.autograd.grad(divide(x, y), (x, y), grad, create_graph=True)
    second = [
        torch.autograd.grad(it, (x, y, grad), grad.detach(), retain_graph=True, materialize_grads=True) for it in first
    ]
    batched = torch.autograd.grad(divide(x, y), (x, y), grad[None], is_grads_batched=True)
    return [*first, *second[0], *second[1], *[it[0] for it in batched], *torch.func.vjp(divide, x, y)[1](grad)]


@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_no_derivative_is_wrong_at_the_edges_of_the_range_where_pytorchs_is_right(dtype, each_backend):
    limits = torch.finfo(dtype)
    values = [0, limits.tiny / 10, limits.tiny**0.8, limits.tiny**0.25, 1, -3, limits.max**0.3, limits.max**0.8]
    triples = [triple for triple in itertools.product(tensor(values, dtype).tolist(), repeat=3) if triple[1]]
    operands = tensor(triples, dtype).T.contiguous()

    def exactly(x, y, grad):
        dx, dy, mixed = grad / y, -grad * x / y**2, -grad * grad / y**2
        return dx, dy, 0, mixed, dx, mixed, -2 * grad * dy / y, dy, dx, dy, dx, dy

    def is_right(value, want):
        return math.isfinite(value) and abs(Fraction(value) - want) <= abs(want) * Fraction(8 * limits.eps)

    rows = (torch.stack(derivatives(divide, *operands), 1).tolist() for divide in (TF.divide, torch.div))
    verdicts = [
        (is_right(ours, want), is_right(theirs, want), triple, place)
        for triple, *row in zip(triples, *rows, strict=True)
        for place, (want, ours, theirs) in enumerate(zip(exactly(*map(Fraction, triple)), *row, strict=True))
    ]
    assert [verdict[2:] for verdict in verdicts if verdict[:2] == (False, True)] == []
    assert sum(verdict[1] for verdict in verdicts) > len(verdicts) / 2


def test_a_number_beyond_float32_is_not_narrowed(each_backend):
    torch.testing.assert_close(TF.divide(tensor([1e38]), 1e40), tensor([0.01]))
    torch.testing.assert_close(TF.divide(tensor([1e-38]), 1e-50), tensor([1e12]))


def test_a_number_divides_itself_exactly(each_backend):
    """Given a Python number, PyTorch on CUDA multiplies by its reciprocal. So none may reach it there."""
    x = tensor([41])
    assert [TF.divide(x, 41, rounding_mode=mode).item() for mode in (None, "trunc", "floor")] == [1, 1, 1]
    divisors = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            divisors.extend(args[1:2] if func.__name__.startswith("div") else ())
            return func(*args, **kwargs or {})

    with Watching():
        for mode in (None, "trunc", "floor"):
            TF.divide(x.to("meta"), 41, rounding_mode=mode)
    assert len(divisors) == 3 and all(torch.is_tensor(divisor) and divisor.is_meta for divisor in divisors)


@pytest.mark.parametrize(("dtype", "x", "want"), [(BF16, 560, 186), (FP16, 2158, 719)])
@pytest.mark.parametrize("length", [1, 2, 70])
def test_floor_division_in_half_precision_does_not_depend_on_the_length(dtype, x, want, length, each_backend):
    out = TF.divide(tensor([x] * length, dtype), tensor([3] * length, dtype), rounding_mode="floor")
    assert out.tolist() == [want] * length


def test_the_quotient_may_be_edited_in_place(each_backend):
    x, y = tensor(6, grad=True), tensor(2, grad=True)
    TF.divide(x, y).add_(1).backward()
    assert y.grad.item() == -1.5


def test_x_may_be_edited_in_place_when_y_needs_no_gradient(each_backend):
    leaf = tensor([6], grad=True)
    x = leaf * 1
    out = TF.divide(x, tensor([2]))
    x.add_(1)
    assert torch.autograd.grad(out, leaf)[0].item() == 0.5


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("x", "y", "grad", "dx", "dy"),
    [(1, 0, 0, NAN, NAN), (1, 0, 1, INF, -INF), (0, 0, 1, INF, NAN), (1, INF, 1, 0, -0.0), (INF, INF, 1, 0, NAN)],
)
def test_zeros_and_infinities_give_what_pytorch_gives(x, y, grad, dx, dy, dtype, each_backend):
    got = gradients(x, y, grad, dtype)
    assert_equal(got, (tensor(dx, dtype), tensor(dy, dtype)))
    assert dy != 0 or got[1].signbit()


def test_a_scalar_divisor_is_not_narrowed_first(each_backend):
    x, want = tensor([3388], FP16), tensor([3388 / 524288], FP16)
    assert_equal(TF.divide(x, 524288.0), want)
    assert_equal(TF.divide(x, torch.tensor(524288.0)), want)
    assert_equal(TF.divide(x, tensor([524288])), tensor([3388 / 524288]))
    assert TF.divide(131072.0, tensor([4], FP16)).item() == 32768
    assert TF.divide(1e300, tensor([4])).item() == INF
    assert TF.divide(tensor([1], FP64), 0.1).item() == 10


def test_types_promote_as_in_pytorch():
    dtypes = [*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]
    operands = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (1,))] + [2, 2.0, True]
    for x, y, mode in itertools.product(operands, operands, (None, "floor")):
        if (torch.is_tensor(x) or torch.is_tensor(y)) and (mode is None or torch.result_type(x, y) != torch.bool):
            assert TF.divide(x, y, rounding_mode=mode).dtype == torch.div(x, y, rounding_mode=mode).dtype, (x, y, mode)


def test_mixed_types_give_pytorchs_values(each_backend):
    pairs = (FP16, BF16), (torch.int32, torch.int64), (torch.bool, torch.bool), (torch.int64, BF16), (FP32, FP64)
    for (x_dtype, y_dtype), y_shape in itertools.product(pairs, ((), (3,))):
        x, y = (arange(3) + 4).to(x_dtype), (ones(*y_shape) * 3).to(y_dtype)
        torch.testing.assert_close(TF.divide(x, y), x / y)


def test_quotients_are_correctly_rounded_and_keep_subnormals(kernels):
    assert TF.divide(tensor([169]), 13.0).item() == 13
    x, y = tensor([4.6875, 1e-40, 1e-38]), tensor([0.9375, 1e-40, 1e3])
    assert_equal(TF.divide(x, y), (x.double() / y.double()).float())


@pytest.mark.parametrize("mode", ["trunc", "floor"])
@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_rounded_division_follows_pytorch_and_has_no_gradient(mode, dtype, each_backend):
    values = [1, -1, 0.1, -0.1, 7, -7.5, 0, -0.0, 1e-40, INF, -INF, NAN]
    x, y = tensor(values, dtype, grad=True), tensor(values, dtype, grad=True)
    out = TF.divide(x[:, None], y, rounding_mode=mode)
    want = torch.div(x[:, None], y, rounding_mode=mode)
    # PyTorch's vectorised CPU floor gives NaN where the quotient overflows.
    is_comparable = (x[:, None] / y).isfinite() | (y.abs() != y[8])
    assert_equal(out[is_comparable], want[is_comparable])
    assert_equal(out[want == 0].signbit(), want[want == 0].signbit())
    assert all(grad.count_nonzero() == 0 for grad in torch.autograd.grad(out, (x, y), torch.ones_like(out)))


def test_integers_are_divided_exactly(each_backend):
    big = tensor([2**62 + 3, -(2**62) - 3], torch.int64)
    assert TF.divide(big, 2, rounding_mode="trunc").tolist() == [2**61 + 1, -(2**61) - 1]
    assert TF.divide(big, 2**62 + 1, rounding_mode="floor").tolist() == [1, -2]
    x, y = [2**64 - 1, 2**63, 7, 2**64 - 1], [3, 2**63 + 1, 2, 2**63]
    got = TF.divide(tensor(x, torch.uint64), tensor(y, torch.uint64), rounding_mode="trunc")
    assert got.tolist() == [a // b for a, b in zip(x, y, strict=True)]


def test_an_absent_cotangent_is_not_taken_as_zero(each_backend):
    def second(x, which):
        x, y = tensor(x, grad=True), tensor(2, grad=True)
        first = torch.autograd.grad(TF.divide(x, y), (x, y), create_graph=True)[which]
        return [grad if grad is None else grad.item() for grad in torch.autograd.grad(first, (x, y), allow_unused=True)]

    assert second(6, 0) == second(INF, 0) == [None, -0.25]
    assert second(6, 1) == [-0.25, 1.5]


def test_both_operands_may_broadcast(each_backend):
    dx, dy = gradients([[2], [4]], [1, 2, 4])
    assert (dx.tolist(), dy.tolist()) == ([[1.75], [1.75]], [-6, -1.5, -0.375])


def test_an_empty_broadcast_has_a_zero_gradient(each_backend):
    x, y = ones(0, 3, grad=True), ones(1, 3, grad=True)
    with guarded_allocations():
        TF.divide(x, y).sum().backward()
    assert y.grad.tolist() == [[0, 0, 0]]


def test_a_strided_gradient_from_cat_is_read_by_its_strides(each_backend):
    x = ones(2, 2, grad=True)
    torch.cat([TF.divide(x, 2), torch.zeros_like(x)], 1).backward(arange(2, 4))
    assert x.grad.tolist() == [[0, 0.5], [2, 2.5]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_tensor_over_itself_has_no_gradient(dtype, kernels):
    x = rand(500, dtype=dtype, grad=True)
    TF.divide(x, x).backward(rand(500, dtype=dtype))
    assert x.grad.count_nonzero() == 0


def test_paddles_axis_places_the_operand_of_lower_rank(each_backend):
    big = rand(2, 3, 4)
    for shape, axis, aligned in (((3,), 1, (3, 1)), ((3, 1), -1, (3, 1)), ((2,), 0, (2, 1, 1)), ((4, 1), 2, (4,))):
        small = rand(*shape)
        assert_equal(TF.divide(big, small, axis=axis), big / small.view(aligned))
        assert_equal(TF.divide(small, big, axis=axis), small.view(aligned) / big)


def test_the_quotient_has_pytorchs_strides(each_backend):
    last, first = rand(2, 3, 4, 5, channels_last=True), rand(2, 3, 4, 5)
    for x, y in ((last, first), (first, last), (rand(3, 1, 1), last), (last.mT, rand(4))):
        assert TF.divide(x, y).stride() == (x / y).stride()


@pytest.mark.parametrize("x_shape", [(40, 6, 60), (40, 1, 60)])
def test_each_order_of_gradients_is_one_pass_that_allocates_only_results(x_shape, kernels):
    x, y, grad = rand(*x_shape, grad=True), rand(6, 1, grad=True), rand(40, 6, 60, grad=True)
    results, variables, cotangents = [TF.divide(x, y)], [x, y], [grad]
    for _ in range(2):
        kernels.clear()
        with guarded_allocations() as guards:
            results = torch.autograd.grad(results, variables, cotangents, create_graph=True)
        assert kernels[0] == "division_kernel" and set(kernels[1:]) <= {"finish_kernel"}
        workspace = sum(shape.numel() for _, shape in guards.buffers) - sum(result.numel() for result in results)
        assert workspace < 0.05 * grad.numel()
        variables, cotangents = [x, y, grad], [torch.ones_like(result) for result in results]


def test_only_the_gradients_asked_for_are_computed(kernels):
    x, y = rand(3, 4, grad=True), rand(4, grad=True)
    for variable, needs in ((x, (False, True, False)), (y, (False, False, True))):
        out, decisions = TF.divide(x, y), []
        with observe(decisions.append):
            torch.autograd.grad(out.sum(), variable)
        assert [decision.needs for decision in decisions] == [needs]


def test_a_changing_number_needs_no_new_plan(kernels):
    decisions = []
    with observe(decisions.append):
        assert [TF.divide(ones(1), value).item() for value in (2.0, 4.0, 1.0, 16.0)] == [0.5, 0.25, 1, 0.0625]
    assert len({id(decision.plan) for decision in decisions}) == 1


@pytest.mark.parametrize("route", ["triton", "torch"])
def test_an_integer_zero_divisor_raises_where_the_host_can_see_it(route, launches):
    x = torch.tensor([4, 2])
    with backend(route):
        for call in (
            lambda: TF.divide(x.to(DEVICE), 0, rounding_mode="floor"),
            lambda: TF.divide(x, torch.tensor([1, 0]), rounding_mode="trunc"),
            lambda: TF.divide_grad(x, torch.tensor([1, 0]), x),
        ):
            with pytest.raises(ZeroDivisionError, match="y must not be or hold 0"):
                call()
    assert not launches


def test_an_axis_that_placed_x_is_harmless_without_ddx(each_backend):
    y, out, ddy = rand(2, 1, 4), rand(2, 3, 4), rand(2, 1, 4)
    assert_equal(*(TF.divide_grad_grad(y, out, out, None, ddy, axis=axis) for axis in (1, -1)))
