"""Converts a torchvision model with one line, and times a training step: eagerly, and on a GPU as a CUDA graph."""

import argparse
import copy
from collections.abc import Callable

import torch
import torchvision
from torch.utils.benchmark import Timer

from tilegrad.layers import convert, explain


def step_of(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], object]:
    def step() -> object:
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda, cache_enabled=False):
            loss = model(x).float().square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    return step


def graphed(step: Callable[[], object]) -> Callable[[], object]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mobilenet_v2")
    parser.add_argument("--batch", type=int, default=128 if torch.cuda.is_available() else 2)
    parser.add_argument("--side", type=int, default=224)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    x = torch.randn(options.batch, 3, options.side, options.side, device=device)

    untouched = torchvision.models.get_model(options.model).to(device)
    converted = convert(copy.deepcopy(untouched))  # the one line

    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        explain(converted, x)
    ways = {"eager": lambda step: step} | ({"CUDA graph": graphed} if x.is_cuda else {})
    for name, prepare in ways.items():
        before, after = (
            Timer("step()", globals={"step": prepare(step_of(m, x))}).timeit(5).mean for m in (untouched, converted)
        )
        print(
            f"{name} on {device}: {before * 1e3:.1f} ms untouched, {after * 1e3:.1f} converted, {before / after:.2f}x"
        )


if __name__ == "__main__":
    main()
