"""An R1 gradient penalty through a depthwise critic. PyTorch's double backward runs a convolution for each group."""

import copy

import torch
from torch import nn

from tilegrad.layers import convert


def r1_step(critic: nn.Module, real: torch.Tensor) -> tuple[float, int]:
    """The penalty, and how many convolutions PyTorch ran for it."""
    real = real.detach().requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scores = critic(real)
        [slopes] = torch.autograd.grad(scores.sum(), real, create_graph=True)
        penalty = slopes.square().sum((1, 2, 3)).mean()
        (nn.functional.softplus(-scores).mean() + 5 * penalty).backward()
    return penalty.item(), sum(
        event.name in ("aten::convolution", "aten::convolution_backward") for event in profile.events()
    )


def main() -> None:
    torch.manual_seed(0)
    device, width = "cuda" if torch.cuda.is_available() else "cpu", 64
    layers: list[nn.Module] = [nn.Conv2d(3, width, 1)]
    for _ in range(3):
        layers += [nn.Conv2d(width, width, 3, 2, 1, groups=width), nn.SiLU(), nn.Conv2d(width, width, 1)]
    untouched = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * 16, 1)).to(device)
    converted = convert(copy.deepcopy(untouched), double_backward=True)
    real = torch.randn(8, 3, 32, 32, device=device)
    for name, critic in (("untouched", untouched), ("converted", converted)):
        penalty, convolutions = r1_step(critic, real)
        print(f"{name}: penalty {penalty:.3e}, {convolutions} calls of PyTorch's convolutions")


if __name__ == "__main__":
    main()
