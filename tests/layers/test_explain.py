import copy
import random
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_cases import Plain
from support import DEVICE, explained_rows, python, rand
from torch import nn
from torch.utils.checkpoint import checkpoint

from tilegrad import backend, convert, explain
from tilegrad.layers.conversion.converting import is_converted
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels import tuning


def words_of(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_explain_gives_each_layers_route_and_changes_nothing(capsys, kernels):
    class Special(nn.ChannelShuffle):
        pass

    replaced = nn.Conv2d(4, 4, 1, groups=2)
    replaced._conv_forward = lambda x, *_: x
    stages = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, groups=4), nn.Dropout(), nn.BatchNorm2d(4), nn.ChannelShuffle(2)
    model, x = convert(nn.Sequential(*stages, Special(2), replaced)).to(DEVICE), rand(2, 4, 4, 4)
    state = copy.deepcopy(model.state_dict())
    explain(model, x)
    lines = explained_rows(capsys)
    assert "left alone: a dense convolution" in lines["0"]
    assert "kernel: forward, input gradient, filter gradient" in lines["1"]
    assert 'the backend is "triton"' in lines["4"]
    assert "left alone: Special is a subclass" in lines["5"]
    assert "left alone: its _conv_forward is not PyTorch's own" in lines["6"]
    with backend("auto"):
        explain(model, x)
    assert "1 Conv2d 1 ChannelShuffle | PyTorch | steps aside" in explained_rows(capsys)["1"]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


@pytest.mark.parametrize("gpu", [None, "H100"])
def test_explain_leaves_all_random_state_alone(gpu):
    def state():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    x, before = rand(1), state()
    explain(Plain(lambda x: x * random.random() * np.random.rand() * torch.rand(())), x, gpu=gpu)
    assert state() == before


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda model: torch.compile(model, backend="eager"), "kernel: fused"),
        (nn.DataParallel, "kernel: fused"),
        (torch.jit.script, "TorchScript runs no kernels"),
    ],
)
@pytest.mark.parametrize("gpu", [None, "H100"])
def test_explain_takes_wrapped_models(wrap, words, gpu, capsys):
    with backend("triton"):
        model = convert(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4))).to(DEVICE)
        explain(wrap(model), rand(2, 4, 5, 5), gpu=gpu)
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("gpu", [None, "H100"])
def test_explain_leaves_a_lazy_model_lazy(gpu, capsys):
    model = convert(nn.Sequential(nn.LazyConv2d(4, 3, groups=4), nn.LazyBatchNorm2d())).to(DEVICE)
    with backend("triton"):
        explain(model, rand(2, 4, 5, 5), gpu=gpu)
    assert "kernel: f" in capsys.readouterr().out and all(layer.has_uninitialized_params() for layer in model)


def block(channels=64):
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, channels, 3, 1, 1, groups=channels))


def maps(batch, **options):
    return torch.empty(batch, 64, 56, 56, device="meta", requires_grad=True, **options)


def figures(words, label):
    return re.search(label + r" ([\d.]+) (?:\wB )?([\d.]+) (?:\wB )?([\d.]+)", words).groups()


def test_a_forecast_counts_the_passes_of_both_sides_and_groups_like_layers(capsys):
    """A map is 822 MB. PyTorch makes 8 passes for the norm, 5 for the ReLU, and 7 for the convolution and its bias."""
    explain(convert(nn.Sequential(block(), nn.Dropout(0), block())).to(DEVICE), maps(1024), gpu="H100")
    words = words_of(capsys)
    assert "Kernels would run 4 of 4 layers" in words and "with 2 fused runs" in words and "estimate" in words
    assert figures(words, "bytes moved") == (f"{40 * 0.822:.1f}", f"{18 * 0.822:.1f}", "0.45")
    assert figures(words, "saved for backward") == (f"{4 * 0.822:.1f}", f"{2 * 0.822:.1f}", "0.50")
    assert "2 BatchNorm2d 0.0 kernel: fused" in words and "To gain more" not in words


@pytest.mark.either
@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_forecast_follows_the_autocast_and_the_layout_round_it(device, capsys):
    model = convert(nn.Conv2d(64, 64, 3, 1, 1, groups=64)).to(DEVICE)
    with torch.autocast(device, torch.bfloat16):
        explain(model, maps(1024, memory_format=torch.channels_last), gpu="h100")
    assert explained_rows(capsys)["(model)"].startswith("1 Conv2d | kernel: input gradient, filter gradient")
    explain(model, maps(1024, memory_format=torch.channels_last), gpu="NVIDIA GeForce RTX 4090")
    assert "kernel" not in explained_rows(capsys)["(model)"].split("|")[1]
    with torch.no_grad():
        explain(model, maps(1024), gpu="A100")
    assert "A100-SXM4-80GB: a forward pass on 1024x64x56x56 float32, with no autocast" in words_of(capsys)


