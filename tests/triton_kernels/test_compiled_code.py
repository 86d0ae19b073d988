"""What the compiler makes of the kernels. It needs no GPU, and sees faults that the interpreter cannot."""

import contextlib
import functools
import itertools
import os
import random
import re
from unittest import mock

import numpy as np
import pytest
import torch
from support import thorough
from torch import nn

from tilegrad.harness.comparison import without_tf32
from tilegrad.harness.entry import as_tuple
from tilegrad.harness.offline import compiling_for
from tilegrad.layers import Sequential, backend
from tilegrad.layers import functional as TF
from tilegrad.layers.core.decision import observe
from tilegrad.triton_kernels.cards import CARDS
from tilegrad.triton_kernels.launch import Launch

pytestmark = pytest.mark.compiler
FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def empty(*shape, dtype=BF16, last=False, device="meta"):
    memory_format = torch.channels_last if last else torch.contiguous_format
    return torch.empty(
        shape, dtype=dtype, device=device, memory_format=memory_format, requires_grad=dtype.is_floating_point
    )


def step(function, *inputs, second=False):
    outs = as_tuple(function(*inputs))
    grads = [torch.empty_like(out, requires_grad=second) for out in outs]
    first = torch.autograd.grad(outs, inputs, grads, create_graph=second)
    if second:
        torch.autograd.grad(first, [*inputs, *grads], [torch.empty_like(grad) for grad in first])


def depthwise(channels, side, size, dtype=BF16, last=False, batch=32, bias=True, **options):
    parameters = empty(channels, 1, size, size, dtype=dtype), *([empty(channels, dtype=dtype)] if bias else [])
    function = functools.partial(TF.conv2d, padding="same", groups=channels, **options)
    step(function, empty(batch, channels, side, side, dtype=dtype, last=last), *parameters)


def sequence(channels, steps, taps, dtype=BF16, is_view=False, batch=4, **options):
    x = empty(batch, steps, channels, dtype=dtype).mT if is_view else empty(batch, channels, steps, dtype=dtype)
    function = functools.partial(TF.conv1d, padding="causal", groups=channels, **options)
    step(function, x, empty(channels, 1, taps, dtype=dtype), empty(channels, dtype=dtype))


