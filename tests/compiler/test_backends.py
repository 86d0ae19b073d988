"""Both backends with what users combine them with."""

import copy
import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from compiling import Block, findings_of, replaced, sample, step
from support import DEVICE, python
from torch import nn
from torch.utils.checkpoint import checkpoint

from tilegrad import backend, convert
from tilegrad.layers import functional as TF
from tilegrad.layers.compiler import rewriting
from tilegrad.layers.compiler.search import Target
from tilegrad.layers.core import compiler_compat
from tilegrad.layers.core.counting import CallCounter

RUN = ["norm, relu6, convolution, norm, silu"]


def chain(m, x):
    return m.pw(F.silu(m.bn2(m.dw(m.act(m.bn(m.pw(x))))))) + x


def test_both_are_found_by_name_with_no_import_and_run_with_no_gpu():
    code = """if True:
        import torch
        model = torch.nn.Sequential(torch.nn.BatchNorm2d(2), torch.nn.ReLU(), torch.nn.Conv2d(2, 2, 3, groups=2)).eval()
        x = torch.rand(1, 2, 4, 4)
        torch.compile(model, backend="tilegrad"), torch.compiler.reset()  # before Inductor has been imported
        for name in ("tilegrad", "tilegrad_eager"):
            torch.testing.assert_close(torch.compile(model, backend=name, options={"explain": True})(x), model(x))
    """
    out = python("-c", code).stdout
    assert out.count("norm, relu, convolution  kernels need Triton and a CUDA tensor") == 2


