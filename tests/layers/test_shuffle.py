import pytest
import torch
import torch.nn.functional as F
from support import CHANNELS_LAST, DEVICE, arange, assert_equal, ones, rand

from tilegrad.layers import backend
from tilegrad.layers import functional as TF


def test_the_gradient_is_the_inverse_and_not_the_shuffle(each_backend):
    x = arange(1, 6, 1, grad=True)
    out = TF.channel_shuffle(x, 2)
    out.backward(x.detach())
    assert out.flatten().tolist() == [0, 3, 1, 4, 2, 5]
    assert x.grad.flatten().tolist() == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize(("shape", "groups"), [((0, 9, 4, 4), 3), ((6, 0, 6), 2), ((2, 4, 0, 3), 2)])
def test_an_empty_tensor_keeps_its_shape_and_launches_nothing(shape, groups, route, launches):
    x = ones(*shape, grad=True)
    with backend(route):
        out = TF.channel_shuffle(x, groups)
        out.sum().backward()
    assert out.shape == x.grad.shape == shape
    assert not launches


def test_results_keep_channels_last(each_backend):
    assert TF.channel_shuffle(rand(2, 6, 3, 3, channels_last=True), 2).stride() == (54, 1, 18, 6)
    x = rand(2, 8, 4, 4, channels_last=True)
    outs = TF.pixel_shuffle(x, 2), TF.pixel_unshuffle(x, 2), TF.cat_shuffle(x.chunk(2, 1)), *TF.cat_shuffle([x, x], 2)
    assert all(out.is_contiguous(memory_format=CHANNELS_LAST) for out in outs)
    assert TF.channel_shuffle(rand(2, 3, 3, 6, 2).to(memory_format=torch.channels_last_3d), 3).stride(1) == 1


def test_compiled_results_keep_channels_last():
    compiled = torch.compile(lambda x: TF.channel_shuffle(x, 2), fullgraph=True, backend="aot_eager")
    assert compiled(rand(2, 6, 3, 3, channels_last=True)).stride() == (54, 1, 18, 6)


@pytest.mark.parametrize(
    ("shape", "strides", "groups"),
    [((1, 2, 3, 4), (2, 1, 8, 2), 2), ((2, 1, 3, 4), (12, 1, 4, 1), 1), ((2, 6, 1, 1), (6, 1, 6, 6), 3)],
)
def test_axes_of_length_one_do_not_confuse_the_layout(shape, strides, groups, each_backend):
    x = arange(24).as_strided(shape, strides)
    assert_equal(TF.channel_shuffle(x, groups), F.channel_shuffle(x.contiguous(), groups))


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        torch.int16,
        torch.uint32,
        torch.complex64,
        torch.complex128,
        torch.float8_e4m3fn,
        torch.bfloat16,
    ],
)
def test_every_dtype_is_moved_bit_for_bit(dtype, each_backend):
    raw = torch.randint(2 if dtype == torch.bool else 256, (2, 6, 5, dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    x = raw.view(dtype).squeeze(-1)

    def bytes_of(out):
        return out.unsqueeze(-1).contiguous().view(torch.uint8)

    assert_equal(bytes_of(TF.channel_shuffle(x, 2)), F.channel_shuffle(raw, 2))
    assert_equal(bytes_of(TF.slice(x, [2], [1], [None], [2])), raw[:, :, 1::2])
    assert_equal(bytes_of(TF.slice_grad(x, (2, 6, 7), [2], [1], [6])), F.pad(raw, (0, 0, 1, 1)))


def test_cat_shuffle_of_strided_halves_is_one_launch_each_way(kernels):
    x, other = rand(2, 12, 4, 4, grad=True), rand(2, 6, 4, 4, grad=True)
    parts = TF.cat_shuffle([x.chunk(2, 1)[1], other], chunks=2)
    assert all(part.is_contiguous() for part in parts)
    want = F.channel_shuffle(torch.cat([x[:, 6:], other], 1), 2).chunk(2, 1)
    assert_equal(parts, want)
    grads = [torch.randn_like(part) for part in parts]
    assert_equal(*(torch.autograd.grad(outs, (x, other), grads) for outs in (parts, want)))
    assert kernels == ["assemble_kernel"] * 2


def test_cat_shuffle_promotes_as_cat_does(each_backend):
    tensors = [rand(1, 2, 3, dtype=torch.float16), rand(1, 2, 3), rand(1, 2, 3, dtype=torch.bfloat16)]
    assert_equal(TF.cat_shuffle(tensors), F.channel_shuffle(torch.cat(tensors, 1), 3))


def test_aligned_and_unaligned_views_of_one_buffer_are_both_right(kernels):
    buffer = arange(8 * 7920 + 1, dtype=torch.int16).view(torch.float16)
    for start, width, stride in ((0, 128, 128), (1, 128, 128), (0, 1953, 7920)):
        x = buffer[start:].as_strided((1, 8, width), (8 * stride, stride, 1))
        assert_equal(TF.channel_shuffle(x, 2).view(torch.int16), F.channel_shuffle(x.view(torch.int16).contiguous(), 2))
