"""Processes that do the commands' work, and that can be stopped at a deadline or replaced after a fault."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

import torch
from tqdm import tqdm

Job = TypeVar("Job")
Result = TypeVar("Result")

WORKER_BYTES = 6 * 2**30  # of GPU memory


def worker_count(most: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if torch.cuda.is_available():
        most = min(most, torch.cuda.mem_get_info()[0] // WORKER_BYTES)
    return max(1, min(cores, most))


def _share_the_cores() -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


class Workers:
    """`count` processes, started when first needed. With none, jobs run in this process."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: ProcessPoolExecutor | None = None
        self._processes: set[Any] = set()

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends whatever is running. The next job gets new processes."""
        for process in self._processes:
            process.kill()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._processes = None, set()

    def finished(
        self, work: Callable[[Job], Result], jobs: Sequence[Job], deadline: float = math.inf
    ) -> Iterator[tuple[int, Result]]:
        """Each job's number and result, as they come. Those not done by `deadline`, in monotonic time, are dropped."""
        if not self.count or time.monotonic() >= deadline:
            yield from ((number, work(job)) for number, job in enumerate(jobs) if time.monotonic() < deadline)
            return
        others, context = set(multiprocessing.active_children()), multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(
            self.count, context, _share_the_cores if self.count > 1 else None
        )
        numbers = {self._pool.submit(work, job): number for number, job in enumerate(jobs)}
        self._processes |= set(multiprocessing.active_children()) - others
        try:
            for future in as_completed(numbers, None if deadline == math.inf else deadline - time.monotonic()):
                yield numbers.pop(future), future.result()
        except TimeoutError:
            self.stop()
        except BaseException:
            self.stop()
            raise


def in_parallel(work: Callable[[Job], Result], jobs: Sequence[Job], count: int, label: str) -> list[Result]:
    """`work` on each job, in order, with a progress bar."""
    count = min(count, len(jobs))
    with Workers(count if count > 1 else 0) as workers:
        results = dict(tqdm(workers.finished(work, jobs), label, total=len(jobs)))
    return [results[number] for number in range(len(jobs))]
