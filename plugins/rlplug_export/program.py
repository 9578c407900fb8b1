"""An agent as a `torch.export` program, for batches of any size."""

import logging
import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from rlplug import Agent, TrainingError
from rlplug_export.raw import RawPolicy

READS = (
    torch.ops.aten._local_scalar_dense.default,
    torch.ops.aten.equal.default,
    torch.ops.aten.allclose.default,
)
CHECKED_STEPS = 10
SIZES = (101, 103)  # beyond the shortcuts that networks take for small batches


def record(raw: RawPolicy, example: list[Tensor]) -> fx.GraphModule:
    """A graph for any batch. `len` would fix a symbolic size, so two real ones are compared."""

    def at(size: int) -> fx.GraphModule:
        trace = make_fx(lambda *inputs: raw(*inputs), _error_on_data_dependent_ops=False)
        return _without_reads(trace(*(torch.cat([it] * size) for it in example)))

    module, other = map(at, SIZES)
    graph, nodes = module.graph, list(module.graph.nodes)
    if [node.target for node in nodes] != [node.target for node in other.graph.nodes]:
        raise TrainingError(
            "This policy does other operations for another batch size, and cannot be exported."
        )

    def general(own: Any, others: Any) -> Any:
        if isinstance(own, list | tuple):
            return (
                type(own)(map(general, own, others))
                if type(own) is tuple
                else list(map(general, own, others))
            )
        if type(own) is not int or own == others:
            return own
        size = graph.call_function(torch.ops.aten.sym_size.int, (nodes[0], 0))
        return graph.call_function(operator.mul, (size, own // SIZES[0]))

    for node, twin in zip(nodes, other.graph.nodes, strict=True):
        with graph.inserting_before(node):
            node.args = general(node.args, twin.args)
    module.recompile()
    return module.requires_grad_(False)


def _without_reads(module: fx.GraphModule) -> fx.GraphModule:
    """Python may branch on a constant, as transforms do on their flags, but not on an input."""
    varying: set[fx.Node] = set()
    for node in list(module.graph.nodes):
        if node.op == "placeholder" or varying.intersection(node.all_input_nodes):
            varying.add(node)
        if node.target in READS:
            if node in varying:
                raise TrainingError("This policy reads a tensor's value into Python, and cannot be exported.")
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    return module


class Exported:
    def __init__(self, agent: Agent) -> None:
        self.raw = raw = RawPolicy(agent)
        self.preprocessing = agent.preprocessing
        agent.spaces.observation_space.seed(0)
        self._example = raw.tensors(*next(self._samples(agent)))
        with torch.no_grad(), _quietly():
            batch, batches = torch.export.Dim("batch"), tuple(torch.cat([it] * 3) for it in self._example)
            shapes = tuple({0: batch} for _ in batches)
            program = torch.export.export(record(raw, self._example), batches, dynamic_shapes=shapes)
            self.program = program.run_decompositions()
            self._require_the_same_actions(agent)

    def save(self, path: Path) -> None:
        with _quietly():
            if path.suffix == ".pt2":
                return torch.export.save(self.program, path, extra_files={"description.txt": self.describe()})
            names: dict[str, Any] = {"input_names": self.raw.inputs, "output_names": self.raw.outputs}
            onnx = torch.onnx.export(self.program, dynamo=True, verbose=False, **names)
            assert onnx is not None
            onnx.rename_axes({onnx.model.graph.inputs[0].shape[0].value: "batch"})  # type: ignore[index, union-attr, dict-item]
            for node in onnx.model.graph.all_nodes():
                node.metadata_props.clear()  # stack traces, with this machine's paths
            onnx.model.doc_string = self.describe()
            return onnx.save(path, external_data=False)

    def describe(self) -> str:
        outputs, lines = self.program.module()(*self._example), []
        for title, names, tensors in (
            ("Input", self.raw.inputs, self._example),
            ("Output", self.raw.outputs, outputs),
        ):
            for name, tensor in zip(names, tensors, strict=True):
                shape = ", ".join(map(str, ["batch", *tensor.shape[1:]]))
                lines.append(f"{title:7}{name}: {str(tensor.dtype).removeprefix('torch.')} [{shape}]")
        advice = "Give zeros as memory at the start of an episode, and then each next_memory."
        lines += [advice] * bool(self.raw.memory)
        if self.preprocessing:
            lines.append("The file does not hold these. Apply them to the environment first, in this order:")
        return "\n".join([*lines, *(f"  {it}" for it in self.preprocessing)])

    @staticmethod
    def _samples(agent: Agent) -> Iterator[tuple[Any, Any]]:
        spaces = agent.spaces
        for _ in range(CHECKED_STEPS):
            yield (
                spaces.observation_space.sample(),
                np.ones(sum(spaces.action_counts)) if spaces.masked else None,
            )

    def _require_the_same_actions(self, agent: Agent) -> None:
        """A policy that branches on a value, or keeps state in Python, is recorded wrongly with no error."""
        module, memory = self.program.module(), None
        agent.reset()
        for observation, mask in self._samples(agent):
            outputs = module(*self.raw.tensors(observation, mask, memory))
            expected, memory = agent.act(observation, mask=mask, deterministic=True), outputs[-1]
            for (path, *_), output in zip(agent.spaces.actions.parts, outputs, strict=False):
                if not np.allclose(output[0].numpy(), reduce(operator.getitem, path, expected), 1e-3, 1e-3):
                    raise TrainingError(
                        f"The exported policy gives {output[0].tolist()}, and the agent {expected}."
                    )


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own deprecations, and of packages that no policy needs."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
