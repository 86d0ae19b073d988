"""The private names of Inductor that the benchmark uses."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch


class Scheduled(NamedTuple):
    """A kernel of Inductor's, or an operator that its code calls."""

    bytes: int
    name: str = ""  # of the operator
    arguments: Any = ()  # as fake tensors


@contextlib.contextmanager
def scheduling_only() -> Iterator[list[Scheduled]]:
    """Lists what Inductor schedules inside the block. Its kernels are neither compiled nor run."""
    from torch._functorch import config as aot_config
    from torch._inductor import async_compile, config, graph

    scheduled: list[Scheduled] = []
    compile_to_module = graph.GraphLowering.compile_to_module

    def describe(node: Any) -> Scheduled:
        moved, call = node.get_read_write_buffers_sizes(), getattr(node.node, "fx_node", None)
        if call is None or not node.is_extern():
            return Scheduled(moved)
        return Scheduled(moved, str(node.node.op_overload), torch.fx.map_arg(call.args, lambda it: it.meta.get("val")))

    def counted(lowering: Any) -> Any:
        module = compile_to_module(lowering)
        scheduled.extend(map(describe, lowering.scheduler.nodes))
        return module

    idle = mock.Mock(run=lambda *arguments, **options: None)
    with (
        mock.patch.object(graph.GraphLowering, "compile_to_module", counted),
        mock.patch.object(async_compile.AsyncCompile, "triton", lambda *arguments, **options: idle),
        config.patch(fx_graph_cache=False, force_disable_caches=True),
        aot_config.patch(enable_autograd_cache=False),  # type: ignore[attr-defined]
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
        yield scheduled
