import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_equal, pretending, rand, tensor
from torch import nn

from tilegrad import convert, revert
from tilegrad.layers import Conv1d
from tilegrad.layers import functional as TF
from tilegrad.layers.conversion.converting import is_converted
from tilegrad.layers.core.counting import CallCounter
from tilegrad.layers.core.decision import observe

NAN = float("nan")


def causal(steps, taps=(1, 10, 100), **options):
    return TF.conv1d(tensor([[steps]]), tensor([[taps]]), padding="causal", **options)[0, 0]


def view(images, channels, steps, **options):
    """As Mamba has it: half of a projection, transposed."""
    return rand(images, steps, 2 * channels, **options).transpose(1, 2)[:, :channels].requires_grad_()


def step(layer, x, grad=None):
    out = layer(x)
    return out, out.stride(), torch.autograd.grad(out, (x, *layer.parameters()), out.sin() if grad is None else grad)


def test_causal_padding_keeps_the_start_and_shifts_no_gradient(each_backend):
    x, weight = tensor([[[1, 2, 3, 4]]], grad=True), tensor([[[1, 10, 100]]], grad=True)
    out = TF.conv1d(x, weight, padding="causal")
    results = [it.flatten().tolist() for it in (out, *torch.autograd.grad(out.sum(), (x, weight)))]
    assert results == [[100, 210, 321, 432], [111, 111, 110, 100], [3, 6, 10]]
    assert causal([1, 2, 3, 4], dilation=2).tolist() == [100, 200, 310, 420]
    assert causal([1, 2, 3, 4], taps=[2]).tolist() == [2, 4, 6, 8]
    assert causal([3]).tolist() == [300]
    assert_equal(causal([1, 2, 3, NAN]), tensor([100, 210, 321, NAN]))


def test_no_steps_give_no_causal_output_and_zero_gradients(each_backend):
    x, weight = rand(2, 3, 0, grad=True), rand(3, 1, 4, grad=True)
    out = TF.conv1d(x, weight, padding="causal", groups=3)
    dx, dw = torch.autograd.grad(out.sum(), (x, weight))
    assert out.shape == dx.shape == (2, 3, 0) and not dw.any()


@pytest.mark.parametrize("axis", [0, 2])
def test_offsets_past_2_to_the_31_do_not_wrap(axis, kernels):
    try:
        memory = torch.empty(2**31 + 3, dtype=torch.float16, device=DEVICE)
    except RuntimeError:
        pytest.skip("no room for 2^31 elements")
    shape, strides = ((3, 1, 3), (2**30, 1, 1)) if axis == 0 else ((1, 1, 3), (1, 1, 2**30))
    x = memory.as_strided(shape, strides).copy_(tensor([1, 2, 3])).requires_grad_()
    weight = tensor([[[1, 10, 100]]], torch.float16, grad=True)
    out = TF.conv1d(x, weight, padding="causal")
    dx, dw = torch.autograd.grad(out.sum(), (x, weight))
    assert out[-1, 0].tolist() == [100, 210, 321] and dx[-1, 0].tolist() == [111, 110, 100]
    assert (dw.flatten() / len(x)).tolist() == [1, 3, 6]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_ragged_length_reads_nothing_round_it(is_transposed, kernels):
    memory = torch.full((1, 4115, 4) if is_transposed else (1, 4, 4115), NAN, device=DEVICE)
    x = (memory.transpose(1, 2) if is_transposed else memory)[:, 1:3, 8:4107].copy_(rand(1, 2, 4099)).requires_grad_()
    ours, stock = (
        Conv1d(2, 2, 4, padding="causal", groups=2, device=DEVICE),
        nn.Conv1d(2, 2, 4, groups=2, device=DEVICE),
    )
    stock.load_state_dict(ours.state_dict())
    want = step(nn.Sequential(nn.ConstantPad1d((3, 0), 0), stock), x)
    torch.testing.assert_close(step(ours, x)[::2], want[::2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", [(0, 0), (3, 0), (1, 3), (5, 0)], ids=str)
@pytest.mark.parametrize("place", [0, 7, 10])
def test_an_infinity_reaches_only_the_taps_that_meet_it(padding, place, kernels):
    x, weight = rand(1, 2, 11), rand(2, 1, 4, grad=True)
    x[0, 0, place] = float("inf")
    out = TF.conv1d(x.requires_grad_(), weight, padding=padding, groups=2)
    padded = F.pad(x.detach(), padding)
    want = torch.stack([padded[0, :, tap : tap + out.shape[2]].sum(1) for tap in range(4)], 1)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), (x, weight))[1][:, 0], want)


