import copy
import pickle

import pytest
import torch
from support import DEVICE, python, rand
from torch import nn

from tilegrad import layers
from tilegrad.harness.offline import compiling_for
from tilegrad.layers import backend, convert, explain, revert
from tilegrad.layers.core import routing
from tilegrad.layers.core.compat import CallCounter

torchvision = pytest.importorskip("torchvision")
models = torchvision.models


def small_convnext():
    config = models.convnext.CNBlockConfig
    return models.ConvNeXt([config(4, 8, 1), config(8, None, 1)], layer_scale=1.0, num_classes=5)


# The real classes, narrow and shallow enough for the interpreter.
SMALL = {
    "ShuffleNetV2": lambda: models.ShuffleNetV2([2, 1, 1], [4, 8, 8, 8, 8], num_classes=5),
    "MobileNetV2": lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 16, 2, 2]], dropout=0),
    "ConvNeXt": small_convnext,
    "ResNeXt": lambda: models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], 5, groups=2, width_per_group=2),
    "timm": lambda: pytest.importorskip("timm").models.convmixer.ConvMixer(
        4, 2, kernel_size=9, patch_size=8, num_classes=5
    ),
}
FULL = ["shufflenet_v2_x0_5", "mobilenet_v2", "convnext_tiny", "resnext50_32x4d"]


def results(model, x):
    torch.manual_seed(0)
    out = model(x)
    return out, torch.autograd.grad(out.sin().sum(), list(model.parameters()))


@pytest.mark.parametrize("name", SMALL)
def test_a_converted_model_gives_the_same_outputs_and_gradients_through_kernels(name, kernels):
    stock = SMALL[name]().to(DEVICE, torch.float64, memory_format=torch.channels_last)
    x = rand(3, 3, 24, 24, dtype=torch.float64, channels_last=True)
    torch.testing.assert_close(results(convert(copy.deepcopy(stock)), x), results(stock, x))


@pytest.mark.parametrize("name", FULL)
def test_a_full_model_is_unchanged_by_default_and_on_the_pytorch_backend(name):
    stock, x = models.get_model(name).to(DEVICE, torch.float64), rand(3, 3, 33, 33, dtype=torch.float64)
    converted, want = convert(copy.deepcopy(stock)), results(stock, x)
    for route in ("auto", "torch"):
        with backend(route):
            torch.testing.assert_close(results(converted, x), want, rtol=1e-6, atol=1e-6)


def test_converting_keeps_state_hooks_the_optimiser_copies_and_pickles(kernels):
    model, x, seen = SMALL["ShuffleNetV2"]().to(DEVICE).eval(), rand(1, 3, 16, 16), []
    optimiser = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimiser.step()
    state, want, moments = copy.deepcopy(model.state_dict()), model(x), copy.deepcopy(optimiser.state_dict())
    hook = model.stage2[0].branch1[0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))

    assert convert(convert(model)) is model
    torch.testing.assert_close(model(x), want)
    assert seen == [layers.Conv2d]
    hook.remove()
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(parameter in optimiser.state for parameter in model.parameters())
    torch.testing.assert_close(optimiser.state_dict()["state"], moments["state"])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [type(layer) for layer in twin.modules()] == [type(layer) for layer in model.modules()]
        torch.testing.assert_close(twin(x), want)
    torch.testing.assert_close(torch.jit.script(model)(x), want)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), want)


def test_reverting_restores_the_exact_classes_for_fx_and_leaves_layers_that_the_user_built():
    model = nn.Sequential(SMALL["ShuffleNetV2"](), nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.PixelUnshuffle(2))
    before = [(type(layer), set(vars(layer))) for layer in model.modules()]
    convert(model, double_backward=True)
    assert not any(
        type(layer) in (nn.Conv2d, nn.ChannelShuffle, nn.PixelShuffle, nn.PixelUnshuffle) for layer in model.modules()
    )
    assert [(type(layer), set(vars(layer))) for layer in revert(model).modules()] == before
    torch.fx.symbolic_trace(model)
    assert type(revert(layers.Conv2d(1, 1, 1))) is layers.Conv2d


def test_only_double_backward_takes_dense_convolutions_and_it_never_steps_aside():
    model, x = convert(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1, groups=2))), torch.ones(1, 2, 2, 2)
    assert [type(layer) for layer in model] == [nn.Conv2d, layers.Conv2d]
    assert type(model(x).grad_fn).__name__ == "ConvolutionBackward0"
    convert(convert(model, double_backward=True))
    assert [type(layer(x).grad_fn).__name__ for layer in model] == ["ConvolutionBackward"] * 2


def test_a_converted_layer_steps_aside_on_small_inputs_except_during_capture(as_if_on_gpu, monkeypatch):
    monkeypatch.setattr(routing, "on_gpu", lambda tensor: True)
    convolution, shuffle = convert(nn.Sequential(nn.Conv2d(96, 96, 3, groups=96), nn.ChannelShuffle(2)))
    small, large = (torch.empty(batch, 96, 56, 56, device="meta") for batch in (1, 128))

    def verdicts(x):
        return convolution.steps_aside(x, convolution.weight), shuffle.steps_aside(x)

    assert (verdicts(small), verdicts(large)) == ((True, True), (False, False))
    with backend("triton"):
        assert verdicts(small) == (False, False)
    monkeypatch.setattr(routing, "is_capturing", lambda: True)
    assert verdicts(small) == (False, False)


def calls_in_a_step(name, batch, channels_last):
    """For the untouched and the converted model: launches and ATen calls, and Python calls."""
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    with torch.device("meta"):
        stock = models.get_model(name).to(torch.bfloat16, memory_format=memory_format)
        x = torch.empty(batch, 3, 224, 224, dtype=torch.bfloat16, memory_format=memory_format)
    counts = []
    for model in (stock, convert(copy.deepcopy(stock))):
        with compiling_for(90) as kernels, CallCounter() as aten:
            results(model, x)
        counts.append((len(kernels), len(aten.calls)))
    return counts


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.compiler
def test_small_batches_make_no_more_calls_than_the_untouched_model(channels_last):
    stock, converted = calls_in_a_step("mobilenet_v2", 1, channels_last)
    assert converted == stock
    (_, stock_calls), (launches, calls) = calls_in_a_step("shufflenet_v2_x1_0", 1, channels_last)
    assert launches == 32 and launches + calls < stock_calls


def test_explain_gives_each_layers_route_and_changes_nothing(capsys, kernels):
    class Special(nn.Conv2d):
        pass

    replaced = nn.Conv2d(4, 4, 1, groups=2)
    replaced.forward = lambda x: x
    stages = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.Dropout(), nn.ChannelShuffle(2)
    model = convert(nn.Sequential(*stages, Special(4, 4, 1, groups=2), replaced)).to(DEVICE)
    x = rand(2, 4, 4, 4)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    explain(model, x)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "left alone: a dense convolution" in lines["0"]
    assert "kernel: forward, input gradient, filter gradient" in lines["1"]
    assert 'the backend is "triton"' in lines["4"]
    assert "left alone: Special is a subclass" in lines["5"]
    assert "left alone: its forward has been replaced" in lines["6"]
    with backend("auto"):
        explain(model, x)
    assert capsys.readouterr().out.count("steps aside") == 2
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_converting_other_models_does_not_import_torchvision():
    code = "import sys, torch, tilegrad.layers as L; L.convert(torch.nn.Linear(1, 1)); print(*sys.modules)"
    modules = python("-c", code).stdout.split()
    assert "tilegrad.layers" in modules and "torchvision" not in modules
