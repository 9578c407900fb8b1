"""Puts the stretches of a large graph that work on small tensors, such as a loss, on tapes of their own."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from rlplug import Layout, Recording
from rlplug_compilers.tape.program import is_view, tape_of

SMALL = 4096  # elements
SHORTEST = 4  # operations, which repay a tape's own call


def tape_small_stretches(module: fx.GraphModule, recording: Recording) -> None:
    graph = module.graph
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    fixed = dict(zip(inputs[len(recording.examples) :], recording.captured, strict=True))
    stretch: dict[fx.Node, None] = {}
    for node in [node for node in graph.nodes if node.op != "placeholder"]:
        if _is_small(node, stretch):
            stretch[node] = None
        elif stretch and _can_go_first(node, stretch):
            next(iter(stretch)).prepend(node)
        elif stretch:
            _replace(graph, list(stretch), fixed)
            stretch = {}
    module.recompile()


def _base(node: fx.Node) -> fx.Node:
    """The node that made its memory."""
    target: Any = node.target
    is_alias = target is operator.getitem or (
        _is_aten(node) and (is_view(target) or target._schema.is_mutable)
    )
    return _base(node.all_input_nodes[0]) if is_alias else node


def _is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _is_small(node: fx.Node, stretch: dict[fx.Node, None]) -> bool:
    """A tape has copies of its results, so it may view or change only what it has made itself."""
    layouts = tree_leaves([it.meta.get("layout") for it in (node, *node.all_input_nodes)])
    is_small = all(isinstance(it, Layout) and 0 < it.shape.numel() <= SMALL for it in layouts)
    return is_small and node.op == "call_function" and (_base(node) is node or _base(node) in stretch)


def _can_go_first(node: fx.Node, stretch: dict[fx.Node, None]) -> bool:
    target: Any = node.target
    if node.op == "output" or any(it in stretch for it in node.all_input_nodes):
        return False
    if target is operator.getitem or not (target._schema.is_mutable or "batch_norm" in target.__name__):
        return target is operator.getitem or torch.Tag.nondeterministic_seeded not in target.tags
    read = {_base(it) for own in stretch for it in own.all_input_nodes}
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return not is_random and not any(_base(it) in read for it in node.all_input_nodes)


def _replace(graph: fx.Graph, stretch: list[fx.Node], fixed: dict[fx.Node, torch.Tensor]) -> None:
    members = set(stretch)
    sources = dict.fromkeys(it for node in stretch for it in node.all_input_nodes if it not in members)
    moving = [it for it in sources if it not in fixed]
    results = [node for node in stretch if not members.issuperset(node.users)]
    layouts = [it.meta["layout"] for it in (*moving, *results)]
    # Results that share memory would be parted, and so would a list from its items.
    is_plain = all(isinstance(it, Layout) for it in layouts) and not _is_changed_through_an_alias(results)
    if len(stretch) < SHORTEST or not is_plain:
        return
    own, places = fx.Graph(), dict[fx.Node, fx.Node]()
    for source in (*moving, *(it for it in sources if it in fixed)):
        places[source] = own.placeholder(source.name)
    for node in stretch:
        places[node] = own.node_copy(node, places.__getitem__)
    own.output([places[it] for it in results])
    tape = tape_of(
        own, [it.meta["layout"].empty() for it in moving], [fixed[it] for it in sources if it in fixed]
    )
    if tape is None:
        return
    with graph.inserting_before(stretch[0]):
        call = graph.create_node("call_function", tape, (moving,), name="tape")
        for index, result in enumerate(results):
            (item := graph.call_function(operator.getitem, (call, index))).meta = result.meta
            result.replace_all_uses_with(item, lambda user: user not in members)
    for node in reversed(stretch):
        graph.erase_node(node)


def _is_changed_through_an_alias(results: list[fx.Node]) -> bool:
    bases = list(map(_base, results))
    twins = {base for base in bases if bases.count(base) > 1}
    later = (node for node in results[0].graph.nodes if _is_aten(node)) if twins else ()
    return any(node.target._schema.is_mutable and _base(node) in twins for node in later)  # type: ignore[union-attr]
