"""Every layer with the rest of PyTorch. Kernels must run where they can, and stay away where they cannot."""

import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_cases import agree, loss_of, sample, step
from support import DEVICE, assert_equal, pretending, rand
from torch import func, nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tilegrad import layers
from tilegrad.layers import backend
from tilegrad.layers import functional as TF
from tilegrad.layers.core import routing
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels import tuning
from tilegrad.triton_kernels.launch import Planner, clear_caches


def test_eager_steps_run_kernels(pair, kernels):
    agree(pair, lambda model: step(model, sample()))


def test_inference_mode_and_a_default_device_keep_the_kernels(pair, launches):
    if getattr(pair[0], "groups", 4) == 2 and isinstance(pair[0], nn.Conv2d):
        pytest.skip("the forward pass of a grouped convolution is PyTorch's")
    for context in (torch.inference_mode(), torch.no_grad(), torch.device(DEVICE)):
        launches.clear()
        with context:
            agree(pair, lambda model: model(sample()))
        assert launches


def test_autocast_with_a_gradient_scaler(pair, kernels):
    def train(layer):
        model = nn.Sequential(nn.Conv2d(4, 4, 1, device=DEVICE), layer)
        scaler, optimiser = torch.amp.GradScaler(DEVICE, init_scale=64), torch.optim.SGD(model.parameters(), 0.01)
        with torch.autocast(DEVICE, torch.float16):
            outs = model(sample())
        scaler.scale(loss_of(outs)).backward()
        scaler.step(optimiser)
        assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())
        return outs, list(model.parameters())

    agree(pair, train, rtol=4e-3, atol=2e-3)


@pytest.mark.parametrize("route", ["triton", "auto"])
def test_compiling_takes_one_graph_for_dynamic_shapes(pair, route, launches, any_size_gains):
    compiled = torch.compile(pair[0], fullgraph=True, dynamic=True, backend="aot_eager")
    with backend(route):
        agree((compiled, pair[1]), lambda model: step(model, sample(3, 6, channels_last=True)))
        with torch.compiler.set_stance("fail_on_recompile"):
            agree((compiled, pair[1]), lambda model: step(model, sample(5, 8, channels_last=True)))
    kept = [
        layer for layer in pair[0].modules() if isinstance(layer, layers.CatShuffle) or hasattr(layer, "kernel_size")
    ]
    has_rule = [isinstance(it, layers.CatShuffle) or (it.groups, it.kernel_size) == (4, (3, 3)) for it in kept]
    assert bool(launches) == (bool(kept) and (route == "triton" or all(has_rule)))


def operators_in(function, *inputs):
    """The registered operators in a compiled function's forward graph."""
    found = []

    def record(graph, _):
        found.extend(str(node.target) for node in graph.graph.nodes if "tilegrad" in str(node.target))
        return graph

    torch.compiler.reset()
    torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=record))(*inputs)
    return found


