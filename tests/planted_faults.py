"""Proves that the reference check can fail: `make faults` plants each of these in a copy of the real source.

Each must be caught by the catalogue's own strategies, as a wrong result or a damaged guard. A crash does not count.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
EXAMPLES = 400


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    operator: str
    order: int
    dtype: str = "float32"


MOVE, PIECES = "triton_kernels/assembly/kernel.py", "triton_kernels/assembly/pieces.py"
TERMS, DIVIDE = "triton_kernels/division/terms.py", "triton_kernels/division/kernel.py"
CONV = "triton_kernels/convolution/"
NORM = "triton_kernels/normalization/"
LANES, BANDED = CONV + "lanes.py", CONV + "banded_kernels.py"
SEQUENCE, BLOCKS = CONV + "sequence_kernels.py", CONV + "sequence_blocks.py"

FAULTS = [
    Fault(
        "a lane past the end counts",
        SEQUENCE,
        "tl.where(steps_left > 0, own + beyond, 0.0)",
        "own + beyond",
        "conv1d",
        1,
    ),
    Fault("a block before the start", BLOCKS, "mask & (step >= 0)", "mask", "conv1d", 0),
    Fault("a neighbour's steps are read", LANES, "(1 << end) - (1 << first)", "(1 << end) - 1", "conv1d", 0),
    Fault("a shift the wrong way", BLOCKS, "0, 0) - place.skew", "0, 0) + place.skew", "conv1d", 0),
    Fault("a phase too long", CONV + "geometry.py", "maps.rows - first + (PHASES", "maps.rows + (PHASES", "conv2d", 0),
    Fault("wrong inverse", "layers/shuffle/ops.py", "pixels, not inverse)", "pixels, inverse)", "channel_shuffle", 1),
    Fault(
        "swapped pixel axes",
        "triton_kernels/shuffle.py",
        "[(row, 1), (column, 1)]",
        "[(column, 1), (row, 1)]",
        "pixel_unshuffle",
        0,
    ),
    Fault(
        "dropped tail",
        "triton_kernels/assembly/planning.py",
        "(cdiv(elements, block),)",
        "(max(1, elements // block),)",
        "channel_shuffle",
        0,
    ),
    Fault(
        "store past the end",
        MOVE,
        "value, live[:, None])",
        "value, (vector <= read(job.vectors, INDEX))[:, None])",
        "slice",
        0,
    ),
    Fault("ignored step", MOVE, " & (index * step == distance)", "", "slice_grad", 0),
    Fault("overlaps overwrite", "triton_kernels/slicing.py", "add=True", "add=False", "slices", 1),
    Fault("negative step not turned round", PIECES, "* stride, -stride", "* stride, stride * 0", "slice_grad", 0),
    Fault(
        "ignored stride",
        PIECES,
        "piece.source and piece.strides[-1] != 1",
        "piece.source and piece.strides[-1] == 0",
        "slice",
        0,
    ),
    Fault(
        "gapped axes merged",
        PIECES,
        "piece.strides[outer] == piece.strides[outer + 1] * inner_size",
        "piece.strides[outer] >= piece.strides[outer + 1] * inner_size",
        "channel_shuffle",
        0,
    ),
    Fault(
        "32-bit offset",
        "triton_kernels/launch.py",
        "return tl.int64 if",
        "return tl.int32 if",
        "slice_scatter",
        0,
        "int8",
    ),
    Fault("misplaced chunk", "triton_kernels/shuffle.py", "taken.start * source.strides[axis]", "0", "cat_shuffle", 0),
    Fault("wrong sign", TERMS, "return dx, dx, _negated(dy)", "return dx, dx, dy", "divide", 1),
    Fault(
        "missing broadcast sum",
        DIVIDE,
        "total += tl.where(live, terms[slot], 0)",
        "total = total * 0 + tl.where(live, terms[slot], 0)",
        "divide_grad",
        0,
    ),
    Fault(
        "masked lanes summed", DIVIDE, "total += tl.where(live, terms[slot], 0)", "total += terms[slot]", "divide", 1
    ),
    Fault(
        "squared divisor", TERMS, "dy = _product_over_square(grad, x, y)", "dy = _divide(grad * x, y * y)", "divide", 1
    ),
    Fault(
        "quotient by reciprocal",
        TERMS,
        "quotient = tl.div_rn(x, y)",
        "quotient = x * tl.div_rn(y * 0 + 1, y)",
        "divide",
        0,
    ),
    Fault("half of a second derivative", TERMS, " + pushed_once * slope)", ")", "divide", 2),
    Fault("floor truncates", TERMS, "out = plain - (", "out = plain - 0 * (", "divide", 0, "int32"),
    Fault(
        "half-precision accumulator",
        "triton_kernels/reduction.py",
        "accumulator(out.dtype)",
        "out.dtype",
        "conv2d",
        1,
        "float16",
    ),
    Fault("dropped split", "triton_kernels/reduction.py", "(split < splits)", "(split < 1)", "conv2d_grad_filter", 0),
    Fault("filter not flipped", CONV + "planning.py", "is_flipped, plan.card", "False, plan.card", "conv2d", 1),
    Fault("right edge not masked", LANES, "offsets[index] < src.columns", "offsets[index] <= src.columns", "conv2d", 0),
    Fault("ragged lane not masked", LANES, "out.shape[3] % columns != 0", "out.shape[3] % columns < 0", "conv2d", 0),
    Fault("taps joined out of order", LANES, "parts = evens + odds", "parts = odds + evens", "conv2d", 0),
    Fault(
        "zero times NaN",
        CONV + "tap_sums.py",
        "tl.sum(totals * 0) == 0:",
        "tl.sum(totals * 0) != 1:",
        "conv2d_grad_filter",
        0,
    ),
    Fault(
        "band spreads NaN",
        BANDED,
        "(sums * 0 == 0).to(tl.int32)) == 1",
        "(sums * 0 == 0).to(tl.int32)) >= 0",
        "conv2d",
        0,
    ),
    Fault("band off by one", BANDED, "(tap_column >= 0)", "(tap_column > 0)", "conv2d", 0),
    Fault("bias dropped", CONV + "geometry.py", "sums += widen(", "sums += 0 * widen(", "conv2d", 0),
    Fault(
        "wrong group",
        CONV + "gemm.py",
        "(which // stencil.fan_out * group_channels)",
        "(which // stencil.fan_out * 0)",
        "conv2d_grad_filter",
        0,
    ),
    Fault(
        "variance from plain squares",
        NORM + "kernels.py",
        "Moments(pivot, tl",
        "Moments(pivot * 0, tl",
        "batch_norm_act",
        0,
    ),
    Fault(
        "masked values counted",
        NORM + "channels.py",
        "tl.where(exists, value - moments.pivot, 0.0)",
        "value - moments.pivot",
        "batch_norm_act",
        0,
    ),
    Fault("biased running variance", NORM + "merging.py", " * values / (values - 1)", "", "batch_norm_act", 0),
    Fault(
        "batch statistics taken as constants",
        NORM + "kernels.py",
        "inner -= offset + slope",
        "inner -= offset + 0 * slope",
        "batch_norm_act",
        1,
    ),
    Fault("no upper knee", NORM + "activations.py", "(z >= 6)", "(z >= 60)", "batch_norm_act", 1),
    Fault(
        "padding before the norm",
        LANES,
        "ACTIVATION), 0.0)",
        "ACTIVATION), coefficients.shift)",
        "batch_norm_act_conv2d",
        0,
    ),
    Fault(
        "overhang in the norm's sums",
        CONV + "sliding_backward_kernel.py",
        "tl.where(exists, result, 0.0)",
        "result",
        "batch_norm_act_conv2d",
        1,
    ),
    Fault("ignored dilation", CONV + "direct.py", "index * taps.dilation", "index", "conv2d", 0),
]

# Only compiled code shows these, each with what the emulator must say of it. The interpreter runs one program at a
# time and ignores hints, so it must pass them.
COMPILED_FAULTS = {
    Fault(
        "false alignment hint",
        MOVE,
        "tl.load(sources[piece] + offset[:, None] * VECTOR + lane,",
        "tl.load(tl.multiple_of(sources[piece] + offset[:, None] * VECTOR + lane, [16, 16]),",
        "slice",
        0,
    ): ("misaligned access",),
    Fault(
        "race between programs",
        "triton_kernels/reduction.py",
        "    store(out + column, total, column < out_columns)",
        "    store(out + column, total, column < out_columns)\n    tl.store(parts, 0, splits > 0)",
        "conv2d_grad_filter",
        0,
    ): ("global memory that another", "two blocks write"),
}
WRONG_VALUES = "elements differ", "bytes were written"

CHECK = """
import sys
from tilegrad.harness import CATALOGUE, runner
folder, operator, order, dtype, examples, chip = sys.argv[1:]
assert runner.__file__.startswith(folder)
runner.MAX_SHRINK_RUNS = 0
with runner.emulating(chip or None):
    print(runner.run_property(CATALOGUE[operator], int(order), dtype, int(examples), 0, "cpu").failure)
