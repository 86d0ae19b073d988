"""The convolutions of the benchmark. Each one's module is PyTorch's layer, converted, and so may step aside."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tilegrad import layers
from tilegrad.bench.operation import Function, Operation
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.layout import Ints

PHASES = "forward", "input_grad", "filter_grad", "step", "second"


def _operation(
    shape: Ints, layer: Any, function: Function, eager: Function, autocast: int, steps: Any = None
) -> Operation:
    """`layer` makes PyTorch's. Of its output, only the first `steps` are kept."""

    def cropped(call: Function) -> Function:
        return call if steps is None else lambda *inputs: call(*inputs)[..., :steps]

    def module(x: Tensor, *parameters: nn.Parameter) -> Function:
        converted = layers.convert(layer(device="meta"))
        converted.weight, converted.bias = (*parameters, None)[:2]
        return cropped(lambda x, *_: converted(x))

    shapes = [shape, *(tuple(parameter.shape) for parameter in layer(device="meta").parameters())]
    return Operation(shapes, function, cropped(eager), module, PHASES, bool(autocast))


def _pair(filter: int | Ints) -> tuple[int, int]:
    height, width = (filter, filter) if isinstance(filter, int) else filter
    return height, width


def conv1d(
    shape: Ints,
    filter: int = 4,
    causal: int = 1,
    dilation: int = 1,
    group_channels: int = 1,
    bias: int = 1,
    autocast: int = 0,
) -> Operation:
    """PyTorch has no causal padding, so its side pads both ends and crops one, as Mamba does."""
    (_, channels, steps), reach = shape, dilation * (filter - 1)
    options: dict[str, Any] = {
        "padding": reach if causal else reach // 2,
        "dilation": dilation,
        "groups": channels // group_channels,
    }
    layer = partial(nn.Conv1d, channels, channels, filter, bias=bool(bias), **options)
    function = partial(partial(TF.conv1d, **options), padding="causal" if causal else options["padding"])
    return _operation(shape, layer, function, partial(F.conv1d, **options), autocast, steps if causal else None)


def conv2d(
    shape: Ints,
    filter: int | Ints = 3,
    stride: int = 1,
    group_channels: int = 1,
    bias: int = 0,
    autocast: int = 0,
    dilation: int = 1,
    multiplier: int = 1,
) -> Operation:
    channels, padding = shape[1], tuple(dilation * (side // 2) for side in _pair(filter))
    options: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": channels // group_channels,
    }
    layer = partial(nn.Conv2d, channels, channels * multiplier, _pair(filter), bias=bool(bias), **options)
    return _operation(shape, layer, partial(TF.conv2d, **options), partial(F.conv2d, **options), autocast)


def conv_transpose2d(
    shape: Ints, filter: int = 4, stride: int = 2, group_channels: int = 1, bias: int = 0, autocast: int = 0
) -> Operation:
    """It enlarges a map by its stride."""
    channels, padding = shape[1], max(0, filter - stride + 1) // 2
    extra = 2 * padding + stride - filter
    options: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "output_padding": extra,
        "groups": channels // group_channels,
    }
    layer = partial(nn.ConvTranspose2d, channels, channels, filter, bias=bool(bias), **options)
    function, eager = partial(TF.conv_transpose2d, **options), partial(F.conv_transpose2d, **options)
    return _operation(shape, layer, function, eager, autocast)
