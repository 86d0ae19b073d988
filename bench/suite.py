"""The cases of the benchmark."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tilegrad.bench.model_layers import CONVOLUTIONS
from tilegrad.bench.operation import Operation
from tilegrad.bench.operators import OPERATIONS
from tilegrad.triton_kernels.layout import Ints

DTYPES = ("bfloat16", "float16", "float32")
LAYOUTS = ("nchw", "channels_last")
MODEL = "model"


class Workload(NamedTuple):
    family: str  # an operator, or MODEL
    shape: Ints
    settings: dict[str, Any]
    held_out: bool = False  # from tuning, to show how the tables do on shapes that they were not made on

    def operation(self) -> Operation:
        return OPERATIONS[self.family](self.shape, **self.settings)

    @property
    def is_convolution(self) -> bool:
        return self.family.startswith("conv")

    @property
    def has_layouts(self) -> bool:
        """For conv1d, channels_last means a transposed view."""
        return len(self.shape) == 4 or self.family == "conv1d"

    def label(self) -> str:
        def text(value: Any) -> str:
            return "x".join(map(str, value)) or "scalar" if isinstance(value, tuple) else str(value)

        return " ".join([text(self.shape), *(f"{name}={text(value)}" for name, value in self.settings.items())])


class BenchCase(NamedTuple):
    workload: Workload
    dtype: str
    layout: str
    phase: str  # forward, backward, input_grad, filter_grad, step (forward and backward), second, or penalty
    interface: str  # function or module

    def label(self) -> str:
        return " ".join([self.workload.family, self.workload.label(), *self[1:]])


def _of(family: str, name: str, *rows: tuple[Ints, Any]) -> list[Workload]:
    return [Workload(family, shape, {} if value is None else {name: value}) for shape, value in rows]


def _convolution(
    channels: int, side: int, height: int, width: int, stride: int, group: int, bias: int, batch: int = 128
) -> Workload:
    settings = {"filter": (height, width), "stride": stride, "group_channels": group, "bias": bias}
    return Workload("conv2d", (batch, channels, side, side), settings)


def _varied(workload: Workload, **settings: Any) -> Workload:
    return workload._replace(settings=workload.settings | settings)


def _model(name: str, batch: int) -> Workload:
    return Workload(MODEL, (batch, 3, 224, 224), {"name": name})


# The first workload of each family is in the quick suite.
_SHUFFLED = (256, 116, 28, 28), (256, 232, 14, 14), (128, 464, 7, 7), (2, 116, 4, 4)
_DIVISIONS = (
    ((128, 256, 28, 28), (256, 1, 1)),
    ((4096, 4096), None),
    ((16384, 2048), (16384, 1)),
    ((524288, 64), (524288, 1)),
    ((16384, 2048), (2048,)),
    ((128, 256, 28, 28), (28, 28)),
    ((128, 16, 196, 16), (128, 16, 196, 1)),
    ((128, 32, 49, 16), (128, 32, 49, 1)),
    *(((128, 1, 1, width), (128, 1, 1, 1)) for width in (384, 768, 1536, 3072)),
    ((1024,), None),
)
_NORMS = (
    ((128, 144, 56, 56), "relu6"),
    ((256, 58, 28, 28), "relu"),
    ((128, 24, 56, 56), "none"),
    ((128, 96, 112, 112), "silu"),
    ((128, 960, 7, 7), "hardswish"),
    ((64, 1024, 16, 16), "gelu"),
    ((8192, 2048), "relu"),
    ((32, 256, 4000), "silu"),
    ((8, 32, 32, 64, 64), "relu"),
    ((2, 32, 14, 14), "relu"),
)
_FUSED_CONVOLUTIONS = (
    ((128, 144, 56, 56), "relu6", 3, 1),
    ((128, 96, 112, 112), "relu6", 3, 2),
    ((128, 384, 14, 14), "relu6", 3, 1),
    ((128, 960, 7, 7), "relu6", 3, 1),
    ((128, 240, 28, 28), "silu", 5, 1),
    ((128, 144, 56, 56), "silu", 5, 2),
    ((128, 480, 14, 14), "hardswish", 3, 1),
    ((256, 58, 28, 28), "relu", 3, 1),
    ((2, 32, 14, 14), "relu", 3, 1),
)
_SEQUENCES = (  # Mamba's, Conformer's and Conv-TasNet's, with taps, whether they are causal, and dilation
    ((4, 2048, 4096), 4, 1, 1),
    ((1, 1536, 4096), 4, 1, 1),
    ((8, 5120, 8192), 4, 1, 1),
    ((4, 2048, 4099), 4, 1, 1),
    ((32, 512, 1000), 31, 0, 1),
    ((64, 256, 375), 31, 0, 1),
    ((8, 512, 7999), 3, 0, 16),
    ((2, 64, 100), 4, 1, 1),
)
_ENLARGEMENTS = ((32, 64, 64, 64), 4, 2), ((32, 128, 56, 56), 3, 2), ((32, 64, 32, 32), 8, 4), ((2, 16, 8, 8), 2, 2)
_FAMILIES = [
    _of(
        "channel_shuffle",
        "groups",
        *((shape, 2) for shape in _SHUFFLED),
        ((256, 240, 28, 28), 3),
        ((64, 512, 56, 56), 8),
    ),
    _of("cat_shuffle", "chunks", *(((n, c // 2, h, w), chunks) for chunks in (2, 1) for n, c, h, w in _SHUFFLED)),
    _of(
        "pixel_shuffle",
        "factor",
        ((32, 256, 64, 64), 2),
        ((16, 48, 256, 256), 4),
        ((32, 27, 180, 180), 3),
        ((1, 16, 8, 8), 2),
    ),
    _of("pixel_unshuffle", "factor", ((32, 64, 128, 128), 2), ((32, 3, 512, 512), 8), ((1, 4, 16, 16), 2)),
    _of(
        "slice",
        "pattern",
        ((512, 116, 28, 28), "half_channels"),
        ((32, 1024, 2048), "drop_last_token"),
        ((32, 64, 136, 136), "crop"),
        ((32, 64, 130, 130), "crop_odd"),
        ((64, 128, 56, 56), "stride2"),
        ((128, 16, 196, 17), "drop_last_column"),
        ((2, 8, 8, 8), "crop_odd"),
    ),
    _of(
        "slices",
        "pattern",
        ((32, 3, 640, 640), "focus"),
        ((16384, 3072), "qkv"),
        ((64, 512, 512), "stencil"),
        ((128, 16, 196, 48), "qkv"),
        ((8, 96), "qkv"),
    ),
    _of(
        "slice_scatter",
        "pattern",
        ((32, 64, 136, 136), "crop"),
        ((256, 116, 28, 28), "half_channels"),
        ((2, 8, 8, 8), "crop_odd"),
    ),
    _of("divide", "divisor", *_DIVISIONS),
    _of("divide_grad", "divisor", *_DIVISIONS[:3]),
    _of("divide_grad_grad", "divisor", *_DIVISIONS[:3]),
    [
        *_of("batch_norm_act", "activation", *_NORMS),
        Workload("batch_norm_act", (128, 256, 56, 56), {"activation": "relu", "residual": 1}),
        Workload("batch_norm_act", (128, 2048, 7, 7), {"activation": "relu", "residual": 1}),
        Workload("batch_norm_act", (128, 144, 56, 56), {"activation": "relu6", "training": 0}),
    ],
    [
        Workload("batch_norm_act_conv2d", shape, {"activation": activation, "filter": side, "stride": stride})
        for shape, activation, side, stride in _FUSED_CONVOLUTIONS
    ],
    [
        Workload("conv1d", shape, {"filter": taps, "causal": causal, "dilation": dilation})
        for shape, taps, causal, dilation in _SEQUENCES
    ],
    [Workload("conv_transpose2d", shape, {"filter": side, "stride": stride}) for shape, side, stride in _ENLARGEMENTS],
    [
        _convolution(144, 56, 3, 3, 1, 1, 0),
        _convolution(128, 56, 31, 31, 1, 1, 0, batch=32),
        _convolution(256, 28, 29, 29, 1, 1, 0, batch=32),
        _convolution(512, 14, 27, 27, 1, 1, 0, batch=32),
        _convolution(1024, 7, 13, 13, 1, 1, 0, batch=32),
        _convolution(1024, 16, 9, 9, 1, 1, 1, batch=64),
        _convolution(32, 14, 3, 3, 1, 1, 0, batch=1),
        _convolution(64, 56, 3, 3, 1, 64, 0),
        *(
            _convolution(*layer)
            for model in CONVOLUTIONS.values()
            for layer in model
            if layer != (144, 56, 3, 3, 1, 1, 0)
        ),
        *(
            _varied(_convolution(256, 64, side, side, 1, 1, 0, 16), dilation=by)
            for side, by in ((3, 2), (7, 3), (3, 12))
        ),
        *(_convolution(128, 56, *sides, 1, 1, 1, batch=64) for sides in ((1, 11), (11, 1))),
        *(_varied(_convolution(64, 56, 3, 3, stride, 1, 0, batch=64), multiplier=2) for stride in (1, 2)),
    ],
]
_QUICK_EXTRAS = [_convolution(96, 56, 7, 7, 1, 1, 1), _FAMILIES[-1][2], _FAMILIES[7][-1]]
_MODELS = [
    *(_model("shufflenet_v2_x1_0", batch) for batch in (128, 512, 1)),
    *(_model(name, batch) for name in ("mobilenet_v2", "efficientnet_b0", "convnext_tiny") for batch in (128, 16, 1)),
    _model("mobilenet_v2", 256),
    *(_model(name, 128) for name in ("mobilenet_v3_large", "resnet50")),
    _model("resnext50_32x4d", 64),
    _model("timm/convmixer_1024_20_ks9_p14", 64),
    _model("large_kernel_31", 32),
]


def cases_of(workloads: Iterable[Workload], dtypes: Sequence[str], layouts: Sequence[str]) -> Iterator[BenchCase]:
    """Every phase through the function, and the whole step through the module."""
    for workload, dtype, layout in itertools.product(workloads, dtypes, layouts):
        if layout == "channels_last" and not workload.has_layouts:
            continue
        if workload.family == MODEL:
            yield BenchCase(workload, dtype, layout, "step", "module")
            continue
        operation = workload.operation()
        yield from (BenchCase(workload, dtype, layout, phase, "function") for phase in operation.phases)
        if operation.module:
            yield BenchCase(workload, dtype, layout, "step", "module")


def _with_autocast(cases: Iterable[BenchCase]) -> list[BenchCase]:
    """Each half-precision step of a convolution, and then the same as people train: with float32 parameters."""
    both = []
    for case in cases:
        both.append(case)
        if case.workload.is_convolution and case.phase == "step" and case.dtype != "float32":
            both.append(case._replace(workload=_varied(case.workload, autocast=1)))
    return both


def full(dtypes: Sequence[str] | None, layouts: Sequence[str]) -> list[BenchCase]:
    workloads = [w._replace(held_out=index % 3 == 2) for family in _FAMILIES for index, w in enumerate(family)]
    penalty = BenchCase(_model("mobilenet_v2", 32), "bfloat16", "nchw", "penalty", "module")
    models = [*cases_of(_MODELS, dtypes or ("bfloat16", "float32"), layouts)]
    models += [penalty] if penalty.dtype in (dtypes or DTYPES) and penalty.layout in layouts else []
    return [*_with_autocast(cases_of(workloads, dtypes or DTYPES, layouts)), *models]


def quick(dtypes: Sequence[str] | None, layouts: Sequence[str]) -> list[BenchCase]:
    workloads = [family[0] for family in _FAMILIES] + _QUICK_EXTRAS
    cases = _with_autocast(cases_of(workloads, dtypes or DTYPES[:1], layouts))
    return [
        case for case in cases if case.phase in ("step", "filter_grad") or case.workload.family.startswith("divide")
    ]


def for_the_host(dtypes: Sequence[str] | None, layouts: Sequence[str]) -> list[BenchCase]:
    """Tensors so small that a GPU keeps up, on which a converted convolution steps aside; then whole models."""
    small = 8, 32, 14, 14
    workloads = [
        Workload("divide", small, {"divisor": (32, 1, 1)}),
        Workload("channel_shuffle", small, {}),
        Workload("cat_shuffle", small, {}),
        Workload("conv1d", (8, 32, 196), {}),
        Workload("conv2d", small, {}),
        Workload("conv_transpose2d", small, {}),
        Workload("batch_norm_act", small, {}),
        Workload("batch_norm_act_conv2d", small, {}),
    ]
    names = "mobilenet_v2", "efficientnet_b0", "convnext_tiny", "resnext50_32x4d", "shufflenet_v2_x1_0"
    models = [*(_model(name, 8) for name in names), _model("shufflenet_v2_x1_0", 128), _model("mobilenet_v2", 128)]
    cases = list(cases_of([*workloads, *models], dtypes or DTYPES[:1], layouts))
    return [
        it for it in cases if it.interface == "function" or it.workload.is_convolution or it.workload.family == MODEL
    ]


def for_traffic(dtypes: Sequence[str] | None, layouts: Sequence[str]) -> list[BenchCase]:
    return list(cases_of([_model("mobilenet_v2", 128)], dtypes or ["float16"], layouts))


def for_a_cpu(dtypes: Sequence[str] | None, layouts: Sequence[str]) -> list[BenchCase]:
    """What changes with no kernel: the double backward of a convolution, and the gradients of slices and divisions."""
    convolutions = [_convolution(*layer, batch=8) for layer in ((144, 28, 3, 3, 1, 1, 0), (384, 14, 7, 7, 1, 1, 1))]
    convolutions += [
        Workload("conv1d", (8, 256, 1000), {"filter": 31, "causal": 0}),
        Workload("conv1d", (4, 512, 2048), {}),
        Workload("conv1d", (8, 256, 2048), {"filter": 41, "causal": 0, "group_channels": 4}),
        Workload("conv_transpose2d", (8, 128, 28, 28), {}),
        Workload("conv_transpose2d", (8, 256, 16, 16), {"group_channels": 8}),
    ]
    others = [
        *_of("slices", "pattern", ((64, 512, 512), "stencil"), ((8, 3, 640, 640), "focus"), ((64, 64, 512), "rows")),
        *_of("divide", "divisor", ((4096, 4096), None), ((32, 256, 28, 28), (256, 1, 1))),
    ]
    cases = [case for case in cases_of(convolutions, dtypes or ["float32"], layouts) if case.phase == "second"]
    cases += [case for case in cases_of(others, dtypes or ["float32"], layouts) if case[3:] == ("step", "function")]
    penalties = cases_of([_model("mobilenet_v2", 2)], dtypes or ["float32"], layouts)
    return cases + [case._replace(phase="penalty") for case in penalties]


class Round(NamedTuple):
    """Cases that a report compiles side by side, and then times."""

    cases: list[BenchCase]
    with_compile: bool = True
    is_tuned: bool = True


ROUND_CASES = 16
_HEADLINE_LAYERS = [
    (144, 56, 3, 3, 1, 1, 0),
    (96, 56, 7, 7, 1, 1, 1),
    (96, 112, 3, 3, 2, 1, 0),
    (120, 28, 5, 5, 1, 1, 0),
    (384, 14, 3, 3, 1, 1, 0),
]
_HEADLINE_MODELS = [_model(name, 128) for name in ("mobilenet_v2", "convnext_tiny", "shufflenet_v2_x1_0")]


def _in_turns(cases: Iterable[BenchCase]) -> list[BenchCase]:
    """One of each family, then a second of each, and so on."""
    families: dict[str, list[BenchCase]] = {}
    for case in cases:
        families.setdefault(case.workload.family, []).append(case)
    return [case for turn in itertools.zip_longest(*families.values()) for case in turn if case]


def in_rounds(cases: Sequence[BenchCase]) -> list[Round]:
    """The cases, most informative first: whole steps as people train them, with a few models early on."""

    def is_usual(case: BenchCase) -> bool:
        is_last = case.layout == "channels_last" or not case.workload.has_layouts
        is_autocast = not case.workload.is_convolution or "autocast" in case.workload.settings
        is_direct = case.interface == "function" or case.workload.family == MODEL
        return case.phase == "step" and case.dtype == "bfloat16" and is_last and is_autocast and is_direct

    def among(workloads: Sequence[Workload], autocast: dict[str, int]) -> list[BenchCase]:
        keys = [(it.family, it.shape, it.settings | autocast) for it in workloads]
        return [case for key in keys for case in usual if case.workload[:3] == key]

    usual = [case for case in cases if is_usual(case)]
    layers = among([*(_convolution(*layer) for layer in _HEADLINE_LAYERS), _FAMILIES[-1][2]], {"autocast": 1})
    firsts = [family[0] for family in _FAMILIES[:-1]]
    operators, models = among(firsts, {}) + among(firsts[-2:], {"autocast": 1}), among(_HEADLINE_MODELS, {})
    rounds = [Round(layers), Round(models, with_compile=False, is_tuned=False), Round(operators)]
    rounds.append(Round(models, is_tuned=False))
    early = {case.label() for case in (*layers, *models, *operators)}
    rest = [case for case in cases if case.label() not in early]
    kinds = itertools.groupby(sorted(rest, key=lambda it: (not is_usual(it), it.phase != "step")), is_usual)
    rest = [case for _, kind in kinds for case in _in_turns(kind)]
    return rounds + [Round(rest[first : first + ROUND_CASES]) for first in range(0, len(rest), ROUND_CASES)]
