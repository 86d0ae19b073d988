"""A model whose norms are fused behaves as the untouched one: its buffers, modes, hooks and tools."""

import contextlib
import copy
import pickle
import weakref

import pytest
import torch
from support import CHANNELS_LAST, DEVICE, assert_equal, explained_rows, ones, pretending, rand, tensor
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tilegrad import backend, convert, explain, layers, revert
from tilegrad.layers.core.decision import observe

torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm")
F64 = torch.float64


def depthwise(size=3, channels=2, **options):
    return nn.Conv2d(channels, channels, size, **{"padding": size // 2, "groups": channels, "bias": False} | options)


def chain(**options):
    return nn.Sequential(nn.BatchNorm2d(2, **options), nn.ReLU6(), depthwise(), nn.BatchNorm2d(2, **options), nn.SiLU())


def twins(model):
    """Ours and the untouched one, with parameters that are not their defaults."""
    model = model.to(DEVICE, F64)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -2, 2)
    return convert(copy.deepcopy(model)), model


def step(model, x):
    x = x.detach().requires_grad_()
    out = model(x)
    wanted = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return out, out.stride(), torch.autograd.grad(out.sin().sum(), wanted), copy.deepcopy(model.state_dict())


def agree(pair, x=None, run=step):
    """Returns the runs that ours made, each as the names of its parts."""
    x, parts = rand(3, 2, 5, 4, dtype=F64) if x is None else x, []
    with observe(parts.append):
        got = run(pair[0], x)
    torch.testing.assert_close(got, run(pair[1], x))
    runs = [part.attrs for part in parts if part.plan and hasattr(part.needs, "middle")]
    return [" ".join(getattr(part, "activation", "conv") or "norm" for part in run if part) for run in runs]


def unit(kernel=3, groups=1, activation=nn.ReLU6):
    return torchvision.ops.Conv2dNormActivation(2, 2, kernel, groups=groups, activation_layer=activation)


class Doubling(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


class Special(nn.BatchNorm2d):
    def forward(self, x):
        return -super().forward(x)


def norm_act(**options):
    return timm.layers.BatchNormAct2d(2, **options)


def narrowed(activation):
    activation.max_val = 0.5
    return activation


BN, resnet = lambda: nn.BatchNorm2d(2), torchvision.models.resnet
MODELS = {
    "a whole run": (chain, ["relu6 conv silu"]),
    "no parameters or buffers": (lambda: chain(affine=False, track_running_stats=False), ["relu6 conv silu"]),
    "nested": (
        lambda: nn.Sequential(unit(1), unit(5, 2, nn.Hardswish), unit(1, 1, None)),
        ["relu6 conv hardswish", "norm"],
    ),
    "from a convolution": (lambda: nn.Sequential(depthwise(stride=2, bias=True), BN(), nn.GELU()), ["conv gelu"]),
    "to a convolution": (lambda: nn.Sequential(BN(), nn.Identity(), nn.ReLU(), depthwise(5, stride=2)), ["relu conv"]),
    "two convolutions": (
        lambda: nn.Sequential(BN(), depthwise(), BN(), depthwise(), BN()),
        ["norm conv", "norm conv norm"],
    ),
    "one norm twice": (lambda: nn.Sequential(norm := BN(), depthwise(), norm), ["norm conv norm"]),
    "7x7": (lambda: nn.Sequential(BN(), nn.ReLU(), depthwise(7), BN()), ["relu", "norm"]),
    "reflected padding": (lambda: nn.Sequential(BN(), depthwise(padding_mode="reflect")), ["norm"]),
    "other activations": (lambda: nn.Sequential(BN(), nn.GELU("tanh"), BN(), narrowed(nn.ReLU6())), ["norm", "norm"]),
    "subclasses": (lambda: nn.Sequential(BN(), Doubling(nn.ReLU()), Special(2), nn.ReLU()), ["norm"]),
    "one axis": (lambda: nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(2), nn.ReLU()), ["relu"]),
    "three axes": (lambda: nn.Sequential(nn.Unflatten(3, (2, 2)), nn.BatchNorm3d(2), nn.SiLU()), ["silu"]),
    "timm": (lambda: norm_act(act_layer="gelu"), ["gelu"]),
    "timm, in a run": (lambda: nn.Sequential(norm_act(), depthwise(), norm_act(apply_act=False)), ["relu conv norm"]),
    "timm, unknown": (lambda: nn.Sequential(norm_act(act_layer="tanh"), BN()), ["norm"]),
    "BasicBlock": (lambda: resnet.BasicBlock(2, 2), ["relu", "relu"]),
    "Bottleneck": (
        lambda: resnet.Bottleneck(2, 2, 2, nn.Sequential(nn.Conv2d(2, 8, 1, 2), nn.BatchNorm2d(8))),
        ["relu", "relu", "norm", "relu"],
    ),
    "ShuffleNetV2": (
        lambda: torchvision.models.shufflenetv2.InvertedResidual(2, 4, 2),
        ["conv norm", "relu", "relu conv norm", "relu"],
    ),
}


@pytest.mark.either
@pytest.mark.parametrize("name", MODELS)
def test_runs_are_found_and_give_the_untouched_models_results_in_training_and_eval_mode(name, kernels):
    make, runs = MODELS[name]
    pair = twins(make())
    for training, memory_format in ((True, CHANNELS_LAST), (False, torch.contiguous_format)):
        for model in pair:
            model.train(training).to(memory_format=torch.preserve_format if "axes" in name else memory_format)
        x = rand(3, 2, 5, 4, dtype=F64).to(memory_format=torch.contiguous_format if "axi" in name else memory_format)
        assert agree(pair, x) == runs
    with torch.inference_mode():
        assert agree(pair, x, lambda model, x: model(x)) == runs


@pytest.mark.parametrize("name", ["a whole run", "timm, in a run", "Bottleneck"])
def test_fused_models_keep_their_names_and_work_with_every_tool(name):
    ours, stock = (model.eval() for model in twins(MODELS[name][0]()))
    x = rand(3, 2, 5, 4, dtype=F64)
    assert repr(ours) == repr(stock) and type(ours) is not type(stock) and isinstance(ours, type(stock))
    with backend("triton"):
        for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
            assert agree((twin, stock)) == MODELS[name][1]
        traced, exported = torch.fx.symbolic_trace(ours), torch.export.export(ours, (x,))
        assert "tilegrad" not in traced.code + exported.graph_module.code
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        for tool in (traced, exported.module(), torch.jit.script(ours), torch.jit.trace(ours, x), compiled):
            torch.testing.assert_close(tool(x), stock(x))
    assert b"tilegrad" not in pickle.dumps(revert(ours))


def test_containers_are_left_alone_when_asked_and_for_gradient_penalties():
    assert type(convert(chain(), fuse=False)) is type(convert(convert(chain()), double_backward=True)) is nn.Sequential
    assert type(convert(chain())) is type(revert(layers.Sequential())) is layers.Sequential
    assert type(convert(nn.Sequential(unit()))[0]) is torchvision.ops.Conv2dNormActivation


def test_a_sequential_passes_on_what_is_no_tensor(kernels):
    class Split(nn.Module):
        def forward(self, x):
            return x if isinstance(x, tuple) else (x, x)

    model = layers.Sequential(BN(), Split(), Split()).to(DEVICE)
    assert len(model(input=rand(2, 2, 2, 2))) == 2 and model[1:]((1, 2)) == (1, 2)
    with pytest.raises(AttributeError):
        layers.Sequential(Split(), BN())(rand(2, 2, 2, 2))


def passing(bias=None, **options):
    """Two like channels through a filter that passes its centre on, and then a norm."""
    model = nn.Sequential(depthwise(bias=bias is not None), nn.BatchNorm2d(2, **options)).to(DEVICE)
    nn.init.dirac_(model[0].weight, groups=2)
    if bias is not None:
        nn.init.constant_(model[0].bias, bias)
    return convert(model)


def batch(*values):
    return tensor(values).view(-1, 1, 1, 1).repeat(1, 2, 1, 1)


def state(model):
    return pytest.approx([buffer.flatten()[0].item() for buffer in model[-1].buffers()], rel=1e-5)


def test_the_statistics_include_the_convolutions_bias_whose_gradient_is_zero(kernels):
    model = passing(bias=10)
    out = model(batch(1, 3))
    assert out[:, 0].flatten().tolist() == pytest.approx([-1, 1], rel=1e-4) and state(model) == [1.2, 1.1, 1]
    assert torch.autograd.grad(out.sum(), model[0].bias)[0].tolist() == [0, 0] and "moments_kernel" not in kernels


@pytest.mark.parametrize("bias", [0, 1000])
@pytest.mark.parametrize("channels_last", [False, True])
def test_lanes_past_the_edge_are_not_counted(bias, channels_last, kernels):
    model = passing(bias, momentum=1).to(memory_format=CHANNELS_LAST if channels_last else torch.contiguous_format)
    nn.init.ones_(model[0].weight)
    model(ones(3, 2, 5, 7))
    assert state(model) == [7.05714 + bias, 3.22747, 1]
    for width in (1, 2, 42, 43, 44):
        model(x := ones(3, 2, 2, width))
        assert state(model) == [
            model[0](x).mean().item(),
            model[0](x)[:, 0].var().item(),
            model[1].num_batches_tracked.item(),
        ]


def test_statistics_are_those_of_the_rounded_convolution(kernels):
    model = passing(bias=256)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert not model(batch(0, 1).bfloat16()).any()  # 257 is stored as 256.
    assert "moments_kernel" not in kernels


def test_momentum_is_read_on_each_call_and_none_is_a_cumulative_average(kernels):
    for first in (0, 1):  # The moments are the convolution's, or the norm's own.
        model = passing()[first:]
        model[-1].momentum = 0
        model(batch(1, 3))
        assert state(model) == [0, 1, 1]
        torch.optim.swa_utils.update_bn([batch(1, 3), batch(4, 8)], model)
        assert state(model) == [4, 5, 2]
    assert kernels.count("table_kernel") == 6


@pytest.mark.parametrize("frozen", [(0,), (3,), (0, 3)])
@pytest.mark.parametrize("how", ["eval", "untracked", "untracked in eval", "no gradient", "no counter"])
def test_a_norm_can_be_frozen_by_itself(frozen, how, kernels):
    pair = twins(chain(momentum=None))
    agree(pair)
    for norm in (model[index] for model in pair for index in frozen):
        norm.train("eval" not in how).requires_grad_(how != "no gradient")
        norm.track_running_stats = "untracked" not in how
        if how == "no counter":
            norm.num_batches_tracked = None
    assert agree(pair) == ["relu6 conv silu"]


@pytest.mark.parametrize("trained", ["0.bias", "2.weight", "2.bias", "3.weight"])
def test_one_parameter_may_train_alone(trained, each_backend):
    def run(model, x):
        parameter = model.requires_grad_(False).get_parameter(trained).requires_grad_()
        return torch.autograd.grad(model(x).sin().sum(), parameter)

    agree(twins(nn.Sequential(BN(), nn.ReLU6(), depthwise(bias=True), BN().eval())), run=run)


def test_one_value_raises_as_in_pytorch_and_an_empty_batch_is_counted(kernels):
    model = passing()
    model[0].padding = (0, 0)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(ones(1, 2, 3, 3))
    assert state(model) == [0, 1, 1] and model.eval()(ones(1, 2, 3, 3)).flatten().tolist() == pytest.approx(
        [1, 1], 1e-4
    )
    assert model.train()(ones(0, 2, 3, 3)).shape == (0, 2, 1, 1) and state(model) == [0, 1, 2]


@pytest.mark.parametrize("shape", [(2, 3, 4, 4), (2, 4, 4), (2, 2, 1, 1)])
def test_bad_input_raises_what_it_raised_and_leaves_the_same_buffers(shape):
    def outcome(model):
        with backend("triton"), pytest.raises((ValueError, RuntimeError)) as error:
            model(x)
        return error.type, [buffer.tolist() for buffer in model.buffers()]

    x, (ours, stock) = rand(*shape, dtype=F64), twins(nn.Sequential(BN(), nn.ReLU(), depthwise(padding=0), BN()))
    (our_type, our_buffers), (stock_type, stock_buffers) = outcome(ours), outcome(stock)
    assert our_type is stock_type
    torch.testing.assert_close(our_buffers, stock_buffers)


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_sync_batch_norm_is_called_as_usual_and_timm_keeps_its_activation(is_converted_first, launches):
    def synced(model, sync):
        return sync(convert(model)) if is_converted_first else convert(sync(model))

    with backend("triton"):
        for make, sync in (
            (lambda: nn.Sequential(BN(), nn.ReLU()), nn.SyncBatchNorm.convert_sync_batchnorm),
            (norm_act, timm.layers.convert_sync_batchnorm),
        ):
            model = synced(make(), sync).to(DEVICE).eval()
            assert any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
            assert model(batch(-1, 1))[:, 0].flatten().tolist() == pytest.approx([0, 1], 1e-4)
    assert not launches


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_moves_the_statistics_twice_as_in_pytorch(reentrant, kernels):
    model = passing()
    checkpoint(model, batch(1, 3).requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert state(model) == [0.38, 1.19, 2] and ("table_kernel" in kernels) == reentrant


@pytest.mark.parametrize("change", ["backend", "hook", "mode"])
def test_gradients_are_right_when_something_changes_between_a_checkpoints_passes(change, kernels):
    def run(model, x):
        x = x.detach().requires_grad_()
        out = checkpoint(model, x, use_reentrant=False)
        if change == "hook":
            model[0].register_forward_hook(lambda *_: None)
        context = {"backend": backend("torch"), "mode": FlopCounterMode(display=False)}.get(change)
        with context or contextlib.nullcontext():
            out.sin().sum().backward()
        return x.grad, [parameter.grad for parameter in model.parameters()], model.state_dict()

    assert agree(twins(chain()), run=run) == []


@pytest.mark.parametrize(
    ("index", "runs"),
    [
        (0, ["conv silu"]),
        (1, ["norm", "conv silu"]),
        (2, ["relu6", "silu"]),
        (3, ["relu6 conv"]),
        (4, ["relu6 conv norm"]),
    ],
)
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre", "replaced"])
def test_a_member_that_is_watched_is_called_once_with_its_own_values(index, runs, kind, kernels):
    def run(model, x):
        seen, layer = [], model[index]
        if kind == "replaced":
            layer.forward = lambda x: seen.append(x) or type(layer).forward(layer, x)
        else:
            getattr(layer, f"register_{kind}_hook")(lambda _, *values: seen.append(values))
        results = step(model, x)
        assert len(seen) == 1
        return results, seen

    assert agree(twins(chain()), run=run) == runs


def test_hooks_on_containers_on_blocks_and_on_all_modules_are_called(kernels):
    pair, seen = twins(nn.Sequential(unit(1), unit(3, 2), resnet.BasicBlock(2, 2))), []
    for model in pair:
        model[1].register_forward_hook(lambda _, inputs, out: out + 1)
        model[2].relu.register_forward_hook(lambda _, inputs, out: out * 2)
    assert agree(pair) == ["relu6", "norm", "norm"]
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(type(layer).__name__)):
        assert agree(pair) == []
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.parametrize(
    "wrap", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), parametrizations.weight_norm]
)
def test_pruning_or_a_parametrization_after_convert_takes_effect(wrap, kernels):
    pair = twins(chain())
    for model in pair:
        wrap(model[2])
    assert agree(pair) == ["relu6", "silu"]


