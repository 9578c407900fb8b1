"""Derives a fast form of a function of tensors from its plain form.

The function runs once while every tensor operation is recorded. Python's part in it (TensorDicts,
modules, distributions, autograd) is thereby gone, and so is any work whose result is never used.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from rlplug.errors import TrainingError
from rlplug.gradient.mkl import avoid_slow_roots, turn_narrow_products
from rlplug.gradient.native import load_native
from rlplug.gradient.tape.program import write_tape
from rlplug.recipe.tables import CompileMode
from rlplug.setup import private_randomness

Function = Callable[[list[Tensor]], Sequence[Tensor]]
_uses_tapes = ContextVar("uses_tapes", default=True)


@contextmanager
def torch_rounding() -> Iterator[None]:
    """Inside this, traces keep to torch's own kernels, so that any difference from plain code is a fault."""
    token = _uses_tapes.set(False)
    try:
        yield
    finally:
        _uses_tapes.reset(token)


def derive(
    function: Function, examples: list[Tensor], mode: CompileMode, buffers: Iterable[Tensor] = ()
) -> Function:
    """`function`, for inputs with the shapes and strides of `examples`.

    Other tensors that it uses, such as parameters, are read anew on each call and must change only in
    place. Recording has no side effect, if `buffers` lists those of them that `function` writes to.
    Its results last until its next call.
    """
    if mode == "off":
        return function
    saved = [(buffer, buffer.clone()) for buffer in buffers]
    with private_randomness(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecations inside torch, which no user can act on
        try:
            module = make_fx(lambda *inputs: tuple(function(list(inputs))))(*map(torch.clone, examples))
            for buffer, before in saved:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)
            graph, captured = _simplify(module, fold_views=mode == "trace")
            if examples[0].is_cuda:
                return _for_cuda(graph, captured, mode)
            suits_tape = mode == "trace" and torch.get_num_threads() == 1 and _uses_tapes.get()
            if suits_tape and (tape := write_tape(graph, examples, captured)):
                return tape
            turn_narrow_products(graph)
            inputs = [*map(torch.clone, examples), *map(torch.clone, captured)]
            if mode == "native" and examples[0].is_cpu and (native := load_native(graph, inputs)) is not None:
                return lambda inputs: native(inputs + captured)
            avoid_slow_roots(graph)
            script = _script(graph)
        except RuntimeError as error:
            raise TrainingError(f'Tracing failed: {error}\nrun.compile = "off" does without it.') from error
        # TorchScript profiles its first call and then rewrites the graph, which can round differently.
        # That must be over before the graph is used, or a resumed run would differ from an unbroken one.
        for _ in range(2):
            script(*inputs)

    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        # The graph holds its own backward pass, so autograd's bookkeeping on each operation is waste.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return script(*inputs, *captured)

    return run


def _for_cuda(graph: fx.GraphModule, captured: list[Tensor], mode: CompileMode) -> Function:
    """Callers replay this as a CUDA graph, so the time that Python spends on a call does not matter."""
    function = torch.compile(graph, fullgraph=True, dynamic=False) if mode == "native" else graph
    return torch.no_grad()(lambda inputs: function(*inputs, *captured))


def _script(module: fx.GraphModule) -> Any:
    """TorchScript's interpreter runs a graph three times as fast as Python does."""

    def literal(argument: Any) -> Any:
        return str(argument) if isinstance(argument, torch.device) else argument

    for node in module.graph.nodes:
        node.target = getattr(node.target, "overloadpacket", node.target)
        node.kwargs = {name: literal(argument) for name, argument in node.kwargs.items()}
    module.recompile()
    return torch.jit.script(module).forward


def _simplify(module: fx.GraphModule, fold_views: bool) -> tuple[fx.GraphModule, list[Tensor]]:
    """Drops operations that do nothing, and turns the tensors captured by the graph into its last inputs."""
    graph = module.graph
    known: dict[fx.Node, Tensor] = {}
    by_name: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        source: Any = node.args[0] if node.args else None
        if node.op == "get_attr":
            node.replace_all_uses_with(by_name.setdefault(node.target, node))
            known[node] = getattr(module, node.target).detach()
        elif not getattr(node.target, "is_view", False) or len(node.all_input_nodes) != 1:
            continue
        elif _layout(node) is not None and _layout(node) == _layout(source):
            node.replace_all_uses_with(source)
        elif fold_views and source in known and _layout(node) is not None:
            known[node] = node.target(known[source], *node.args[1:], **node.kwargs)
            node.args, node.kwargs = (), {}
    graph.eliminate_dead_code()

    captured: list[Tensor] = []
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        if node in known:
            with graph.inserting_before(start):
                node.replace_all_uses_with(graph.placeholder(f"captured_{len(captured)}"))
            captured.append(known[node])
    for node in list(graph.nodes):
        if node in known:
            graph.erase_node(node)
    return fx.GraphModule({}, graph), captured


def _layout(node: fx.Node) -> tuple[Any, ...] | None:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return None
    return value.shape, value.stride(), value.storage_offset(), value.dtype
