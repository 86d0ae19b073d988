import itertools

import numpy as np
import pytest
import torch
from support import DEVICE, arange, assert_equal, ones, pretending, rand, tensor

from tilegrad.harness.memory import guarded_allocations
from tilegrad.layers import backend
from tilegrad.layers import functional as TF
from tilegrad.layers.slicing.ops import FREE_PLANS, SCATTER

INT64_MAX, INT64_MIN = 2**63 - 1, -(2**63)


def test_bounds_follow_python_for_every_small_combination():
    bounds = [None, INT64_MIN, *range(-5, 6), INT64_MAX]
    for size, start, end, step in itertools.product((0, 1, 4), bounds, bounds, (1, 3, -1, -2, INT64_MAX, INT64_MIN)):
        assert TF.slice(torch.arange(size), [0], [start], [end], [step]).tolist() == list(range(size))[start:end:step]


def test_negative_steps_follow_numpy(each_backend):
    x = arange(4)
    assert TF.slice(x, [0], [-1], [INT64_MAX], [-1]).tolist() == []
    assert TF.slice(x, [0], [-1], [INT64_MIN], [-1]).tolist() == [3, 2, 1, 0]
    assert TF.slice(x, [0], [5], [0], [-1]).tolist() == [3, 2, 1]


def test_the_gradient_clamps_bounds_past_the_ends(each_backend):
    grad = tensor([1, 2])
    assert TF.slice_grad(grad, [5], [0], [1], [100], [2]).tolist() == [0, 1, 0, 2, 0]
    assert TF.slice_grad(grad, [5], [0], [-100], [INT64_MAX], [3]).tolist() == [1, 0, 0, 2, 0]
    assert TF.slice_grad(grad[:0], [5], [0], [4], [2]).tolist() == [0] * 5


def test_the_gradient_of_many_sliced_axes_is_one_allocation_and_one_launch(kernels):
    x = rand(4, 8, 8, 8, grad=True)
    out = TF.slice(x, [0, 1, 2, 3], [1, 1, 0, 2], [3, 5, 8, 8], [1, 1, 2, 1])
    grad = torch.randn_like(out)
    kernels.clear()
    with guarded_allocations() as guards:
        got = torch.autograd.grad(out, x, grad)
    assert [shape for _, shape in guards.buffers] == [x.shape]
    assert kernels == ["assemble_kernel"]
    assert_equal(got, torch.autograd.grad(x[1:3, 1:5, ::2, 2:], x, grad))


def test_overlapping_windows_add_their_gradients(each_backend):
    x = ones(4, grad=True)
    sum(part.sum() for part in TF.slices(x, [np.s_[0:3], np.s_[1:4]])).backward()
    assert x.grad.tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize("view", [False, True])
def test_many_windows_have_one_backward_launch_and_unused_ones_add_nothing(view, kernels):
    x = rand(8, 3, grad=True)
    parts = TF.slices(x, range(8), view=view)
    assert all((part.data_ptr() == row.data_ptr()) == view for part, row in zip(parts, x, strict=True))
    kernels.clear()
    (parts[1].sum() + 2 * parts[6].sum()).backward()
    assert x.grad[:, 0].tolist() == [0, 1, 0, 0, 0, 0, 2, 0]
    assert kernels == ["assemble_kernel"]


@pytest.mark.parametrize("view", [False, True])
def test_the_gradient_of_a_summed_window_is_ones_there_only(view, each_backend):
    x = rand(3, 20, 7, grad=True)
    TF.slice(x, [1], [5], [12], view=view).sum().backward()
    assert_equal(x.grad, torch.autograd.grad(x[:, 5:12].sum(), x)[0])


def test_a_thousand_overlapping_windows_are_summed_in_float32_and_rounded_once(each_backend):
    x = ones(40, dtype=torch.bfloat16, grad=True)
    parts = TF.slices(x, [np.s_[start % 2 : 39] for start in range(1000)], view=True)
    torch.autograd.backward(parts, [torch.ones_like(part) for part in parts])
    assert x.grad.tolist() == [500] + [1000] * 38 + [0]  # bfloat16 stops counting at 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_more_windows_than_one_launch_takes_are_joined_in_order(dtype, each_backend):
    x = torch.randn(3, 50, dtype=dtype, device=DEVICE, requires_grad=True)
    indices = [np.s_[:, start : start + 2] for start in range(48, 8, -1)]
    got, want = TF.slices(x, indices, cat_dim=1), torch.cat([x[index] for index in indices], 1)
    assert_equal(got, want)
    grad = torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, grad) for out in (got, want)))


