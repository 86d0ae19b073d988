"""Plan once, launch many times.

A planner is plain Python on shapes, strides and dtypes. It fills a `Plan` with buffers and launches, which its caller
keeps. A later call costs one look-up, the allocations, and a call of each compiled kernel.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from tilegrad.triton_kernels import tuning
from tilegrad.triton_kernels.cards import Card, StandIn, card_of, host
from tilegrad.triton_kernels.compat import (
    INTERPRETING,
    Config,
    interpreted_launch,
    registers_and_stack,
    runner_of,
    tl,
    usage_when_loaded,
    without_collection,
)
from tilegrad.triton_kernels.layout import Ints, Layout, span_of, with_item

MAX_RANK = 16
MAX_PROGRAMS = 65535  # along the second axis of a grid
MAX_INT32_OFFSET = 2**31 - 2**24  # The margin keeps a last, partial tile and padded coordinates from wrapping.
REGISTER_STEPS = (64, 80, 96, 128, 168, 255)  # the most at which 8, 6, 5, 4, 3 and 2 programs share a multiprocessor
PROGRAM_REGISTERS = 2**16
ALIGNMENT = 16  # Triton compiles anew for pointers that are a multiple of it.
# Unless told otherwise Triton's floor and fmod flush subnormals to zero, and from 3.9 on it warns that it may stop
# fusing a multiply with an add.
ARITHMETIC = {"enable_reflect_ftz": False, "enable_fp_fusion": True}

Needs = tuple[bool, ...]  # which of an operation's results to compute
Signature = tuple[Any, ...]
Fetch = Callable[[list[Any]], Any]

_caches: list[Callable[[], None]] = [tuning.stored.cache_clear]


def on_clear(clear: Callable[[], None]) -> None:
    """Registers a cache of anything that follows from the tuning tables or from earlier plans."""
    _caches.append(clear)


def clear_caches() -> None:
    """Forgets all plans, and reads the tuning tables anew."""
    for clear in _caches:
        clear()


@contextlib.contextmanager
def _planning_with(name: str, value: object) -> Iterator[None]:
    """No plan from inside the block is used outside it."""
    previous = getattr(host, name)
    setattr(host, name, value)
    clear_caches()
    try:
        yield
    finally:
        setattr(host, name, previous)
        clear_caches()


def standing_in(stand_in: StandIn) -> contextlib.AbstractContextManager[None]:
    """Plans and launches for a card that is not there."""
    return _planning_with("stand_in", stand_in)


def as_if_large() -> contextlib.AbstractContextManager[None]:
    """Plans as if any input filled the card, so that a small one gets the tiles and loops of a large one."""
    return _planning_with("is_always_full", True)


class LimitError(ValueError):
    """Valid input that lies past a limit of the kernels."""


class Operand(NamedTuple):
    """A tensor as a planner sees it. A run's values are its arguments, then its buffers, then None."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype
    slot: int  # among the run's values
    view: Callable[[Any], Any] | None = None  # applied to that value on every run
    is_number: bool = False  # a Python number, in place of a 0-d tensor
    is_aligned: bool = True  # as the run's value is, before any view

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides, self.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def through(self, view: Callable[[Any], Any]) -> Operand:
        earlier = self.view
        return self._replace(view=(lambda value: view(earlier(value))) if earlier else view)

    def rows(self, start: int, length: int) -> Operand:
        """A part of the first axis."""
        if length == self.shape[0]:
            return self
        part = self._replace(shape=with_item(self.shape, 0, length))
        return part.through(lambda tensor: tensor.narrow(0, start, length))


def _fetcher(argument: Any) -> Fetch:
    """Builds the function that picks an operand, None, or nested sequences of them from a run's values."""

    def plain_slot(part: Any) -> int | None:
        return -1 if part is None else part.slot if isinstance(part, Operand) and not part.view else None

    if (slot := plain_slot(argument)) is not None:
        return itemgetter(slot)
    if isinstance(argument, Operand):
        return lambda values: argument.view(values[argument.slot])  # type: ignore[misc]
    slots = [plain_slot(part) for part in argument]
    if None not in slots and len(slots) > 1:  # the usual case, with no Python frame
        return itemgetter(*slots)
    parts = [_fetcher(part) for part in argument]
    if len(parts) == 1:
        [only] = parts
        return lambda values: (only(values),)
    if len(parts) == 2:
        first, second = parts
        return lambda values: (first(values), second(values))
    return lambda values: tuple([fetch(values) for fetch in parts])


