"""What is exported, traced or scripted holds only PyTorch's operators, and is right on sizes that it has not seen."""

import io

import numpy as np
import pytest
import torch
from layer_cases import Plain, agree, sample, step
from support import assert_equal, rand
from torch import nn

from tilegrad import layers
from tilegrad.layers import functional as TF

WEIGHT = torch.linspace(-1, 1, 36).view(4, 1, 3, 3)
WINDOW = [2, -1], [1, -2], [100, 0], [1, -1]

# Each meets its example at a size where a bound is clamped, a padding is even or nothing is summed.
SIZE_DEPENDENT = {
    "an end past the example": lambda x: TF.slice(x, [3], [0], [16]),
    "a start before the input": lambda x: TF.slice(x, [3], [-6], [None]),
    "a negative step": lambda x: TF.slice(x, [3], [12], [-20], [-2]),
    "a bound from the shape": lambda x: TF.slice(x, [3], [0], [x.shape[3] // 2]),
    "windows": lambda x: TF.slices(x, [np.s_[..., :16], np.s_[..., -6:]], cat_dim=3),
    "slice_scatter": lambda x: TF.slice_scatter(x, 2 * TF.slice(x, *WINDOW), *WINDOW),
    "slice_grad": lambda x: TF.slice_grad(TF.slice(x, [3], [1], [16], [2]), x.shape, [3], [1], [16], [2]),
    "same padding": lambda x: TF.conv2d(x, WEIGHT, stride=2, padding="same", groups=4),
    "filter gradient": lambda x: TF.conv2d_grad_filter(x, grad=x, filter_shape=(4, 1, 3, 3), padding=1, groups=4),
    "broadcast sum": lambda x: TF.divide_grad(x, x[..., :1], x)[1],
    "shuffles": lambda x: TF.pixel_shuffle(TF.cat_shuffle([x, TF.channel_shuffle(x, 2)]), 2),
}


def in_onnxruntime(model_bytes):
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(model_bytes, providers=["CPUExecutionProvider"])
    return lambda x: [torch.from_numpy(out) for out in session.run(None, {session.get_inputs()[0].name: x.numpy()})]


def through_onnx(model, example, **options):
    program = torch.onnx.export(model.eval(), (example,), dynamo=True, verbose=False, **options)
    return in_onnxruntime(program.model_proto.SerializeToString())


def saved_and_loaded(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize("name", SIZE_DEPENDENT)
@pytest.mark.parametrize("exporter", ["onnx", "trace"])
def test_a_dynamic_axis_is_followed(exporter, name):
    function, example = SIZE_DEPENDENT[name], torch.rand(2, 4, 5, 9) + 1
    if exporter == "onnx":
        exported = through_onnx(Plain(function), example, dynamic_shapes=({3: "width"},))
    else:
        exported = torch.jit.trace(lambda x: [function(x)], example, strict=False, check_trace=False)
    for width in (4, 10, 21):
        x = torch.rand(2, 4, 5, width) + 1
        torch.testing.assert_close(exported(x), [function(x)])


def test_a_trace_keeps_a_sum_that_its_example_did_not_need():
    traced, inputs = torch.jit.trace(TF.divide_grad, (rand(1, 3),) * 3), (rand(4, 3), rand(1, 3), rand(4, 3))
    torch.testing.assert_close(traced(*inputs)[1], -(inputs[0] * inputs[2] / inputs[1]).sum(0, keepdim=True))


def test_the_tracing_onnx_exporter_follows_a_converted_models_dynamic_axes():
    unit = pytest.importorskip("torchvision").models.shufflenetv2.InvertedResidual
    model, file = nn.Sequential(unit(4, 8, 2), unit(8, 8, 1), nn.PixelShuffle(2)).eval(), io.BytesIO()
    x, axes = torch.rand(3, 4, 10, 6), {"x": {0: "n", 2: "h", 3: "w"}}
    want, example = model(x), torch.rand(1, 4, 8, 8)
    torch.onnx.export(layers.convert(model), (example,), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
    torch.testing.assert_close(in_onnxruntime(file.getvalue())(x), [want])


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
    (ours, stock), x = (model.cpu() for model in pair), sample().cpu()
    want = stock(x)
    torch.testing.assert_close(through_onnx(ours, sample().cpu())(x), list(want) if isinstance(want, tuple) else [want])


@pytest.mark.parametrize("compile_with", ["script", "trace"])
def test_torchscript_saves_and_loads(pair, compile_with):
    module = (
        torch.jit.script(pair[0]) if compile_with == "script" else torch.jit.trace(pair[0], sample(), check_trace=False)
    )
    agree((saved_and_loaded(module), pair[1]), lambda model: step(model, sample(3, 8)))


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (layers.Slice([1], [0], [2], decrease_axes=[1]), rand(2, 4), "must have length 1"),
        (layers.Slice([1, -1], [1, 1], [4, 4]), rand(2, 4), "an axis twice"),
        (layers.Slices([np.s_[:1, ..., 1:]]), rand(4), "at most the 1 axes"),
        (layers.CatShuffle(3), [rand(1, 4, 1)] * 2, "chunks must divide"),
        (layers.ChannelShuffle(3), rand(1, 4, 1), "groups must divide"),
        (layers.PixelUnshuffle(2), rand(1, 3, 4), "factor must divide"),
    ],
)
def test_a_scripted_layer_refuses_what_the_layer_refuses(layer, x, message):
    with pytest.raises(ValueError, match=message):
        layer(x)
    with pytest.raises(torch.jit.Error, match=message):
        torch.jit.script(layer)(x)


def test_a_scripted_layer_gives_the_layers_dtype_and_strides():
    divide, inputs = layers.Divide(axis=1), (rand(2, 3, dtype=torch.float16), rand())
    assert_equal(torch.jit.script(divide)(*inputs), divide(*inputs))
    x = sample(channels_last=True)
    for layer in (layers.ChannelShuffle(2), layers.PixelShuffle(2), layers.Slice([1], [1], [3])):
        assert torch.jit.script(layer)(x).stride() == layer(x).stride()
