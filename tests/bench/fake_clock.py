"""A clock that runs each call once and makes its time up, so that the benchmark's logic can be tested anywhere."""

import contextlib

from support import DEVICE

from tilegrad.bench import results
from tilegrad.layers.core.routing import state


class FakeClock:
    device = DEVICE
    processes = 0

    def __init__(self, kernel_us=lambda config: 10.0, torch_us=30.0):
        self.kernel_us, self.torch_us, self.timed = kernel_us, torch_us, 0

    def session(self):
        return contextlib.nullcontext()

    def rotations(self, touched_bytes):
        return 1

    def device_us(self, calls):
        calls[0]()
        self.timed += 1
        return [time * (3 if state.route.backend == "torch" else 1) for time in (10.0, 10.0, 11.0)]

    def wall_us(self, calls, device_us):
        return device_us + 10

    def peak_bytes(self, call):
        return 2_000_000

    def launch_us(self, calls):
        self.timed += 1
        plan = getattr(calls[0].func, "__self__", None)
        return self.kernel_us(plan.choices[0].config) if hasattr(plan, "choices") else self.torch_us


def timings(path, *times, **extra):
    """A result file with a case for each of `times`, or for an error's text."""
    base = dict.fromkeys(results.KEY, "x") | {"phase": "step", "gpu": "A"}
    timed = {"eager_device_us": 40.0, "bytes": 1e6}
    rows = [
        base
        | {"case": f"case{index}"}
        | ({"error": it} if isinstance(it, str) else timed | {"auto_device_us": it})
        | extra
        for index, it in enumerate(times)
    ]
    results.write(path, results.TIMED_COLUMNS, rows)
    return path
