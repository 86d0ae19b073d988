"""Runs a block eagerly and through a backend, and compares all that a user can see."""

import copy

import torch
from functorch.compile import make_boxed_func
from support import DEVICE, rand
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from tilegrad.layers.compiler.rewriting import REPLACED
from tilegrad.layers.compiler.search import Finding
from tilegrad.layers.core.decision import observe

F64 = torch.float64


class Block(nn.Module):
    """`body(block, x)` is its hand-written forward."""

    def __init__(self, body, channels=4):
        super().__init__()
        self.body, self.act = body, nn.ReLU6(inplace=True)
        self.pw, self.dw = nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 3, 1, 1, groups=channels)
        self.bn, self.bn2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -1.5, 1.5)
        self.to(DEVICE, F64)

    def forward(self, x):
        return self.body(self, x)


def sample(batch=2, side=4, channels=4, **options):
    return (rand(batch, channels, side, side, dtype=F64, **options) - 1) * 4


def step(model, call, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    out = call(x)
    variables = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    grads = (
        torch.autograd.grad(out.sin().sum(), variables, allow_unused=True, materialize_grads=True)
        if out.requires_grad
        else ()
    )
    strides = [stride for stride, size in zip(out.stride(), out.shape, strict=True) if size > 1]
    return out.detach(), strides, grads, [buffer.clone() for buffer in model.buffers()]


def traced_only(module, inputs, settings):
    """In Inductor's place: the same trace, and no code generated."""
    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), keep_inference_input_mutations=True)(
        module, inputs
    )


def findings_of(model, backend, inputs=None, prepare=lambda model: model, run=step, tolerance=None, **settings):
    """Holds the compiled model to the eager one on each input."""
    torch.compiler.reset()
    ours, findings = prepare(copy.deepcopy(model)), []
    compiled = torch.compile(ours, backend=backend, **{"fullgraph": True} | settings)
    with observe(findings.append, Finding):
        for x in inputs or [sample()]:
            torch.testing.assert_close(run(ours, compiled, x), run(model, model, x), **tolerance or {})
    return findings


def replaced(findings):
    return [finding.pattern for finding in findings if finding.outcome == REPLACED]