def test_a_member_that_is_also_used_alone_is_unchanged(kernels):
    def run(model, x):
        return model(x), model[2](x), model[0](x), model.state_dict()

    assert agree(twins(chain()), run=run) == ["relu6 conv silu"]


def test_a_gradient_penalty_through_a_run_is_the_untouched_models(kernels):
    def run(model, x):
        x = x.detach().requires_grad_()
        [slope] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters())), model.state_dict()

    pair = twins(chain())
    assert agree(pair, run=run) == agree([model.eval() for model in pair], run=run) == ["relu6 conv silu"]


def test_a_runs_output_is_freed_as_soon_as_the_next_layer_is_done(kernels):
    class Watch(nn.Module):
        def forward(self, x):
            alive.append([earlier() is not None for earlier in inputs])
            inputs.append(weakref.ref(x))
            return x + 1

    inputs, alive = [], []
    with torch.no_grad():
        layers.Sequential(BN(), Watch(), Watch()).to(DEVICE)(rand(2, 2, 2, 2))
    assert alive == [[], [False]]


def test_a_small_input_is_left_to_pytorch_and_a_large_one_after_it_is_fused():
    model = convert(nn.Sequential(chain(), resnet.BasicBlock(2, 2)).to("meta"))

    def fused_norms(side):
        with pretending() as launches:
            model(torch.empty(2, 2, side, side, device="meta", requires_grad=True))
        return launches.count("table_kernel")

    assert [fused_norms(side) for side in (8, 8, 4096, 8, 4096)] == [0, 0, 4, 0, 4]
    with backend("triton"):
        assert fused_norms(8) == 4


