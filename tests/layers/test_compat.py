"""The private names of PyTorch and Triton that tilegrad relies on still mean what it takes them to."""

from unittest import mock

import pytest
import torch
import triton
from support import rand
from torch.autograd import forward_ad
from triton.compiler.compiler import CompiledKernel, LazyDict

from tilegrad.layers import functional as TF
from tilegrad.layers.core import compat
from tilegrad.layers.core.counting import CallCounter
from tilegrad.triton_kernels.cards import H100, StandIn
from tilegrad.triton_kernels.compat import driver_for, record_launches
from tilegrad.triton_kernels.launch import standing_in


def test_only_ordinary_tensors_are_plain():
    x = rand(2)
    assert compat.are_plain((x, torch.nn.Parameter(x), None, 2.0))
    conjugate = torch.complex(x, x).conj()
    others = x.to("meta"), x.to_sparse(), conjugate, conjugate.imag, torch._efficientzerotensor(2)
    for other in (*others, x.as_subclass(type("Special", (torch.Tensor,), {}))):
        assert not compat.are_plain((x, other))
    with CallCounter():
        assert not compat.are_plain((x,)) and compat.dispatch_mode_count() == 1


def test_transforms_tracing_and_export_are_seen():
    seen = []

    class Watcher(torch.nn.Module):
        def forward(self, x):
            seen.append((compat.is_transforming(), compat.is_jit_tracing(), compat.is_exporting()))
            return x.sum()

    x = torch.ones(2)
    Watcher()(x), torch.func.grad(Watcher())(x)
    with forward_ad.dual_level():
        Watcher()(x)
    torch.jit.trace(Watcher(), x, check_trace=False), torch.export.export(Watcher(), (x,), strict=False)
    assert [row.index(True) if any(row) else None for row in seen] == [None, 0, 0, 1, 2]


def test_the_engine_says_which_gradients_it_wants():
    answers = []

    class Watcher(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, grad):
            answers.append([compat.engine_wants(node) for node, _ in ctx.next_functions])
            return grad, grad

    a, b, apply = rand(grad=True), rand(grad=True), compat.direct_apply(Watcher)
    torch.autograd.grad(apply(a, b), a), torch.autograd.grad(apply(a * 1, b * 1), b), apply(a, b).backward()
    assert answers == [[True, False], [False, True], [True, True]]
    assert compat.any_requires_grad(None, 1.0, a) and not compat.any_requires_grad(a.detach())


def test_saved_tensor_hooks_are_seen():
    assert not compat.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert compat.has_saved_tensor_hooks()


def test_views_are_unshared_and_autograd_can_be_skipped():
    x = rand(2, 2)
    assert compat.unshared(x) is x and compat.unshared(x.t())._base is None
    with compat.below_autograd():
        assert (x.requires_grad_() * 2).grad_fn is None


def test_a_layers_padding_is_read_in_the_order_of_pad():
    assert compat.explicit_padding(torch.nn.Conv2d(1, 1, (2, 5), padding="same")) == [2, 2, 0, 1]


def test_a_compiled_backward_pass_can_be_repeated():
    def gradients():
        torch.compiler.reset()
        x = rand(2, 2, grad=True)
        step = torch.compile(lambda x: (x @ x @ x).sin().sum(), backend="aot_eager")
        step(x).backward()  # A first pass that keeps no graph lets the compiled code reuse its saved tensors.
        out = step(x)
        return [torch.autograd.grad(out, x, retain_graph=True) for _ in range(2)]

    with pytest.raises(RuntimeError, match="donated"):
        gradients()
    with compat.repeatable_compiled_backward():
        torch.testing.assert_close(*gradients())


@pytest.mark.compiler
def test_compiled_launches_are_recorded_through_tritons_hook():
    with record_launches() as names:
        triton.knobs.runtime.launch_enter_hook(LazyDict({"name": "inside"}))
    triton.knobs.runtime.launch_enter_hook(LazyDict({"name": "outside"}))
    assert names == ["inside"]


def calls_of_the_launcher():
    """What Triton's launcher is called with by the first launch, by a cached one, and by a cached one with a hook."""
    x, calls = torch.ones(1, 4, 2), []

    def load_without_a_gpu(compiled):
        compiled.n_regs, compiled.n_spills = 32, 0
        compiled.module, compiled.function, compiled._run = (
            "module",
            "function",
            lambda *arguments: calls.append(arguments),
        )

    def launch():
        TF.channel_shuffle(x, 2)
        return [
            type(value).__name__ if index in (6, 7, 8, 9, 10) else repr(value)
            for index, value in enumerate(calls.pop())
        ]

    with (
        driver_for(90, "never loaded"),
        mock.patch.object(CompiledKernel, "_init_handles", load_without_a_gpu),
        standing_in(StandIn(H100, as_gpu=True)),
    ):
        first, cached = launch(), launch()
        with record_launches():
            hooked = launch()
    return first, cached, hooked


@pytest.mark.compiler
def test_a_cached_launch_calls_tritons_launcher_as_triton_does():
    first, cached, hooked = calls_of_the_launcher()
    assert hooked == first
    assert cached == [*first[:6], "NoneType", "NoneType", "NoneType", *first[9:]]
