"""Notes the tensor operations of a function while it runs, and anything that a graph could not repeat."""

import operator
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from rlplug.contracts.compiler import Function, Layout, Recording
from rlplug.gradient.recording.eligibility import LIBRARIES

aten = torch.ops.aten
READERS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
active: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)


class Recorder(TorchDispatchMode):
    """It only watches, so `results` are those of plain PyTorch whether or not there is an `obstacle`."""

    def __init__(
        self, function: Function, inputs: list[Tensor], plain_modules: list[nn.Module], is_wary: bool
    ) -> None:
        """`is_wary` also finds the line that draws from Python's or NumPy's generator, which is slow."""
        super().__init__()
        self.obstacle: str | None = None
        """Why no graph can stand for the function."""
        self.has_plain_calls = False
        self.plain_modules = {
            id(root): [
                (it, *named)
                for it in root.modules()
                for named in (*it.named_parameters(recurse=False), *it.named_buffers(recurse=False))
            ]
            for root in plain_modules
        }
        """Those that are not to be recorded, each with the tensors that it has before any swap."""
        self._graph, self._inputs, self._is_paused = fx.Graph(), inputs, False
        self._nodes = WeakIdKeyDictionary(
            {it: self._graph.placeholder(f"input_{at}") for at, it in enumerate(inputs)}
        )
        for tensor, node in self._nodes.items():
            node.meta.update(layout=Layout.of(tensor), base=node)
        self._owners = WeakValueDictionary({_storage(it): it for it in inputs})
        self._captured: dict[fx.Node, Tensor] = {}
        self._places: dict[Any, fx.Node] = {}
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._outside_draws, self._is_wary = _outside_draws(), is_wary
        with _without_validation(), _Reads(self), self:
            token = active.set(self)
            try:
                self.results = list(function(inputs))
            finally:
                active.reset(token)
        self._look_for_outside_draws()
        if self.obstacle is None:
            self._graph.output(tuple(map(self._node, self.results)))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes seconds

    def changed_tensors(self) -> list[Tensor]:
        """Those that outlive the call, such as running statistics, apart from the inputs."""
        return [tensor for tensor, _ in self._overwritten]

    def undo(self) -> None:
        with torch.no_grad():
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)

    def refuse(self, deed: str) -> None:
        self.obstacle = self.obstacle or f"{_user_line()} {deed}"

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._look_for_outside_draws()
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused, self._outside_draws = before, _outside_draws()

    def call_plainly(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """Runs a function unrecorded, and notes it as one step that every call of the graph takes again."""
        arguments, self.has_plain_calls = tuple(map(self._node, tensors)), True
        with self.paused():
            results = function(*tensors)
        node = self._graph.create_node("call_function", _as_function(function), arguments, name="plain")
        node.meta["is_kept"] = True
        self._note(node, results, [])
        return results

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (self.obstacle or self._is_paused):
            tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
            self._look_for_obstacles(operation, tensors, args, kwargs)
        if self.obstacle or self._is_paused:
            return operation(*args, **kwargs)
        if operation is aten.lift_fresh.default:  # `torch.tensor(...)`, which later steps may overwrite
            constant = self._node(args[0].clone())
            constant.meta["is_constant"] = True
            self._note(self._graph.call_function(aten.clone.default, (constant,)), args[0], [])
            return args[0]
        arguments = fx.node.map_aggregate(
            (args, kwargs), lambda it: self._node(it) if isinstance(it, Tensor) else it
        )
        node = self._graph.create_node(
            "call_function", operation, *arguments, name=operation.overloadpacket.__name__
        )  # type: ignore[misc, arg-type]
        written = _written(operation, args, kwargs)
        node.meta.update(writes=[self._node(it).meta["base"] for it in written], line=_user_line())
        node.meta["is_kept"] = torch.Tag.nondeterministic_seeded in operation.tags
        for tensor, base in zip(written, node.meta["writes"], strict=True):
            if base in self._captured:
                self._overwritten.append((tensor, tensor.clone()))
        results = operation(*args, **kwargs)
        self._note(node, results, tensors)
        return results

    def _look_for_obstacles(self, operation: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> None:
        tags, name = operation.tags, operation.overloadpacket.__name__
        is_masking = name != "index" or any(it.dtype in (torch.bool, torch.uint8) for it in tensors[1:])
        if torch.Tag.data_dependent_output in tags:
            self.refuse("reads a tensor's value into Python")
        elif torch.Tag.dynamic_output_shape in tags and is_masking:
            self.refuse("makes a tensor whose size depends on the data")
        elif any(isinstance(it, torch.Generator) for it in (*args, *kwargs.values())):
            self.refuse("draws from a generator of its own")
        elif operation.namespace != "aten" or name in ("set_", "resize_", "resize_as_"):
            self.refuse(f"calls {operation}, which cannot be recorded")
        elif any(it.is_complex() or it.layout != torch.strided or it.is_nested for it in tensors):
            self.refuse("uses a complex, sparse or nested tensor")
        elif self._is_wary:
            self._look_for_outside_draws()

    def _look_for_outside_draws(self) -> None:
        if not self._is_paused and _outside_draws() != self._outside_draws:
            self.refuse("draws from Python's or NumPy's generator")

    def _node(self, tensor: Tensor) -> fx.Node:
        if (node := self._nodes.get(tensor)) is not None:
            return node
        if _storage(tensor) in self._owners:
            self.refuse("reaches a tensor's memory by a way that is no tensor operation")
        return self._capture(tensor)

    def _capture(self, tensor: Tensor) -> fx.Node:
        place = tensor.data_ptr(), Layout.of(tensor)
        if place not in self._places:
            self._places[place] = node = self._graph.create_node("get_attr", "captured")
            node.meta.update(layout=place[1], base=node)
            self._captured[node] = tensor
        return self._places[place]

    def _note(self, node: fx.Node, results: Any, operands: list[Tensor]) -> None:
        """A result's `base` is the node that made its memory."""
        node.meta["layout"] = Layout.of(results)
        if isinstance(results, list | tuple):
            for index, result in enumerate(results):
                if result is not None:
                    self._note(self._graph.call_function(operator.getitem, (node, index)), result, operands)
        elif isinstance(results, Tensor):
            if results.layout != torch.strided:
                return self.refuse("uses a complex, sparse or nested tensor")
            source = next((it for it in operands if it is results or _storage(it) == _storage(results)), None)
            node.meta["base"] = node if source is None else self._node(source).meta["base"]
            is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
            if source is not None and is_view and self._node(source) in self._captured:
                self._capture(results)  # a view of what stays in place stays in place too
            elif source is not None and is_view and _is_same_view(source, results):
                self._nodes[results] = self._node(source)
            else:
                self._nodes[results] = node
            if source is None:
                self._owners[_storage(results)] = results
        return None

    def recording(self) -> Recording:
        """Without the work that no result needs, and with what was captured as the graph's last inputs."""
        graph, needed = self._graph, set[fx.Node]()
        for node in reversed(graph.nodes):
            is_seen = any(
                base.op != "call_function" or base in needed for base in node.meta.get("writes", ())
            )
            if node.op in ("output", "placeholder") or node.users or node.meta.get("is_kept") or is_seen:
                needed.update(it.meta.get("base", it) for it in node.all_input_nodes)
            else:
                graph.erase_node(node)
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        written = {
            inputs.index(it) for node in graph.nodes for it in node.meta.get("writes", ()) if it in inputs
        }
        last, captured = inputs[-1], list[Tensor]()
        for node in [node for node in graph.nodes if node.op == "get_attr"]:
            node.op, node.target = "placeholder", f"outside_{len(captured)}"
            last.append(node)
            last = node
            captured.append(self._captured[node].detach())
        for node in graph.nodes:
            node.meta.pop("writes", None), node.meta.pop("base", None)
        return Recording(graph, self._inputs, captured, written)


class _Reads(TorchFunctionMode):
    """These leave torch without passing its dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._recorder._is_paused:
            if function in READERS:
                self._recorder.refuse("reads a tensor's values into Python or NumPy")
            elif function == Tensor.data.__set__:  # type: ignore[attr-defined]
                self._recorder.refuse("assigns a tensor's `data`")
        return function(*args, **kwargs or {})


@contextmanager
def _without_validation() -> Iterator[None]:
    """A distribution's checks of its arguments branch on values, and change no result."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def _written(operation: Any, args: Any, kwargs: Any) -> list[Tensor]:
    schema = operation._schema
    is_batch_norm = schema.name.endswith("batch_norm")  # whose schema leaves its statistics out
    if not (schema.is_mutable or is_batch_norm):
        return []
    given = dict(zip((it.name for it in schema.arguments), args, strict=False)) | kwargs
    names = [it.name for it in schema.arguments if it.alias_info and it.alias_info.is_write]
    names += ["running_mean", "running_var"] if is_batch_norm and given.get("training") else []
    return [it for it in tree_leaves([given.get(name) for name in names]) if isinstance(it, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return first.storage_offset() == second.storage_offset() and Layout.of(first) == Layout.of(second)


def _as_function(call: Callable[..., Any]) -> Callable[..., Any]:
    def plain_call(*tensors: Tensor) -> Any:
        return call(*tensors)

    return plain_call


def _outside_draws() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


def _user_line() -> str:
    """The innermost line under way that is neither a library's nor the host's, or else a library's."""
    frame, lines = sys._getframe(1), list[str]()
    while frame.f_back and frame.f_code is not Recorder.__init__.__code__:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in LIBRARIES or (package in ("torchrl", "tensordict") and not lines):
            lines.append(f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno},")
        if package not in LIBRARIES:
            break
        frame = frame.f_back
    return lines[-1] if lines else "it"
