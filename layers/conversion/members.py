"""What may fuse with what: the layers that can be members of a run, and what a run reads from each."""

from typing import Any

from torch import nn

from tilegrad.layers.convolution import redirect
from tilegrad.layers.convolution.modules import Conv2d
from tilegrad.layers.convolution.stock import has_stock_padding
from tilegrad.layers.core.compat import is_called_plainly, tensors_of

# By exact class, since a subclass may compute anything. Modules for other libraries' layers add theirs.
NORM_RANKS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
NORMS_WITH_ACTIVATION: set[type] = set()  # in their attributes `drop` and `act`
ACTIVATIONS: dict[type, str | None] = {
    nn.Identity: None,
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
}
CONVOLUTIONS = (nn.Conv2d, Conv2d)
OTHER = "other"


def activation_of(layer: Any) -> str | None:
    """Its name; None for the identity; OTHER for a layer that no run can take the place of."""
    name = ACTIVATIONS.get(type(layer), OTHER)
    if name is OTHER or not is_called_plainly(layer):
        return OTHER
    if name == "gelu" and getattr(layer, "approximate", "none") != "none":
        return OTHER
    return OTHER if name == "relu6" and (layer.min_val, layer.max_val) != (0, 6) else name


def own_activation(norm: Any) -> str | None:
    if type(norm) not in NORMS_WITH_ACTIVATION:
        return None
    return activation_of(norm.act) if activation_of(norm.drop) is None else OTHER


def is_norm(layer: Any, rank: int) -> bool:
    """Leaves its hooks to the caller, which may be the layer's own `forward`."""
    return rank in NORM_RANKS.get(type(layer), ())


def is_depthwise(layer: Any) -> bool:
    return (
        type(layer) in CONVOLUTIONS
        and layer.groups == layer.out_channels > 1
        and layer.padding_mode == "zeros"
        and has_stock_padding(layer.padding)
        and is_called_plainly(layer)
        and (redirect.is_redirected(layer) or redirect.has_stock_method(layer))
    )


def read_norm(norm: Any, activation: str | None) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Its `NormTensors` and settings for this call, as `nn.BatchNorm2d.forward` picks them."""
    weight, bias, mean, variance, counter = tensors_of(norm, _NORM_TENSORS)
    training, momentum = norm.training, norm.momentum
    if not (training and norm.track_running_stats):
        counter = None
        if training:
            mean = variance = None
    if momentum is None and counter is None:
        momentum = 0.0
    uses_batch = training or (mean is None and variance is None)
    return (weight, bias, mean, variance, counter), (uses_batch, momentum, norm.eps, activation)


_NORM_TENSORS = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


def read_convolution(layer: Any) -> tuple[Any, tuple[Any, ...]]:
    return tensors_of(layer, ("weight", "bias")), (layer.stride, layer.padding, layer.dilation, layer.groups)
