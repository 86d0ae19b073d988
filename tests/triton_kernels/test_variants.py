"""Kernel variants that small default cases do not reach: strips, staging and far offsets."""

import numpy as np
import pytest
import torch
from kernel_cases import FAR, NHWC, check, convolution
from support import DEVICE, assert_equal, rand

from tilegrad.harness import CATALOGUE, check_case
from tilegrad.harness.runner import run_property
from tilegrad.layers import functional as TF
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels.assembly import planning
from tilegrad.triton_kernels.convolution import banded
from tilegrad.triton_kernels.division import tiling
from tilegrad.triton_kernels.launch import clear_caches


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_tall_maps_are_cut_into_strips(stride, kernels):
    decisions = []
    with observe(decisions.append):
        check(*convolution((1, 1, 67 * stride, 2), (4, 2), stride=stride))
    assert all(max(decision.plan.launches[0].grid[1:]) > 1 for decision in decisions)


def test_large_channels_last_maps_are_staged_a_part_of_the_batch_at_a_time(kernels, monkeypatch):
    monkeypatch.setattr(banded, "MIN_STAGED_BYTES", 1)
    monkeypatch.setattr(banded, "MAX_STAGED_BYTES", 2 * 2 * 4 * 5 * 2)
    check(*convolution((5, 2, 4, 5), (9, 9), order=NHWC))
    assert kernels.count("banded_filter_kernel") == 3 and "transpose_kernel" in kernels


def test_constant_sizes_give_the_same_bits(kernels, monkeypatch):
    def results():
        clear_caches()
        x = (torch.arange(3 * 10 * 11, device=DEVICE) / 7).view(1, 3, 10, 11).half().requires_grad_()
        parts = TF.slices(x, [np.s_[..., 1:-1, ::2], np.s_[..., ::-1, 1:], np.s_[:, 1:]])
        return (
            *parts,
            *torch.autograd.grad(parts, x, parts),
            TF.channel_shuffle(x.to(memory_format=torch.channels_last), 3),
        )

    at_run_time = results()
    assert not planning._constant_geometries
    monkeypatch.setattr(planning, "MIN_ELEMENTS_FOR_CONSTANTS", 1)
    assert_equal(results(), at_run_time)
    assert planning._constant_geometries


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_tiles_of_large_divisions_are_right(dtype, monkeypatch):
    monkeypatch.setattr(tiling, "SMALL", 0)
    assert run_property(CATALOGUE["divide"], 1, dtype, 24, 2, DEVICE).failure is None


@pytest.mark.parametrize("kernel", FAR)
def test_offsets_past_2_to_the_31_are_read(kernel, kernels):
    name, case = FAR[kernel]
    if max(case.inputs[0].build(DEVICE).stride()) < 2**29:
        pytest.skip("no room for 2^31 elements")
    for order in CATALOGUE[name].orders(case.inputs[0].dtype)[: 1 if name == "conv2d_grad_filter" else 2]:
        check_case(CATALOGUE[name], case, order)
    assert kernel in kernels


def test_sums_repeat_bit_for_bit(kernels):
    x, weight, y = rand(4, 2, 9, 70, grad=True), rand(2, 1, 3, 3, grad=True), rand(2, 1, 1, grad=True)
    results = [
        torch.autograd.grad(TF.divide(TF.conv2d(x, weight, groups=2), y).sin().sum(), (weight, y)) for _ in range(2)
    ]
    assert_equal(*results)
