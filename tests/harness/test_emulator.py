"""The emulator on kernels with known answers, known counts and planted faults."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilegrad.harness.emulator import Fault, Unsupported, emulated
from tilegrad.harness.emulator.execution import Options, run
from tilegrad.harness.emulator.floating import encode, fused_multiply_add

pytestmark = pytest.mark.compiler
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def normal(*shape, dtype=F32, seed=0):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def whole(*shape, dtype=F32, seed=0):
    return (normal(*shape, seed=seed) * 4).round().to(dtype)


@triton.jit
def binary(x, y, out, count, FUNCTION: tl.constexpr):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + at, FUNCTION(tl.load(x + at, at < count, 1), tl.load(y + at, at < count, 1)), at < count)


def apply(function, x, y):
    out = torch.empty_like(x)
    with emulated():
        binary[(triton.cdiv(len(x), 512),)](x, y, out, len(x), function, enable_fp_fusion=False)
    return out


@triton.jit
def arithmetic(x, y):
    return tl.where(x < y, x * y + x, tl.abs(x - y))


@triton.jit
def quotients(x, y):
    return (x // y + x % y * 3 ^ x >> 3) + tl.maximum(x, y) // 7


@triton.jit
def plain_division(x, y):
    return x / y


@triton.jit
def exact_division(x, y):
    return tl.div_rn(x, y)


@triton.jit
def remainder(x, y):
    return libdevice.fmod(x, y)


@triton.jit
def functions(x, y):
    return tl.exp(x) + tl.log(tl.abs(y)) + tl.sqrt(tl.abs(x)) + libdevice.tanh(y)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
def test_float_arithmetic_is_exact(dtype):
    x, y = normal(1008, dtype=dtype), normal(1008, dtype=dtype, seed=1)
    assert torch.equal(apply(arithmetic, x, y), torch.where(x < y, x * y + x, (x - y).abs()))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_integer_arithmetic_is_exact(dtype):
    x, y = (normal(999, dtype=F64) * torch.iinfo(dtype).max / 5).to(dtype), (normal(999, seed=1) * 99).to(dtype) | 1
    want = (x.div(y, rounding_mode="trunc") + x.fmod(y) * 3 ^ x >> 3) + x.maximum(y).div(7, rounding_mode="trunc")
    assert torch.equal(apply(quotients, x, y), want)


def test_only_exact_division_is_exact():
    x, y = normal(999), normal(999, seed=1)
    assert torch.equal(apply(exact_division, x, y), x / y)
    assert 0 < ((apply(plain_division, x, y) - x / y) / (x / y)).abs().max() <= 2**-22


@pytest.mark.parametrize("dtype", [F32, F64])
def test_library_functions_with_divergent_loops(dtype):
    x, y = normal(999, dtype=dtype), normal(999, dtype=dtype, seed=1)
    large = x * 10 ** (8 * y)
    assert torch.equal(apply(remainder, large, y), torch.from_numpy(np.fmod(large.numpy(), y.numpy())))
    want = x.exp() + y.abs().log() + x.abs().sqrt() + y.tanh()
    assert (apply(functions, x, y) - want).abs().max() < 64 * torch.finfo(dtype).eps


@pytest.mark.parametrize(("rounding", "to_whole"), [("rn", round), ("rz", int), ("rm", math.floor), ("rp", math.ceil)])
def test_fma_rounds_once(rounding, to_whole):
    a, b, c = (normal(200, seed=seed).numpy() for seed in range(3))
    a[0], b[0], c[0] = 1 + 2**-12, 1 + 2**-12, 2**-80  # Float64 would make a tie of this.
    for *terms, got in zip(a, b, c, encode(fused_multiply_add(a, b, c), "f32", rounding).view(np.float32), strict=True):
        exact = Fraction(float(terms[0])) * Fraction(float(terms[1])) + Fraction(float(terms[2]))
        spacing = Fraction(2) ** (math.frexp(exact)[1] - 24)
        assert float(got) == to_whole(exact / spacing) * spacing


@triton.jit
def transpose(x, out, sums, running):
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    tile = tl.load(x + row * 64 + column)
    tl.store(out + column * 64 + row, tile)
    tl.store(sums + column, tl.sum(tile, 0, keep_dims=True))
    tl.store(running + row * 64 + column, tl.cumsum(tile, 1))


@pytest.mark.parametrize(("chip", "dtype"), [(80, F32), (90, F16), (80, torch.int32)])
def test_layout_changes_sums_and_scans(chip, dtype):
    x = whole(64, 64, dtype=dtype)
    out, sums, running = torch.empty_like(x), torch.empty_like(x[0]), torch.empty_like(x)
    with emulated(chip):
        transpose[(1,)](x, out, sums, running)
    assert torch.equal(out, x.T)
    assert torch.equal(sums, x.sum(0, dtype=dtype))
    assert torch.equal(running, x.cumsum(1, dtype=dtype))


@triton.jit
def product(a, b, out, a_row, a_step, b_step, b_column, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Block i multiplies over the first (3 + i) * DEPTH, so blocks leave the pipelined loop at different times."""
    row, column, depth = tl.arange(0, 64)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    total = tl.zeros((64, COLUMNS), out.dtype.element_ty)
    for step in range(3 + tl.program_id(0)):
        left = tl.load(a + row * a_row + (step * DEPTH + depth[None, :]) * a_step)
        right = tl.load(b + (step * DEPTH + depth[:, None]) * b_step + column * b_column)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(out + (tl.program_id(0) * 64 + row) * COLUMNS + column, total)