def test_a_hook_that_is_removed_no_longer_keeps_a_run_apart():
    model, x = convert(nn.Sequential(unit(1)).to("meta")), torch.empty(2, 2, 4096, 4096, device="meta")
    with pretending() as launches:
        with model[0].register_forward_hook(lambda *_: None):
            model(x)
        assert not launches
        model(x)
    assert launches


def test_a_reentrant_checkpoint_is_rerun_under_the_backend_of_its_first_pass(any_size_gains, launches):
    model, x = twins(chain())[0].float(), rand(2, 2, 4, 4, grad=True)
    with backend("torch"):
        out = checkpoint(model, x, use_reentrant=True)
    out.sum().backward()
    assert not launches and model(x).requires_grad and launches


def test_explain_names_each_run_and_moves_no_statistics(capsys, kernels):
    model, _ = twins(nn.Sequential(chain(), Doubling(BN()), resnet.BasicBlock(2, 2)))
    before = copy.deepcopy(model.state_dict())
    explain(model, rand(2, 2, 4, 4, dtype=F64))
    rows = explained_rows(capsys)
    assert "2 BatchNorm2d 1 Conv2d | kernel: fused BatchNorm2d, ReLU6, Conv2d, BatchNorm2d, SiLU" in rows["0.0"]
    assert "not fused" in rows["1.0"] and "kernel: fused" in rows["2.bn2"] and "(model)" not in rows
    assert_equal(model.state_dict(), before)
