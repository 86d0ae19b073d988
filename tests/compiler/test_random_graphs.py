"""Random small graphs of the patterns, with edits, aliases, second users and switches of mode in between."""

import contextlib
import random

import torch
import torch.nn.functional as F
from compiling import Block, findings_of, replaced, sample
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import DEVICE

from tilegrad import backend

EXAMPLES = 40

# Each is a line of a forward. `a` is the newest value, and `b` any earlier one.
MEMBERS = {
    "norm": ["m.bn({a})", "m.bn2({a})", "F.batch_norm({a}, m.bn.running_mean.clone(), m.bn.running_var.clone())"],
    "add": ["{a} + {b}", "{b} + {a}", "{a}.add_({b})", "{b}.add_({a})", "torch.add({a}, {b}, alpha=2)"],
    "activation": [
        "F.relu({a})",
        "m.act({a})",
        "F.silu({a}, inplace=True)",
        "F.gelu({a})",
        "F.hardswish({a})",
        "{a} * {a}.sigmoid()",
        "{a} * F.relu6({a} + 3) / 6",
        "{b} * {a}.sigmoid()",
    ],
    "convolution": ["m.dw({a})", "F.conv2d(F.pad({a}, (2, 0, 1, 1)), m.dw.weight, groups=4)"],
    "other": [
        "m.pw({a})",
        "{a}.reshape(2, 2, 2, 4, 4).transpose(1, 2).reshape(2, 4, 4, 4)",
        "torch.cat([{a}[:, 2:], {a}[:, :2]], 1)",
        "{a} / ({b}.square() + 1)",
    ],
}
BETWEEN = [
    "{b}.mul_(0.5)",
    "{b}[0].neg_()",
    "{b}.view_as({b}).add_(1)",
    "{b}[:, 1] = 0",
    "total = total + {b}.sum()",
    "total = total + {a}.tanh().sum()",
    "total = total + m.bn.running_mean.sum()",
    "m.bn.running_var.mul_(2)",
    "total = total + m.bn({b}).cos().sum()",
    "total = total + F.dropout({b}.sin(), 0.0).sum()",
]
CONTEXTS = ["torch.no_grad()", f"torch.autocast({DEVICE!r}, torch.bfloat16)"]


def source_of(seed):
    """Hypothesis's own choices lean to the first of each list, which here would leave few patterns whole."""
    draw, lines, count = random.Random(seed), ["def body(m, x):", "    total, v0 = 0, x * 1"], 0
    for kind in ["norm", "add", "activation", "convolution", "norm", "activation", "other"] * draw.randint(1, 2):
        if draw.random() < (0.4 if kind == "add" else 0.85):
            for is_between in [True] * (draw.random() < 0.25) + [False]:
                names = {"a": f"v{count}", "b": f"v{draw.randint(0, count)}"}
                line = draw.choice(BETWEEN if is_between else MEMBERS[kind]).format(**names)
                count += not is_between
                context = f"with {draw.choice(CONTEXTS)}: " if draw.random() < 0.06 else ""
                lines.append(f"    {context}{line if is_between else f'v{count} = {line}'}")
    return "\n".join([*lines, f"    return v{count} + total + v{draw.randint(0, count)}.mean()"])


def forward_only(model, call, x):
    with torch.no_grad():
        return call(x), [buffer.clone() for buffer in model.buffers()]


def test_random_graphs_give_eagers_results(name, launches):
    """Where eager PyTorch cannot differentiate one, for what was edited, the forward pass alone is compared."""
    patterns = []

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], report_multiple_bugs=False)  # Shrinking takes minutes.
    @given(st.integers().map(source_of), st.booleans())
    def holds(source, channels_last):
        exec(source, scope := {"torch": torch, "F": F})
        torch.manual_seed(0)
        x, options = sample(channels_last=channels_last), {"run": forward_only}
        with contextlib.suppress(RuntimeError):
            Block(scope["body"])(x.detach().requires_grad_()).sum().backward()
            options = {}
        with backend("triton"):
            patterns.extend(replaced(findings_of(Block(scope["body"]), name, [x], **options)))

    holds()
    assert launches and sum("norm" in pattern and "convolution" in pattern for pattern in patterns) >= 3
