"""The pass. It finds every match first, and then puts one call in the place of each.

That call decides when it has its tensors: on each run without Inductor, and otherwise as AOTAutograd traces it. Where
an operator would not gain, or could not give the same result, it runs the very nodes that it replaced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from tilegrad.layers.compiler.nodes import is_in_place, is_tensor
from tilegrad.layers.compiler.patterns import convolutions, divisions, runs, shuffles, slices
from tilegrad.layers.compiler.search import Finding, Search, Target
from tilegrad.layers.core import compiler_compat

Pattern = Callable[[Node, Search], None]
REPLACED = "replaced"


def _patterns(target: Target) -> list[Pattern]:
    """Each sees the whole graph before the next does. Inductor fuses slices and divisions by itself."""
    fusing = [] if target.double_backward else [runs.find]
    return [*fusing, convolutions.find, shuffles.find, *([] if target.is_inductor else [slices.find, divisions.find])]


def _extract(nodes: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """The nodes as a graph of their own, and what they take from outside."""
    graph, inside = Graph(), set(nodes)
    inputs = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))
    copies = {source: graph.placeholder(f"input_{index}") for index, source in enumerate(inputs)}
    for source, copy in copies.items():
        copy.meta = {"example_value": source.meta.get("example_value")}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[nodes[-1]])
    return graph, inputs


def _replace(finding: Finding, target: Target) -> Node:
    original, inputs = _extract(finding.nodes)

    @functools.cache
    def as_it_was() -> Callable[..., Any]:
        _apply(original, target, finding.weaker, finding.parts)
        return GraphModule({}, original).forward

    def replacement(arguments: Sequence[Any], inputs: Sequence[Any]) -> Any:
        result = finding.attempt(*arguments)
        if type(result) is str:
            finding.outcome = result
            return as_it_was()(*inputs)
        finding.outcome = REPLACED
        return result

    last = finding.nodes[-1]
    with last.graph.inserting_after(last):
        call = last.graph.call_function(replacement, (finding.arguments, tuple(inputs)))
    last.replace_all_uses_with(call, propagate_meta=True)
    for node in reversed(finding.nodes):
        node.graph.erase_node(node)
    return call


def _apply(graph: Graph, target: Target, patterns: Sequence[Pattern], findings: list[Finding]) -> None:
    search = Search(graph, target)
    for pattern in patterns:
        for node in search.order.nodes:
            if node.op in ("call_function", "call_method") and node not in search.claimed and is_tensor(node):
                pattern(node, search)
    findings += search.findings
    successors: dict[Node, Node] = {}
    for finding in search.findings:
        if finding.nodes:
            finding.arguments = torch.fx.map_arg(finding.arguments, lambda node: successors.get(node, node))
            successors[finding.nodes[-1]] = _replace(finding, target)
            finding.nodes = ()  # They hold fake tensors.


def _checkpointed(body: GraphModule) -> Callable[..., Any]:
    """PyTorch's own operator is for AOTAutograd. Run eagerly, it refuses a norm and drops the random state."""
    context_fn = compiler_compat.checkpoint_context_of(body) or noop_context_fn
    sources = body.graph.find_nodes(op="placeholder")
    # A checkpoint refuses arguments that have been edited since, as a norm's counter is.
    is_edited = [any(is_in_place(user) and user.args[0] is source for user in source.users) for source in sources]

    def checkpointed(body: GraphModule, *inputs: Any, **options: Any) -> Any:
        edited = {index: value for index, value in enumerate(inputs) if is_edited[index]}

        def run(*others: Any) -> Any:
            return body(*[edited.get(index, value) for index, value in enumerate(others)])

        others = [None if index in edited else value for index, value in enumerate(inputs)]
        options.update(use_reentrant=False, context_fn=context_fn)
        return checkpoint(run, *others, **options)

    return checkpointed


def rewrite(module: GraphModule, target: Target, findings: list[Finding]) -> None:
    """In place, checkpointed parts included. `findings` gets each match and near miss, and later their outcomes."""
    graph = module.graph
    for node in list(graph.nodes):
        if compiler_compat.is_checkpoint(node.target):
            body: Any = module.get_submodule(node.args[0].target)
            if not target.is_inductor:
                node.target = _checkpointed(body)
            rewrite(body, target, findings)
        else:
            convolutions.respell_ours(node)
    _apply(graph, target, _patterns(target), findings)
    module.recompile()