def product_arguments(dtype, columns, depth, by_columns):
    a, b = whole(64, 4 * depth, dtype=dtype), whole(4 * depth, columns, dtype=dtype, seed=1)
    a, b = (a.T.contiguous().T, b.T.contiguous().T) if by_columns else (a, b)
    return a, b, torch.empty(2, 64, columns, dtype=F64 if dtype == F64 else F32), *a.stride(), *b.stride()


@pytest.mark.parametrize("chip", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "columns", "depth", "by_columns"),
    [(F16, 128, 64, False), (BF16, 32, 32, True), (F16, 16, 16, False), (F32, 32, 32, True), (F64, 16, 16, False)],
)
def test_tensor_cores(chip, dtype, columns, depth, by_columns):
    a, b, out, *strides = product_arguments(dtype, columns, depth, by_columns)
    with emulated(chip):
        product[(2,)](a, b, out, *strides, columns, depth)
    for block, end in enumerate((3 * depth, 4 * depth)):
        assert torch.equal(out[block].double(), a[:, :end].double() @ b[:end].double())


@triton.jit
def histogram(x, bins):
    tl.atomic_add(bins + tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128)), 1)


@pytest.mark.parametrize("dtype", [F32, torch.int32])
def test_atomics(dtype):
    x, bins = whole(512, dtype=torch.int32).abs(), torch.zeros(32, dtype=dtype)
    with emulated():
        histogram[(4,)](x, bins)
    assert torch.equal(bins, x.bincount(minlength=32).to(dtype))


@triton.jit
def copy(x, out, start, step, out_block, HINT: tl.constexpr):
    at = tl.arange(0, 512)
    tl.store(out + tl.program_id(0) * out_block + at, tl.load(x + tl.multiple_of(start + at * step, HINT)))


def test_a_false_alignment_hint_is_found():
    with emulated():
        copy[(1,)](normal(600), torch.empty(512), 3, 1, 0, 1)
        with pytest.raises(Fault, match="misaligned access of 16 bytes"):
            copy[(1,)](normal(600), torch.empty(512), 3, 1, 0, 16)


@pytest.mark.parametrize(("inputs", "outputs"), [(511, 512), (512, 511)])
def test_a_missing_mask_is_found(inputs, outputs):
    with emulated(), pytest.raises(Fault, match=r"out-of-bounds .* of the nearest tensor, which spans 2044"):
        copy[(1,)](normal(600)[:inputs], torch.empty(600)[:outputs], 0, 1, 0, 1)


@pytest.mark.parametrize(("out_block", "message"), [(496, "write different values"), (0, "write the same value")])
def test_blocks_that_overlap_are_found(out_block, message):
    with emulated(), pytest.raises(Fault, match=message):
        copy[(2,)](normal(512), torch.empty(1024), 0, 1, out_block, 1)


def test_a_block_that_reads_the_result_of_another_is_found():
    x = normal(1024)
    with emulated(), pytest.raises(Fault, match="another read"):
        copy[(2,)](x, x, 16, 1, 512, 1)


@triton.jit
def gather(x, out, start, step):
    """One element for each thread."""
    tl.store(out + tl.arange(0, 128), tl.load(x + start + tl.arange(0, 128) * step))


@pytest.mark.parametrize(
    ("start", "step", "requested", "distinct"), [(0, 1, 16, 16), (3, 1, 20, 17), (0, 2, 32, 32), (0, 8, 128, 128)]
)
def test_sectors_are_counted(start, step, requested, distinct):
    with emulated(profile=True) as launches:
        gather[(1,)](normal(1024).clone(), torch.empty(128), start, step)
    assert (launches[0].counts.loaded_bytes, launches[0].counts.loaded_sectors) == (512, requested)
    assert (launches[0].distinct_loaded_sectors, launches[0].distinct_stored_sectors) == (distinct, 16)


