"""What only a GPU can show, and stand-ins for some of it."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from layer_cases import PAIRS, sample, step
from support import assert_equal, rand
from torch import nn

from tilegrad import convert
from tilegrad.harness.comparison import without_tf32
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels import launch
from tilegrad.triton_kernels.cards import H100

gpu = pytest.mark.gpu


@gpu
@pytest.mark.parametrize("name", PAIRS)
def test_a_shape_first_seen_during_graph_capture_replays_right(name, kernels):
    (ours, stock), x, graph, stream = PAIRS[name](), sample(7, 10), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(stock, x)  # cuDNN needs its warm-up.
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        got = step(ours, x)
    x.copy_(sample(7, 10))
    graph.replay()
    torch.testing.assert_close(got, step(stock, x), rtol=1e-4, atol=1e-4)


@gpu
def test_no_garbage_is_collected_while_a_kernel_compiles(kernels, monkeypatch):
    """It may hold kernels, and unloading one would ruin a capture."""
    states, compile_it = [], launch.Launch._compiled
    monkeypatch.setattr(launch.Launch, "_compiled", lambda *given: states.append(gc.isenabled()) or compile_it(*given))
    TF.channel_shuffle(sample(), 2)
    assert states == [False] and gc.isenabled()


@gpu
def test_a_captured_run_fuses_at_any_size_and_counts_each_replay(launches):
    """PyTorch itself reads the counter on the host when momentum is None, which no capture allows."""
    convolution = nn.Conv2d(4, 4, 3, groups=4, bias=False)
    stock = nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.SiLU(), convolution, nn.BatchNorm2d(4)).cuda()
    ours, x, graph = convert(copy.deepcopy(stock)), sample(3, 6), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(ours, x)
    for _ in range(2):
        x.copy_(sample(3, 6))
        graph.replay()
        with without_tf32():
            torch.testing.assert_close(
                (got, ours.state_dict()), (step(stock, x), stock.state_dict()), rtol=1e-3, atol=1e-4
            )
    assert "sliding_backward_kernel" in launches


@gpu
@pytest.mark.parametrize("name", PAIRS)
def test_kernels_follow_the_current_stream(name, kernels):
    (ours, stock), x, values = PAIRS[name](), sample(), sample()
    step(ours, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on another stream would read x before it is written.
        got = step(ours, x.copy_(values))
    torch.cuda.synchronize()
    torch.testing.assert_close(got, step(stock, values))


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_are_handled_there(kernels):
    x = rand(5).to("cuda:1")
    for _ in range(2):
        assert_equal(TF.divide(x, x * 2), torch.full_like(x, 0.5))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="one device"):
        TF.divide(x, rand(5))


def test_a_plan_switches_to_its_gpu_and_back(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def switched(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(
        launch.torch, "cuda", mock.Mock(device_count=lambda: 2, current_device=lambda: current[-1], device=switched)
    )
    monkeypatch.setattr(launch, "card_of", lambda device: H100)
    plan = launch.Plan((((1,), (1,), torch.float32, torch.device("cuda:1"), 0),))
    plan.launches.append(mock.Mock(run=lambda values: seen.append(current[-1])))
    plan.run([None])
    monkeypatch.undo()
    assert (seen, current) == ([1], [0])


@gpu
def test_a_zero_dimensional_cpu_tensor_divides_a_cuda_tensor(kernels):
    x, y = rand(5, grad=True), torch.tensor(2.0, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(divide(x, y).sum(), (x, y)) for divide in (TF.divide, torch.div)))


@gpu
@pytest.mark.huge
def test_grids_longer_than_65535_launch(kernels):
    for shape in ((70000, 2, 1, 1), (1, 140000, 1, 1)):
        x = rand(*shape)
        assert_equal(TF.channel_shuffle(x, 2), F.channel_shuffle(x, 2))
    x = torch.ones(1, 70000, 4, 4, device="cuda")
    for size in (3, 9):
        dw = TF.conv2d_grad_filter(x, grad=x, filter_shape=(70000, 1, size, size), padding="same", groups=70000)
        assert dw[:, 0, size // 2, size // 2].unique().tolist() == [16]


@pytest.fixture
def huge():
    """Over 2^31 elements, all zero but the last image, so that a wrapped offset cannot give the right answer."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free GPU memory")
    x = torch.zeros(2**15 + 1, 16, 64, 64, dtype=torch.bfloat16, device="cuda")
    x[-1] = rand(16, 64, 64)
    return x


def convolve(size, **options):
    return lambda x, weight: TF.conv2d(x, weight[..., :size, :size], padding="same", groups=16, **options)


HUGE = {
    "shuffle": lambda x, weight: TF.channel_shuffle(x, 2),
    "slice": lambda x, weight: TF.slice(x, [3], [None], [None], [-1]),
    "divide": lambda x, weight: TF.divide(x, weight[:, 0, :1, :1]),
    "sliding": convolve(3, stride=(1, 2)),
    "frozen norm": lambda x, weight: TF.batch_norm_act_conv2d(
        x, x.new_zeros(16), x.new_ones(16), activation="silu", conv_weight=weight[..., :3, :3], stride=2, groups=16
    ),
    "banded": convolve(9),
    "direct and GEMM": convolve(2, dilation=2),
}


@gpu
@pytest.mark.huge
@pytest.mark.parametrize("name", HUGE)
def test_more_than_2_to_the_31_elements_pass_through_each_kernel(name, huge, kernels):
    def last_image(x):
        x, weight = (
            x.detach().requires_grad_(),
            torch.linspace(0.5, 1, 16 * 81, device="cuda").view(16, 1, 9, 9).to(x).requires_grad_(),
        )
        out = HUGE[name](x, weight)
        dx, dw = torch.autograd.grad(out, (x, weight), out.detach(), allow_unused=True, materialize_grads=True)
        return out[-1].clone(), dx[-1].clone(), dw

    torch.testing.assert_close(last_image(huge), last_image(huge[-1:].clone()))
