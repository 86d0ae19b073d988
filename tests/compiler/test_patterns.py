"""What the pass finds, in each usual spelling, and what it must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Block, findings_of, replaced, sample
from support import DEVICE
from torch import nn

from tilegrad import backend, convert


def norm(m, x):
    return F.batch_norm(x, m.bn.running_mean, m.bn.running_var, weight=m.bn.weight, training=True, eps=1e-3)


def discarded_result(m, x):
    y = m.bn(x)
    y.relu_()
    return m.dw(y)


def added_in_place(m, x):
    y = m.bn(m.pw(x))
    y += m.bn2(m.pw(x.sin()))
    return torch.relu_(y)


def mambas(m, x):
    return F.conv1d(x[:, 0].transpose(1, 2), m.dw.weight[:, :, 0], m.dw.bias, padding=2, groups=4)


RUN = "norm, relu6, convolution, norm, silu"
RUNS = {
    "modules": (lambda m, x: m.pw(F.silu(m.bn2(m.dw(m.act(m.bn(m.pw(x))))))), [RUN]),
    "functions": (
        lambda m, x: F.conv2d(F.hardswish(norm(m, x), inplace=True), m.dw.weight, groups=4, stride=2),
        ["norm, hardswish, convolution"],
    ),
    "torch's own": (
        lambda m, x: m.dw(torch.relu(torch.batch_norm(x, None, m.bn.bias, None, None, True, 0.1, 1e-5, True))),
        ["norm, relu, convolution"],
    ),
    "a method": (lambda m, x: m.dw(m.bn(x).relu()), ["norm, relu, convolution"]),
    "swish": (lambda m, x: m.dw(torch.sigmoid(y := m.bn(x)) * y), ["norm, silu, convolution"]),
    "swish in place": (lambda m, x: m.dw((y := m.bn(x)).mul_(y.sigmoid())), ["norm, silu, convolution"]),
    "by hardsigmoid": (lambda m, x: m.dw((y := m.bn(x)) * F.hardsigmoid(y)), ["norm, hardswish, convolution"]),
    "by relu6": (lambda m, x: m.dw((y := m.bn(x)) * F.relu6(y + 3.0) / 6), ["norm, hardswish, convolution"]),
    "by a gate": (lambda m, x: m.dw((y := m.bn(x)) * (m.act(3 + y) / 6)), ["norm, hardswish, convolution"]),
    "a discarded result": (discarded_result, ["norm, relu, convolution"]),
    "padded": (
        lambda m, x: F.conv2d(F.pad(F.gelu(m.bn(x)), (0, 1, 0, 1)), m.dw.weight, None, 2, 0, 1, 4),
        ["norm, gelu, convolution"],
    ),
    "from a convolution": (lambda m, x: m.pw(F.relu6(m.bn(m.dw(x)))), ["convolution, norm, relu6"]),
    "two convolutions": (lambda m, x: m.dw(m.bn2(m.dw(m.bn(x)))), ["norm, convolution"] * 2),
    "a computed filter": (
        lambda m, x: F.conv2d(m.bn(x), m.dw.weight - m.dw.weight.mean(), padding="same", groups=4),
        ["norm, convolution"],
    ),
}
CONVOLUTIONS = {
    "blur": (
        lambda m, x: F.conv2d(
            F.pad(x, (1, 1, 1, 1), "reflect"), x.new_ones(1, 1, 3, 3).expand(4, 1, 3, 3), stride=2, groups=x.shape[1]
        ),
        ["convolution"],
    ),
    "conv1d": (
        lambda m, x: F.conv1d(F.pad(x.flatten(2), (2, 0)), m.dw.weight[:, 0, :1], groups=4),
        ["pad, convolution"],
    ),
    "Mamba's": (lambda m, x: F.silu(mambas(m, x)[..., : x.shape[2]]), ["convolution, crop"]),
    "a crop that is returned": (lambda m, x: mambas(m, x)[:, :, :-2], ["convolution"]),
    "a crop of more than the padding": (lambda m, x: F.silu(mambas(m, x)[..., :-3]), ["convolution"]),
    "a crop of the start": (lambda m, x: F.silu(mambas(m, x)[..., 2:]), ["convolution"]),
    "transposed": (
        lambda m, x: F.conv_transpose2d(x, m.dw.weight, m.dw.bias, 2, 1, output_padding=1, groups=4),
        ["transposed convolution"],
    ),
    "grouped": (lambda m, x: F.conv2d(x, m.pw.weight[:, :2], groups=2), ["convolution"]),
    "zero padding": (lambda m, x: m.dw(F.pad(x, [1, 2, 0, 3])), ["pad, convolution"]),
    "one axis padded": (lambda m, x: m.dw(F.pad(x, (2, 0), value=0.0)), ["pad, convolution"]),
    "padding of ones": (lambda m, x: m.dw(F.pad(x, (1, 1), value=1.0)), ["convolution"]),
    "cropped": (lambda m, x: m.dw(F.pad(x, (-1, 1))).sin() + m.dw(x), ["convolution"]),
}


def shuffle(x, groups=2):
    batch, channels, rows, columns = x.size()
    x = torch.transpose(x.view(batch, groups, channels // groups, rows, columns), 1, 2).contiguous()
    return x.view(batch, -1, rows, columns)


def two_units(m, x):
    left, right = shuffle(torch.cat((x, x.sin()), 1)).chunk(2, dim=1)
    return torch.cat((left, m.pw(right)), dim=1)


def focus(x):
    return torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1)


ONLY_EAGER = {
    "a residual": (lambda m, x: F.silu(x + m.bn(m.pw(x))), ["norm, add, silu"]),
    "a shortcut with a norm": (added_in_place, ["norm, add, relu", "norm"]),
    "added to a fresh sum": (
        lambda m, x: (m.pw(x) + 1).add_(m.bn(x)).add_(m.bn2(x)).relu(),
        ["norm, add", "norm, add, relu"],
    ),
    "two axes": (lambda m, x: F.relu(norm(m, x.flatten(2).mean(2))), ["norm, relu"]),
    "a residual after a convolution": (
        lambda m, x: torch.add(m.bn(m.dw(x)), x).relu(),
        ["norm, add, relu", "convolution"],
    ),
    "shuffle": (lambda m, x: shuffle(x), ["shuffle"]),
    "permuted": (lambda m, x: x.unflatten(1, (2, 2)).permute(0, 2, 1, 3, 4).flatten(1, 2), ["shuffle"]),
    "cat and shuffle": (lambda m, x: shuffle(torch.cat([x, x.sin()], dim=1)).view(2, -1), ["cat, shuffle"]),
    "other groups": (lambda m, x: shuffle(torch.cat([x, x.sin()], 1), 4), ["shuffle"]),
    "and chunk": (two_units, ["cat, shuffle, chunk"]),
    "a chunk that is viewed": (
        lambda m, x: shuffle(torch.cat([x, x], 1)).chunk(2, 1)[1].as_strided((2,), (1,), 0),
        ["cat, shuffle"],
    ),
    "focus": (lambda m, x: focus(x), ["slices, cat"]),
    "patch merging": (lambda m, x: torch.cat([x[:, 0::2, 0::2, :], x[:, 1::2, 1::2, :]], -1), ["slices, cat"]),
    "division": (lambda m, x: x / (x.square().mean(1, True) + 1) + torch.div(x, m.bn.bias.exp()) / 2, ["division"] * 2),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("label", RUNS | CONVOLUTIONS)
def test_runs_and_convolutions_are_replaced_by_both_backends(label, channels_last, name, kernels):
    body, patterns = (RUNS | CONVOLUTIONS)[label]
    assert replaced(findings_of(Block(body), name, [sample(channels_last=channels_last)])) == patterns


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("label", ONLY_EAGER)
def test_what_inductor_fuses_is_replaced_only_without_it(label, channels_last, kernels):
    body, patterns = ONLY_EAGER[label]
    assert replaced(findings_of(Block(body), "tilegrad_eager", [sample(channels_last=channels_last)])) == patterns


@pytest.mark.parametrize("label", ["a residual", "and chunk", "focus", "division"])
def test_in_front_of_inductor_those_stay(label, quick_inductor, launches):
    with backend("triton"):
        assert replaced(findings_of(Block(ONLY_EAGER[label][0]), "tilegrad")) == [] and not launches


def two_users(m, x):
    y = m.bn(x)
    return m.dw(y) + y.tanh()


def source_edited(m, x):
    source = x * 1
    with torch.no_grad():
        y = m.bn(source)
        source[0].mul_(2)
        y = m.dw(y)
    return y + x


def residual_edited(m, x):
    other = x * 1
    y = m.bn(x) + other
    other.mul_(2)
    return F.relu(y) + other


def residual_edited_later(m, x):
    other = x * 1
    y = F.silu(m.bn(x) + other)
    other *= 2
    return y + other


def grad_mode(m, x):
    with torch.no_grad():
        y = m.bn(x)
    return m.dw(y) + x


def autocast(m, x):
    y = m.bn(x)
    with torch.autocast(DEVICE, torch.bfloat16):
        return m.dw(y)


def statistics_read(m, x):
    y = m.bn(x)
    mean = m.bn.running_mean.sum()
    return m.dw(y) + mean


def shared_statistics(m, x):
    both = m.bn.running_var
    first = F.batch_norm(x[:, :2].clone(), m.bn.running_mean[:2], both[:2], training=True)
    second = F.batch_norm(x[:, 2:] * 3, m.bn.running_mean[1:3], both[1:3], training=True)
    return F.relu(first) * second


def added_to_another(m, x):
    kept = x * 1
    other = kept.view_as(x)
    other += m.bn(x)
    return F.relu(other) + kept


def parameter_edited(m, x):
    y = m.bn(x)
    m.bn2.running_mean.add_(1)
    return m.dw(y)


def reshaped_in_place(m, x):
    return m.dw(m.bn(x)).transpose_(2, 3)


NEAR_MISSES = {
    two_users: "a result in between is used elsewhere",
    source_edited: "uses the same memory",
    residual_edited: "uses the same memory",
    residual_edited_later: "its residual is edited later",
    grad_mode: "switch a mode",
    autocast: "switch a mode",
    statistics_read: "uses the same memory",
    shared_statistics: "uses the same memory",
    parameter_edited: "edits an input",
    reshaped_in_place: "edited in place",
    added_to_another: "",
}


@pytest.mark.parametrize("body", NEAR_MISSES, ids=lambda body: body.__name__)
def test_a_near_miss_is_left_alone_and_says_why(body, name):
    with backend("triton"):
        findings = findings_of(Block(body), name, [sample(), sample()])
    assert any(NEAR_MISSES[body] in finding.outcome for finding in findings), findings
    assert set(replaced(findings)) <= {"norm", "convolution", "norm, add"}


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x * y.sigmoid(),
        lambda x, y: y * (gate := y.sigmoid()) + gate,
        lambda x, y: y.sigmoid_() * y,
        lambda x, y: y * F.relu6(y + 2) / 6,
        lambda x, y: y * F.relu6(y.add_(3)) / 6,
        lambda x, y: y * (6 / F.relu6(y + 3)).clamp(max=9),
        lambda x, y: y * torch.div(F.relu6(y + 3), 6, rounding_mode="floor"),
        lambda x, y: y * F.relu6(torch.add(y, 3, alpha=2)) / 6,
    ],
)
def test_a_formula_that_is_nearly_an_activation_is_left_alone(formula, kernels):
    with torch.no_grad():
        findings = findings_of(Block(lambda m, x: m.dw(formula(x, m.bn(x)))), "tilegrad_eager")
    assert replaced(findings) == ["norm", "convolution"]


def test_what_only_our_operators_would_save_may_be_edited_later(name, kernels):
    def body(m, x):
        source = m.bn(x).sin()
        out = m.dw(F.pad(source, (1, 0, 1, 0)))
        return m.dw(m.bn(out)).sum() + source.mul_(2)

    patterns = replaced(findings_of(Block(body), name))
    assert any("convolution" in it and "norm" in it for it in patterns) and not any("pad" in it for it in patterns)


def test_a_sum_keeps_the_layout_of_its_first_operand(kernels):
    def body(m, x):
        return F.relu(x.contiguous() + m.bn(x)).view(2, -1) + m.dw(x).sum()

    assert replaced(findings_of(Block(body), "tilegrad_eager", [sample(channels_last=True)])) == ["convolution"]


def test_a_run_that_is_refused_leaves_its_parts_their_turn(kernels):
    """It pads more than a fused kernel can."""
    block = Block(lambda m, x: F.conv2d(m.act(m.bn(x)), m.dw.weight, padding=2, groups=4))
    findings = findings_of(block, "tilegrad_eager")
    assert replaced(findings) == ["norm, relu6", "convolution"] and "no kernel" in findings[0].outcome


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.conv = nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), nn.Conv1d(4, 4, 4, padding=3, groups=4)

    def forward(self, x):
        x = self.up(x).flatten(2)
        return F.silu(self.conv(x)[..., : x.shape[2]])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("prepare", [lambda model: model, convert], ids=["untouched", "converted"])
def test_sequences_and_transposed_layers_are_found_whether_or_not_they_are_converted(prepare, dynamic, name, kernels):
    model, inputs = Mixer().to(DEVICE, torch.float64), [sample(2, 3), sample(3, 5)][: 1 + dynamic]
    findings = findings_of(model, name, inputs, prepare, dynamic=dynamic)
    assert replaced(findings) == ["transposed convolution", "convolution, crop"]


def timm_layer(name, *arguments, **options):
    return getattr(pytest.importorskip("timm").layers, name)(*arguments, **options)


def vision():
    return pytest.importorskip("torchvision").models


LIBRARY_BLOCKS = {
    "Conv2dSame": (lambda: timm_layer("Conv2dSame", 4, 4, 3, stride=2, groups=4), ["pad, convolution"]),
    "ScaledStdConv2d": (lambda: timm_layer("ScaledStdConv2d", 4, 4, 3, groups=2), ["norm", "convolution"]),
    "BlurPool2d": (lambda: timm_layer("BlurPool2d", 4), ["convolution"]),
    "timm's block": (
        lambda: pytest.importorskip("timm").models._efficientnet_blocks.InvertedResidual(4, 4, exp_ratio=1),
        ["norm, relu, convolution, norm, relu", "norm, add"],
    ),
    "MobileNetV2": (
        lambda: vision().mobilenetv2.InvertedResidual(4, 4, 1, 2),
        ["norm, relu6, convolution, norm, relu6", "norm, add"],
    ),
    "ResNet": (lambda: vision().resnet.BasicBlock(4, 4), ["norm, relu", "norm, add, relu"]),
    "ShuffleNetV2": (
        lambda: nn.Sequential(*[vision().shufflenetv2.InvertedResidual(4, 4, 1) for _ in range(2)]),
        ["norm, relu, convolution, norm", "norm, relu"] * 2 + ["cat, shuffle, chunk", "cat, shuffle"],
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("label", LIBRARY_BLOCKS)
def test_the_blocks_of_real_models_are_found_with_static_and_dynamic_shapes(label, dynamic, kernels):
    make, patterns = LIBRARY_BLOCKS[label]
    inputs = [sample(3, 6), sample(5, 8)] if dynamic else [sample(3, 6)]
    assert (
        replaced(findings_of(make().to(DEVICE, torch.float64), "tilegrad_eager", inputs, dynamic=dynamic)) == patterns
    )
