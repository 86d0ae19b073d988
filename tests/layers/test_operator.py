"""What an operator is built from: saved results, stages with their own tiles, and caches that stay small."""

import torch
from support import DEVICE, rand
from torch.autograd import forward_ad

from tilegrad.layers.core import caches
from tilegrad.layers.core.counting import CallCounter
from tilegrad.layers.core.operator import Operator, every
from tilegrad.layers.core.routing import Route
from tilegrad.triton_kernels.compat import Config
from tilegrad.triton_kernels.launch import Plan, signature_of


def test_an_operator_can_save_its_results_and_mark_some_as_not_differentiable():
    class ExpAndMean(Operator):
        planner, not_differentiable = None, (1,)

        def formula(self, attrs, needs, x):
            return x.exp(), x.mean()

        def save(self, ctx, operands, results):
            ctx.save_for_backward(results[0])

        def backward(self, ctx, grad, _):
            return (grad * ctx.saved_tensors[0],)

    x = rand(3, grad=True)
    out, mean = ExpAndMean()(Route("torch"), None, every(2), x)
    [slope] = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert not mean.requires_grad
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], x.exp())


def test_each_stage_of_a_plan_has_its_own_configuration():
    small, large = Config({"block": 1}), Config({"block": 2})
    plan = Plan(signature_of([rand(1)]), forced={"second": large})
    assert [plan.choose(key, [small, large], us) for key, us in (("first", 5), ("second", 3))] == [small, large]
    assert [choice.key for choice in plan.choices] == ["first", "second"]


def test_a_cache_drops_its_oldest_entries_by_weight():
    memo = caches.Memo()
    for key in range(10):
        memo.keep(key, None, caches.MAX_WEIGHT // 4)
    assert list(memo) == [6, 7, 8, 9]


def test_a_warm_call_is_found_only_for_operands_and_settings_like_its_own():
    calls, buffer = caches.WarmCalls(), rand(20)
    x = buffer[:16].view(4, 4)
    calls.remember(calls.find("settings", (x, 2.0))[0], (x, 2.0), "value", 1)
    assert calls.find("settings", (x.clone(), 3.0))[1] == "value"
    others = x.T, x.double(), x.clone().requires_grad_(), x._neg_view(), buffer[1:17].view(4, 4), x.to_sparse()
    assert [calls.find("settings", (other, 2.0))[1] for other in (*others, x.to("meta"))] == [None] * 7
    assert calls.find("others", (x, 2.0))[1] is calls.find("settings", (x, 2))[1] is None
    for context in (torch.no_grad(), torch.autocast(DEVICE), CallCounter(), forward_ad.dual_level()):
        with context:
            assert calls.find("settings", (x, 2.0))[1] is None
