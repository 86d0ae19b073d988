"""A convolution and its gradients in plain PyTorch. Each computes in the dtype of x, whatever autocast says by then."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegrad.layers.core import compat
from tilegrad.triton_kernels.convolution.geometry import Geometry, Gradients

_ONEDNN_DTYPES = torch.float32, torch.bfloat16
_LONG_FILTER = 32


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    is_autocast = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_autocast else contextlib.nullcontext()


def evenly_padded(geometry: Geometry, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """ATen pads both sides alike, so `x` gets the rest of the padding first; or all of it, if that follows its size."""
    sides = 2 * (x.dim() - 2)
    if geometry.padding_follows_size and compat.is_recording():
        return F.pad(x, (geometry.left, geometry.right, geometry.top, geometry.bottom)[:sides]), (0, 0)
    rows, columns = min(geometry.top, geometry.bottom), min(geometry.left, geometry.right)
    rest = geometry.left - columns, geometry.right - columns, geometry.top - rows, geometry.bottom - rows
    return (x if rest == (0, 0, 0, 0) else F.pad(x, rest[:sides])), (rows, columns)


def _like(parameter: Any, x: Tensor) -> Any:
    """Under autocast, parameters arrive in float32 so that a kernel can read them in place."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(x.dtype)


def in_format(geometry: Geometry, out: Tensor) -> Tensor:
    if out.dim() == 3 and geometry.channels_last:
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return out.contiguous(memory_format=torch.channels_last if geometry.channels_last else torch.contiguous_format)


def _as_maps(geometry: Geometry, x: Tensor, weight: Tensor, in_place: bool) -> tuple[Geometry, Tensor, Tensor, int]:
    """A sequence and its filters with an axis of length 1, and that axis. ATen would never read a view `in_place`.

    At stride 1 oneDNN's depthwise kernels take a tall filter but no wide one: a step is 2 to 9 times as fast so.
    """
    has_onednn = x.is_cpu and x.dtype in _ONEDNN_DTYPES
    x = x if in_place and (has_onednn or not x.is_cpu) else x.contiguous()
    is_plain = weight.shape[1] == geometry.column_stride == geometry.column_dilation == 1
    if not (has_onednn and not compat.is_recording() and is_plain):
        return geometry, x.unsqueeze(2), weight.unsqueeze(2), 2
    column = x.unsqueeze(3) if x.is_contiguous() else x.transpose(1, 2).unsqueeze(2).permute(0, 3, 1, 2)
    return geometry.turned(), column, weight.unsqueeze(3), 3


def convolve(geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() == 3:
        lifted, x, weight, axis = _as_maps(geometry, x, weight, in_place=geometry.channels_last)
        return in_format(geometry, convolve(lifted, x, weight, bias).squeeze(axis))
    padded, padding = evenly_padded(geometry, x)
    with _without_autocast(x):
        settings = geometry.strides, padding, geometry.dilations, geometry.groups
        return F.conv2d(padded, _like(weight, x), _like(bias, x), *settings)


def convolve_transposed(geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with _without_autocast(x):
        settings = (
            geometry.strides,
            (geometry.top, geometry.left),
            geometry.output_padding,
            geometry.groups,
            geometry.dilations,
        )
        return F.conv_transpose2d(x, _like(weight, x), _like(bias, x), *settings)


def gradients(geometry: Geometry, needs: Gradients, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    if x.dim() == 3:
        return _sequence_gradients(geometry, needs, grad, x, weight)
    dx = dw = dbias = None
    if needs.weight and not needs.x and compat.is_recording():
        dw = _filter_gradient_by_convolution(geometry, grad, x, weight.shape)
    elif needs.x or needs.weight:
        padded, padding = evenly_padded(geometry, x)
        settings = geometry.strides, padding, geometry.dilations, False, (0, 0), geometry.groups
        mask = needs.x, needs.weight, False
        dx, dw, _ = torch.ops.aten.convolution_backward(_like(grad, x), padded, _like(weight, x), None, *settings, mask)
        if needs.x and padded is not x:
            dx = dx.narrow(2, geometry.top - padding[0], x.shape[2]).narrow(3, geometry.left - padding[1], x.shape[3])
    if needs.bias:
        dbias = grad.sum((0, 2, 3), dtype=weight.dtype)
    return Gradients(dx if needs.x else None, _like(dw, weight) if needs.weight else None, dbias)


def _sequence_gradients(geometry: Geometry, needs: Gradients, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    """On a CPU a grouped filter's gradient is up to 4 times as slow in channels_last, or with a vocoder's 41 taps."""
    is_grouped = x.is_cpu and weight.shape[1] > 1 and geometry.groups > 1
    is_long = is_grouped and x.dtype == torch.float32 and x.shape[0] > 0 and weight.shape[2] >= _LONG_FILTER
    geometry, x, weight, axis = _as_maps(geometry, x, weight, in_place=geometry.channels_last and not is_grouped)
    dx, dw, dbias = gradients(
        geometry, needs._replace(weight=needs.weight and not is_long), grad.unsqueeze(axis), x, weight
    )
    if needs.weight and is_long:
        dw = _filter_gradient_by_convolution(geometry, grad.unsqueeze(axis), x, weight.shape)
    return Gradients(dx.squeeze(axis) if needs.x else None, dw.squeeze(axis) if needs.weight else None, dbias)


def _filter_gradient_by_convolution(geometry: Geometry, grad: Tensor, x: Tensor, filter_shape: Any) -> Tensor:
    """Traces and ONNX have no `convolution_backward`. It is a convolution of x by grad, with images for channels."""
    padded, padding = evenly_padded(geometry, x)
    by_channel = padded.unflatten(1, (geometry.groups, filter_shape[1])).permute(2, 1, 0, 3, 4).flatten(1, 2)
    with _without_autocast(x):
        dw = F.conv2d(
            by_channel, grad.transpose(0, 1), None, geometry.dilations, padding, geometry.strides, geometry.groups
        )
    return dw.transpose(0, 1)[:, :, : filter_shape[2], : filter_shape[3]]
