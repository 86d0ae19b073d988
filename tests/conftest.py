import functools
import gc
import inspect
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

# Both are read on import: with no GPU the kernels run in Triton's interpreter.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.pop("TILEGRAD_BACKEND", None)
_tables = tempfile.TemporaryDirectory()
os.environ["TILEGRAD_TUNING_DIR"] = _tables.name
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(1)

from hypothesis import HealthCheck, settings  # noqa: E402
from layer_cases import PAIRS  # noqa: E402
from support import ON_STAND_IN, failure_of  # noqa: E402

from tilegrad.harness.comparison import without_tf32  # noqa: E402
from tilegrad.layers import backend  # noqa: E402
from tilegrad.layers.conversion import run_offer  # noqa: E402
from tilegrad.layers.core.savings import Savings  # noqa: E402
from tilegrad.triton_kernels.cards import H100, StandIn  # noqa: E402
from tilegrad.triton_kernels.compat import INTERPRETING, record_launches  # noqa: E402
from tilegrad.triton_kernels.launch import clear_caches, standing_in  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("huge") and ON_STAND_IN:
        pytest.skip("too large for the stand-in runtime")


@pytest.fixture(autouse=True)
def _isolated(request):
    torch.manual_seed(0)
    clear_caches()
    if torch.cuda.is_available() and any(map(request.node.get_closest_marker, ("gpu", "either"))):
        gc.collect()  # Kernels that earlier tests have dropped are unloaded when collected, and that ruins a capture.
    yield


@pytest.fixture
def launches():
    with record_launches() as names:
        yield names


@pytest.fixture
def kernels(launches):
    """Forces the kernels, and fails a test in which none ran."""
    with backend("triton"), without_tf32():
        yield launches
    assert launches, "no kernel ran"


@pytest.fixture(params=["triton", "torch"])
def each_backend(request, launches):
    with backend(request.param), without_tf32():
        yield request.param
    assert bool(launches) == (request.param == "triton")


@pytest.fixture
def as_if_on_gpu():
    """Makes "auto" treat CPU tensors as it does CUDA tensors."""
    with standing_in(StandIn(H100, as_gpu=True)):
        yield


@pytest.fixture
def any_size_gains(as_if_on_gpu, monkeypatch):
    """And makes it take the host's time for free, so that small tensors go where large ones would."""
    monkeypatch.setattr(Savings, "exceed", lambda savings, *_: savings.has_kernels())
    monkeypatch.setattr(run_offer, "MIN_ELEMENTS", 1)


@pytest.fixture(params=PAIRS)
def pair(request):
    """One of our layers with its kernels forced, and the same in plain PyTorch."""
    torch.compiler.reset()
    # Export reads the old switch for TF32, and refuses a mix of old and new.
    with backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield PAIRS[request.param]()


@functools.cache
def _compiling_process():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        pool.submit(int).result()
    return pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A process has Triton's interpreter or its compiler. To debug a `compiler` test, set TRITON_INTERPRET=0."""
    if not (INTERPRETING and pyfuncitem.get_closest_marker("compiler")):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if failure := _compiling_process().submit(failure_of, pyfuncitem.obj, arguments).result():
        pytest.fail(failure, pytrace=False)
    return True
