import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CHANNELS_LAST, DEVICE, arange, assert_equal, ones, pretending, rand, tensor
from torch import nn

from tilegrad import reference
from tilegrad.harness import CATALOGUE, Array, Case, check_case
from tilegrad.harness.memory import guarded_allocations
from tilegrad.layers import Conv2d, backend
from tilegrad.layers import functional as TF
from tilegrad.layers.convolution import ops as convolution_ops
from tilegrad.layers.core.counting import CallCounter
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels.convolution.geometry import Geometry, Gradients
from tilegrad.triton_kernels.convolution.planning import FilterSettings, plan_filter_grad, plan_forward, plan_input_grad
from tilegrad.triton_kernels.launch import signature_for
from tilegrad.triton_kernels.layout import dense

NHWC = (0, 2, 3, 1)


def filter_grad(x, grad, shape, **options):
    return TF.conv2d_grad_filter(x, grad=grad, filter_shape=shape, **options)


def test_each_group_meets_only_its_own_channels(each_backend):
    x, grad = tensor([1, 2, 3, 4]).view(1, 4, 1, 1), tensor([1, 10, 100, 1000]).view(1, 4, 1, 1)
    assert filter_grad(x, grad, (4, 2, 1, 1), groups=2).flatten().tolist() == [1, 2, 10, 20, 300, 400, 3000, 4000]
    assert filter_grad(grad[:, :2], x, (4, 1, 1, 1), groups=2).flatten().tolist() == [1, 2, 30, 40]


@pytest.mark.parametrize("channels", [7, 8, 9, 23, 24, 25, 31, 32, 33, 65])
def test_channel_counts_around_each_tile_are_right(channels, kernels):
    x = ones(1, channels, 6, 6).to(memory_format=CHANNELS_LAST)
    dw = filter_grad(x, ones(1, channels, 3, 3), (channels, 1, 3, 3), stride=2, padding=1, groups=channels)
    assert_equal(dw, tensor([[4, 6, 6], [6, 9, 9], [6, 9, 9]]).expand(channels, 1, 3, 3))
    operands = Array((2, channels, 3, 5), order=NHWC), Array((channels, 1, 3, 3), seed=1), Array((channels,), seed=2)
    for order in (0, 1):
        check_case(CATALOGUE["conv2d"], Case(operands, {"padding": 1, "groups": channels}), order)


@pytest.mark.parametrize("size", [3, 9])
@pytest.mark.parametrize("width", [1, 15, 16, 17, 32, 33, 64, 65, 129, 257])
def test_map_widths_around_each_tile_are_right(width, size, kernels):
    operands = Array((1, 1, 3, width), "float16"), Array((1, 1, size, size), "float16", seed=1), Array((1,), "float16")
    for order in (0, 1):
        check_case(CATALOGUE["conv2d"], Case(operands, {"padding": "same"}), order)


def test_a_filter_far_larger_than_the_map_is_right(kernels):
    for order in (0, 1):
        check_case(
            CATALOGUE["conv2d"],
            Case((Array((2, 1, 3, 2)), Array((1, 1, 31, 31), seed=1), None), {"padding": 15}),
            order,
        )


def test_strides_and_dilation_pick_the_right_pixels(each_backend):
    dw = filter_grad(arange(1, 1, 6, 6), ones(1, 1, 2, 2), (1, 1, 2, 2), stride=2, dilation=2)
    assert dw.flatten().tolist() == [28, 36, 76, 84]