class Launch:
    """One launch, with all but its tensors fixed. After the first time it bypasses Triton's argument binding."""

    def __init__(self, kernel: Any, grid: Ints, tensors: Sequence[Any], scalars: Sequence[Any], config: Config) -> None:
        self.kernel, self.grid, self.scalars = kernel, (*grid, 1, 1)[:3], tuple(scalars)
        self.options = {
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
            "maxnreg": config.maxnreg,
            **ARITHMETIC,
        }
        self.tensors_of = _fetcher(tensors)
        self.runner: Callable[[tuple[Any, ...]], None] = self._interpret if INTERPRETING else self._compile_and_launch
        if host.stand_in and (hook := host.stand_in.launch):
            self.runner = lambda arguments: hook(self, arguments[: len(tensors)])

    def _interpret(self, arguments: tuple[Any, ...]) -> None:
        with interpreted_launch():
            self.kernel[self.grid](*arguments)

    def _compiled(self, arguments: tuple[Any, ...], usage: Callable[[Any], tuple[int, int]]) -> Any:
        """A limit on registers, ours or ptxas's own, is a guess. It is raised for as long as the kernel spills."""
        most = PROGRAM_REGISTERS // (32 * self.options["num_warps"])
        while True:
            compiled = self.kernel.run(*arguments, grid=self.grid, warmup=True, **self.options)
            registers, spills = usage(compiled)
            higher = [step for step in REGISTER_STEPS if (self.options["maxnreg"] or registers) < step <= most]
            if not (higher and spills):
                return compiled
            self.options["maxnreg"] = higher[0]

    def _compile_and_launch(self, arguments: tuple[Any, ...]) -> None:
        with without_collection():  # A compile makes enough objects to set it off.
            self._compiled(arguments, usage_when_loaded)
            self.runner = runner_of(self.kernel[self.grid](*arguments, **self.options), self.grid)

    def run(self, values: list[Any]) -> None:
        self.runner(self.tensors_of(values) + self.scalars)

    def is_loaded(self) -> bool:
        return self.runner != self._compile_and_launch

    def compile(self, tensors: tuple[Any, ...]) -> Any:
        """The compiled kernel, without launching it."""
        return self._compiled((*tensors, *self.scalars), registers_and_stack)


class Choice(NamedTuple):
    """The configuration of one stage of a plan."""

    key: str  # in the tuning tables
    candidates: list[Config]
    config: Config
    saved_us: float  # the device time that the plan saves over PyTorch, as far as is known


