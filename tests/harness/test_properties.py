"""Every operator of the catalogue against its NumPy reference, on each route."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_equal, rand, thorough
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from tilegrad import reference
from tilegrad.harness import CATALOGUE, Scope
from tilegrad.harness.entries import shuffle, slicing
from tilegrad.harness.entry import as_tuple
from tilegrad.harness.runner import run_property
from tilegrad.layers import backend
from tilegrad.layers import functional as TF

ROWS = [(name, dtype) for name, entry in CATALOGUE.items() for dtype in entry.dtypes]


def near_zero(entry):
    """ATen's mean can be a whole ulp off. Far from zero, a gradient that sums over the batch multiplies that."""

    def moved(case):
        x, *others = case.inputs
        return replace(case, inputs=(replace(x, values="normal"), *others)) if x.values == "distant" else case

    return replace(entry, cases=lambda scope: entry.cases(scope).map(moved))


def holds(name, dtype, examples, route):
    for order in CATALOGUE[name].orders(dtype):
        is_atens_gradient = "norm" in name and route != "triton" and order > 0
        entry = near_zero(CATALOGUE[name]) if is_atens_gradient else CATALOGUE[name]
        report = run_property(entry, order, dtype, examples, seed=1, device=DEVICE, route=route)
        assert report.failure is None, report.failure
        assert bool(report.launches) == (route == "triton")


@pytest.mark.parametrize(
    ("name", "dtype"), [thorough(*row) if row[1] in ("float16", "float64") else row for row in ROWS]
)
def test_kernels_match_the_reference(name, dtype):
    holds(name, dtype, 12 if name.startswith("divide") else 4, "triton")


# PyTorch's own convolutions and norms make no promise of accuracy in less than float64: some sum in half precision.
@pytest.mark.parametrize(
    ("name", "dtype"), [row for row in ROWS if not re.search("conv|norm", row[0]) or row[1] == "float64"]
)
def test_the_pytorch_route_matches_the_reference(name, dtype):
    holds(name, dtype, 30 if dtype == "float64" or name.startswith("divide") else 4, "torch")


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_formulas_that_transforms_see_match_the_reference(name):
    with forward_ad.dual_level():
        holds(name, "float64", 20, "auto")


def test_the_catalogue_and_the_reference_cover_the_public_functions():
    functions = set(TF.__all__) - {"backend"}
    assert functions <= set(reference.__all__)
    assert set(CATALOGUE) == functions - {"conv2d_grad_filter_shape"}


SCOPE = Scope("float64", 1, large=False)


@settings(max_examples=15)
@given(shuffle.channel_cases(SCOPE))
def test_a_shuffle_then_its_gradient_is_the_identity(kernels, case):
    x = case.inputs[0].build(DEVICE)
    assert_equal(TF.channel_shuffle_grad(TF.channel_shuffle(x, **case.options), **case.options), x)


@settings(max_examples=15)
@given(slicing.windows(SCOPE), st.randoms())
def test_slice_and_slice_grad_are_adjoint(kernels, drawn, random):
    shape, window, options = drawn
    torch.manual_seed(random.getrandbits(16))
    x, grad = (torch.randint(-9, 9, its, device=DEVICE) for its in (shape, window))
    assert (TF.slice(x, **options) * grad).sum() == (x * TF.slice_grad(grad, shape, **options)).sum()