def grouped(groups, dtype=BF16, last=False):
    x = empty(32, 128, 14, 14, dtype=dtype, last=last)
    TF.conv2d_grad_filter(x, grad=x, filter_shape=(128, 128 // groups, 3, 3), padding=1, groups=groups)


def norm(*shape, dtype=BF16, last=True, activation="relu6", residual=False):
    def function(x, weight, bias, residual=None):
        return TF.batch_norm_act(x, None, None, weight, bias, True, activation=activation, residual=residual)

    maps = [empty(*shape, dtype=dtype, last=last) for _ in range(1 + residual)]
    step(function, maps[0], empty(shape[1], dtype=FP32), empty(shape[1], dtype=FP32), *maps[1:])


def run(channels, side, size, stride=1, dtype=BF16, last=True, activation=nn.ReLU6):
    """On the CPU, since meta tensors lose channels_last. Their pages are never touched."""
    convolution = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels, bias=False)
    model = Sequential(nn.BatchNorm2d(channels), activation(), convolution, nn.BatchNorm2d(channels), activation())
    x = empty(128, channels, side, side, dtype=dtype, last=last, device="cpu")
    step(lambda x, *_: model(x), x, *model.to(dtype).parameters())


FOCUS = [np.s_[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]

# Aligned input, on which the first kernel of each launch must load and store 16 bytes at a time.
ALIGNED = {
    "shuffle": lambda: step(lambda x: TF.channel_shuffle(x, 2), empty(64, 116, 28, 28)),
    "cat_shuffle": lambda: step(lambda a, b: TF.cat_shuffle([a, b], 2), empty(64, 58, 28, 28), empty(64, 58, 28, 28)),
    "crop": lambda: step(lambda x: TF.slice(x, [1, 2], [16, 16], [120, 120]), empty(64, 136, 136, dtype=FP32)),
    "causal": lambda: sequence(2048, 4096, 4, FP32),
    "qkv": lambda: step(lambda x: TF.slices(x, [np.s_[:, i : i + 1024] for i in (0, 1024, 2048)]), empty(999, 3072)),
    "division": lambda: step(TF.divide, empty(2048, 2048), empty(2048, 2048)),
    "division by row": lambda: step(TF.divide, empty(2048, 2048, dtype=FP16), empty(2048, 1, dtype=FP16), second=True),
    "division by column": lambda: step(TF.divide, empty(4096, 2048), empty(2048), second=True),
    "division by channel": lambda: step(
        TF.divide, empty(32, 64, 28, 28, dtype=FP32), empty(64, 1, 1, dtype=FP32), second=True
    ),
    "division by a number": lambda: step(lambda x: TF.divide(x, 3.0), empty(2048, 2048, dtype=FP64)),
}
OTHERS = {
    "shuffle, channels_last": lambda: step(lambda x: TF.channel_shuffle(x, 2), empty(64, 116, 28, 28, last=True)),
    "pixel shuffle": lambda: step(lambda x: TF.pixel_shuffle(x, 2), empty(64, 64, 28, 28)),
    "focus": lambda: step(lambda x: TF.slices(x, FOCUS, cat_dim=1), empty(8, 3, 640, 640)),
    "a thousand windows": lambda: step(
        lambda x: TF.slices(x, [np.s_[:, i : i + 3] for i in range(1000)]), empty(9, 1002)
    ),
    "slice_scatter": lambda: step(
        lambda x, src: TF.slice_scatter(x, src, [1], [3], [36]), empty(64, 65), empty(64, 33)
    ),
    "complex and bool": lambda: [
        TF.slice(empty(9, 9, dtype=d), [1], [8], [0], [-2]) for d in (torch.cfloat, torch.bool)
    ],
    "division of both sides": lambda: step(TF.divide, empty(2048, 1, dtype=FP32), empty(2048, dtype=FP32)),
    "integer division": lambda: TF.divide(empty(999, dtype=torch.int64), 7, rounding_mode="floor"),
    "truncated division": lambda: TF.divide(empty(999), empty(999), rounding_mode="trunc"),
    "Paddle's gradients": lambda: [
        TF.divide_grad_grad(y, x, *TF.divide_grad(x, y, x)[:1], x, y)
        for d in (BF16, torch.int32)
        for x, y in [(empty(99, 64, dtype=d), empty(64, dtype=d))]
    ],
    "3x3": lambda: depthwise(144, 56, 3),
    "3x3, stride 2": lambda: depthwise(96, 56, 3, FP32, stride=2),
    "3x3, channels_last": lambda: depthwise(144, 56, 3, last=True),
    "7x7, channels_last": lambda: depthwise(96, 56, 7, last=True, bias=False),
    "3x3, channels_last, stride 2": lambda: depthwise(96, 112, 3, last=True, stride=2),
    "5x5, channels_last": lambda: depthwise(240, 28, 5, last=True, batch=128),
    "5x5, channels_last, ragged": lambda: depthwise(100, 45, 5, FP32, last=True, stride=2, batch=128),
    "7x7 on tensor cores": lambda: depthwise(96, 32, 7, FP16),
    "9x9, staged": lambda: depthwise(256, 16, 9, last=True),
    "3x3, float64": lambda: depthwise(8, 14, 3, FP64),
    "dilated": lambda: depthwise(32, 28, 3, dilation=2),
    "dilated, stride 2": lambda: depthwise(32, 28, 3, dilation=2, stride=2),
    "causal, a view": lambda: sequence(2048, 4096, 4, is_view=True),
    "causal, of odd length": lambda: sequence(2048, 4099, 4),
    "a long sequence of odd length": lambda: sequence(64, 2**26 + 1, 8, batch=1),
    "31 taps": lambda: sequence(512, 1001, 31),
    "a long sequence": lambda: sequence(64, 2**26, 3, FP16, batch=1),
    "31x31": lambda: depthwise(128, 56, 31),
    "13x13, float32": lambda: depthwise(128, 28, 13, FP32),
    "9x9, wide": lambda: depthwise(16, 200, 9, FP16),
    "grouped": lambda: [grouped(32, last=True), grouped(32, FP32, last=True), grouped(1), grouped(4, FP64)],
    "sizes of 1": lambda: [
        step(TF.divide, empty(1), empty(1)),
        step(lambda x: TF.channel_shuffle(x, 1), empty(1, 1, 1)),
        depthwise(1, 1, 1, batch=1),
    ],
    "long grids": lambda: (
        [step(lambda x: TF.channel_shuffle(x, 2), empty(*shape)) for shape in ((70000, 2, 1, 1), (1, 140000, 1, 1))]
        + [depthwise(70000, 4, size, batch=1) for size in (3, 9)]
    ),
    "2^31 elements": lambda: [
        step(TF.divide, empty(2**21, 1032), empty(1032)),
        step(lambda x: TF.channel_shuffle(x, 2), empty(2**20, 6, 400)),
        depthwise(144, 56, 3, batch=5000),
    ],
}
CALLS = ALIGNED | OTHERS


def compiled_by(call, capability=90):
    with compiling_for(capability) as kernels, backend("triton"):
        call()
    return kernels


@pytest.mark.parametrize("capability", [90, *map(thorough, (80, 89, 100))])
@pytest.mark.parametrize("name", CALLS)
def test_kernels_compile_fit_and_are_exact(name, capability):
    kernels = compiled_by(CALLS[name], capability)
    assert kernels
    assert all(kernel.grid[0] < 2**31 and max(kernel.grid[1:]) < 65536 for kernel in kernels)
    for kernel in {kernel.kernel.hash: kernel for kernel in kernels}.values():
        assert kernel.shared_bytes <= CARDS[capability].shared_bytes, kernel.name
        assert kernel.registers_and_stack()[1] == 0, f"{kernel.name} spills"
        assert not re.search(r"div\.(full|approx)|\.ftz|\b(atom|red)\.global", kernel.ptx), kernel.name
        if name in ALIGNED and kernel.name != "finish_kernel":
            assert kernel.widest_access("ld") == kernel.widest_access("st") == 16


NORMS = {
    "144 channels": lambda: norm(128, 144, 56, 56),
    "58 channels": lambda: norm(256, 58, 28, 28, dtype=FP16, activation="gelu"),
    "a residual": lambda: norm(128, 256, 56, 56, activation="relu", residual=True),
    "planes": lambda: norm(128, 144, 56, 56, dtype=FP32, last=False, activation="silu"),
    "odd planes": lambda: norm(128, 192, 35, 35, last=False, activation="relu"),
    "small planes": lambda: norm(128, 960, 7, 7, last=False, activation="hardswish"),
    "2^31 elements": lambda: norm(5000, 144, 56, 56),
}
RUNS = {
    "3x3": lambda: run(144, 56, 3),
    "3x3, stride 2": lambda: run(96, 112, 3, 2, FP16),
    "3x3, 7 wide": lambda: run(960, 7, 3, activation=nn.Hardswish),
    "5x5": lambda: run(240, 28, 5, activation=nn.SiLU),
    "5x5, stride 2": lambda: run(144, 56, 5, 2, activation=nn.SiLU),
    "planar": lambda: run(144, 56, 3, last=False),
    "planar, stride 2": lambda: run(96, 56, 3, 2, FP32, last=False),
}


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *itertools.product(NORMS | RUNS, [90]),
        *itertools.starmap(thorough, itertools.product(NORMS | RUNS, [80, 89, 100])),
    ],
)
def test_the_norms_kernels_do_not_spill_and_move_16_bytes_at_a_time(name, capability):
    kernels = compiled_by((NORMS | RUNS)[name], capability)
    assert ("sliding_backward_kernel" in [kernel.name for kernel in kernels]) == (name in RUNS)
    for kernel in kernels:
        assert kernel.registers_and_stack()[1] == 0, f"{kernel.name} spills"
        assert not re.search(r"\b(atom|red)\.global", kernel.ptx) and max(kernel.grid[1:]) < 65536
    walking = [kernel for kernel in kernels if kernel.name.startswith(("moments", "norm"))]
    assert all(kernel.widest_access("ld") == 16 for kernel in walking)
    assert [kernel.widest_access("st") for kernel in (walking[1], walking[-1])] == [16, 16]