class Plan:
    """The buffers and launches of one operation, for one signature."""

    def __init__(self, signature: Signature, forced: Mapping[str, Config] | None = None) -> None:
        self.device = device_of(signature)
        self.card: Card = card_of(self.device)
        self.operands = [_operand(entry, slot) for slot, entry in enumerate(signature)]
        self.buffers: list[Layout] = []
        self.launches: list[Launch] = []
        self.results_of = _fetcher([])
        self.choices: list[Choice] = []
        self.refusal = ""
        self._forced = forced or {}
        self._reach = max(_reach(operand.layout) for operand in self.operands if operand)
        self._may_switch_gpu = self.device.type == "cuda" and torch.cuda.device_count() > 1

    def choose(self, key: str, candidates: Sequence[Config], saved_us: float = math.inf) -> Config:
        """For one stage: the configuration stored under `key` if it is a candidate, or else the first, the rule's."""
        config, tuned = candidates[0], tuning.stored(self.device).get(key)
        if key in self._forced:
            config = self._forced[key]
        elif tuned and _settings(tuned.config) in map(_settings, candidates):
            config, saved_us = tuned.config, tuned.torch_us - tuned.kernel_us
        self.choices.append(Choice(key, list(dict.fromkeys(candidates)), config, saved_us))
        return config

    @property
    def saved_us(self) -> float:
        """Zero or less if "auto" is not to run the plan. The kernels are built for NVIDIA's Ampere and later."""
        is_usable = not INTERPRETING and torch.version.hip is None and self.card.capability >= 80
        if self.refusal or (self.device.type == "cuda" and not is_usable):
            return 0
        return min((choice.saved_us for choice in self.choices), default=math.inf)

    def is_loaded(self) -> bool:
        """Whether Triton has compiled and launched every kernel."""
        return all(launch.is_loaded() for launch in self.launches)

    def allocate(self, layout: Layout) -> Operand:
        self.buffers.append(layout)
        self._reach = max(self._reach, _reach(layout))
        return Operand(*layout, len(self.operands) + len(self.buffers) - 1)

    def needs_int64(self) -> bool:
        """Whether some count or offset, in the operands or in the buffers so far, is too large for int32."""
        return self._reach > MAX_INT32_OFFSET

    def index_type(self) -> tl.dtype:
        return tl.int64 if self.needs_int64() else tl.int32

    def launch(self, kernel: Any, grid: Ints, tensors: Sequence[Any], scalars: Sequence[Any], config: Config) -> None:
        if math.prod(grid):
            self.launches.append(Launch(kernel, grid, tensors, scalars, config))

    def run(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        if self._may_switch_gpu and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.run(operands)
        values = [*operands]
        for shape, strides, dtype in self.buffers:
            values.append(torch.empty_strided(shape, strides, dtype=dtype, device=self.device))
        values.append(None)
        for launch in self.launches:
            launch.run(values)
        return self.results_of(values)


def _reach(layout: Layout) -> int:
    """The largest count or offset in a tensor. Kernels see a complex number as two elements."""
    last = span_of(layout.shape, layout.strides) - 1
    return max(last, math.prod(layout.shape)) * (2 if layout.dtype.is_complex else 1)


def _settings(config: Config) -> tuple[Any, ...]:
    """What makes a configuration one of the candidates. Any count of programs is safe, and theirs follow the card."""
    tile = dict(config.kwargs)
    if type(programs := tile.get("programs")) is int and 0 <= programs <= MAX_PROGRAMS:
        tile["programs"] = None
    return repr(sorted(tile.items())), repr(config.num_warps), repr(config.num_stages)


def _operand(entry: Any, slot: int) -> Operand | None:
    if isinstance(entry, tuple):
        return Operand(tuple(entry[0]), entry[1], entry[2], slot, is_aligned=entry[4] == 0)
    return None if entry is type(None) else Operand((), (), torch.float64, slot, is_number=True)


def signature_of(operands: Sequence[Any]) -> Signature:
    """All that a plan or a compiled kernel may assume of its operands. A cached runner checks nothing itself.

    It holds how far each pointer is from aligned, not just whether it is: that settles it for a tensor's parts too.
    """
    return tuple(
        [
            (operand.shape, operand.stride(), operand.dtype, operand.device, operand.data_ptr() % ALIGNMENT)
            if isinstance(operand, torch.Tensor)
            else type(operand)
            for operand in operands
        ]
    )


def device_of(signature: Signature) -> torch.device:
    return next(entry[3] for entry in signature if isinstance(entry, tuple))


def layouts_of(signature: Signature) -> list[Any]:
    return [Layout(tuple(entry[0]), *entry[1:3]) if isinstance(entry, tuple) else None for entry in signature]


def signature_for(layouts: Sequence[Layout | None], device: torch.device) -> Signature:
    """The signature that aligned tensors with these layouts would have."""
    return tuple(type(None) if layout is None else (*layout, device, 0) for layout in layouts)


class Planner:
    """Decorates `fill(plan, attrs, needs, *operands) -> results`."""

    def __init__(self, fill: Callable[..., Sequence[Operand | None]]) -> None:
        self.fill = fill

    def build(
        self, attrs: Hashable, needs: Needs, signature: Signature, forced: Mapping[str, Config] | None = None
    ) -> Plan:
        """`forced` holds configurations by their keys."""
        plan = Plan(signature, forced)
        try:
            rank = max(len(operand.shape) for operand in plan.operands if operand)
            if rank > MAX_RANK:
                raise LimitError(f"a tensor has {rank} axes, and the kernels take at most {MAX_RANK}")
            plan.results_of = _fetcher(self.fill(plan, attrs, needs, *plan.operands))
        except LimitError as error:
            plan.refusal = str(error)
        return plan
