"""A convolution and its gradients in plain PyTorch. Each computes in the dtype of x, whatever autocast says by then."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegrad.layers.core import compat
from tilegrad.triton_kernels.convolution.geometry import Geometry, Gradients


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


def _as_maps(geometry: Geometry, sequence: Tensor) -> Tensor:
    """As ATen does it, except that a result in channels_last needs no copy of a transposed view."""
    return (sequence if geometry.channels_last else sequence.contiguous()).unsqueeze(2)


def convolve(geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() == 3:
        return in_format(geometry, convolve(geometry, _as_maps(geometry, x), weight.unsqueeze(2), bias).squeeze(2))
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
        dx, dw, dbias = gradients(geometry, needs, grad.unsqueeze(2), _as_maps(geometry, x), weight.unsqueeze(2))
        return Gradients(dx.squeeze(2) if needs.x else None, dw.squeeze(2) if needs.weight else None, dbias)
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


def _filter_gradient_by_convolution(geometry: Geometry, grad: Tensor, x: Tensor, filter_shape: Any) -> Tensor:
    """Traces and ONNX have no `convolution_backward`. It is a convolution of x by grad, with images for channels."""
    padded, padding = evenly_padded(geometry, x)
    by_channel = padded.unflatten(1, (geometry.groups, filter_shape[1])).permute(2, 1, 0, 3, 4).flatten(1, 2)
    with _without_autocast(x):
        dw = F.conv2d(
            by_channel, grad.transpose(0, 1), None, geometry.dilations, padding, geometry.strides, geometry.groups
        )
    return dw.transpose(0, 1)[:, :, : filter_shape[2], : filter_shape[3]]