def test_compiling_weighs_the_size_and_obeys_a_tuning_table(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGRAD_TUNING_DIR", str(tmp_path))
    layer, taken = layers.convert(nn.Conv2d(96, 96, 7, padding=3, groups=96)), []
    small, large = (torch.empty(batch, 96, side, side) for batch, side in ((1, 7), (32, 56)))
    with pretending(), torch.no_grad():
        assert operators_in(layer, small) == []
        with observe(taken.append):
            assert operators_in(layer, large) == ["tilegrad.conv2d.default"]
        [choice] = taken[0].plan.choices
        tuning.save(tuning.device_name(large.device), choice.key, tuning.Tuned(choice.config, 2.0, 1.0))
        clear_caches()
        assert operators_in(layer, large) == []


def test_a_filter_of_symbolic_size_compiles(any_size_gains, launches):
    def blur(x, weight):
        return TF.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=x.shape[1])

    compiled = torch.compile(blur, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (5, 7):
        x, weight = sample(), rand(4, 1, size, size)
        torch.testing.assert_close(compiled(x, weight), F.conv2d(x, weight, padding=size // 2, groups=4))
    assert len(launches) == 2


def test_numpys_way_to_write_indices_compiles():
    def halves(x):
        return TF.slices(x, [np.s_[..., ::2], np.s_[..., 1::2]], cat_dim=0)

    x = sample()
    assert_equal(torch.compile(halves, backend="eager", fullgraph=True)(x), torch.cat([x[..., ::2], x[..., 1::2]]))


def test_inductor_calls_the_registered_operators_and_fuses_the_rest(kernels):
    convolution = layers.Conv2d(4, 4, 3, padding=1, groups=4, device=DEVICE)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = convolution

        def forward(self, x):
            low, high = TF.cat_shuffle([x, self.convolution(x)], 2)
            return TF.slice(TF.divide(TF.channel_shuffle(low, 2), high.square() + 1), [3], [-1], [0], [-2])

    x = sample(channels_last=True)
    got = step(torch.compile(Model(), fullgraph=True), x)
    ours = sorted(name.removesuffix("_kernel") for name in kernels if not name.startswith("triton_"))
    assert ours == ["assemble", "assemble", "finish", "sliding", "sliding", "sliding_filter"]
    torch.testing.assert_close(got, step(Model(), x))


def test_functions_compile_with_numbers_axes_and_raw_gradients(kernels):
    def function(x, y):
        quotient = TF.divide(2.0, TF.divide(TF.divide(x, y, axis=1), 3))
        window = TF.slice_scatter(x, TF.slice_grad(quotient[:, :1], (2, 2, 4, 4), [1], [1], [2]), [1], [1], [3])
        dw = TF.conv2d_grad_filter(x, grad=quotient, filter_shape=(4, 1, 3, 3), padding="same", groups=4)
        return window, dw, *TF.divide_grad(x, y, quotient, axis=1), *TF.slices(x, [(..., slice(1, None))])

    x, y = sample(), rand(4)
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x, y), function(x, y))


def test_a_compiled_double_backward_is_refused_by_pytorchs_compiler_and_right_without_it(kernels):
    x, weight = sample(grad=True), rand(4, 1, 3, 3, grad=True)

    def penalty_gradient(convolve):
        [slope] = torch.autograd.grad(convolve(x, weight, groups=4).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        penalty_gradient(torch.compile(TF.conv2d, fullgraph=True, backend="aot_eager"))
    kernels.clear()
    got = penalty_gradient(torch.compile(TF.conv2d, fullgraph=True, backend="eager"))
    torch.testing.assert_close(got, penalty_gradient(F.conv2d), rtol=1e-5, atol=0)


def test_compiled_autograd_traces_the_backward_pass(pair, launches):
    def scenario(model):
        x = sample(grad=True)
        loss = loss_of(model(x))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        return x.grad

    agree(pair, scenario)
    assert launches or getattr(pair[0], "groups", 4) == 2


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_registered_operators_pass_opcheck(route, channels_last):
    x, grad = (rand(2, 2, 3, 4, dtype=torch.float64, grad=True, channels_last=channels_last) for _ in range(2))
    weight, geometry = rand(2, 1, 3, 3, dtype=torch.float64, grad=True), [1, 1, 1, 1, 1, 1, 2, 0, 2, 0]
    for op, operands, attrs, needs in (
        (torch.ops.tilegrad.conv2d, [x, weight, None], geometry, [True]),
        (torch.ops.tilegrad.conv2d_backward, [grad, x, weight], geometry, [True, True, True]),
        (torch.ops.tilegrad.cat_shuffle, [x, grad], [2, 0, 0, 2, 2], [True, True]),
    ):
        torch.library.opcheck(op.default, (operands, attrs, needs, route))


def dual_input(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss_of(model(forward_ad.make_dual(sample(), sample())))).tangent


def negated_view(model):
    return step(model, torch.complex(sample(), sample()).conj().imag)


TRANSFORMS = {
    "grad": lambda model: func.grad(lambda x: loss_of(model(x)))(sample()),
    "vmap": lambda model: func.vmap(model)(rand(3, 2, 4, 4, 4)),
    "jvp": lambda model: func.jvp(model, (sample(),), (sample(),)),
    "hessian": lambda model: func.hessian(lambda x: loss_of(model(x)))(sample(1)),
    "forward AD": dual_input,
    "negated view": negated_view,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_get_the_formula(pair, name, launches):
    agree(pair, TRANSFORMS[name])
    assert not launches or name == "negated view"


@pytest.mark.parametrize("name", ["grad", "vmap", "jvp"])
def test_transforms_compile(pair, name):
    x = sample()
    transform = {
        "grad": lambda model: func.grad(lambda x: loss_of(model(x))),
        "vmap": lambda model: lambda x: func.vmap(lambda one: model(one))(x[None]),
        "jvp": lambda model: lambda x: func.jvp(model, (x,), (x,)),
    }[name]
    torch.testing.assert_close(
        torch.compile(transform(pair[0]), fullgraph=True, backend="aot_eager")(x), transform(pair[1])(x)
    )


def test_a_plain_forward_pass_takes_batched_and_dual_cotangents(pair):
    def scenario(model):
        x = sample(1, grad=True)
        loss = loss_of(model(x))
        batched = torch.autograd.grad(loss, x, rand(3), is_grads_batched=True, retain_graph=True)
        mapped = func.vmap(lambda grad: torch.autograd.grad(loss, x, grad, retain_graph=True))(rand(3))
        with forward_ad.dual_level():
            [dual] = torch.autograd.grad(loss, x, forward_ad.make_dual(rand(), rand()))
            return batched, mapped, forward_ad.unpack_dual(dual).tangent

    agree(pair, scenario)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_kernels(pair, reentrant, kernels):
    def scenario(model):
        x = sample(grad=True)
        loss_of(checkpoint.checkpoint(model, x, use_reentrant=reentrant)).backward()
        return x.grad

    agree(pair, scenario)


@pytest.mark.parametrize("first", ["triton", "auto", "counting FLOPs"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_checkpoint_may_be_rerun_on_another_route(pair, first, autocast, as_if_on_gpu):
    ours = layers.convert(copy.deepcopy(pair[1])) if isinstance(pair[1], nn.Conv2d) else pair[0]

    def scenario(model):
        x = sample(grad=True)
        context = FlopCounterMode(display=False) if first == "counting FLOPs" else backend(first)
        with context, torch.autocast(DEVICE, torch.bfloat16, autocast):
            loss = loss_of(checkpoint.checkpoint(model, x, use_reentrant=False))
        with backend("triton" if first == "auto" else "auto"):
            return torch.autograd.grad(loss, [x, *model.parameters()])

    agree(
        (ours, pair[1]), scenario, **({"rtol": 2e-2, "atol": 5e-2} if autocast and isinstance(ours, nn.Conv2d) else {})
    )


def test_selective_checkpointing_sees_aten_and_can_keep_its_results(launches):
    x, weight, asked = sample(grad=True), rand(4, 1, 3, 3), []

    def policy(context, op, *_, **__):
        asked.append(op)
        is_kept = op is torch.ops.aten.convolution.default
        return checkpoint.CheckpointPolicy.MUST_SAVE if is_kept else checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    with backend("triton"):
        out = checkpoint.checkpoint(
            lambda x: TF.conv2d(x, weight, groups=4).sin(), x, use_reentrant=False, context_fn=contexts
        )
        assert torch.ops.aten.convolution.default in asked and not launches
        got = torch.autograd.grad(out.sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(F.conv2d(x, weight, groups=4).sin().sum(), x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_checkpoint_is_rerun_under_the_backend_that_it_ran_under(reentrant, depth, as_if_on_gpu, launches):
    def block(x, depth):
        if depth:
            return checkpoint.checkpoint(block, x, depth - 1, use_reentrant=reentrant).cos()
        return TF.channel_shuffle(x, 2).sin()

    for name in ("torch", "auto"):
        with backend(name):
            out = block(sample(grad=True), depth)
        launches.clear()
        with backend("auto" if name == "torch" else "torch"):
            out.sum().backward()
        assert len(launches) >= 2 if name == "auto" else not launches


def test_saved_tensors_are_unpacked_once_for_a_third_derivative_under_a_checkpoint(each_backend):
    def third_derivative(convolve, divide):
        torch.manual_seed(0)
        x, weight = (rand(*shape, dtype=torch.float64, grad=True) for shape in ((1, 2, 4, 4), (2, 1, 3, 3)))
        value = checkpoint.checkpoint(
            lambda x, weight: divide(convolve(x, weight, None, 1, 1, 1, 2), x + 1), x, weight, use_reentrant=False
        )
        for variable in (x, weight, x):
            [value] = torch.autograd.grad(value.square().sum(), variable, create_graph=True)
        return value

    torch.testing.assert_close(third_derivative(TF.conv2d, TF.divide), third_derivative(F.conv2d, torch.div))


def test_meta_tensors_give_shapes(pair, launches):
    def shapes(model):
        outs, grads = step(model.to("meta"), sample().to("meta"))
        return [list(value.shape) for value in (*(outs if isinstance(outs, tuple) else [outs]), *grads)]

    agree(pair, shapes)
    assert not launches


def test_fake_tensors_never_reach_a_kernel(launches):
    with backend("triton"), torch._subclasses.FakeTensorMode():
        assert TF.divide(torch.ones(2, 3), torch.ones(3)).shape == (2, 3)
    assert not launches


def test_layers_survive_pickling(pair, kernels):
    agree((pickle.loads(pickle.dumps(pair[0])), pair[1]), lambda model: step(model, sample()))


def test_four_threads_plan_a_new_shape_at_once(pair, kernels, monkeypatch):
    inputs, barrier, build, planned = [sample(3) for _ in range(4)], threading.Barrier(4), Planner.build, set()

    def build_together(*arguments):
        if threading.get_ident() not in planned and len(planned) < 4:
            planned.add(threading.get_ident())
            barrier.wait(60)
        return build(*arguments)

    def work(x):
        with backend("triton"):
            return step(pair[0], x)

    monkeypatch.setattr(Planner, "build", build_together)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs))
    assert len(planned) == 4
    torch.testing.assert_close(results, [step(pair[1], x) for x in inputs])


def test_the_backend_is_local_to_a_thread_and_follows_a_graph_into_backward(launches):
    x = rand(1, 4, 2, grad=True)
    with backend("triton"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: routing.state.route.backend).result() == "auto"
        out = TF.channel_shuffle(x, 2)
    with backend("torch"):
        out.sum().backward()
    assert launches == ["assemble_kernel"] * 2


def test_a_compiled_function_follows_the_backend_around_it_and_inside_it(launches):
    x, weight = sample(), rand(4, 1, 3, 3)

    def inside(x):
        with backend("triton"):
            return TF.conv2d(x, weight, groups=4)

    compiled = torch.compile(lambda x: TF.conv2d(x, weight, groups=4), fullgraph=True, backend="aot_eager")
    for name, count in (("torch", 0), ("triton", 1), ("torch", 1)):
        with backend(name):
            compiled(x)
        assert len(launches) == count
    torch.compile(inside, backend="aot_eager")(x)
    assert len(launches) == 2