@pytest.mark.either
@pytest.mark.parametrize("settings", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_inductor_runs_the_kernels_in_training_and_in_eval_mode(settings, kernels):
    def train_then_test(model, call, x):
        trained = [copy.deepcopy(step(model.train(), call, x)) for _ in range(3)]
        with torch.no_grad():
            model.eval()
            return trained, call(x).clone()

    findings = findings_of(Block(chain), "tilegrad", [sample(3, 6)], run=train_then_test, **settings)
    assert replaced(findings) == [*RUN, "norm, relu6, convolution"] and "sliding_backward_kernel" in kernels


def test_one_graph_serves_all_sizes(name, kernels):
    def run(model, call, x):
        with torch.compiler.set_stance("default" if len(x) == 3 else "fail_on_recompile"):
            return step(model, call, x)

    assert replaced(findings_of(Block(chain), name, [sample(3, 6), sample(5, 7)], run=run, dynamic=True))[-1:] == RUN


def test_bounds_that_are_inputs_are_checked_on_each_call(name, kernels):
    def run(model, call, x):
        first = step(model, call, x)
        model.act.max_val = 0.5
        return first, step(model, call, x)

    findings_of(Block(chain), name, run=run, dynamic=True)


@pytest.mark.parametrize("change", ["eval", "frozen", "momentum", "cumulative", "activation", "weight norm"])
def test_a_model_may_change_after_it_is_compiled(change, name, kernels):
    changes = {
        "eval": lambda m: m.eval(),
        "frozen": lambda m: m.bn.eval().requires_grad_(False),
        "momentum": lambda m: setattr(m.bn, "momentum", 0.5),
        "cumulative": lambda m: setattr(m.bn, "momentum", None),
        "activation": lambda m: setattr(m, "act", nn.Tanh()),
        "weight norm": lambda m: nn.utils.parametrizations.weight_norm(m.dw),
    }

    def run(model, call, x):
        first = step(model, call, x)
        changes[change](model)
        return first, step(model, call, x)

    findings_of(Block(chain), name, run=run, fullgraph=change != "cumulative")


def test_each_side_of_a_graph_break_is_rewritten(name, kernels):
    def body(m, x):
        x = m.dw(m.act(m.bn(x)))
        torch._dynamo.graph_break()
        return m.dw(m.bn2(x))

    assert replaced(findings_of(Block(body), name, fullgraph=False)) == [
        "norm, relu6, convolution",
        "norm, convolution",
    ]


def test_autocast_keeps_its_dtypes(name, kernels):
    def run(model, call, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            out = call(x)
        return (
            out.dtype == torch.bfloat16,
            out,
            [grad.dtype.itemsize for grad in torch.autograd.grad(out.sum(), model.dw.weight)],
            list(model.buffers()),
        )

    block = Block(lambda m, x: m.dw(F.silu(m.bn(m.pw(x))))).float()
    findings = findings_of(block, name, [sample().float()], run=run, tolerance={"rtol": 0.03, "atol": 0.05})
    assert replaced(findings) == ["norm, silu, convolution"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_part_works_and_keeps_its_random_state(reentrant, name, kernels):
    def body(m, x):
        inner = checkpoint(lambda y: F.dropout(m.dw(F.relu(m.bn(y))), 0.5), x, use_reentrant=reentrant)
        return m.dw(m.bn2(inner))

    def run(model, call, x):
        """AOTAutograd moves the running statistics once, and eager PyTorch twice."""
        torch.manual_seed(1)
        call(x := x.detach().requires_grad_()).sin().sum().backward()
        return (
            x.grad,
            model.dw.weight.grad,
            model.bn.weight.grad,
            list((model.bn2 if name == "tilegrad" else model).buffers()),
        )

    assert "norm, convolution" in replaced(findings_of(Block(body), name, run=run))


def test_converted_layers_and_tilegrads_functions_join_runs(name, kernels):
    def by_function(m, x):
        statistics = m.bn.running_mean, m.bn.running_var
        return TF.batch_norm_act_conv2d(
            x, *statistics, training=True, activation="relu", conv_weight=m.dw.weight, groups=4
        )

    assert replaced(findings_of(Block(chain), name, prepare=convert)) == RUN
    assert replaced(findings_of(Block(by_function), name)) == ["norm, relu, convolution"]


def test_the_model_itself_is_not_changed(name, kernels):
    models = {"eager": Block(chain), name: Block(chain)}
    for backend_name, model in models.items():
        torch.compile(model, backend=backend_name)(sample())
    stock, ours = ([(type(layer), set(vars(layer))) for layer in model.modules()] for model in models.values())
    assert ours == stock


def test_each_call_follows_the_backend_round_it(name, launches):
    compiled, ran = torch.compile(Block(chain), backend=name), []
    for route in ("triton", "torch", "auto", "triton"):
        launches.clear()
        with backend(route):
            compiled(sample()).sum().backward()
        ran.append(bool(launches))
    assert ran == [True, False, False, True]


def test_auto_takes_a_run_that_is_large_enough_and_any_under_cuda_graphs(name, as_if_on_gpu, monkeypatch):
    block, x, options = Block(chain).float(), sample().float(), {"tolerance": {"rtol": 1e-3, "atol": 1e-3}}
    assert replaced(findings_of(block, name, [x], **options)) == []
    if name == "tilegrad":
        assert replaced(findings_of(block, name, [x], mode="reduce-overhead", **options)) == RUN
    monkeypatch.setattr("tilegrad.layers.conversion.run_offer.MIN_ELEMENTS", 1)
    monkeypatch.setattr("tilegrad.layers.core.savings.MARGIN", 0)
    assert replaced(findings_of(block, name, [x], **options)) == RUN


def penalty(model, call, x):
    x = x.detach().requires_grad_()
    [slope] = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(model.parameters()), materialize_grads=True)


def test_a_gradient_penalty_can_be_compiled(kernels):
    assert replaced(findings_of(Block(chain), "tilegrad_eager", run=penalty)) == RUN


def test_the_option_for_penalties_takes_dense_convolutions_and_has_no_loop_over_groups():
    def calls(channels, **options):
        torch.compiler.reset()
        block = Block(chain, channels)
        x = sample(channels=channels).requires_grad_()
        out = torch.compile(block, backend="tilegrad_eager", options=options)(x)
        with CallCounter() as counter:
            torch.autograd.grad(out.square().sum(), x, create_graph=True)[0].square().sum().backward()
        return len(counter.calls)

    options = {"double_backward": True}
    assert replaced(findings_of(Block(chain), "tilegrad_eager", run=penalty, options=options)) == ["convolution"] * 3
    assert calls(4, **options) == calls(16, **options) < calls(16)


@pytest.mark.parametrize(
    ("backend_name", "settings", "words"),
    [
        ("tilegrad_eager", {"mode": "reduce-overhead"}, "got mode='reduce-overhead'"),
        ("tilegrad_eager", {"options": {"explian": True}}, "got the option 'explian'"),
        ("tilegrad_eager", {"options": {"explain": "yes"}}, "must be True or False"),
        ("tilegrad", {"options": {"double_backward": True}}, "double_backward"),
        ("tilegrad", {"mode": "fast"}, "fast"),
    ],
)
def test_a_bad_setting_is_named(backend_name, settings, words):
    torch.compiler.reset()
    with pytest.raises(Exception, match=words):
        torch.compile(Block(chain), backend=backend_name, **settings)(sample())


def test_inductor_is_tuned_where_activations_are_recomputed_and_the_user_has_the_last_word(monkeypatch):
    from torch._inductor import config

    seen, default = [], config.realize_reads_threshold
    monkeypatch.setattr(
        compiler_compat, "compile_with_inductor", lambda module, _, settings: seen.append(settings) or module
    )
    for model, options in (
        (Block(chain), None),
        (Block(lambda m, x: F.relu(m.bn(x) + x)), None),
        (Block(chain), {"realize_reads_threshold": 5}),
    ):
        torch.compiler.reset()
        torch.compile(model, backend="tilegrad", options=options)(sample())
    assert [it.get("realize_reads_threshold") for it in seen] == [
        16,
        None,
        5,
    ] and config.realize_reads_threshold == default


@pytest.mark.parametrize("is_far", [False, True])
def test_the_pass_does_work_in_proportion_to_the_graph(is_far):
    """Counted in Python's calls. Even if every norm's activation lies at the far end of the graph."""

    def calls(count):
        def body(x):
            normalized = (block.bn(x + index) for index in range(count))
            return sum([block.dw(F.relu(y)) for y in (list(normalized) if is_far else normalized)])

        def inspect(module, inputs):
            profile.runcall(rewriting.rewrite, module, Target(is_inductor=False), [])
            return module

        profile = cProfile.Profile()
        torch.compiler.reset()
        torch.compile(body, backend=inspect, fullgraph=True)(sample())
        return pstats.Stats(profile).total_calls

    block = Block(chain).eval()
    assert 0 < calls(120) <= 2.2 * calls(60)
