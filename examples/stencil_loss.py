"""Solves Poisson's equation by descent on a five-point stencil loss. The five windows share one backward pass."""

import numpy as np
import torch

from tilegrad.layers import Slices

SIDE = 12
WINDOWS = np.s_[1:-1, 1:-1], np.s_[:-2, 1:-1], np.s_[2:, 1:-1], np.s_[1:-1, :-2], np.s_[1:-1, 2:]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stencil = Slices(WINDOWS, view=True)
    source = torch.ones(SIDE, SIDE, device=device)
    interior = torch.zeros(SIDE, SIDE, device=device, requires_grad=True)
    optimiser = torch.optim.LBFGS([interior], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        centre, up, down, left, right = stencil(torch.nn.functional.pad(interior, (1, 1, 1, 1)))
        residual = (up + down + left + right - 4 * centre + source).square().mean()
        residual.backward()
        return residual

    first = optimiser.step(loss)
    print(f"mean squared residual: {first.item():.1e} at first, {loss().item():.1e} at the end")


if __name__ == "__main__":
    main()