def test_a_view_may_not_be_edited_while_gradients_are_recorded():
    view = TF.slice(rand(4, grad=True) * 1, [0], [1], [3], view=True)
    with pytest.raises(RuntimeError, match="view"):
        view.add_(1)


def test_a_window_that_covers_everything_is_still_a_copy(each_backend):
    x = rand(2, 3)
    outs = TF.slice(x, [], [], []), TF.slice_grad(x, (2, 3), [0], [0], [9]), TF.slice_scatter(x, x, [], [], [])
    assert all(out.data_ptr() != x.data_ptr() and torch.equal(out, x) for out in outs)


def test_results_and_gradients_keep_the_memory_format(each_backend):
    x = rand(2, 6, 5, 5, channels_last=True, grad=True)
    out = TF.slice(x, [1, 3], [1, 4], [4, 0], [1, -1])
    [grad] = torch.autograd.grad(out, x, ones(*out.shape))
    replaced = TF.slice_scatter(x, ones(2, 3, 5, 5), [1], [0], [3])
    assert all(result.is_contiguous(memory_format=torch.channels_last) for result in (out, grad, replaced))


def test_bounds_may_be_numpy_integers_or_tensors_that_change():
    x, start = arange(5), torch.tensor(1)
    with backend("torch"):
        assert TF.slice(x, np.array([0]), [start], [np.int64(4)]).tolist() == [1, 2, 3]
        assert TF.slice(x, np.array([0]), [start.add_(1)], [np.int64(4)]).tolist() == [2, 3]


def test_slice_scatter_is_right_off_the_eager_route_for_overlapping_cotangents_and_complex_numbers():
    x, grad = rand(3, 4), arange(6).unfold(0, 4, 1)
    [got] = torch.func.vjp(lambda x: TF.slice_scatter(x, ones(3, 1), [1], [1], [2]), x)[1](grad)
    assert got.tolist() == [[0, 0, 2, 3], [1, 0, 3, 4], [2, 0, 4, 5]]
    z = torch.complex(x, x + 1).requires_grad_()
    outs = [TF.slice_scatter(it, z[:, :1], [1], [1], [2]) for it in (z.conj(), z.conj().resolve_conj())]
    assert_equal(*[(out, torch.autograd.grad(out, z, z)) for out in outs])


def test_float8_takes_negative_steps_and_gradients(each_backend):
    x = arange(4).to(torch.float8_e4m3fn).requires_grad_()
    assert TF.slice(x, [0], [None], [None], [-1]).float().tolist() == [3, 2, 1, 0]
    out = TF.slices(x, [np.s_[:2], np.s_[2:]], cat_dim=0)
    assert torch.autograd.grad(out, x, out)[0].float().tolist() == [0, 1, 2, 3]


def test_a_huge_step_takes_one_element_of_a_large_tensor(kernels):
    x = rand(131073, 3)
    assert_equal(TF.slices(x, [np.s_[:, :: 2**40], np.s_[:, 1 :: 2**40]], cat_dim=1), x[:, :2])


def test_random_crops_soon_get_no_plans_and_crops_that_come_again_do():
    x, random = torch.empty(2, 3, 224, 224, requires_grad=True), np.random.default_rng(0)

    def step(corners):
        out = TF.slices(x, [np.s_[..., top : top + 16, left : left + 16] for top, left in corners])
        torch.autograd.grad(out, x, out)

    with pretending() as launches:
        for _ in range(FREE_PLANS):
            step(random.integers(200, size=(16, 2)).tolist())
        kept = len(SCATTER._decisions)
        launches.clear()
        for _ in range(50):
            step(corners := random.integers(200, size=(16, 2)).tolist())
        assert not launches and len(SCATTER._decisions) == kept > 0
        step(corners)
        assert launches
