"""Trains a small ShuffleNet-style network on scikit-learn's digits, through tilegrad's kernels and in plain PyTorch."""

import argparse
import collections
import copy
import os
import time

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

from sklearn.datasets import load_digits  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from tqdm import tqdm  # noqa: E402

from tilegrad.layers import ChannelShuffle, Divide, Slice, backend  # noqa: E402
from tilegrad.triton_kernels.compat import record_launches  # noqa: E402


class Unit(nn.Module):
    """Transforms half of the channels, shuffles them with the other half, and normalises each image."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.half_channels = half = channels // 2
        self.kept, self.changed = Slice([1], [0], [half]), Slice([1], [half], [channels])
        self.branch = nn.Sequential(
            nn.Conv2d(half, half, 3, padding=1, groups=half), nn.Conv2d(half, half, 1), nn.GELU()
        )
        self.shuffle, self.divide = ChannelShuffle(2), Divide()
        self.plain = False

    def forward(self, x: Tensor) -> Tensor:
        if self.plain:
            x = torch.cat((x[:, : self.half_channels], self.branch(x[:, self.half_channels :])), 1)
            x = nn.functional.channel_shuffle(x, 2)
            return x / scale_of(x)
        x = self.shuffle(torch.cat((self.kept(x), self.branch(self.changed(x))), 1))
        return self.divide(x, scale_of(x))


def scale_of(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True) / x[0].numel() ** 0.5 + 1e-3


def network(channels: int, side: int) -> nn.Module:
    stem = [nn.Conv2d(1, channels, 3, stride=2, padding=1), nn.GELU()]
    head = [nn.AvgPool2d(side // 8), nn.Flatten(), nn.Linear(channels * 16, 10)]
    return nn.Sequential(*stem, Unit(channels), Unit(channels), *head)


def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]], label: str) -> tuple[Tensor, float]:
    """The loss at each step, and the seconds that a step took once the kernels were compiled."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses, clock = [], []
    for step, (images, labels) in enumerate(tqdm(batches, label)):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
        if step in (1, len(batches) - 1):
            loss.item()  # waits for the GPU
            clock.append(time.perf_counter())
    return torch.stack(losses), (clock[-1] - clock[0]) / max(1, len(batches) - 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200 if ON_GPU else 80)
    steps = max(3, parser.parse_args().steps)
    # On a GPU the images are enlarged, so that the layers have enough work to show their speed.
    device, channels, side, batch = ("cuda", 128, 64, 256) if ON_GPU else ("cpu", 8, 8, 32)
    if not ON_GPU:
        print("There is no GPU: the same kernels run in Triton's interpreter, on a small network. Nothing is timed.")

    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None] / 8 - 0.6
    images, labels = nn.functional.interpolate(images, side), torch.tensor(digits.target, device=device)
    order = torch.randperm(len(images), device=device)
    tested, trained = order[:360], order[360:]
    picks = [trained[torch.randperm(len(trained), device=device)[:batch]] for _ in range(steps)]
    batches = [(images[pick], labels[pick]) for pick in picks]

    ours = network(channels, side).to(device)
    plain = copy.deepcopy(ours)
    for unit in plain.modules():
        if isinstance(unit, Unit):
            unit.plain = True

    def accuracy(model: nn.Module) -> float:
        with torch.no_grad():
            return (model(images[tested]).argmax(1) == labels[tested]).float().mean().item()

    with backend("triton"), record_launches() as launches:
        losses, seconds = train(ours, batches, "tilegrad")
        our_accuracy = accuracy(ours)
    plain_losses, plain_seconds = train(plain, batches, "PyTorch")

    print(f"Accuracy on {len(tested)} unseen digits: {our_accuracy:.1%} (plain PyTorch: {accuracy(plain):.1%})")
    print("Kernels launched:", ", ".join(f"{name} x{count}" for name, count in collections.Counter(launches).items()))
    print(f"Largest gap to plain PyTorch's loss in {steps} steps: {(losses - plain_losses).abs().max():.1e}")
    if ON_GPU:
        print(
            f"A step: {seconds * 1e3:.2f} ms against {plain_seconds * 1e3:.2f}; speed-up {plain_seconds / seconds:.2f}x"
        )


if __name__ == "__main__":
    main()