def test_nan_in_a_row_that_no_window_reads_stays_out(each_backend):
    x = ones(1, 1, 6, 6)
    x[..., 5, :] = torch.nan
    assert filter_grad(x, ones(1, 1, 2, 2), (1, 1, 3, 3), stride=2).flatten().tolist() == [4] * 9


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (9, 1), (9, 2)])
@pytest.mark.parametrize("place", [(0, 0), (5, 6), (10, 19)])
def test_an_infinity_reaches_only_the_results_whose_window_holds_it(size, stride, place, kernels):
    x, weight = rand(1, 1, 11, 20, dtype=torch.float16), rand(1, 1, size, size, dtype=torch.float16, grad=True)
    x[0, 0][place] = torch.inf
    out = TF.conv2d(x.requires_grad_(), weight, stride=stride)
    [dw] = torch.autograd.grad(out, weight, torch.ones_like(out), retain_graph=True)
    grad = torch.ones_like(out)
    grad[0, 0, -1, 0] = torch.inf
    [dx] = torch.autograd.grad(out, x, grad)
    x, weight, grad = (value.detach().double().cpu().numpy() for value in (x, weight, grad))
    wanted = (
        reference.conv2d(x, weight, stride=stride),
        reference.conv2d_grad_filter(x, grad=np.ones_like(grad), filter_shape=weight.shape, stride=stride),
        reference.conv2d_grad_input(grad, weight, x.shape, stride=stride),
    )
    for got, want in zip((out, dw, dx), wanted, strict=True):
        torch.testing.assert_close(got.cpu(), torch.from_numpy(want).half())


@pytest.mark.parametrize(("groups", "size"), [(4, 3), (4, 9), (1, 3)])
def test_an_empty_batch_has_zero_parameter_gradients(groups, size, each_backend):
    layer = Conv2d(4, 4, size, padding="same", groups=groups, device=DEVICE)
    with guarded_allocations():
        layer(ones(0, 4, 5, 5, grad=True)).sum().backward()
    assert all(parameter.grad.count_nonzero() == 0 for parameter in layer.parameters())


@pytest.mark.parametrize("route", ["triton", "torch"])
def test_an_empty_batch_may_have_empty_maps(route):
    with backend(route):
        assert Conv2d(4, 4, 1, padding=1, groups=4, device=DEVICE)(ones(0, 4, 0, 0)).shape == (0, 4, 2, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_partial_sums_do_not_rely_on_what_their_memory_held(dtype, kernels):
    x = ones(2, 1, 64, 64, dtype=dtype)
    for _ in range(2):
        with guarded_allocations():  # It fills each new buffer with NaN.
            assert filter_grad(x, x, (1, 1, 1, 1)).item() == 8192
    assert kernels.count("finish_kernel") == 2


@pytest.mark.parametrize(
    ("size", "taps", "stride", "padding", "dilation"),
    [(8, 3, 2, 1, 1), (9, 2, 4, 0, 2), (2, 3, 3, 4, 1), (7, 5, 3, 6, 2)],
)
def test_a_stride_may_leave_a_remainder(size, taps, stride, padding, dilation, each_backend):
    x, weight = (rand(*it, dtype=torch.float64, grad=True) for it in ((1, 3, size, size + 1), (6, 1, taps, taps)))
    outs = [convolve(x, weight, None, stride, padding, dilation, 3) for convolve in (TF.conv2d, F.conv2d)]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), (x, weight))) for out in outs])


def test_a_channels_last_filter_gives_a_channels_last_result_on_every_route(each_backend):
    out = TF.conv2d(rand(2, 4, 5, 5), rand(4, 1, 3, 3, channels_last=True), groups=4)
    assert out.stride() == (36, 1, 12, 4)


def test_a_backward_pass_keeps_the_precision_of_its_forward_pass_inside_autocast(each_backend):
    x, weight = ones(1, 2, 1, 1, grad=True), (ones(2, 1, 1, 1) * 1.001).requires_grad_()
    out = TF.conv2d(x, weight, groups=2)
    with torch.autocast(DEVICE, torch.bfloat16):
        [dx] = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(dx.sum(), weight)[0].flatten(), tensor([4.004, 4.004]))


def test_without_cudnn_tf32_follows_the_setting_for_matrix_products(kernels, monkeypatch):
    x, parts = ones(1, 16, 4, 4), []
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # The fixture restores it.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with observe(parts.append):
        filter_grad(x, x, (16, 8, 1, 1), groups=2)
    assert [part.attrs.allow_tf32 for part in parts] == [False]