def test_a_transposed_view_is_read_in_place_and_one_pass_gives_both_gradients(kernels):
    layer, x, parts = (
        Conv1d(6, 6, 4, padding="causal", groups=6, device=DEVICE),
        view(2, 6, 9, dtype=torch.bfloat16),
        [],
    )
    with torch.autocast(DEVICE, torch.bfloat16), observe(parts.append):
        out = layer(x)
        dx, dw, _ = torch.autograd.grad(out, (x, *layer.parameters()), out)
    assert kernels == ["sequence_kernel", "sequence_filter_kernel", "finish_kernel"]
    assert parts[0].operands[0].data_ptr() == parts[1].operands[1].data_ptr() == x.data_ptr()
    assert out.transpose(1, 2).is_contiguous() and dx.transpose(1, 2).is_contiguous() and dw.dtype == torch.float32


@pytest.mark.parametrize("groups", [1, 6])
def test_the_result_lies_like_x_on_every_route(groups):
    x, weight = view(2, 6, 9), rand(6, 6 // groups, 3)
    calls = TF.conv1d, torch.compile(TF.conv1d, backend="aot_eager", fullgraph=True)
    assert all(call(x, weight, groups=groups).transpose(1, 2).is_contiguous() for call in calls)
    assert all(call(x.contiguous(), weight, groups=groups).is_contiguous() for call in calls)


OPTIONS = [
    {"kernel_size": 4, "padding": 3},
    {"kernel_size": 31, "padding": 15},
    {"kernel_size": 4, "padding": "same", "dilation": 3},
    {"kernel_size": 3, "padding": 2, "padding_mode": "circular", "stride": 2, "bias": False},
    {"kernel_size": 3, "groups": 2},
    {"kernel_size": 41, "groups": 2, "stride": 4, "padding": 20},
]


@pytest.mark.either
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_converted_layer_gives_the_untouched_ones_results_and_strides(options, kernels):
    stock = nn.Conv1d(4, 4, **{"groups": 4, "device": DEVICE} | options)
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(stock))))
    for x in (view(2, 4, 13), rand(2, 4, 13, grad=True), rand(4, 13, grad=True)):
        torch.testing.assert_close(step(ours, x), step(stock, x), rtol=1e-4, atol=1e-4)
    assert type(ours) is nn.Conv1d and vars(revert(ours)).keys() == vars(stock).keys()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_module_is_a_drop_in(options, each_backend):
    stock, ours = (kind(4, 4, **{"groups": 4, "device": DEVICE} | options) for kind in (nn.Conv1d, Conv1d))
    ours.load_state_dict(stock.state_dict())
    x = rand(2, 4, 13, grad=True)
    torch.testing.assert_close(step(ours, x), step(stock, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_a_causal_module_scripts_and_traces(mode):
    layer, x = Conv1d(4, 4, 3, padding="causal", dilation=2, groups=4, padding_mode=mode, device=DEVICE), rand(2, 4, 7)
    padded = F.pad(x, (4, 0), "constant" if mode == "zeros" else mode)
    for form in (layer, torch.jit.script(layer), torch.fx.symbolic_trace(layer)):
        torch.testing.assert_close(form(x), F.conv1d(padded, layer.weight, layer.bias, dilation=2, groups=4))


@pytest.mark.parametrize("x_shape", [(2, 3, 9), (2, 4, 2), (2, 4, 0), (1, 2, 4, 9), (9,)], ids=str)
def test_a_converted_layer_raises_what_the_untouched_one_raises(x_shape, any_size_gains):
    stock, errors = nn.Conv1d(4, 4, 3, groups=4, device=DEVICE), []
    for layer in (stock, convert(copy.deepcopy(stock), double_backward=True)):
        with pytest.raises(RuntimeError) as error:
            layer(rand(*x_shape))
        errors.append(str(error.value))
    assert errors[0] == errors[1] and is_converted(layer)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"padding": (1, 2, 3)}, "'causal', or 1 or 2"),
        ({"padding": -1}, "0 or more"),
        ({"stride": (1, 1)}, "stride must be one integer"),
        ({"dilation": 5}, "at least .11,. when padded"),
        ({"groups": 2}, "must have 2 channels"),
        ({"bias": torch.ones(3, device=DEVICE)}, "bias must have shape"),
        ({"weight": torch.ones(4, 1, 1, 3, device=DEVICE)}, "must be 3 sizes"),
        ({"x": torch.ones(2, 4, 1, 9, device=DEVICE)}, "must have 3 axes"),
        ({"x": torch.ones(2, 4, 0, device=DEVICE), "padding": 2}, "at least one step"),
    ],
)
def test_bad_arguments_are_named_before_any_launch(changes, words, launches):
    with TF.backend("triton"), pytest.raises(ValueError, match=words):
        TF.conv1d(**{"x": rand(2, 4, 9), "weight": rand(4, 1, 3), "groups": 4} | changes)
    assert not launches