DIFFERENTIABLE = {
    "channel_shuffle": (lambda x: TF.channel_shuffle(x, 2), [(1, 6, 2)]),
    "pixel_shuffle": (lambda x: TF.pixel_shuffle(x, 2), [(1, 4, 2, 1)]),
    "cat_shuffle": (lambda a, b: TF.cat_shuffle([a, b], 2), [(1, 3, 2)] * 2),
    "slice": (lambda x: TF.slice(x, [0, 1], [1, -1], [3, 0], [1, -2]), [(3, 4)]),
    "slices": (lambda x: TF.slices(x, [np.s_[:3], np.s_[1:]]), [(4,)]),
    "slice_grad": (lambda g: TF.slice_grad(g, (5,), [0], [1], [5], [2]), [(2,)]),
    "slice_scatter": (lambda x, src: TF.slice_scatter(x, src, [0], [1], [3]), [(4,), (2,)]),
    "divide": (TF.divide, [(2, 1), (3,)]),
    "divide by a number": (lambda x: TF.divide(3.0, TF.divide(x, 2.0)), [(3,)]),
    "divide_grad": (TF.divide_grad, [(2, 3), (3,), (2, 3)]),
    "divide_grad_grad": (TF.divide_grad_grad, [(3,), (2, 3), (2, 3), (2, 3), (3,)]),
    "conv2d": (lambda x, w, b: TF.conv2d(x, w, b, 2, (1, 0, 0, 1), groups=2), [(1, 2, 3, 3), (2, 1, 2, 2), (2,)]),
    "conv2d, dense": (lambda x, w: TF.conv2d(x, w, padding=1), [(1, 2, 2, 2), (1, 2, 2, 2)]),
    "batch_norm_act": (
        lambda x, w, b, r: TF.batch_norm_act(x, None, None, w, b, True, activation="silu", residual=r),
        [(3, 2), (2,), (2,), (3, 2)],
    ),
    "batch_norm_act_conv2d": (
        lambda x, w, f: TF.batch_norm_act_conv2d(
            x, None, None, w, None, True, activation="gelu", conv_weight=f, padding=1
        ),
        [(2, 1, 2, 2), (1,), (1, 1, 3, 3)],
    ),
    "conv2d_grad_filter": (
        lambda x, g: TF.conv2d_grad_filter(x, grad=g, filter_shape=(1, 1, 2, 2)),
        [(1, 1, 3, 3), (1, 1, 2, 2)],
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_agree_with_finite_differences(name, each_backend):
    function, shapes = DIFFERENTIABLE[name]
    inputs = [rand(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    options = {"fast_mode": each_backend == "triton", "nondet_tol": 0 if each_backend == "triton" else 1e-12}
    assert gradcheck(function, inputs, **options)
    assert gradgradcheck(function, inputs, **options)


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if "norm" not in name])  # Those take the formula.
def test_first_and_second_derivatives_launch_kernels(name, kernels):
    function, shapes = DIFFERENTIABLE[name]
    inputs = [rand(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    results = as_tuple(function(*inputs))
    for _ in range(2):
        kernels.clear()
        results = torch.autograd.grad(sum(result.square().sum() for result in results), inputs, create_graph=True)
        assert kernels


@pytest.mark.parametrize("name", ["divide", "divide_grad", "conv2d", "batch_norm_act", "batch_norm_act_conv2d"])
@pytest.mark.parametrize("route", ["triton", "torch"])
def test_third_derivatives_agree_with_finite_differences(name, route):
    function, shapes = DIFFERENTIABLE[name]

    def first_gradients(*inputs):
        return torch.autograd.grad(
            sum(out.sin().sum() for out in as_tuple(function(*inputs))), inputs, create_graph=True
        )

    inputs = [rand(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    with backend(route):
        assert gradgradcheck(first_gradients, inputs, fast_mode=True, check_undefined_grad=False, nondet_tol=1e-12)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_gradient_of_a_sum_equals_that_of_dense_ones(name, each_backend):
    function, shapes = DIFFERENTIABLE[name]
    inputs = [rand(1, dtype=torch.float64).expand(shape).requires_grad_() for shape in shapes]
    dense = [value.detach().clone().contiguous().requires_grad_() for value in inputs]
    outs = as_tuple(function(*dense))
    want = torch.autograd.grad(outs, dense, [torch.ones_like(out) for out in outs])
    torch.testing.assert_close(torch.autograd.grad(sum(out.sum() for out in as_tuple(function(*inputs))), inputs), want)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_two_backward_passes_agree_and_results_may_be_edited_in_place(name, each_backend):
    function, shapes = DIFFERENTIABLE[name]
    inputs = [rand(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    want = torch.autograd.grad(sum(2 * out.sum() for out in as_tuple(function(*inputs))), inputs)
    loss = sum(out.mul_(2).sum() for out in as_tuple(function(*inputs)))
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs, retain_graph=True), want)
