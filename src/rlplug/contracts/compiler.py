"""What a compiler is given: the tensor operations of one call, as an FX graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

Function = Callable[[list[Tensor]], Sequence[Tensor]]
"""Its results need only last until its next call."""


@dataclass(frozen=True)
class Layout:
    """All of a tensor but its values."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, value: Any) -> Any:
        """Also for a tuple or a list of tensors."""
        if isinstance(value, Tensor):
            return cls(value.shape, value.stride(), value.dtype, value.device)
        return [cls.of(item) for item in value] if isinstance(value, list | tuple) else value

    def empty(self, device: Any = None) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device or self.device)


@dataclass
class Recording:
    """The graph takes the inputs and then `captured`. Each node has its `Layout` as `meta["layout"]`."""

    graph: fx.Graph
    examples: list[Tensor]
    """Like the inputs of every call, in shape, strides and type."""
    captured: list[Tensor]
    """Parameters and other tensors that stay where they are, and must be read anew on each call."""
    written: set[int] = field(default_factory=set)
    """The indices of the inputs that the graph changes in place."""

    def module(self) -> fx.GraphModule:
        """A copy of the graph, which a compiler may change."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return fx.GraphModule({}, graph)

    def in_python(self, module: fx.GraphModule | None = None) -> Function:
        """The graph, or a changed copy of it, with one call to torch's own kernel for each node."""
        module, captured = module or self.module(), self.captured
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload):
                node.target = _quickest_form(node)
        module.recompile()
        forward = module.forward
        return lambda inputs: forward(*inputs, *captured)


class _Dispatched(Exception):
    pass


class _FirstOperation(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        raise _Dispatched(operation, args, kwargs or {})


def _quickest_form(node: fx.Node) -> Any:
    """`torch.add` takes a third of the time of `torch.ops.aten.add`, where it reaches the same kernel."""
    operation: Any = node.target
    name, functions = operation.overloadpacket.__name__, torch._C._VariableFunctions
    if any("layout" not in it.meta for it in node.all_input_nodes):
        return operation
    stand_ins = {it: it.meta["layout"].empty("meta") for it in node.all_input_nodes}
    args, kwargs = fx.map_arg((node.args, dict(node.kwargs)), stand_ins.__getitem__)
    expected = _outline((list(args), kwargs))  # type: ignore[arg-type]
    for owner in (functions, torch._C._nn, torch._C.TensorBase):
        with suppress(AttributeError, TypeError, RuntimeError):
            binding = getattr(owner, name)
            try:
                with _FirstOperation():
                    binding(*args, **kwargs)  # type: ignore[misc, arg-type]
            except _Dispatched as seen:
                if seen.args[0] is operation and _outline((list(seen.args[1]), seen.args[2])) == expected:
                    if owner is torch._C.TensorBase:
                        node.op = "call_method"
                        return name
                    return binding
    return operation


def _outline(arguments: Any) -> str:
    return repr(tree_map(lambda it: id(it) if isinstance(it, Tensor) else it, arguments))
