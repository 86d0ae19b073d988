"""The values that compiled kernels compute, and the memory that they touch, in the emulator."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from kernel_cases import FAR, NHWC, NLC, check, convolution, division, grouped, norm, shuffle
from support import DEVICE, thorough
from torch import nn

from tilegrad import harness
from tilegrad.harness import CATALOGUE, Array, Case, emulated
from tilegrad.layers import backend, convert
from tilegrad.layers import functional as TF
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels.compat import KERNEL_NAMES
from tilegrad.triton_kernels.convolution import banded
from tilegrad.triton_kernels.launch import Plan, as_if_large, clear_caches

pytestmark = pytest.mark.compiler


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype", "chip"),
    [(name, *[("bfloat16", 90), ("float32", 80)][index % 2]) for index, name in enumerate(CATALOGUE)]
    + [("divide", "float16", 80), ("divide", "bfloat16", 90), ("divide", "int64", 90), ("conv2d", "float16", 80)],
)
def test_compiled_kernels_match_the_reference(name, dtype, chip):
    assert all(report.launches for report in harness.check(CATALOGUE[name], examples=3, dtypes=[dtype], emulate=chip))


def transposed_division(dtype, mode=None):
    operands = Array((4, 3), dtype, values="whole"), Array((4, 3), dtype, order=(1, 0), values="whole", seed=1)
    return "divide", Case(operands, {"axis": -1, "rounding_mode": mode})


def wide(shape, size, dtype="bfloat16", **options):
    return convolution(shape, size, dtype, NHWC, as_large=True, **options)


CASES = {f"far, {name}": case for name, case in FAR.items()} | {
    # Two operands whose constant and run-time strides lie the other way round must not share compiled helpers.
    "operands of opposite layouts": transposed_division("float32"),
    "floored": transposed_division("float64", "floor"),
    "maps of opposite layouts": convolution((1, 2, 9, 3), (3, 3), order=NHWC, dilation=(2, 1), stride=2),
    "uneven padding, stride 3": convolution((1, 2, 70, 7), (4, 5), "float64", stride=3, padding=(5, 0, 1, 6)),
    "pairs of columns": convolution((3, 2, 9, 36), (5, 5), stride=2),
    "pairs of columns, unaligned": convolution((3, 2, 9, 36), (3, 3), stride=2, x={"offset": 1}),
    "wide bands": convolution((1, 2, 4, 130), (9, 9), "bfloat16", padding=(4, 4, 11, 0)),
    "bands with NaN": convolution((1, 1, 9, 20), (9, 9), "float32", x={"values": "special"}, padding=2),
    "wide lanes, 7x7": wide((3, 40, 9, 14), (7, 7)),
    "wide lanes, 5x5, ragged": wide((3, 58, 6, 13), (5, 5), "float32"),
    "wide lanes, 5x5, stride 2": wide((2, 24, 9, 15), (5, 5), "float16", stride=2),
    "wide lanes, odd channels": wide((2, 19, 5, 8), (3, 3)),
    "wide lanes, unaligned": wide((2, 16, 5, 8), (3, 3), x={"offset": 1}),
    "wide lanes, with NaN": wide((2, 16, 6, 11), (3, 5), x={"values": "special"}, padding=(0, 2, 3, 0)),
    "wide lanes, padded past the filter": wide((1, 16, 3, 9), (2, 2), padding=(4, 5, 3, 6), dilation=(1, 3)),
    "sequence, in vectors": convolution((2, 5, 520), (4,), "bfloat16", padding=3),
    "sequence, ragged": convolution((2, 3, 131), (4,), padding="causal"),
    "sequence, skewed": convolution((2, 4, 771), (4,), "bfloat16", padding="causal", x={"values": "special"}),
    "sequence, skewed and shifted": convolution((1, 8, 767), (8,), padding=(2, 7)),
    "sequence, skewed by pairs": convolution((2, 3, 386), (3,), "float32", padding=2),
    "sequence, only its gradient skewed": convolution((4, 2, 520), (4,), "bfloat16", padding=3),
    "sequence, a view with NaN": convolution((2, 66, 41), (4,), "bfloat16", NLC, x={"gap": 1, "values": "special"}),
    "sequence, 31 taps": convolution((1, 3, 75), (31,), "float32"),
    "sequence, stride 2": convolution((2, 9, 70), (5,), order=NLC, stride=2),
    "phases": convolution((2, 3, 11, 9), (3, 3), "bfloat16", x={"values": "special"}, dilation=(4, 2)),
    "norm, 58 channels": norm((3, 58, 13, 15), order=NHWC),
    "norm, odd channels and pixels": norm((3, 7, 19, 19), "float32", NHWC, x={"values": "distant"}),
    "norm, small planes": norm((33, 5, 7, 7), "float16", residual=True),
    "norm, odd planes side by side": norm((129, 2, 13, 13), residual=True),
    "norm, a slice of channels": norm((9, 16, 4, 6), order=NHWC, x={"gap": 1, "offset": 1}, training=False),
    "norm, five axes": norm((2, 3, 4, 5, 6), "float64", activation="gelu"),
    "norm, many parts": norm((300, 2, 16, 16), "float32", NHWC),
    "wide lanes, far": wide((2, 16, 3, 7), (3, 3), x={"far": True}),
}


@pytest.mark.parametrize("chip", [90, thorough(80)])
@pytest.mark.parametrize("label", CASES)
def test_each_compiled_kernel_is_right(label, chip):
    decisions = []
    with emulated(chip), observe(decisions.append):
        check(*CASES[label], "cpu")
    is_wide = label.startswith("wide lanes") or "sequence" in label
    assert all(("columns" in it.plan.choices[0].config.kwargs) == is_wide for it in decisions)


# Each is large enough for several programs to share a sum.
TUNED = {
    "shuffle": shuffle(),
    "division by channel": division((170, 3, 70), (3, 1)),
    "division by column": division((330, 100), (100,), "bfloat16"),
    "division of both sides": division((40, 1, 3), (70, 3)),
    "depthwise, in strips": convolution((9, 2, 65, 18), (3, 3)),
    "depthwise, channels_last, in strips": convolution((3, 20, 65, 14), (3, 3), "bfloat16", NHWC),
    "depthwise, channels_last, stride 2": convolution((3, 20, 130, 17), (3, 3), order=NHWC, stride=2),
    "5x5, channels_last": convolution((3, 16, 7, 14), (5, 5), "float32", NHWC),
    "large filter": convolution((9, 1, 12, 5), (5, 11), "float32"),
    "large filter, staged": convolution((5, 9, 12, 10), (9, 9), "bfloat16", NHWC),
    "dilated": convolution((9, 3, 9, 9), (2, 2), dilation=2),
    "dilated, in phases": convolution((9, 1, 9, 9), (3, 3), dilation=2),
    "sequence": convolution((3, 5, 264), (4,), padding="causal"),
    "sequence, skewed": convolution((2, 4, 531), (4,), padding=3),
    "sequence, a view": convolution((3, 40, 70), (9,), "bfloat16", NLC),
    "norm": norm((5, 24, 23, 23), order=NHWC, residual=True),
    "norm, planar": norm((9, 2, 48, 48), "float32"),
    "fused 3x3": norm((3, 16, 57, 8), order=NHWC, side=3),
    "fused 3x3, stride 2": norm((2, 20, 59, 15), "float16", NHWC, 3, stride=2),
    "fused 5x5, frozen": norm((2, 16, 6, 9), "float32", NHWC, 5, training=False),
    "fused 3x3, planar": norm((9, 2, 30, 16), side=3),
    "fused 5x5, planar, stride 2": norm((9, 1, 9, 32), side=5, stride=2),
    "grouped": grouped("float16", NHWC),
    "grouped, planar": grouped("bfloat16"),
    "grouped, float32": grouped("float32", NHWC),
}


def staging_two_images(image_bytes):
    return mock.patch.multiple(banded, MIN_STAGED_BYTES=1, MAX_STAGED_BYTES=2 * image_bytes)


@pytest.mark.thorough
@pytest.mark.parametrize("label", TUNED)
def test_every_tuning_candidate_is_right(label):
    """On a GPU if there is one."""
    (name, case), choose, decisions = TUNED[label], Plan.choose, []
    with emulated(90) if DEVICE == "cpu" else contextlib.nullcontext(), staging_two_images(9 * 12 * 10 * 2):
        with observe(decisions.append):
            ran = check(name, case)
        for index in range(1, max(len(it.candidates) for decision in decisions for it in decision.plan.choices)):

            def choose_other(plan, key, candidates, *rest, index=index):
                distinct = list(dict.fromkeys(candidates))
                return choose(plan, key, [distinct[index % len(distinct)]], *rest)

            clear_caches()
            with mock.patch.object(Plan, "choose", choose_other):
                check(name, case)
    assert bool({"finish_kernel", "corrections_kernel"} & set(ran)) == (label != "shuffle")
    assert ("transpose_kernel" in ran) == ("staged" in label) and ("sliding_backward_kernel" in ran) == (
        "fused" in label
    )
    if "channels_last, " in label:
        assert all(max(decision.plan.launches[0].grid[1:]) > 1 for decision in decisions)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "channels_last"),
    [
        ((3, 16, 9, 14), 3, 1, True),
        ((3, 16, 9, 13), 5, 1, True),
        ((2, 24, 9, 15), 3, 2, True),
        ((9, 2, 5, 18), 3, 1, False),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_compiled_convolution_hands_its_moments_to_the_next_norm(shape, size, stride, channels_last, is_large):
    """In strips too. The bias makes a lane that is wrongly counted stand out."""
    channels, memory_format = shape[1], torch.channels_last if channels_last else torch.contiguous_format
    convolution = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels)
    nn.init.constant_(convolution.bias, 30)
    stock = nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU(), convolution, nn.BatchNorm2d(channels, momentum=None))
    x = torch.randn(shape).repeat(1, 1, 1 if is_large else 8, 1).to(memory_format=memory_format)
    ours, tiles = convert(copy.deepcopy(stock)), as_if_large() if is_large else contextlib.nullcontext()
    with emulated(90) as launches, tiles, backend("triton"), torch.no_grad():
        got = ours(x), ours(x + 1), ours.state_dict()
    want = stock.double()(x.double()), stock(x.double() + 1), stock.state_dict()
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert [it.name for it in launches].count("moments_kernel") == 2


def test_the_landmarks_of_the_default_check_launch_every_kernel():
    with emulated(90) as launches:
        for entry in CATALOGUE.values():
            for order in entry.orders("float32"):
                for case in entry.landmarks(harness.Scope("float32", order, large=False)):
                    harness.check_case(entry, case, order, "cpu")
    assert {launch.name for launch in launches} == KERNEL_NAMES


def test_a_staged_part_is_never_launched_with_another_parts_alignment():
    """An image of grad is 8 bytes past a multiple of 16, so from an offset of 8 bytes the second part is aligned."""
    x = torch.rand(3, 3, 5, 4).half().contiguous(memory_format=torch.channels_last)
    buffer, options = torch.rand(200).half(), {"filter_shape": (3, 1, 9, 9), "padding": 4, "groups": 3}
    with emulated(90), staging_two_images(60):
        for offset in (4, 1):
            grad = buffer[offset:][: x.numel()].view(x.shape)
            with backend("triton"):
                got = TF.conv2d_grad_filter(x, grad=grad, **options)
            torch.testing.assert_close(got, TF.conv2d_grad_filter(x.double(), grad=grad.double(), **options).half())


@pytest.mark.parametrize(
    ("grad_power", "y_power"), [(0, 0), (-133, -133), (126, 127), (-1, 126), (-120, 8), (-3, -130)]
)
def test_a_bfloat16_gradient_by_the_reciprocal_is_correctly_rounded(grad_power, y_power):
    """Every pair of significands, in the middle of the range and at both ends."""
    significands = torch.arange(128, 256, dtype=torch.float64) / 128
    grad, y = torch.meshgrid(significands * 2.0**grad_power, significands * 2.0**y_power, indexing="ij")
    grad, y = grad.bfloat16().contiguous(), y.bfloat16().contiguous()
    x = torch.ones_like(y, requires_grad=True)
    with emulated(90), backend("triton"):
        [dx] = torch.autograd.grad(TF.divide(x, y), x, grad)
    assert torch.equal(dx, (grad.double() / y.double()).bfloat16())