def test_floor_division_keeps_subnormals_in_its_floor_and_quotients():
    ptx = compiled_by(lambda: TF.divide(empty(9, dtype=FP32), 3.0, rounding_mode="floor"))[0].ptx
    assert "div.rn.f32" in ptx and "cvt.rmi.f32.f32" in ptx
    assert not re.search(r"div\.full|div\.rn\.ftz|cvt\.rmi\.ftz", ptx)


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_is_compiled_in_only_when_cudnn_allows_it(allowed):
    with contextlib.nullcontext() if allowed else without_tf32():
        assert (".tf32" in compiled_by(lambda: grouped(1, FP32))[0].ptx) == allowed


def test_multiplies_and_adds_are_fused_whatever_tritons_default():
    with mock.patch.dict(os.environ, TRITON_DEFAULT_FP_FUSION="0"):
        kernels = compiled_by(lambda: depthwise(5, 9, 2, FP32, dilation=3, bias=False))
    assert all(kernel.kernel.metadata.enable_fp_fusion for kernel in kernels)


def test_calls_that_share_a_plan_compile_to_the_same_kernel():
    """The calls differ in everything that Triton specialises on."""
    hashes, decisions = {}, []
    with compiling_for(90) as kernels, backend("triton"), observe(decisions.append):
        for offset, dtype, divisor, width in itertools.product(
            (0, 1, 8, 9), (FP16, FP32), (1, 16, 3.0, 2**40), (16, 17)
        ):
            x = torch.empty(200, dtype=dtype)[offset:][: 4 * width].view(1, 4, width)
            TF.divide(x, divisor), TF.channel_shuffle(x, 2)
    for decision, kernel in zip(decisions, kernels, strict=True):
        hashes.setdefault(decision.plan, set()).add(kernel.kernel.hash)
    assert {len(found) for found in hashes.values()} == {1} and len(hashes) < 128