def run_ptx(body):
    head = ".entry test()\n.reqntid 64\n{\n.reg .b32 %r<9>;\n.reg .pred %p<2>;\nmov.u32 %r0, %tid.x;\n"
    return run(f"{head}{body}\nret;\n}}", (3, 1, 1), 2**14, [], [], Options(profile=True, strict=False))


def shared_address(step):
    return f"mov.b32 %r1, global_smem; mad.lo.s32 %r1, %r0, {step}, %r1;"


@pytest.mark.parametrize(("step", "vector", "conflicts"), [(4, 0, 0), (8, 0, 1), (128, 0, 31), (16, 1, 0), (32, 1, 4)])
def test_instructions_and_bank_conflicts_are_counted(step, vector, conflicts):
    store = "st.shared.v4.b32 [%r1], {%r0, %r0, %r0, %r0};" if vector else "st.shared.b32 [%r1], %r0;"
    counts = run_ptx(shared_address(step) + store).counts
    assert (counts.warp_instructions, counts.bank_conflicts) == (6 * 5, 6 * conflicts)


@pytest.mark.parametrize(("warps", "hazards"), [(1, 0), (2, 1)])
def test_only_two_warps_can_race_for_a_shared_address(warps, hazards):
    body = shared_address(0) + f"setp.lt.u32 %p0, %r0, {32 * warps}; @%p0 st.shared.b32 [%r1], %r0;"
    assert len(run_ptx(body).hazards) == hazards


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("ret; sad.s32 %r1, %r0, %r0, %r0;", Unsupported, "sad.s32 is not emulated"),
        ("add.sat.s32 %r1, %r0, %r0;", Unsupported, "add.sat.s32 is not emulated"),
        ("mov.u32 %r1, %clock;", Unsupported, "%clock is not emulated"),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 bra END; bar.sync 0;\nEND:", Fault, "only some threads"),
        (shared_address(512) + "st.shared.b32 [%r1], %r0;", Fault, "out-of-bounds shared"),
        (shared_address(6) + "st.shared.b32 [%r1], %r0;", Fault, "misaligned shared"),
    ],
)
def test_bad_ptx_is_an_error(body, error, message):
    with pytest.raises(error, match=message):
        run_ptx(body)


@pytest.mark.parametrize(
    ("chip", "removed", "message"),
    [
        (80, r"bar\.sync", "reads shared memory that another wrote"),
        (80, r"bar\.sync", "changes shared memory that another read"),
        (80, r"cp\.async\.wait_group", "uninitialised"),
        (90, r"bar\.sync", "reads shared memory that another wrote"),
    ],
)
def test_missing_synchronisation_is_found(chip, removed, message):
    a, b, out, *strides = product_arguments(F16, 128, 64, False)
    with emulated(chip):
        compiled = product[(2,)](a, b, out, *strides, 128, 64)
    spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in (a, b, out)]
    arguments = [*(start for start, _ in spans), *(stride for stride in strides if stride != 1), 0, 0]
    ptx = re.sub(rf"{removed}[^;]*;", "", compiled.asm["ptx"])
    launch = run(ptx, (2, 1, 1), compiled.metadata.shared, arguments, spans, Options(strict=False))
    assert any(message in hazard.what for hazard in launch.hazards)


def test_only_what_lies_on_a_cycle_counts_as_in_a_loop():
    """The jump back to AFTER closes no loop."""
    loop = "mov.u32 %r1, 0;\nAGAIN: add.s32 %r1, %r1, 1; setp.lt.s32 %p0, %r1, 5; @%p0 bra AGAIN; bra AFTER;"
    launch = run_ptx(f"bra LOOP;\nAFTER: mov.u32 %r2, 0; ret;\nLOOP: {loop}")
    assert launch.counts_in_loops.warp_instructions == 6 * 5 * 3 < launch.counts.warp_instructions


def test_a_kernel_that_meets_an_argument_it_was_not_compiled_for_is_found():
    x, out = normal(1100), torch.empty(512)
    with emulated(), pytest.raises(Fault, match="compiled for a multiple of 16"):
        copy[(1,)](x, out, 3, 2, 5, 1)[1, 1, 1](x[1:], out, 3, 2, 5, 1)


@pytest.mark.parametrize("chip", [75, "sm_100", "H100"])
def test_an_unknown_chip_is_named(chip):
    with pytest.raises(ValueError, match="the emulated chips are sm_80"), emulated(chip):
        pass
