import copy
import pickle

import pytest
import torch
from support import DEVICE, ROOT, pretending, python, rand
from torch import nn

from tilegrad import layers
from tilegrad.harness.comparison import without_tf32
from tilegrad.layers import backend, convert, revert
from tilegrad.layers.conversion.converting import is_converted
from tilegrad.layers.core import routing
from tilegrad.layers.core.counting import CallCounter
from tilegrad.layers.core.decision import observe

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
def test_a_full_model_is_unchanged_on_pytorchs_operators(name):
    stock, x = models.get_model(name).to(DEVICE, torch.float64), rand(3, 3, 33, 33, dtype=torch.float64)
    converted, parts = convert(copy.deepcopy(stock), double_backward=True), []
    with backend("torch"), observe(parts.append):
        torch.testing.assert_close(results(converted, x), results(stock, x), rtol=1e-6, atol=1e-6)
    assert len(parts) >= sum(isinstance(layer, nn.Conv2d) for layer in stock.modules())


@pytest.mark.parametrize("name", ["ShuffleNetV2", "MobileNetV2", "ConvNeXt"])
def test_a_model_is_unchanged_by_what_auto_picks(name, any_size_gains, launches):
    stock, x = SMALL[name]().to(DEVICE).eval(), rand(2, 3, 16, 16)
    with without_tf32():
        torch.testing.assert_close(results(convert(copy.deepcopy(stock)), x), results(stock, x), rtol=1e-4, atol=1e-5)
    assert launches


def test_converting_keeps_state_hooks_the_optimiser_copies_and_pickles(kernels):
    model, x, seen = SMALL["ShuffleNetV2"]().to(DEVICE).eval(), rand(1, 3, 16, 16), []
    optimiser = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimiser.step()
    state, want, moments = copy.deepcopy(model.state_dict()), model(x), copy.deepcopy(optimiser.state_dict())
    hook = model.stage2[0].branch1[0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))

    assert convert(convert(model)) is model
    torch.testing.assert_close(model(x), want)
    assert seen == [nn.Conv2d]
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


def test_classes_keep_their_names_and_reverting_restores_them_but_leaves_layers_that_the_user_built():
    model = nn.Sequential(SMALL["ShuffleNetV2"](), nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.PixelUnshuffle(2))
    before, text = [(type(layer), set(vars(layer))) for layer in model.modules()], repr(model)
    convert(model, double_backward=True)
    assert repr(model) == text and all(map(is_converted, (model[0].conv1[0], model[0].stage2[0], *model[1:])))
    assert all(type(layer) is nn.Conv2d for layer in model.modules() if isinstance(layer, nn.Conv2d))
    assert [(type(layer), set(vars(layer))) for layer in revert(model).modules()] == before
    assert type(revert(layers.Conv2d(1, 1, 1))) is layers.Conv2d


def test_models_that_the_first_release_pickled_load_run_and_revert(kernels):
    stored = torch.load(ROOT / "tests/layers/stored/models_0.1.0.pt", DEVICE, weights_only=False)
    x = stored["x"]
    for name, model in stored["models"].items():
        kernels.clear()
        torch.testing.assert_close(model(x), stored["outputs"][name])
        assert kernels
        torch.testing.assert_close(revert(copy.deepcopy(model))(x), stored["outputs"][name])
        assert (b"tilegrad" in pickle.dumps(revert(model))) == (name == "built")
    torch.testing.assert_close(stored["divide"](x, x[0, :, 0, 0]), stored["quotient"])


def test_only_double_backward_takes_dense_convolutions_and_it_never_steps_aside():
    model, x = convert(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1, groups=2))), torch.ones(1, 2, 2, 2)
    assert [is_converted(layer) for layer in model] == [False, True]
    assert type(model(x).grad_fn).__name__ == "ConvolutionBackward0"
    convert(convert(model, double_backward=True))
    assert [type(layer(x).grad_fn).__name__ for layer in model] == ["ConvolutionBackward"] * 2


@pytest.mark.parametrize("make", [lambda: nn.Conv2d(96, 96, 3, groups=96), lambda: nn.ChannelShuffle(2)])
def test_a_converted_layer_steps_aside_on_small_inputs_except_during_capture(make, monkeypatch):
    layer = convert(make())

    def runs_kernels(batch):
        with pretending() as launches:
            layer(torch.empty(batch, 96, 56, 56, requires_grad=True))
        return bool(launches)

    assert (runs_kernels(1), runs_kernels(256)) == (False, True)
    with backend("triton"):
        assert runs_kernels(1)
    monkeypatch.setattr(routing, "is_capturing", lambda: True)
    assert runs_kernels(1)


def calls_in_a_step(name, batch, channels_last):
    """For the untouched and the converted model: launches and ATen calls."""
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    with torch.device("meta"):
        stock = models.get_model(name).to(torch.bfloat16, memory_format=memory_format)
        x = torch.empty(batch, 3, 224, 224, dtype=torch.bfloat16, memory_format=memory_format)
    counts = []
    for model in (stock, convert(copy.deepcopy(stock))):
        with pretending() as kernels, CallCounter() as aten:
            results(model, x)
        counts.append((len(kernels), len(aten.calls)))
    return counts


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["mobilenet_v2", "shufflenet_v2_x1_0"])
def test_a_small_batch_makes_the_calls_of_the_untouched_model_and_a_large_one_runs_kernels(name, channels_last):
    stock, converted = calls_in_a_step(name, 1, channels_last)
    assert converted == stock
    assert calls_in_a_step(name, 256, channels_last)[1][0] > 0


def test_converting_other_models_does_not_import_torchvision():
    code = "import sys, torch, tilegrad; tilegrad.convert(torch.nn.Linear(1, 1)); print(*sys.modules)"
    modules = python("-c", code).stdout.split()
    assert "tilegrad.layers" in modules and "torchvision" not in modules
