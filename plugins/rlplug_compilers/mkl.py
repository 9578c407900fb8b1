"""Runs a large graph on torch's own kernels, around the slow cases of MKL, which torch uses on x86."""

from collections.abc import Sequence
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import fx

from rlplug import Function, Recording
from rlplug_compilers.tape.stretches import tape_small_stretches

aten = torch.ops.aten
SAME_START = (aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.t.default)
SAME_START += (aten.transpose.int, aten.unsqueeze.default, aten.squeeze.dim, aten.unfold.default)  # type: ignore[assignment]
MANY = 2**14  # elements, beyond which a second operation costs less than the slow cases do


def rewrite(recording: Recording) -> Function | None:
    if not recording.examples[0].is_cpu:
        return None
    module = recording.module()
    tape_small_stretches(module, recording)
    join_views(module)
    add_biases_apart(module)
    turn_narrow_products(module)
    avoid_slow_roots(module)
    function = recording.in_python(module)

    def run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        # The graph holds its own backward pass, so autograd's bookkeeping on each operation is waste.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return function(inputs)

    return run


def join_views(module: fx.GraphModule) -> None:
    """A chain of views that all begin at the same element is one `as_strided`."""
    for node, layout in _calls(module.graph, *SAME_START):
        source = node.args[0]
        is_chained = source.target is aten.as_strided.default and len(source.args) == 3
        node.target, node.kwargs = aten.as_strided.default, {}
        node.args = source.args[0] if is_chained else source, list(layout.shape), list(layout.strides)
        if is_chained and not source.users:
            module.graph.erase_node(source)


def add_biases_apart(module: fx.GraphModule) -> None:
    """`addmm` first fills its result with the bias, and MKL then has to read that back."""
    for node, result in _calls(module.graph, aten.addmm.default):
        if not node.kwargs and result.dtype == torch.float32:
            with module.graph.inserting_before(node):
                product = module.graph.call_function(aten.mm.default, node.args[1:])
            product.meta = node.meta
            node.target, node.args = aten.add_.Tensor, (product, node.args[0])


def turn_narrow_products(module: fx.GraphModule) -> None:
    """MKL is up to five times as fast on a product with a few rows as on one with a few columns."""
    graph = module.graph
    for node, result in _calls(graph, aten.mm.default, aten.bmm.default):
        if 2 <= result.shape[-1] <= 8 and result.shape[-2] >= 64:
            with graph.inserting_before(node):
                left, right = (graph.call_function(aten.transpose.int, (it, -1, -2)) for it in node.args)
                turned = graph.call_function(node.target, (right, left))
                back = graph.call_function(aten.transpose.int, (turned, -1, -2))
                node.replace_all_uses_with(product := graph.call_function(aten.contiguous.default, (back,)))
            product.meta = node.meta
            graph.erase_node(node)
    module.recompile()


def avoid_slow_roots(module: fx.GraphModule) -> None:
    """MKL's root takes 5 times as long on zeros, and 30 times on subnormal numbers.

    An optimiser's squares become those wherever a ReLU has died. Torch works out `rsqrt` without MKL.
    """
    for node, result in _calls(module.graph, aten.sqrt.default, aten.sqrt_.default):
        if result.shape.numel() > MANY:
            node.target = aten.rsqrt.default if node.target is aten.sqrt.default else aten.rsqrt_.default
            with module.graph.inserting_after(node):
                root = module.graph.call_function(aten.reciprocal_.default, (node,))
            root.meta = node.meta
            node.replace_all_uses_with(root, delete_user_cb=partial(is_not, root))
    module.recompile()


def _calls(graph: fx.Graph, *targets: Any) -> list[tuple[Any, Any]]:
    """The nodes that call one of `targets` on the CPU, each with an example of its result."""
    found = [(node, node.meta.get("layout")) for node in graph.nodes if node.target in targets]
    return [(node, result) for node, result in found if result is not None and result.device.type == "cpu"]