def test_a_forecast_says_what_would_gain_more(capsys):
    class ByHand(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.norm = block(), nn.BatchNorm2d(64)

        def forward(self, x):
            return F.conv2d(self.norm(self.block(x)), self.block[2].weight, groups=64)

    model = ByHand()
    explain(model, maps(128), gpu="H100")
    assert "After tilegrad.convert(model), kernels would run 2 layers" in words_of(capsys)
    assert not any(map(is_converted, model.modules()))
    explain(convert(model), maps(16), gpu="H100")
    words = words_of(capsys)
    assert "In a CUDA graph, kernels would run 2 layers" in words and "At batch 64, kernels would run 2 layers" in words
    assert 'backend="tilegrad") sees 2 layers' in words
    explain(model, maps(16), gpu="H100")
    rows = explained_rows(capsys)
    assert "steps aside" in rows["block.0"] and "hand-written" in rows["norm"] and "as a function" in rows["(model)"]
    explain(convert(model, double_backward=True), maps(16), gpu="H100")
    assert "To gain more" not in words_of(capsys)


@pytest.mark.parametrize("order", [(0, 2, 1), (0, 3, 1, 2), (0, 1, 2, 3)])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_forecasts_larger_batch_lies_like_the_users(order, batch, capsys):
    class Watched(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(64, 64, 4, groups=64)

        def forward(self, x):
            strides[len(x)] = x.stride()[1:]
            return self.conv(x.flatten(2))

    strides, x = {}, torch.empty(batch, *[64] * (len(order) - 1), device="meta").permute(order)
    explain(convert(Watched()), x, gpu="H100")
    assert strides == dict.fromkeys([batch, 4 * batch], x.stride()[1:])


def test_a_forecast_obeys_that_cards_tuning_table(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGRAD_TUNING_DIR", str(tmp_path))
    model, parts = convert(nn.Conv2d(64, 64, 3, groups=64)), []
    with torch.no_grad():
        with observe(parts.append):
            explain(model, maps(256), gpu="H100")
        [choice] = next(part for part in parts if part.plan).plan.choices
        tuning.save("NVIDIA H100 80GB HBM3", choice.key, tuning.Tuned(choice.config, 2.0, 1.0))
        for gpu, route in (("H100", "PyTorch"), ("A100", "kernel")):
            explain(model, maps(256), gpu=gpu)
            assert explained_rows(capsys)["(model)"].split(" | ")[1] == route


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_forecast_takes_keywords_and_leaves_no_gradient_or_cache_behind(use_reentrant, capsys):
    outside = torch.ones((), requires_grad=True)

    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.mixer, self.cache = nn.utils.weight_norm(nn.Conv1d(2048, 2048, 4, groups=2048)), {}

        def forward(self, *, model, lengths):
            self.cache["x"] = x = model[:, : int(lengths.max())].mT * outside
            assert not x.isnan().any()
            return {"out": checkpoint(self.mixer, x, use_reentrant=use_reentrant), "lengths": lengths}

    model, x = convert(Caching()), torch.empty(8, 8192, 2048, device="meta")
    weight = model.mixer.weight
    explain(model, model=x, lengths=torch.tensor([4096] * 8), gpu="H100")
    words = words_of(capsys)
    assert "Kernels would run 1 of 1 layer" in words and "taken as zeros" in words
    assert not model.cache and model.mixer.weight is weight and outside.grad is model.mixer.bias.grad is None


def test_a_forecast_needs_neither_triton_nor_the_memory_of_the_activations():
    code = """
import resource, sys
sys.modules["triton"] = None
import torch, tilegrad
from torch import nn
from layer_cases import PAIRS, sample
layers = nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=64), tilegrad.layers.ChannelShuffle(2)
torch.use_deterministic_algorithms(True)
for batch in (1, 2048):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tilegrad.explain(tilegrad.layers.Sequential(*layers), torch.empty(batch, 64, 56, 56, device="meta"), gpu="H100")
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # kB, where one map has 1,600,000
for make in PAIRS.values():
    tilegrad.explain(make()[0], sample().requires_grad_(), gpu="H100")
"""
    assert "Kernels would run 3 of 3 layers" in python("-c", code).stdout


def test_a_forecast_names_what_it_cannot_take():
    model = block()
    with pytest.raises(ValueError, match="one of A100, RTX 3090"):
        explain(model, maps(2), gpu="H1000")
    with pytest.raises(ValueError, match="no such GPU"):
        explain(model, maps(2), gpu="cuda:99")
    with pytest.raises(TypeError, match="must be a name"):
        explain(model, maps(2), gpu=90)
    with pytest.raises(RuntimeError, match="64"):
        explain(model, maps(2)[:, :3], gpu="H100")
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"could not make one: .*lock"):
        explain(model, maps(2), gpu="H100")
