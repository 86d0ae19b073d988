"""What a converted model's step moves, saves and launches, against the untouched model's, at batch 128."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import thorough

from tilegrad.bench import static, suite
from tilegrad.layers.core.counting import CallCounter, tensor_bytes


def test_atens_inner_passes_are_counted():
    x, filters = torch.ones(64, 2, 8, 8, requires_grad=True), torch.ones(2, 1, 1, 1, requires_grad=True)

    def passes(call):
        with CallCounter() as counter:
            results = call()
        return results, (counter.bytes // tensor_bytes(x), len(counter.calls))

    for function, wanted, forward, backward in (
        (lambda: F.batch_norm(x, None, None, training=True), x, (3, 3), (5, 2)),
        (lambda: F.conv2d(x, filters, groups=2), (x, filters), (2, 1), (4, 2)),
        (lambda: x.clone().relu_(), x, (4, 2), (3, 1)),
    ):
        out, counted = passes(function)
        assert (counted, passes(partial(torch.autograd.grad, out, wanted, torch.ones_like(x)))[1]) == (
            forward,
            backward,
        )


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("mobilenet_v2", (0.58, 0.54, 0.78)),
        thorough("shufflenet_v2_x1_0", (0.76, 0.8, 0.8)),
        thorough("resnet18", (0.9, 1.001, 0.95)),  # A norm saves four values for a channel, and ATen's two.
    ],
)
def test_a_converted_model_moves_saves_and_launches_less(name, most):
    workload = suite.Workload(suite.MODEL, (128, 3, 224, 224), {"name": name})
    row = static.inspect(suite.BenchCase(workload, "bfloat16", "channels_last", "step", "module"))
    for count, limit in zip(("mb", "saved_mb", "launches"), most, strict=True):
        assert 0 < row[f"kernels_{count}"] <= limit * row[f"eager_{count}"], (count, row)
        assert row[f"auto_{count}"] <= 1.001 * row[f"eager_{count}"], (count, row)
    assert row["spilled_bytes"] == 0