@pytest.mark.parametrize("shape", [(1, 256, 8, 8192), (2, 64, 16, 4096), (32, 128, 56, 56)])
def test_scratch_is_at_most_twice_the_input(shape):
    x, parts = torch.empty(shape, dtype=torch.bfloat16), []
    with pretending(), backend("triton"), observe(parts.append):
        filter_grad(x, x, (shape[1], 1, 31, 31), padding=15, groups=shape[1])
    assert max(math.prod(it.shape) * it.dtype.itemsize for it in parts[0].plan.buffers) <= 2 * x.nbytes


def test_tf32_follows_cudnns_setting_on_each_call_except_for_depthwise_filters(kernels):
    x, grad, decisions = ones(1, 16, 4, 4) + 2**-12, ones(1, 16, 4, 4), []
    with observe(decisions.append):
        assert filter_grad(x, grad, (16, 16, 1, 1)).unique().tolist() == [16.00390625]
        torch.backends.cudnn.conv.fp32_precision = "tf32"  # The fixture restores it.
        filter_grad(x, grad, (16, 16, 1, 1))
        assert filter_grad(x, grad, (16, 1, 1, 1), groups=16).unique().tolist() == [16.00390625]
    assert [decision.attrs.allow_tf32 for decision in decisions] == [False, True, False]


def penalty_calls(layer, channels):
    x = rand(2, channels, 6, 6, grad=True)
    with CallCounter() as counter:
        [slope] = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    return len(counter.calls)


def test_a_gradient_penalty_costs_the_same_calls_whatever_the_groups():
    ours, stock = (
        [penalty_calls(kind(32, 32, 3, groups=g, device=DEVICE), 32) for g in (2, 32)] for kind in (Conv2d, nn.Conv2d)
    )
    assert ours[0] == ours[1] < stock[1]
    assert stock[0] < stock[1]


