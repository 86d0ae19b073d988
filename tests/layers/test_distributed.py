"""Two processes on gloo, over loopback."""

import copy
import datetime
import itertools
import os
import warnings

import torch
import torch.distributed as dist
from layer_cases import PAIRS, loss_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor, init_device_mesh

from tilegrad.layers import backend, convert
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.compat import record_launches


def check_wrappers(name, mesh, x):
    torch.manual_seed(0)
    stem = nn.Conv2d(4, 4, 1)
    ours, stock = (
        nn.Sequential(copy.deepcopy(stem), layer).cpu().to(memory_format=torch.channels_last) for layer in PAIRS[name]()
    )
    (loss_of(stock(x)) / 2).backward()
    want = [parameter.grad for parameter in stock.parameters()]
    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda model: fully_shard(model.to(memory_format=torch.contiguous_format), mesh=mesh),
    ):
        model = wrap(copy.deepcopy(ours))
        with record_launches() as launches, backend("triton"):
            loss_of(model(x.chunk(2)[dist.get_rank()])).backward()
        got = [parameter.grad for parameter in model.parameters()]
        torch.testing.assert_close([grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in got], want)
        assert launches


def check_fused_norms(mesh, x):
    """Each rank has statistics of its own. DDP copies those of the first to the others before a step."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.SiLU())
    stock = nn.Sequential(nn.Conv2d(4, 4, 1), block).double()

    def shard_each(model):
        fully_shard(model[1], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for wrap in (nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh), shard_each):
        outcomes = []
        with record_launches() as launches, backend("triton"):
            for model in (wrap(convert(copy.deepcopy(stock))), wrap(copy.deepcopy(stock))):
                for _ in range(2):
                    loss_of(model(x.double().chunk(2)[dist.get_rank()])).backward()
                grads = [getattr(it.grad, "full_tensor", it.grad.clone)() for it in model.parameters()]
                outcomes.append((grads, list(model.buffers())))
        torch.testing.assert_close(*outcomes)
        assert launches.count("sliding_backward_kernel") == 2


class Stack(nn.Sequential):
    def forward(self, x):  # Inside DDP, Dynamo compiles no forward of PyTorch's own.
        return super().forward(x)


def check_compile_backends(x):
    """Buckets so small that DDP cuts the graph in pieces."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 400
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, 1, 1, groups=4)) for _ in range(3)]
    stock, outcomes = Stack(*itertools.chain(*blocks)).double(), []
    for name in (None, "tilegrad_eager", "tilegrad"):
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(stock), bucket_cap_mb=0.0004)
        with record_launches() as launches, backend("triton"):
            loss_of(
                (torch.compile(model, backend=name) if name else model)(x.double().chunk(2)[dist.get_rank()])
            ).backward()
        outcomes.append(([it.grad for it in model.parameters()], list(model.buffers())))
        torch.testing.assert_close(outcomes[-1], outcomes[0])
        assert ("sliding_backward_kernel" in launches) == bool(name)


def check_dtensors(name, mesh, x):
    torch.manual_seed(0)
    ours, stock = (layer.cpu() for layer in PAIRS[name]())
    whole = x.clone().requires_grad_()
    want = loss_of(stock(whole))
    want.backward()
    # PyTorch's convolution of DTensors takes few geometries and placements.
    for placement in [Replicate()] if "Conv2d" in name else [Replicate(), Shard(0)]:
        spread = distribute_tensor(x, mesh, [placement]).requires_grad_()
        with record_launches() as launches, backend("triton"):
            loss = loss_of(distribute_module(copy.deepcopy(ours), mesh)(spread)).full_tensor()
            loss.backward()
        torch.testing.assert_close((loss, spread.grad.full_tensor()), (want, whole.grad))
        assert not launches


def work(rank, store):
    warnings.filterwarnings("error", "Grad strides do not match")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    mesh, x = init_device_mesh("cpu", (2,)), torch.rand(4, 4, 4, 4, generator=torch.Generator().manual_seed(1))
    for name in PAIRS:
        check_wrappers(name, mesh, x)
        needs_flip = name == "Slice" and torch.__version__ < "2.14"  # DTensor has none in torch 2.11.
        if not name.startswith("Conv2d,") and not needs_flip:
            check_dtensors(name, mesh, x)
    check_fused_norms(mesh, x)
    check_compile_backends(x)
    six, two = (distribute_tensor(torch.tensor([value]), mesh, [Replicate()]) for value in (6.0, 2.0))
    assert TF.divide(six, two).full_tensor().tolist() == [3]
    dist.destroy_process_group()


def test_every_layer_works_under_ddp_and_fsdp2_and_on_dtensors(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=2)
