"""Trains a small network on scikit-learn's digits, through every family of kernels and in plain PyTorch.

Without a GPU the kernels are compiled for an H100, and an emulator runs that code.
"""

import argparse
import collections
import contextlib
import copy
import sys
import time
from collections.abc import Iterable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

from tilegrad.harness import Unsupported, emulated
from tilegrad.harness.commands import restart
from tilegrad.layers import backend, convert
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.compat import INTERPRETING, record_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TESTED = 360
Batch = tuple[Tensor, Tensor]


class Unit(nn.Module):
    """Transforms half of the channels, shuffles them with the other half, and normalises each image."""

    def __init__(self, channels: int, size: int, dilation: int = 1) -> None:
        super().__init__()
        half = channels // 2
        depthwise = nn.Conv2d(half, half, size, padding="same", dilation=dilation, groups=half)
        self.branch = nn.Sequential(depthwise, nn.Conv2d(half, half, 1), nn.GELU())
        self.shuffle = nn.ChannelShuffle(2)
        self.uses_tilegrad = False  # for the slices and the division, which `convert` cannot see

    def forward(self, x: Tensor) -> Tensor:
        halves = [(slice(None), slice(None, x.shape[1] // 2)), (slice(None), slice(x.shape[1] // 2, None))]
        kept, changed = TF.slices(x, halves, view=True) if self.uses_tilegrad else (x[half] for half in halves)
        x = self.shuffle(torch.cat((kept, self.branch(changed)), 1))
        scale = torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True) / x[0].numel() ** 0.5 + 1e-3
        return TF.divide(x, scale) if self.uses_tilegrad else x / scale


def networks(channels: int, side: int) -> tuple[nn.Module, nn.Module]:
    """The same network twice: with tilegrad, and without."""
    depthwise = nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels, bias=False)
    run = [nn.BatchNorm2d(channels), nn.SiLU(), depthwise, nn.BatchNorm2d(channels), nn.GELU()]  # These five fuse.
    stem = [nn.Conv2d(1, channels, 3, padding=1, bias=False), *run]
    units = [Unit(channels, 3), Unit(channels, 9), Unit(channels, 2, dilation=2)]
    mixer = nn.Conv1d(channels, channels, 3, padding=1, groups=channels)
    head = [nn.AvgPool2d(side // 8), nn.Flatten(2), mixer, nn.Flatten(), nn.Linear(channels * 16, 10)]
    plain = nn.Sequential(*stem, *units, *head).to(DEVICE, memory_format=torch.channels_last)
    ours = convert(copy.deepcopy(plain))
    for unit in ours.modules():
        if isinstance(unit, Unit):
            unit.uses_tilegrad = True
    return ours, plain


def digits(side: int, batch: int, steps: int) -> tuple[list[Batch], Batch]:
    """Batches to train on, and digits that none of them holds."""
    data, order = load_digits(), torch.randperm(1797)
    images = nn.functional.interpolate(torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 0.6, side)
    images, labels = images.to(DEVICE), torch.tensor(data.target, device=DEVICE)
    picks = [order[TESTED:][torch.randperm(len(order) - TESTED)[:batch]] for _ in range(steps)]
    return [(images[pick], labels[pick]) for pick in picks], (images[order[:TESTED]], labels[order[:TESTED]])


def train(model: nn.Module, batches: Iterable[Batch], autocast: bool = False) -> Tensor:
    """The loss at each step."""
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for images, labels in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def train_through_kernels(steps: int) -> None:
    (ours, plain), (batches, tested) = networks(8, 8), digits(8, 32, steps)
    device = emulated(90) if DEVICE == "cpu" and not INTERPRETING else contextlib.nullcontext()
    with device, backend("triton"), record_launches() as launches:
        losses, our_accuracy = train(ours, tqdm(batches, "training")), accuracy(ours, *tested)
    gap = (losses - train(plain, batches)).abs().max()
    print(f"Accuracy on {TESTED} unseen digits: {our_accuracy:.1%} (plain PyTorch: {accuracy(plain, *tested):.1%})")
    print(f"Largest gap to plain PyTorch's loss in {steps} steps: {gap:.1e}")
    print("Kernels launched:", ", ".join(f"{name} x{count}" for name, count in collections.Counter(launches).items()))


def time_default_settings(channels: int, side: int, batch: int) -> None:
    """On enlarged digits, so that the layers have enough work, in channels_last under autocast."""
    torch.backends.cudnn.benchmark = True
    batches, milliseconds = digits(side, batch, 10)[0], []
    for model in networks(channels, side):
        train(model, batches[:2], autocast=True)  # compiles
        torch.cuda.synchronize()
        start = time.perf_counter()
        train(model, batches, autocast=True)
        torch.cuda.synchronize()
        milliseconds.append((time.perf_counter() - start) * 1e3 / len(batches))
    ours, plain = milliseconds
    print(f"A step of a larger network, by default: {ours:.2f} ms; plain PyTorch {plain:.2f} ms; {plain / ours:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--timed", type=int, nargs=3, default=(128, 64, 256), metavar=("CHANNELS", "SIDE", "BATCH"))
    options = parser.parse_args()
    if INTERPRETING:
        print("The kernels run in Triton's interpreter. Nothing is timed.")
    elif DEVICE == "cpu":
        print("There is no GPU: the kernels are compiled for sm_90, and an emulator runs that code. Nothing is timed.")
    torch.manual_seed(0)
    try:
        train_through_kernels(max(1, options.steps))
    except Unsupported as error:
        print(f"The emulator cannot run what this Triton compiles: {error}")
        restart(sys.argv, interpreting=True)
    if DEVICE == "cuda" and not INTERPRETING:
        time_default_settings(*options.timed)


if __name__ == "__main__":
    main()
