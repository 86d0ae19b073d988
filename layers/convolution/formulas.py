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
    if geometry.padding_follows_size and compat.is_recording():
        return F.pad(x, (geometry.left, geometry.right, geometry.top, geometry.bottom)), (0, 0)
    rows, columns = min(geometry.top, geometry.bottom), min(geometry.left, geometry.right)
    rest = geometry.left - columns, geometry.right - columns, geometry.top - rows, geometry.bottom - rows
    return (x if rest == (0, 0, 0, 0) else F.pad(x, rest)), (rows, columns)


def _like(parameter: Any, x: Tensor) -> Any:
    """Under autocast, parameters arrive in float32 so that a kernel can read them in place."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(x.dtype)


def convolve(geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padded, padding = evenly_padded(geometry, x)
    with _without_autocast(x):
        settings = geometry.strides, padding, geometry.dilations, geometry.groups
        return F.conv2d(padded, _like(weight, x), _like(bias, x), *settings)


def gradients(geometry: Geometry, needs: Gradients, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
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
