"""What the convolution kernels cost on sm_90, in counts: instructions, sectors and bank conflicts."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch
from machine_code import instructions_of

from tilegrad.bench import suite
from tilegrad.bench.static import MERGING_KERNELS
from tilegrad.harness import emulated
from tilegrad.harness.offline import compiling_for
from tilegrad.layers import backend, convert
from tilegrad.layers import functional as TF
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels.convolution import planning
from tilegrad.triton_kernels.convolution.geometry import Geometry, Gradients
from tilegrad.triton_kernels.launch import signature_of
from tilegrad.triton_kernels.layout import dense

pytestmark = pytest.mark.compiler
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)


def zeros(shape, order, dtype):
    """Pages that are never touched cost nothing. It starts on a sector, as on a GPU."""
    memory = torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize + 32, np.uint8))
    return memory[-memory.data_ptr() % 32 :][: len(memory) - 32].view(dtype).as_strided(*dense(shape, order, dtype)[:2])


@contextlib.contextmanager
def sampled(blocks):
    """Buffers start as zeros. Most of each stays unwritten, and a stray NaN would send the next kernel a slow way."""

    def zeroed(*arguments, empty=torch.empty_strided, **options):
        return empty(*arguments, **options).zero_()

    with emulated(90, profile=True, max_blocks=blocks) as launches, mock.patch("torch.empty_strided", zeroed):
        yield launches


def parts_of(shape, size, stride, group_channels, dilation, multiplier, order, dtype, weight_dtype=FP32):
    """Each part's plan, with its operands."""
    padding, groups = [size[0] // 2 * dilation] * 2 + [size[1] // 2 * dilation] * 2, shape[1] // group_channels
    geometry = Geometry(stride, stride, dilation, dilation, *padding, groups, channels_last=order == NHWC)
    x, weight = zeros(shape, order, dtype), zeros((shape[1] * multiplier, group_channels, *size), NCHW, weight_dtype)
    backward = zeros(geometry.out_shape(shape, weight.shape), order, dtype), x, weight
    settings = planning.FilterSettings(geometry, group_channels > 1 and dtype == FP32)
    calls = {"filter": (planning.plan_filter_grad, settings, Gradients(weight=True), backward)}
    if group_channels == 1:
        calls["forward"] = planning.plan_forward, geometry, (True,), (x, weight, None)
        calls["input"] = planning.plan_input_grad, geometry, Gradients(x=True), backward
    return {
        part: (planner.build(attrs, needs, signature_of(operands)), operands)
        for part, (planner, attrs, needs, operands) in calls.items()
    }


@pytest.mark.parametrize(
    ("shape", "size", "most_forward", "most_for_filter"),
    [((128, 144, 56, 56), 3, 24, 32), ((128, 240, 28, 28), 5, 46, 60), ((128, 96, 56, 56), 7, 82, 98)],
)
def test_wide_lanes_need_few_instructions_for_each_element(shape, size, most_forward, most_for_filter):
    with compiling_for(90) as kernels:
        for part, (plan, operands) in parts_of(shape, (size, size), 1, 1, 1, 1, NHWC, BF16).items():
            kernels.clear()
            plan.run(operands)
            tile, kernel = plan.choices[0].config.kwargs, kernels[0]
            blocks_each = math.ceil(shape[0] * shape[3] / tile["columns"] / tile["lanes"] / kernel.grid[1])
            each = instructions_of(kernel, shape[2], blocks_each) / math.prod(shape)
            assert size * size < each <= (most_for_filter if part == "filter" else most_forward), (part, each)


def convolutions():
    """One layer of the benchmark for each filter, stride, width, and way in which its channels fill sectors."""
    kinds = {}
    for workload in {case.workload.label(): case.workload for case in suite.full(["bfloat16"], ["nchw"])}.values():
        if workload.family == "conv2d":
            (_, channels, _, width), settings = workload.shape, workload.settings
            layer = settings["filter"], settings["stride"], settings["group_channels"]
            layer += settings.get("dilation", 1), settings.get("multiplier", 1)
            kinds.setdefault((*layer, width, None), (workload.shape, *layer))
            kinds.setdefault((math.gcd(channels, 16), min(channels // 16, 2)), (workload.shape, *layer))
    return list(dict.fromkeys(kinds.values()))


@pytest.mark.thorough
@pytest.mark.parametrize("order", [NHWC, NCHW], ids=["channels_last", "nchw"])
@pytest.mark.parametrize("layer", convolutions(), ids=str)
def test_the_kernels_that_auto_picks_use_their_sectors_and_banks(layer, order):
    """Under autocast and in float32, and for filters that pass through shared memory, in half precision too.

    A planar row of under 32 bytes cannot fill half of the sectors that it lies across, nor can a lone small
    image give a warp a whole row of each channel. There less is asked.
    """
    is_banded = layer[1][0] > 7
    for dtypes in [(BF16, FP32), (FP32, FP32)] + [(FP16, FP16)] * is_banded:
        with sampled(4) as launches:
            for plan, operands in parts_of(*layer, order, *dtypes).values():
                launches.clear()
                if plan.saved_us > 0:
                    plan.run(operands)
                row_bytes = operands[0].shape[3] * dtypes[0].itemsize
                least = 0.15 if (order == NCHW or is_banded) and (row_bytes < 32 or layer[0][0] == 1) else 0.5
                for launch in launches:
                    in_loops = launch.counts_in_loops
                    assert in_loops.bank_conflicts <= 0.1 * in_loops.shared_wavefronts, (dtypes, launch.name, in_loops)
                    assert launch.counts.load_efficiency >= least, (dtypes, launch.name, launch.counts.load_efficiency)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "order"),
    [
        ((128, 144, 56, 56), 3, 1, NHWC),
        ((128, 96, 112, 112), 3, 2, NHWC),
        ((256, 58, 28, 28), 3, 1, NHWC),
        ((128, 240, 28, 28), 5, 1, NHWC),
        ((128, 144, 56, 56), 3, 1, NCHW),
        ((128, 96, 112, 112), 3, 2, NCHW),
    ],
)
def test_the_passes_of_a_fused_run_use_their_sectors_and_banks(shape, size, stride, order):
    x, filters = (
        zeros(shape, order, BF16).requires_grad_(),
        torch.zeros(shape[1], 1, size, size, dtype=BF16, requires_grad=True),
    )
    options = {"activation": "relu6", "stride": stride, "padding": size // 2, "groups": shape[1]}
    with sampled(4) as launches, backend("triton"):
        out = TF.batch_norm_act_conv2d(x, None, None, training=True, conv_weight=filters, **options)
        torch.autograd.grad(out, (x, filters), zeros(out.shape, order, BF16))
    passes = [launch for launch in launches if launch.name not in MERGING_KERNELS]
    assert len(passes) == 4
    for launch in passes:
        in_loops = launch.counts_in_loops
        assert in_loops.bank_conflicts <= 0.1 * in_loops.shared_wavefronts, (launch.name, in_loops)
        assert launch.counts.load_efficiency >= 0.5, (launch.name, launch.counts.load_efficiency)


@pytest.mark.parametrize(
    ("steps", "is_view", "is_converted", "most"),
    [
        (4096, False, False, (16, 27)),
        (4096, True, False, (14, 25)),
        (4096, False, True, (23, 39)),
        (4096, True, True, (28, 45)),
        (4099, False, False, (37, 54)),  # with the stores at a sequence's ends, counted as if every block made them
    ],
)
def test_a_causal_filter_takes_few_instructions_and_whole_sectors(steps, is_view, is_converted, most):
    """A converted layer writes rows of odd length. At the memory floor there is time for 36 and 54."""
    shape, layer = (4, 2048, steps), torch.nn.Conv1d(2048, 2048, 4, padding=3, groups=2048)
    x = zeros(shape, (0, 2, 1) if is_view else (0, 1, 2), BF16).requires_grad_()

    def step():
        with backend("triton"), torch.autocast("cpu", BF16):
            out = convert(layer)(x) if is_converted else TF.conv1d(x, *layer.parameters(), 1, "causal", 1, 2048)
        torch.autograd.grad(out, (x, *layer.parameters()), torch.zeros_like(out))

    with compiling_for(90) as kernels, observe((parts := []).append):
        step()
    for part, kernel, limit in zip(parts, kernels, most, strict=False):
        tile = part.plan.choices[0].config.kwargs
        blocks_each = shape[0] * math.ceil(shape[2] / tile["columns"] / tile["lanes"]) / kernel.grid[1]
        assert 4 < instructions_of(kernel, blocks_each, 1) / math.prod(shape) <= limit, kernel.name
    with sampled(4) as launches:
        step()
    for launch in launches[:2]:
        in_loops = launch.counts_in_loops
        assert in_loops.bank_conflicts <= 0.1 * in_loops.shared_wavefronts, (launch.name, in_loops)
        assert min(in_loops.load_efficiency, in_loops.store_efficiency) >= 0.6, (launch.name, in_loops)


def test_auto_picks_kernels_for_most_of_those_layers():
    picked = [any(plan.saved_us > 0 for plan, _ in parts_of(*it, NHWC, BF16).values()) for it in convolutions()]
    assert sum(picked) > len(picked) / 3


def test_staging_moves_whole_sectors_both_ways():
    with sampled(8) as launches:
        plan, operands = parts_of((32, 128, 56, 56), (31, 31), 1, 1, 1, 1, NHWC, BF16)["forward"]
        plan.run(operands)
    moves = [launch.counts for launch in launches if launch.name == "transpose_kernel"]
    assert [(counts.load_efficiency, counts.store_efficiency, counts.bank_conflicts) for counts in moves] == [
        (1, 1, 0)
    ] * 2