def specialisation(value):
    """What Triton's cache key keeps of an argument."""
    if isinstance(value, tuple):
        return tuple(map(specialisation, value))
    if isinstance(value, torch.Tensor):
        return value.dtype
    return (value == 1, value % 16 == 0, abs(value) < 2**31) if type(value) is int else repr(value)


def variants_over_shapes(name):
    """How many kernels 500 shapes need. Counting by Triton's key, and not by compiling, keeps a failure quick."""
    draw, variants = random.Random(0).randint, set()

    def note(launch, values):
        tensors = specialisation(launch.tensors_of(values))
        scalars = tuple(specialisation(value) if isinstance(value, tuple) else repr(value) for value in launch.scalars)
        variants.add((launch.kernel, tensors, scalars, repr(launch.options)))

    with compiling_for(90), backend("triton"), mock.patch.object(Launch, "run", note):
        for _ in range(500):
            x, start = empty(draw(1, 64), 24, 2 * draw(4, 100), 2 * draw(4, 100)), draw(0, 7)
            step(functools.partial(LAYERS[name], start=start), x)
    return len(variants)


MOST_KERNELS = 64  # for one layer, forward and backward, as the manual states
LAYERS = {
    "channel_shuffle": lambda x, start: TF.channel_shuffle(x, 2),
    "cat_shuffle": lambda x, start: TF.cat_shuffle([x, x], 2),
    "pixel_shuffle": lambda x, start: TF.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x, start: TF.pixel_unshuffle(x, 2),
    "slice": lambda x, start: TF.slice(x, [3], [start], [-1]),
    "slices": lambda x, start: TF.slices(x, FOCUS, cat_dim=1),
    "divide": lambda x, start: TF.divide(x, x.mean((2, 3), keepdim=True)),
    "conv2d": lambda x, start: TF.conv2d(x, x.sum(0)[:, None, :3, :3].clone(), padding=1, groups=24),
    "conv2d, channels_last": lambda x, start: LAYERS["conv2d"](x.contiguous(memory_format=torch.channels_last), start),
    "batch_norm_act": lambda x, start: TF.batch_norm_act(x, None, None, training=True, activation="relu"),
    "batch_norm_act_conv2d, channels_last": lambda x, start: TF.batch_norm_act_conv2d(
        x.contiguous(memory_format=torch.channels_last),
        None,
        None,
        training=True,
        conv_weight=x.sum(0)[:, None, :3, :3].clone(),
        padding=1,
        groups=24,
    ),
    "conv1d": lambda x, start: TF.conv1d(
        x[:, :, 0].clone(), x.sum((0, 2))[:, None, :4].clone(), None, 1, "causal", 1, 24
    ),
    "conv2d, large": lambda x, start: TF.conv2d(x, x.sum(0)[:, None, :8, :8].clone(), padding=4, groups=24),
}


@pytest.mark.parametrize("name", LAYERS)
def test_five_hundred_shapes_need_a_bounded_number_of_kernels(name):
    assert 0 < variants_over_shapes(name) <= MOST_KERNELS


def test_new_batch_sizes_and_slice_starts_stop_compiling():
    def calls():
        for count in range(1, 51):
            step(lambda x: TF.channel_shuffle(x, 2), empty(64 + count, 116, 7, 7))
            step(functools.partial(TF.slice, axes=[1], starts=[2 * count + 1], ends=[-1]), empty(1024, 512))

    assert len({kernel.kernel.hash for kernel in compiled_by(calls)}) <= 26
