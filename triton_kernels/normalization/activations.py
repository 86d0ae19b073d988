"""The activations and their derivatives. At a knee and at NaN they give what PyTorch's give."""

from __future__ import annotations

from tilegrad.triton_kernels.compat import inline, tl
from tilegrad.triton_kernels.primitives import INTERPRETED

ACTIVATIONS = (None, "relu", "relu6", "silu", "hardswish", "gelu")


@inline
def _exp(z: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Of z * FACTOR. `tl.exp` spends three more instructions on subnormal results, which no activation needs."""
    if INTERPRETED or z.dtype == tl.float64:
        power = tl.exp(z * FACTOR)
    else:
        power = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [z * (FACTOR * 1.4426950408889634)], tl.float32, True, 1
        )
    return power


@inline
def _reciprocal(value: tl.tensor) -> tl.tensor:
    if INTERPRETED or value.dtype == tl.float64:
        reciprocal = 1 / value
    else:
        reciprocal = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1)
    return reciprocal


@inline
def _sigmoid(z: tl.tensor) -> tl.tensor:
    return _reciprocal(1 + _exp(z, -1.0))


@inline
def _bell(z: tl.tensor) -> tl.tensor:
    return _exp(z * z, -0.5)


@inline
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    """In float32, by Abramowitz and Stegun's 26.2.17. It is within 7.5e-8, in a third of the instructions of `erf`."""
    if z.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    else:
        t = _reciprocal(1 + 0.2316419 * tl.abs(z))
        tail = (
            _bell(z) * t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714))))
        )
        cdf = tl.where(z < 0, tail, 1 - tail)
    return cdf


@inline
def _relu(z: tl.tensor) -> tl.tensor:
    return tl.maximum(z, 0.0, tl.PropagateNan.ALL)


@inline
def _relu6(z: tl.tensor) -> tl.tensor:
    return tl.minimum(_relu(z), 6.0, tl.PropagateNan.ALL)


@inline
def activate(z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        z = _relu(z)
    elif ACTIVATION == "relu6":
        z = _relu6(z)
    elif ACTIVATION == "silu":
        z = z * _sigmoid(z)
    elif ACTIVATION == "hardswish":
        z = z * (_relu6(z + 3) * 0.16666666666666666)
    elif ACTIVATION == "gelu":
        z = z * _normal_cdf(z)
    return z


@inline
def through_activation(grad: tl.tensor, z: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of `z`, from that of `activate(z)`."""
    if ACTIVATION == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif ACTIVATION == "relu6":
        grad = tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif ACTIVATION == "silu":
        sigmoid = _sigmoid(z)
        grad = grad * (sigmoid + z * sigmoid * (1 - sigmoid))
    elif ACTIVATION == "hardswish":
        grad = tl.where(z <= -3, 0.0, tl.where(z < 3, grad * (z * 0.3333333333333333 + 0.5), grad))
    elif ACTIVATION == "gelu":
        grad = grad * (_normal_cdf(z) + z * _bell(z) * 0.3989422804014327)
    return grad
