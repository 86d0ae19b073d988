"""Every layer with the rest of PyTorch. Kernels must run where they can, and stay away where they cannot."""

import copy
import functools
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_cases import PAIRS, loss_of, sample, step
from support import DEVICE, rand
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tilegrad import layers
from tilegrad.layers import backend
from tilegrad.layers import functional as TF
from tilegrad.layers.core import routing


@pytest.fixture(params=PAIRS)
def pair(request):
    torch.compiler.reset()
    # Export reads the old switch for TF32, and refuses a mix of old and new.
    with backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield PAIRS[request.param]()


def agree(pair, scenario, **tolerance):
    """Runs a scenario on our layer and on PyTorch's, from one seed."""
    results = []
    for model in pair:
        torch.manual_seed(0)
        results.append(scenario(model))
    torch.testing.assert_close(*results, **tolerance)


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
def test_compiling_takes_one_graph_for_dynamic_shapes(pair, route, launches):
    compiled = torch.compile(pair[0], fullgraph=True, dynamic=True, backend="aot_eager")
    with backend(route):
        agree((compiled, pair[1]), lambda model: step(model, sample(3, 6)))
        with torch.compiler.set_stance("fail_on_recompile"):
            agree((compiled, pair[1]), lambda model: step(model, sample(5, 8)))
    is_kept = any(isinstance(layer, (nn.Conv2d, layers.CatShuffle)) for layer in pair[0].modules())
    if route == "triton":
        assert bool(launches) == is_kept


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


def test_functions_compile_with_numbers_axes_and_raw_gradients():
    def function(x, y):
        quotient = TF.divide(2.0, TF.divide(TF.divide(x, y, axis=1), 3))
        window = TF.slice_scatter(x, TF.slice_grad(quotient[:, :1], (2, 2, 4, 4), [1], [1], [2]), [1], [1], [3])
        dw = TF.conv2d_grad_filter(x, grad=quotient, filter_shape=(4, 1, 3, 3), padding="same", groups=4)
        return window, dw, *TF.divide_grad(x, y, quotient, axis=1), *TF.slices(x, [(..., slice(1, None))])

    x, y = sample(), rand(4)
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x, y), function(x, y))


def test_a_compiled_double_backward_is_right_or_refused():
    x, y = rand(1, grad=True), rand(1, grad=True)
    out = torch.compile(TF.divide, fullgraph=True, backend="aot_eager")(x, y)
    try:
        [first] = torch.autograd.grad(out, y, create_graph=True)
        [second] = torch.autograd.grad(first, y)
    except RuntimeError as error:
        assert "double backward" in str(error) or "create_graph" in str(error)
    else:
        torch.testing.assert_close(second, 2 * x / y**3)


def test_compiled_autograd_traces_the_backward_pass(pair):
    def scenario(model):
        x = sample(grad=True)
        loss = loss_of(model(x))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        return x.grad

    agree(pair, scenario)


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_registered_operators_pass_opcheck(route, channels_last):
    x, grad = (rand(2, 2, 3, 4, dtype=torch.float64, grad=True, channels_last=channels_last) for _ in range(2))
    weight, geometry = rand(2, 1, 3, 3, dtype=torch.float64, grad=True), [1, 1, 1, 1, 1, 1, 2, 0, 2]
    for op, operands, attrs, needs in (
        (torch.ops.tilegrad.conv2d, [x, weight, None], geometry, [True]),
        (torch.ops.tilegrad.conv2d_backward, [grad, x, weight], geometry, [True, True, True]),
        (torch.ops.tilegrad.cat_shuffle, [x, grad], [2, 0, 0, 2, 2], [True, True]),
    ):
        torch.library.opcheck(op.default, (operands, attrs, needs, route))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_programs_hold_only_aten(pair, strict, launches):
    program = torch.export.export(
        pair[0], (sample(3),), dynamic_shapes=({0: torch.export.Dim("batch", min=2)},), strict=strict
    )
    assert "tilegrad" not in str(program.graph)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    agree((torch.export.load(io.BytesIO(buffer.getvalue())).module(), pair[1]), lambda model: model(sample(5)))
    assert not launches


def test_onnx_models_run_in_onnxruntime(pair):
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    ours, stock = (model.cpu().eval() for model in pair)
    exported = torch.onnx.export(ours, (sample().cpu(),), dynamo=True, verbose=False).model_proto.SerializeToString()
    session, x = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"]), sample().cpu()
    got, want = session.run(None, {session.get_inputs()[0].name: x.numpy()}), stock(x)
    torch.testing.assert_close(
        [torch.from_numpy(out) for out in got], list(want) if isinstance(want, tuple) else [want]
    )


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

    with torch.autograd.set_multithreading_enabled(False):  # A reentrant rerun takes the backend of its thread.
        agree(pair, scenario)


@pytest.mark.parametrize("first", ["triton", "auto", "counting FLOPs"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_checkpoint_may_be_rerun_on_another_route(pair, first, autocast):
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


def test_selective_checkpointing_sees_aten(pair):
    policy = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.div.Tensor])
    agree(
        pair,
        lambda model: torch.autograd.grad(
            loss_of(checkpoint.checkpoint(model, x := sample(grad=True), use_reentrant=False, context_fn=policy)), x
        ),
    )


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


@pytest.mark.parametrize("compile_with", ["script", "trace"])
def test_torchscript_saves_and_loads(pair, compile_with):
    module = (
        torch.jit.script(pair[0]) if compile_with == "script" else torch.jit.trace(pair[0], sample(), check_trace=False)
    )
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    agree((torch.jit.load(io.BytesIO(buffer.getvalue())), pair[1]), lambda model: step(model, sample(3, 8)))


def test_a_traced_slice_scatter_follows_a_new_shape():
    def function(x):
        window = [2, -1], [1, -2], [100, 0], [1, -1]
        return TF.slice_scatter(x, 2 * TF.slice(x, *window), *window)

    x = sample(3, 8)
    torch.testing.assert_close(torch.jit.trace(function, sample(), check_trace=False)(x), function(x))


def test_layers_survive_pickling(pair, kernels):
    agree((pickle.loads(pickle.dumps(pair[0])), pair[1]), lambda model: step(model, sample()))


def test_four_threads_meet_a_new_shape_at_once(pair, kernels):
    x, barrier = sample(3), threading.Barrier(4)

    def work(_):
        barrier.wait()
        with backend("triton"):
            return step(pair[0], x)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    torch.testing.assert_close(results, [step(pair[1], x)] * 4)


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
