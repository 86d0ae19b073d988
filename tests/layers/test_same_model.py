"""A converted model is the untouched model to every tool: its classes, weights, strides and errors."""

import copy
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from support import CHANNELS_LAST, DEVICE, rand
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

from tilegrad import backend, convert, revert
from tilegrad.layers.conversion.converting import is_converted


def depthwise(**options):
    torch.manual_seed(0)
    return nn.Conv2d(4, 4, 3, **{"padding": 1, "groups": 4, "device": DEVICE} | options)


def unit(*arguments):
    torch.manual_seed(0)
    return pytest.importorskip("torchvision").models.shufflenetv2.InvertedResidual(*arguments).to(DEVICE).eval()


WRAPPERS = {
    "spectral norm": parametrizations.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "the older spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("is_converted_first", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_computed_weight_is_reached_in_either_order_and_read_once(name, is_converted_first, kernels):
    wrap, x = WRAPPERS[name], rand(2, 4, 5, 5)
    stock = wrap(depthwise())
    ours = wrap(convert(depthwise())) if is_converted_first else convert(wrap(depthwise()))
    for _ in range(2):  # Each reading of a spectral norm's weight moves its estimate.
        torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert len(kernels) == 2
    torch.testing.assert_close(revert(ours)(x), stock(x))
    assert len(kernels) == 2
    if parametrize.is_parametrized(ours):
        assert type(parametrize.remove_parametrizations(ours, "weight")) is nn.Conv2d


def test_a_subclass_is_reached_if_it_ends_in_pytorchs_method_and_left_alone_if_not(kernels):
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, 2 * self.weight, None)

    def circular(layer, x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="circular"), weight, bias, groups=4)

    subclassed, replaced, x = Doubled(4, 4, 3, groups=4, device=DEVICE), depthwise(), rand(1, 4, 5, 5)
    replaced._conv_forward = types.MethodType(circular, replaced)
    for layer in (subclassed, replaced):
        torch.testing.assert_close(layer(x), convert(layer, double_backward=True)(x))
    assert len(kernels) == 1 and revert(replaced)._conv_forward.__func__ is circular


def test_a_copy_computes_with_its_own_settings_and_settings_are_read_on_each_call(kernels):
    original, x = convert(depthwise()), rand(1, 4, 5, 5)
    twin = copy.copy(original)
    twin.stride, twin.padding_mode = (2, 2), "reflect"
    torch.testing.assert_close(twin(x), depthwise(stride=2, padding_mode="reflect")(x))
    torch.testing.assert_close(original(x), depthwise()(x))
    assert len(kernels) == 2


@pytest.mark.parametrize("make", [depthwise, lambda: nn.ChannelShuffle(2)])
@pytest.mark.parametrize("is_still_hooked", [False, True])
def test_layers_that_accelerate_has_hooked_are_converted_and_reverted(make, is_still_hooked, kernels):
    hooks, x = pytest.importorskip("accelerate.hooks"), rand(1, 4, 3, 3)
    layer = hooks.add_hook_to_module(make(), hooks.ModelHook())
    layer = layer if is_still_hooked else hooks.remove_hook_from_module(layer)
    torch.testing.assert_close([convert(layer)(x), revert(layer)(x)], [make()(x)] * 2)
    assert len(kernels) == 1


def test_placement_by_class_name_is_unchanged():
    accelerate, model = pytest.importorskip("accelerate"), nn.Sequential(*[unit(32, 32, 1) for _ in range(3)])

    def placed():
        return accelerate.infer_auto_device_map(model, {"cpu": 10_000}, no_split_module_classes=["InvertedResidual"])

    want = placed()
    assert is_converted(convert(model)[0]) and placed() == want


def test_quantisation_aware_training_takes_converted_layers():
    model = convert(nn.Sequential(depthwise(), nn.BatchNorm2d(4), depthwise()).cpu())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    prepared = quantization.prepare_qat(quantization.fuse_modules_qat(model, [["0", "1"]]))
    assert all(hasattr(prepared[index], "weight_fake_quant") for index in (0, 2))


def test_fx_traces_a_converted_model_to_pytorchs_own_operators():
    stock = nn.Sequential(unit(4, 8, 2), nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.PixelUnshuffle(2))
    with backend("triton"):
        traced, x = torch.fx.symbolic_trace(convert(copy.deepcopy(stock))), rand(2, 4, 6, 6)
    assert "tilegrad" not in traced.code
    torch.testing.assert_close(traced(x), stock(x))


def test_flop_counters_see_converted_layers():
    counts = []
    for model in (depthwise(), convert(depthwise()), convert(depthwise(), double_backward=True)):
        with backend("triton"), FlopCounterMode(display=False) as counter:
            model(rand(1, 4, 8, 8))
        counts.append((counter.get_total_flops(), type(model)))
    assert counts == [(2 * 4 * 8 * 8 * 9, nn.Conv2d)] * 3


def test_a_tensor_subclass_sees_pytorchs_functions(launches):
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *others):
            seen.append(function)
            return super().__torch_function__(function, *others)

    seen, model = [], convert(nn.Sequential(depthwise(), nn.ChannelShuffle(2)), double_backward=True)
    with backend("triton"):
        out = model(rand(1, 4, 3, 3).as_subclass(Watched))
    assert type(out) is Watched and F.conv2d in seen and torch.channel_shuffle in seen and not launches


LAYERS = {
    "depthwise": depthwise,
    "grouped": lambda: depthwise(groups=2, padding="same", padding_mode="reflect"),
    "channel shuffle": lambda: nn.ChannelShuffle(2),
    "pixel shuffle": lambda: nn.PixelShuffle(2),
    "pixel unshuffle": lambda: nn.PixelUnshuffle(2),
    "unit": lambda: unit(4, 4, 1),
    "strided unit": lambda: unit(4, 8, 2),
}
INPUTS = {
    "nchw": lambda: rand(2, 4, 4, 6),
    "channels_last": lambda: rand(2, 4, 4, 6, channels_last=True),
    "one image from a decoder": lambda: rand(1, 4, 6, 4).permute(0, 3, 1, 2),
    "cropped": lambda: rand(2, 4, 6, 8, channels_last=True)[:, :, 1:5, 1:7],
    "transposed": lambda: rand(2, 4, 6, 4).mT,
    "unbatched": lambda: rand(4, 4, 6),
    "empty": lambda: rand(0, 4, 4, 6),
    "float64": lambda: rand(2, 4, 4, 6, dtype=torch.float64),
    "integers": lambda: rand(2, 4, 4, 6).long(),
    "three channels": lambda: rand(2, 3, 5, 5),
    "two axes": lambda: rand(4, 4),
    "no tensor": lambda: None,
}


def outcome(layer, x):
    try:
        return layer(x)
    except Exception as error:
        return type(error)


@pytest.mark.either
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("route", ["triton", "auto", "torch"])
def test_strides_and_errors_are_the_untouched_layers(route, name, any_size_gains, launches):
    for (label, make), memory_format in itertools.product(INPUTS.items(), (torch.contiguous_format, CHANNELS_LAST)):
        stock, x = LAYERS[name]().to(memory_format=memory_format), make()
        with backend(route), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            want, got = outcome(stock, x), outcome(convert(stock, double_backward=route == "torch"), x)
        if isinstance(want, type):
            assert got is want, label
        else:
            torch.testing.assert_close(got, want, msg=label)
            axes = [axis for axis, size in enumerate(want.shape) if size > 1]
            assert [got.stride(axis) for axis in axes] == [want.stride(axis) for axis in axes], (label, memory_format)
    assert bool(launches) == (route != "torch" and name != "grouped")
