"""The clocks. Everything else in the benchmark takes one as an argument, and so runs without a GPU too."""

import contextlib
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tilegrad.triton_kernels.compat import without_collection

ROUNDS = 7
ROTATED_BYTES = 400_000_000  # several times any L2 cache
MAX_ROTATIONS = 32
MAX_QUEUED = 200
SLOW_US = 5000  # Calls this long are steady, and three rounds are enough.

Calls = Sequence[Callable[[], object]]


@without_collection()
def _captured(calls: Calls) -> tuple[torch.cuda.CUDAGraph, list[object]]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        results = [call() for call in calls]  # Kept alive, they rotate too.
    except Exception:
        with contextlib.suppress(RuntimeError):  # It would only say that the capture had failed.
            graph.capture_end()
        raise
    graph.capture_end()
    return graph, results


class GpuClock:
    device = "cuda"
    processes = 1  # A fault can leave a process unable to use the GPU, so cases run in one that can be replaced.

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """A backward pass runs on its forward's stream, and the default stream cannot be captured."""
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def rotations(self, touched_bytes: int) -> int:
        """How many sets of buffers keep a call from finding its data in the cache."""
        return min(MAX_ROTATIONS, max(2, ROTATED_BYTES // max(touched_bytes, 1)))

    def device_us(self, calls: Calls) -> list[float]:
        """Samples of the time of one call with the host taken out, from a CUDA graph of all of them."""
        calls[0]()
        torch.cuda.synchronize()
        graph, results = _captured(calls)
        samples: list[float] = []
        while len(samples) < (3 if samples and samples[0] > SLOW_US else ROUNDS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1000 / len(results))
        return samples

    def wall_us(self, calls: Calls, device_us: float) -> float:
        """The time of one call from Python, when many are queued."""
        count, samples = max(2, min(MAX_QUEUED, int(20_000 / device_us))), []
        for _ in range(3 if device_us > SLOW_US else ROUNDS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in itertools.islice(itertools.cycle(calls), count):
                call()
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1e6 / count)
        return statistics.median(samples)

    def peak_bytes(self, call: Callable[[], object]) -> int | None:
        """The most that one call allocates, its results included."""
        # Autograd's thread frees a backward pass's tensors after the pass has returned, and before it starts the next.
        nothing = torch.empty(0, device=self.device, requires_grad=True)
        torch.autograd.grad(nothing * 2, nothing, nothing)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    @without_collection()
    def launch_us(self, calls: Calls) -> float:
        """The device time of a call that uses no autograd, by Triton's own tool."""
        from triton.testing import do_bench_cudagraph

        turns = itertools.cycle(calls)
        return do_bench_cudagraph(lambda: next(turns)(), rep=3, return_mode="median") * 1000


class CpuClock(GpuClock):
    """The host is the device, so both times are one."""

    device, processes = "cpu", 0

    def session(self) -> Any:
        return contextlib.nullcontext()

    def rotations(self, touched_bytes: int) -> int:
        return 1

    def device_us(self, calls: Calls) -> list[float]:
        count, seconds = timeit.Timer(calls[0]).autorange()
        return [total * 1e6 / count for total in timeit.repeat(calls[0], number=count, repeat=3 if seconds > 1 else 5)]

    def wall_us(self, calls: Calls, device_us: float) -> float:
        return device_us

    def peak_bytes(self, call: Callable[[], object]) -> None:
        """PyTorch keeps no count of it."""