def test_a_filter_gradient_that_nobody_wants_is_not_computed(kernels):
    layer, x = Conv2d(2, 2, 3, groups=2, device=DEVICE), rand(1, 2, 4, 4, grad=True)
    torch.autograd.grad(layer(x).sum(), x)
    layer(x).sum().backward(inputs=[x])
    layer.requires_grad_(False)(x).sum().backward()
    assert kernels == ["sliding_kernel"] * 6


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, CHANNELS_LAST])
@pytest.mark.parametrize("shape", [(8, 1, 5, 5), (8, 4, 3, 3), (8, 4, 1, 1)])
def test_the_filter_gradient_has_the_filters_strides(shape, weight_format, each_backend):
    x, weight = (
        rand(1, 8, 5, 5, channels_last=True, grad=True),
        rand(*shape).to(memory_format=weight_format).requires_grad_(),
    )
    out = TF.conv2d(x, weight, groups=8 // shape[1])
    dx, dw = torch.autograd.grad(out.sum(), (x, weight))
    assert dw.stride() == weight.stride()
    assert out.is_contiguous(memory_format=CHANNELS_LAST) and dx.is_contiguous(memory_format=CHANNELS_LAST)


@pytest.mark.parametrize("size", [3, 9])
def test_autocast_reads_float32_parameters_in_place_and_fuses_the_bias(size, kernels):
    layer, x = (
        Conv2d(2, 2, size, padding="same", groups=2, device=DEVICE),
        rand(2, 2, 4, 4, dtype=torch.bfloat16, grad=True),
    )
    decisions = []
    with torch.autocast(DEVICE, torch.bfloat16), observe(decisions.append):
        out = layer(x)
    assert decisions[0].operands[1] is layer.weight and decisions[0].operands[2] is layer.bias
    out.sum().backward()
    assert len(kernels) == 4  # forward, input gradient, filter and bias gradients, and their finish
    assert (out.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert layer.bias.grad.tolist() == [32, 32]
    rounded = (parameter.bfloat16().double() for parameter in layer.parameters())
    torch.testing.assert_close(out, F.conv2d(x.double(), *rounded, padding="same", groups=2).bfloat16())


def test_the_workspace_does_not_grow_with_the_batch():
    def workspace(batch, size, groups):
        x, weight = (
            dense((batch, 64, 56, 56), NHWC, torch.float16),
            dense((64, 64 // groups, size, size), range(4), torch.float16),
        )
        settings = FilterSettings(Geometry(1, 1, 1, 1, *[size // 2] * 4, groups, channels_last=True), False)
        plan = plan_filter_grad.build(
            settings, Gradients(weight=True), signature_for([x, x, weight], torch.device("cpu"))
        )
        return [buffer.shape for buffer in plan.buffers]

    for size, groups in ((3, 64), (13, 64), (3, 1)):
        assert workspace(2048, size, groups) == workspace(8192, size, groups)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same", "kernel_size": (2, 4)},
        {"padding": (1, 2), "padding_mode": "reflect", "stride": 2},
        {"padding": "same", "padding_mode": "circular", "dilation": 2},
        {"groups": 1, "bias": False},
    ],
)
@pytest.mark.parametrize("shape", [(2, 2, 5, 6), (2, 5, 6)], ids=["batch", "unbatched"])
def test_the_module_is_a_drop_in(options, shape, each_backend):
    options = {"kernel_size": 3, "groups": 2, "device": DEVICE} | options
    stock, ours, x = nn.Conv2d(2, 4, **options), Conv2d(2, 4, **options), rand(*shape, grad=True)
    ours.load_state_dict(stock.state_dict())
    results = [
        (out := layer(x), torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])) for layer in (ours, stock)
    ]
    torch.testing.assert_close(*results)


def test_the_module_takes_complex_input():
    ours, x = Conv2d(2, 2, 3, groups=2, dtype=torch.complex64), torch.randn(1, 2, 4, 4, dtype=torch.complex64)
    stock = copy.deepcopy(ours)
    stock.__class__ = nn.Conv2d
    with backend("triton"):
        assert_equal(ours(x), stock(x))


@pytest.mark.parametrize("library", [TF, reference])
def test_shape_inference_gives_khwc(library):
    for name in ("KCHW", "NCHW"):
        assert library.conv2d_grad_filter_shape([8, 2, 3, 5], name) == (8, 3, 5, 2)
    for name in ("KHWC", "NHWC"):
        assert library.conv2d_grad_filter_shape([8, 2, 3, 5], name) == (8, 2, 3, 5)


@pytest.mark.parametrize(
    ("size", "groups", "dtype", "channels_last", "parts"),
    [
        (3, 8, torch.bfloat16, False, {"forward", "input gradient", "filter gradient"}),
        (3, 8, torch.bfloat16, True, {"input gradient", "filter gradient"}),
        (3, 8, torch.float16, True, {"filter gradient"}),
        (5, 8, torch.bfloat16, True, {"forward", "input gradient", "filter gradient"}),
        (5, 8, torch.float16, True, {"filter gradient"}),
        (5, 8, torch.float32, True, {"forward", "input gradient", "filter gradient"}),
        (7, 8, torch.float16, True, {"forward", "input gradient", "filter gradient"}),
        (9, 8, torch.float32, False, {"input gradient", "filter gradient"}),
        (13, 8, torch.float16, False, {"forward", "input gradient", "filter gradient"}),
        (31, 8, torch.float16, False, {"input gradient", "filter gradient"}),
        (9, 8, torch.float64, False, set()),
        (3, 2, torch.float32, True, {"filter gradient"}),
        (3, 2, torch.float32, False, set()),
        (3, 1, torch.float32, True, set()),
    ],
)
def test_auto_picks_each_part_from_the_table(size, groups, dtype, channels_last, parts):
    layer, taken = Conv2d(8, 8, size, padding="same", groups=groups, dtype=dtype), []
    x = rand(2, 8, 7, 7, dtype=dtype, channels_last=channels_last).cpu().requires_grad_()
    with pretending(), observe(taken.append):
        out = layer(x)
        out.backward(out)
    names = {plan_forward: "forward", plan_input_grad: "input gradient", plan_filter_grad: "filter gradient"}
    assert {names[part.planner] for part in taken if part.plan} == parts


@pytest.mark.parametrize(
    ("filter_shape", "dilation", "channels_last", "launched"),
    [
        ((8, 1, 3, 3), 2, False, ["sliding_kernel", "sliding_kernel", "sliding_filter_kernel"]),
        ((8, 1, 11, 1), 1, False, ["sliding_kernel", "sliding_kernel", "sliding_filter_kernel"]),
        ((16, 1, 3, 3), 1, False, ["sliding_kernel", "sliding_filter_kernel"]),
        ((8, 1, 2, 2), 2, False, []),
        ((8, 1, 3, 3), 12, False, []),
        ((8, 1, 1, 21), 1, False, []),
        ((8, 1, 3, 3), 2, True, []),
    ],
)
def test_auto_takes_unusual_filters_where_a_sliding_kernel_meets_atens(filter_shape, dilation, channels_last, launched):
    x = rand(2, 8, 20, 20, dtype=torch.bfloat16, channels_last=channels_last).cpu().requires_grad_()
    weight = torch.ones(filter_shape, dtype=torch.bfloat16, requires_grad=True)
    with pretending() as names:
        out = TF.conv2d(x, weight, padding="same", dilation=dilation, groups=8)
        out.backward(out)
    assert names[:-1] == launched


@pytest.mark.parametrize(
    ("rows", "dilation", "padding"), [(7, 2, 2), (3, 5, 5), (9, 3, 0), (4, 2, (6, 1, 0, 3)), (131, 2, 2)]
)
def test_a_dilated_filter_slides_down_each_phase_of_the_rows(rows, dilation, padding, kernels):
    x, weight, bias = rand(1, 2, rows, 7, grad=True), rand(2, 1, 3, 3, grad=True), rand(2, grad=True)
    top, bottom, left, right = np.broadcast_to(padding, 4).tolist()
    want = F.conv2d(F.pad(x, (left, right, top, bottom)), weight, bias, dilation=dilation, groups=2)
    outs = TF.conv2d(x, weight, bias, padding=padding, dilation=dilation, groups=2), want
    torch.testing.assert_close(*((out, torch.autograd.grad(out, (x, weight, bias), want)) for out in outs))
    assert kernels == ["sliding_kernel", "sliding_kernel", "sliding_filter_kernel", "finish_kernel"]


def test_auto_mixes_kernels_and_pytorch_in_one_backward_pass(as_if_on_gpu, launches):
    x, weight, bias = rand(2, 4, 5, 5, channels_last=True, grad=True), rand(4, 1, 3, 3, grad=True), rand(4, grad=True)
    outs = [function(x, weight, bias, groups=4) for function in (TF.conv2d, F.conv2d)]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (x, weight, bias)) for out in outs), rtol=1e-3, atol=0)
    assert launches == ["sliding_filter_kernel", "finish_kernel"]


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_large_gradient_in_the_other_format_is_reordered_once(channels_last, kernels, monkeypatch):
    monkeypatch.setattr(convolution_ops, "MIN_REORDERED_ELEMENTS", 1)
    x, weight = rand(2, 3, 4, 4, channels_last=channels_last, grad=True), rand(3, 1, 3, 3, grad=True)
    outs = [function(x, weight, groups=3) for function in (TF.conv2d, F.conv2d)]
    grad, decisions = rand(2, 3, 2, 2, channels_last=not channels_last), []
    with observe(decisions.append):
        torch.testing.assert_close(*(torch.autograd.grad(out, (x, weight), grad) for out in outs))
    first, second = (decision.operands[0] for decision in decisions)
    assert first is second and first.stride() == outs[0].stride()
