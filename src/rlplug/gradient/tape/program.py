"""From a recorded graph to a function that runs its tape."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from rlplug.gradient.tape import machine
from rlplug.gradient.tape.operations import arithmetic, movements
from rlplug.gradient.tape.writer import Unsupported, Writer

# Torch draws these before the tape runs and in the graph's order, so they are those of the plain function.
DRAWS = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}
DRAWS_IN_PLACE = ("exponential_", "uniform_", "normal_")


def write_tape(
    graph: fx.GraphModule, examples: list[Tensor], captured: list[Tensor]
) -> Callable[[list[Tensor]], Sequence[Tensor]] | None:
    """None for a graph that it cannot run. The function's results last until its next call."""
    if not all(it.is_contiguous() and it.is_cpu and it.numel() for it in examples):
        return None
    translator = _Translator([torch.empty_like(it) for it in examples], captured)
    try:
        outputs = translator.translate(graph.graph)
    except (Unsupported, TypeError, RuntimeError, IndexError):  # as from a form that an entry does not take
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
        self.draws: list[Callable[[], Tensor]] = []

    def translate(self, graph: fx.Graph) -> list[Tensor]:
        places: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            arguments: Any = fx.map_arg(node.args, places.__getitem__)
            options: Any = fx.map_arg(node.kwargs, places.__getitem__)
            if node.op == "output":
                return [self.writer.copy(torch.empty(it.shape, dtype=it.dtype), it) for it in arguments[0]]
            places[node] = (
                next(self._arguments) if node.op == "placeholder" else self._call(node, arguments, options)
            )
        raise Unsupported

    def _call(self, node: fx.Node, arguments: Any, options: dict[str, Any]) -> Any:
        target: Any = node.target
        name = getattr(target, "overloadpacket", target).__name__
        is_view = getattr(target, "is_view", False) and name not in ("contiguous", "reshape", "to")
        if is_view or target is operator.getitem or name in ("_unsafe_view", "unsafe_split"):
            return target(*arguments, **options)
        is_in_place, layouts = name.endswith("_"), node.meta.get("val")
        if any(it is None for it in tree_leaves(layouts)):  # as for a gradient that nothing needs
            raise Unsupported
        if "generator" in options or getattr(target, "namespace", "") != "aten":
            raise Unsupported
        results = (
            [arguments[0]]
            if is_in_place
            else [
                torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=it.device)
                for it in tree_leaves(layouts)
            ]
        )
        if name in DRAWS or name in DRAWS_IN_PLACE:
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