@pytest.mark.parametrize(
    ("kind", "shape"), [(nn.Conv1d, (2, 32, 9)), (nn.ConvTranspose2d, (2, 32, 4, 4))], ids=["conv1d", "transposed"]
)
def test_a_gradient_penalty_is_right_and_costs_the_same_calls_whatever_the_groups(kind, shape):
    def penalty(layer, x):
        with CallCounter() as counter:
            [dx] = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
            grads = torch.autograd.grad(dx.square().sum(), list(layer.parameters()))
        return grads, len(counter.calls)

    x, counts = rand(*shape, dtype=torch.float64, grad=True), []
    for groups in (1, 2, 32):
        stock = kind(32, 32, 3, 2, 1, groups=groups, device=DEVICE, dtype=torch.float64)
        (want, stock_count), (got, count) = penalty(stock, x), penalty(convert(stock, double_backward=True), x)
        torch.testing.assert_close(got, want)
        counts.append(count)
    assert len(set(counts)) == 1 and stock_count > 32 > counts[0]


@pytest.mark.parametrize(
    ("taps", "steps", "dtype", "is_transposed", "launched"),
    [
        (4, 4096, torch.bfloat16, True, 3),
        (4, 4096, torch.float16, False, 3),
        (4, 4099, torch.float16, False, 0),
        (31, 1000, torch.float32, False, 4),
        (31, 1000, torch.float16, False, 0),
        (4, 8, torch.bfloat16, True, 0),
        (4, 4096, torch.float64, True, 0),
    ],
)
def test_auto_takes_the_kernels_that_are_estimated_to_win(taps, steps, dtype, is_transposed, launched):
    x = torch.ones(2, 8, steps, dtype=dtype)
    x = (x.mT.contiguous().mT if is_transposed else x).requires_grad_()
    with pretending() as names:
        step(Conv1d(8, 8, taps, padding="causal", groups=8, dtype=dtype), x)
    assert len(names) == launched


def test_a_converted_layer_steps_aside_on_a_small_input_only():
    layer = convert(nn.Conv1d(2048, 2048, 4, padding=3, groups=2048))
    for images, steps, launched in ((1, 64, []), (8, 4096, ["sequence_kernel"])):
        with pretending() as names:
            layer(torch.empty(images, steps, 2048).mT)
        assert names == launched
