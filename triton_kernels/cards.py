"""What planners need to know of a GPU, and the stand-in that tools put in place of one."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # as in 90 for an H100
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    name: str


# The best known card of each architecture, by its short name. The driver's name is what tuning tables go by.
KNOWN_CARDS = {
    "A100": Card(80, 108, 163 * 1024, "NVIDIA A100-SXM4-80GB"),
    "RTX 3090": Card(86, 82, 99 * 1024, "NVIDIA GeForce RTX 3090"),
    "RTX 4090": Card(89, 128, 99 * 1024, "NVIDIA GeForce RTX 4090"),
    "H100": Card(90, 132, 227 * 1024, "NVIDIA H100 80GB HBM3"),
    "B200": Card(100, 148, 227 * 1024, "NVIDIA B200"),
}
CARDS = {card.capability: card for card in KNOWN_CARDS.values()}
H100 = CARDS[90]
BYTES_PER_US = 3e6  # of an H100's memory


class StandIn(NamedTuple):
    """A card that is not there. Kernels are planned for it, and may be forced on tensors that are on no GPU."""

    card: Card
    launch: Callable[[Any, tuple[Any, ...]], None] | None = (
        None  # gets each `Launch` and its tensors, in Triton's place
    )
    as_gpu: bool = False  # whether "auto" too takes such tensors, meta ones included, for a GPU's
    is_capturing: bool = False  # as if into a CUDA graph
    has_tables: bool = False  # whether the card's own tuning tables count


host = SimpleNamespace(stand_in=None, is_always_full=False)  # `launch.standing_in` and `launch.as_if_large` set them.


def card_of(device: torch.device) -> Card:
    card = _card_of(device)
    return card._replace(multiprocessors=0) if host.is_always_full else card


def _card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return host.stand_in.card if host.stand_in else H100
    found = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(found, "shared_memory_per_block_optin", found.shared_memory_per_block)  # ROCm has no opt-in.
    return Card(10 * found.major + found.minor, found.multi_processor_count, shared_bytes, found.name)
