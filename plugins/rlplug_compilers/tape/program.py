"""From a recorded graph to a function that runs its tape."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlplug import Function, Layout, Recording
from rlplug_compilers.tape import machine
from rlplug_compilers.tape.operations import arithmetic, movements
from rlplug_compilers.tape.writer import Unsupported, Writer

# Torch draws these before the tape runs and in the graph's order, so they are those of the plain function.
DRAWS = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}
DRAWS_IN_PLACE = ("exponential_", "uniform_", "normal_", "bernoulli_")
UNSUPPORTED = (Unsupported, TypeError, RuntimeError, IndexError)  # as from a form that an entry does not take


def write_tape(recording: Recording) -> Function | None:
    """None for a graph that it cannot run."""
    examples = recording.examples
    if torch.get_num_threads() > 1 or not all(
        it.is_contiguous() and it.is_cpu and it.numel() for it in examples
    ):
        return None
    return tape_of(recording.graph, [torch.empty_like(it) for it in examples], recording.captured)


def tape_of(graph: fx.Graph, examples: list[Tensor], captured: list[Tensor]) -> Function | None:
    """`examples` only stand for the inputs, and each has memory of its own."""
    translator = _Translator(examples, captured)
    try:
        outputs = translator.translate(graph)
    except UNSUPPORTED:
        return None
    writer, draws = translator.writer, translator.draws
    tape, bases = (
        np.array(writer.rows, np.int64).reshape(-1, machine.WIDTH),
        np.zeros(1 + len(examples), np.int64),
    )

    def run(inputs: list[Tensor], _: object = writer.kept) -> Sequence[Tensor]:
        bases[1:] = [tensor.data_ptr() for tensor in inputs]
        for draw in draws:
            draw()
        if not machine.run(tape, bases):
            raise IndexError("An index that a policy or a loss gathers or scatters by is out of range")
        return outputs

    return run


class _Translator:
    def __init__(self, inputs: list[Tensor], captured: list[Tensor]) -> None:
        self.writer, self._arguments = Writer(inputs), iter([*inputs, *captured])
        self.arithmetic, self.movements = arithmetic(self.writer), movements(self.writer)
        self.known = self.arithmetic.keys() | self.movements.keys()
        self.draws: list[Callable[[], Tensor]] = []
        self._unfolding: list[Any] = []

    def translate(self, graph: fx.Graph) -> list[Tensor]:
        places: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            arguments: Any = fx.map_arg(node.args, places.__getitem__)
            options: Any = fx.map_arg(node.kwargs, places.__getitem__)
            if node.op == "output":
                return [self._result(it) for it in arguments[0]]
            if node.op == "placeholder":
                places[node] = next(self._arguments)
            else:
                places[node] = self.call(node.target, arguments, options, node.meta["layout"])
        raise Unsupported

    def _result(self, value: Tensor) -> Tensor:
        """A copy with the same strides, since later operations may view it."""
        result = Layout.of(value).empty()
        once = tuple(slice(None) if stride else slice(1) for stride in value.stride())
        self.writer.copy(result[once], value[once])
        return result

    def call(self, target: Any, arguments: Any, options: dict[str, Any], layouts: Any) -> Any:
        name = getattr(target, "overloadpacket", target).__name__
        if target is operator.getitem or is_view(target):
            return target(*arguments, **options)
        if name.removesuffix("_") not in self.known and name not in (*DRAWS, *DRAWS_IN_PLACE):
            return self._decompose(target, arguments, options, layouts)
        is_in_place = name.endswith("_")
        results = [arguments[0]] if is_in_place else [it.empty() for it in tree_leaves(layouts)]
        if name in DRAWS or name in DRAWS_IN_PLACE:
            if any(isinstance(it, Tensor) for it in arguments[1:]):
                raise Unsupported
            drawn, more = torch.empty_like(results[0]), (arguments[1:], options) if is_in_place else ((), {})
            self.draws.append(partial(getattr(drawn, DRAWS.get(name, name)), *more[0], **more[1]))
            return self.writer.copy(results[0], drawn) if is_in_place else drawn
        name = name.removesuffix("_")
        if name in self.movements:
            self.movements[name](results[0], *arguments, **options)
            return results[0]
        values = self._compute(name, results[0].dtype, arguments, options)
        for index, (place, value) in enumerate(zip(results, tree_leaves(values), strict=True)):
            # A result that already lies as torch would lay it out needs no copy.
            is_new = value.is_contiguous() and not any(value is it for it in tree_leaves(arguments))
            if is_new and not is_in_place and value.dtype == place.dtype and place.is_contiguous():
                results[index] = value.as_strided(place.shape, place.stride())
            else:
                self.writer.store(place, value)
        return results if isinstance(layouts, tuple | list) else results[0]

    def _decompose(self, target: Any, arguments: Any, options: dict[str, Any], layouts: Any) -> Any:
        """By torch's own definition of the operation in terms of simpler ones."""
        from torch._decomp import decomposition_table

        define = (
            getattr(target, "impl_aten", None)
            if target.namespace == "prims"
            else decomposition_table.get(target)
        )
        if define is None or target in self._unfolding or torch.Tag.nondeterministic_seeded in target.tags:
            raise Unsupported
        self._unfolding.append(target)
        with _Unfolding(self):
            values = define(*arguments, **options)
        self._unfolding.pop()
        if target._schema.is_mutable:
            return values
        results = [
            layout and self.writer.copy(layout.empty(), value)
            for layout, value in zip(tree_leaves(layouts), tree_leaves(values), strict=True)
        ]
        return results if isinstance(layouts, list) else results[0]

    def _compute(self, name: str, kind: torch.dtype, arguments: Any, options: dict[str, Any]) -> Any:
        if name == "where" and kind == torch.int64:
            return self.writer.map(machine.Code.WHERE_INT, *arguments)
        # float32 would round integers, unless torch turns them into floats too.
        kinds = {it.dtype for it in tree_leaves(arguments) if isinstance(it, Tensor)}
        is_exact = kind == torch.float32 or (
            (kind == torch.bool or name == "argmax") and kinds <= {torch.float32, torch.bool}
        )
        if (
            name not in self.arithmetic
            or not is_exact
            or (name.endswith(("mm", "mv")) and kinds != {torch.float32})
        ):
            raise Unsupported
        return self.arithmetic[name](*arguments, **options)


class _Unfolding(TorchDispatchMode):
    """Hands the operations that a decomposition calls to the translator."""

    def __init__(self, translator: _Translator) -> None:
        super().__init__()
        self._translator = translator

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in target.tags or torch.Tag.dynamic_output_shape in target.tags:
            raise Unsupported
        if is_view(target):
            return target(*args, **kwargs)
        blanks, options = tree_map_only(Tensor, lambda it: Layout.of(it).empty("meta"), (args, kwargs))
        outlines = Layout.of(target(*blanks, **options))
        layouts = tree_map_only(Layout, lambda it: replace(it, device=torch.device("cpu")), outlines)
        return self._translator.call(target, args, kwargs, layouts)


def is_view(target: Any) -> bool:
    name = target.overloadpacket.__name__
    return name in ("_unsafe_view", "unsafe_split") or (
        target.is_view and name not in ("contiguous", "reshape", "to")
    )
