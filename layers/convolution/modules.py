"""`Conv2d`, and the rule by which a converted one leaves small inputs to PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilegrad.layers.convolution.functions import computed_in, conv2d, geometry_of
from tilegrad.layers.convolution.ops import ONLY_FILTER, ONLY_INPUT, filter_settings
from tilegrad.layers.core import compat, routing
from tilegrad.layers.core.operator import ONE
from tilegrad.triton_kernels.convolution.geometry import output_layout
from tilegrad.triton_kernels.convolution.planning import plan_filter_grad, plan_forward, plan_input_grad
from tilegrad.triton_kernels.launch import MAX_PLANS, Plan, on_clear, signature_for
from tilegrad.triton_kernels.layout import layout_of
from tilegrad.triton_kernels.primitives import FLOATS

# Host time that this layer is taken to cost over `nn.Conv2d`. Beside an H100, a Function with no checks at all cost a
# training step 150 us; the rest, and the figure for a forward pass alone, are estimates.
TRAINING_OVERHEAD_US = 200
INFERENCE_OVERHEAD_US = 50

_savings: dict[tuple[Any, ...], tuple[float, float]] = {}
on_clear(_savings.clear)


class Conv2d(nn.Conv2d):
    """A drop-in `nn.Conv2d` with faster depthwise kernels and a double backward that does not loop over groups."""

    may_step_aside = False  # `convert` sets it.

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._conv_forward(input, self.weight, self.bias)
        else:
            weight = self.weight
            if self.steps_aside(input, weight) or weight.dtype not in FLOATS or 0 in weight.shape:
                return self._conv_forward(input, weight, self.bias)
            if self.padding_mode == "zeros":
                return conv2d(input, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
            padded = F.pad(input, compat.explicit_padding(self), mode=self.padding_mode)
            return conv2d(padded, weight, self.bias, self.stride, 0, self.dilation, self.groups)

    @torch.jit.unused
    def steps_aside(self, x: Tensor, weight: Tensor) -> bool:
        """Whether a converted layer calls PyTorch directly, because its kernels would save less than it costs."""
        if not self.may_step_aside or routing.state.route.backend != "auto":
            return False
        if not routing.on_gpu(x):
            return True
        if is_dynamo_compiling():
            return False
        if not compat.has_plain_types((x,)):
            return True
        key = x.shape, x.stride(), computed_in(x), x.device, weight.shape, self.stride, self.padding, self.dilation
        try:
            forward, step = _savings[key]
        except TypeError:  # A setting has been replaced by a list.
            return True
        except KeyError:
            if len(_savings) >= MAX_PLANS:
                _savings.clear()
            saved = {part: max(plan.saved_us, 0) for part, plan in self.plans(x).items()}
            forward, step = _savings[key] = saved.get("forward", 0), sum(saved.values())
        if step > TRAINING_OVERHEAD_US if torch.is_grad_enabled() else forward > INFERENCE_OVERHEAD_US:
            return False
        return not (step and routing.is_capturing())

    @torch.jit.unused
    def plans(self, x: Tensor) -> dict[str, Plan]:
        """The plans of the parts that have a kernel for this input; none if it is not a batch that kernels take."""
        weight, dtype = self.weight, computed_in(x)
        if x.dim() != 4 or dtype not in FLOATS or x.shape[1] != self.in_channels or compat.is_jit_tracing():
            return {}
        try:
            geometry = geometry_of(x.shape, weight.shape, self.stride, self.padding, self.dilation, self.groups)
        except ValueError:  # PyTorch will say what is wrong, as it did before the layer was converted.
            return {}
        source, filters = layout_of(x)._replace(dtype=dtype), layout_of(weight)
        backward = signature_for([output_layout(geometry, source, weight.shape), source, filters], x.device)
        plans = {}
        if weight.shape[1] == 1:
            plans["forward"] = plan_forward.cached(geometry, ONE, signature_for([source, filters, None], x.device))
            plans["input gradient"] = plan_input_grad.cached(geometry, ONLY_INPUT, backward)
        settings = filter_settings(geometry, dtype, weight)
        return plans | {"filter gradient": plan_filter_grad.cached(settings, ONLY_FILTER, backward)}
