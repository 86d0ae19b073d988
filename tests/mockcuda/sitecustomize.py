"""Python imports this into every process that `run` starts, and into their children."""

import atexit
import os
import sys

if "MOCKCUDA_VALUES" in os.environ:
    import mockvalues  # noqa: F401


@atexit.register
def _wait_for_autograd():
    """Lets autograd's device threads drop the last backward pass while Python still lives.

    In torch 2.14 a pass holds a Python object, and a thread that frees it during Python's shutdown aborts the process.
    A thread takes passes in order, and one given straight to the engine holds no such object.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    leaves = tuple(torch.empty(0, device=index, requires_grad=True) for index in range(torch.cuda.device_count()))
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(leaves, leaves, False, False, (), allow_unreachable=True, accumulate_grad=True)
