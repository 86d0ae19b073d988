import copy
import itertools
import pickle

import pytest
import torch
from support import DEVICE, pretending, rand, tensor
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from tilegrad import backend, convert, revert
from tilegrad.layers import ConvTranspose2d
from tilegrad.layers import functional as TF


def stock_layer(**options):
    torch.manual_seed(0)
    return nn.ConvTranspose2d(4, 4, **{"kernel_size": 3, "stride": 2, "groups": 4, "device": DEVICE} | options)


def step(layer, x, **options):
    out = layer(x, **options)
    return out, out.stride(), torch.autograd.grad(out.sin().sum(), (x, *layer.parameters()))


def test_output_padding_is_computed_and_not_filled_with_zeros(each_backend):
    def row(taps, padding):
        options = {"stride": (1, 2), "padding": (0, padding), "output_padding": (0, 1)}
        return TF.conv_transpose2d(tensor([[[1, 2]]]), tensor([[[taps]]]), tensor([0.5]), **options).flatten().tolist()

    assert row([1, 10, 100], 1) == [10.5, 102.5, 20.5, 200.5]
    assert row([1], 0) == [1.5, 0.5, 2.5, 0.5]


def test_a_grouped_filter_is_indexed_by_its_input_channels(each_backend):
    def pixel(values, shape):
        x, weight = tensor(values).view(1, -1, 1, 1), tensor([1, 2, 3, 4]).view(shape)
        return TF.conv_transpose2d(x, weight, groups=2).flatten().tolist()

    assert pixel([1, 10], (2, 2, 1, 1)) == [1, 2, 30, 40]
    assert pixel([1, 10, 100, 1000], (4, 1, 1, 1)) == [21, 4300]


def test_output_size_counts_the_dilation(kernels):
    stock, x = stock_layer(dilation=2), rand(1, 4, 2, 2, grad=True)
    ours = ConvTranspose2d(4, 4, 3, 2, groups=4, dilation=2, device=DEVICE)
    ours.load_state_dict(stock.state_dict())
    for layer in (ours, convert(copy.deepcopy(stock))):
        torch.testing.assert_close(step(layer, x, output_size=(8, 7)), step(stock, x, output_size=(8, 7)))
        with pytest.raises(ValueError, match="valid sizes range from"):
            layer(x, output_size=(6, 6))


@pytest.mark.either
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 4, "padding": 1, "bias": False},
        {"padding": (3, 0), "output_padding": 1},
        {"stride": 1, "dilation": 3, "padding": (0, 1), "output_padding": 2},
        {"groups": 2},
    ],
    ids=str,
)
def test_a_converted_layer_gives_the_untouched_ones_results_and_strides(options, kernels):
    stock = stock_layer(**options)
    ours = pickle.loads(pickle.dumps(convert(copy.deepcopy(stock))))
    for x in (rand(2, 4, 5, 4, grad=True), rand(2, 4, 5, 4, channels_last=True, grad=True), rand(4, 5, 4, grad=True)):
        torch.testing.assert_close(step(ours, x), step(stock, x), rtol=1e-4, atol=1e-4)
    assert type(ours).__name__ == "ConvTranspose2d" and type(revert(ours)) is nn.ConvTranspose2d


@pytest.mark.parametrize("is_converted_first", [False, True])
@pytest.mark.parametrize("wrap", [parametrizations.spectral_norm, parametrizations.weight_norm, nn.utils.spectral_norm])
def test_a_computed_weight_is_reached_in_either_order_and_read_once(wrap, is_converted_first, kernels):
    stock, x = wrap(stock_layer()), rand(2, 4, 3, 3)
    ours = wrap(convert(stock_layer())) if is_converted_first else convert(wrap(stock_layer()))
    for _ in range(2):
        torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(revert(ours)(x), stock(x))
    assert len(kernels) == 2
    if parametrize.is_parametrized(ours):
        assert type(parametrize.remove_parametrizations(ours, "weight")) is nn.ConvTranspose2d


def test_converting_a_copy_of_a_parametrized_layer_leaves_the_original_alone(kernels):
    original, x = parametrizations.weight_norm(stock_layer()), rand(2, 4, 3, 3)
    torch.testing.assert_close(convert(copy.deepcopy(original))(x), original(x))
    assert len(kernels) == 1 and not isinstance(original, ConvTranspose2d)


@pytest.mark.parametrize("make", [stock_layer, lambda: nn.Conv1d(4, 4, 4, padding="same", groups=4, device=DEVICE)])
def test_a_checkpoint_may_take_kernels_in_only_one_of_its_passes(make, kernels):
    stock = make()
    ours, x = convert(copy.deepcopy(stock)), rand(*(2, 4, 5, 5)[: stock.weight.dim()], grad=True)

    def switching(x):
        with backend(next(backends)), torch.autocast(DEVICE, torch.bfloat16):
            return ours(x)

    with torch.autocast(DEVICE, torch.bfloat16):
        want = torch.autograd.grad(stock(x).sum(), (x, stock.weight))
    for order in itertools.permutations(["triton", "torch"]):
        backends = iter(order)
        got = torch.autograd.grad(checkpoint(switching, x, use_reentrant=False).sum(), (x, ours.weight))
        torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"output_padding": 2}, "less than the stride"),
        ({"output_padding": -1}, "output_padding must be at least 0"),
        ({"padding": 4}, "leaves no output"),
        ({"padding": (1, 1, 1, 1)}, "an integer or .height, width."),
        ({"groups": 3}, "groups must divide"),
        ({"x": torch.ones(2, 2, 3, 3, device=DEVICE)}, "must have 4 channels"),
        ({"groups": 2, "bias": torch.ones(4, device=DEVICE)}, "bias must have shape .2,."),
    ],
)
def test_bad_arguments_are_named_before_any_launch(changes, words, launches):
    arguments = {"x": rand(2, 4, 3, 3), "weight": rand(4, 1, 3, 3), "stride": 2, "groups": 4} | changes
    with backend("triton"), pytest.raises(ValueError, match=words):
        TF.conv_transpose2d(**arguments)
    assert not launches


def test_a_converted_layer_steps_aside_on_a_small_input_only():
    layer = convert(nn.ConvTranspose2d(64, 64, 4, 2, 1, groups=64))
    for images, side, launched in ((1, 8, []), (128, 64, ["sliding_kernel"])):
        with pretending() as names:
            layer(torch.empty(images, 64, side, side))
        assert names == launched