"""


def planted(fault):
    source = (ROOT / fault.file).read_text()
    assert source.count(fault.right) == 1, f"{fault.name}: {fault.file} must hold {fault.right!r} once"
    return source.replace(fault.right, fault.wrong)


def verdict_on(fault, chip="", examples=EXAMPLES):
    """The first line of the check's report on the faulty source; "None" if it passed."""
    with tempfile.TemporaryDirectory() as folder:
        for package in ("harness", "layers", "reference", "triton_kernels"):
            shutil.copytree(
                ROOT / package, Path(folder, "tilegrad", package), ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "tilegrad/__init__.py", Path(folder, "tilegrad"))
        Path(folder, "tilegrad", fault.file).write_text(planted(fault))
        arguments = folder, fault.operator, str(fault.order), fault.dtype, str(examples), chip
        env = os.environ | {"TRITON_INTERPRET": "0" if chip else "1"}
        done = subprocess.run(
            [sys.executable, "-c", CHECK, *arguments], cwd=folder, env=env, capture_output=True, text=True
        )
    return (done.stdout.strip() or done.stderr.strip()[-200:] or "crashed").splitlines()[0]


def outcome(fault):
    verdict = verdict_on(fault, "90" if fault in COMPILED_FAULTS else "")
    is_caught = any(words in verdict for words in COMPILED_FAULTS.get(fault, WRONG_VALUES))
    if fault in COMPILED_FAULTS and (interpreted := verdict_on(fault, examples=24)) != "None":
        is_caught, verdict = False, f"the interpreter sees it too: {interpreted}"
    print(f"{'caught  ' if is_caught else 'SURVIVED'} {fault.name}: {verdict[:150]}", flush=True)
    return is_caught


if __name__ == "__main__":
    everything = [*FAULTS, *COMPILED_FAULTS]
    chosen = [fault for fault in everything if fault.name in sys.argv[1:]] or everything
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        caught = sum(pool.map(outcome, chosen))
    print(f"{caught} passed, {len(chosen) - caught} failed")
    sys.exit(caught < len(chosen))
