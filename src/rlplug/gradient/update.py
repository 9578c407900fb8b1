"""The one update step: loss, gradient, average over ranks, clip, optimiser."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlplug.gradient.cuda import Replay, Staging, can_replay
from rlplug.gradient.graph import Function, derive
from rlplug.gradient.objective import Objective
from rlplug.gradient.optimizers import OptimizerState, optimizer_step
from rlplug.learner import Report, Team
from rlplug.recipe.tables import CompileMode


@dataclass
class _Graph:
    """The gradient function for batches of one shape, and what its results mean."""

    function: Function
    scalars: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    totals: Tensor | None = None
    """The sums of the scalars, and of the gradient's norm, over `count` updates."""
    count: int = 0
    apply: Function | None = None
    staging: Staging | None = None
    replay: Callable[[], Sequence[Tensor]] | None = None
    batch: TensorDictBase | None = None
    """A locked batch that is refilled in place, whose tensors are `inputs`."""
    inputs: list[Tensor] = field(default_factory=list)


class Update:
    """Minimises one objective. Its parameters become views of one flat tensor."""

    def __init__(
        self,
        loss: nn.Module,
        objective: Objective,
        mode: CompileMode,
        team: Team,
        reward_scale: nn.Module | None = None,
    ) -> None:
        self.loss, self.objective, self.mode, self.team = loss, objective, mode, team
        self.reward_scale = reward_scale
        self.weights = _flatten([parameter.detach() for parameter in objective.moved], objective.moved)
        """What the network reads. With shared state it is a private copy, refreshed after each update."""
        offset = 0
        for parameter in objective.moved:
            parameter.data = self.weights.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
        averages = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.state = OptimizerState(self.weights, *averages, self.weights.new_zeros(2))
        self.is_mirrored = False
        """Whether `state` is in main memory and the weights are not."""
        self.push: Callable[[Tensor, float, float], None] | None = None
        """Takes the gradient, the learning rate and the loss, in place of the optimiser."""
        self._graphs: dict[Any, _Graph] = {}

    def __call__(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """Takes one step. Returns those results of the loss that are not scalars, such as priorities."""
        graph, inputs = self._bind(batch)
        if graph.staging is None:
            others = self._descend(graph, graph.function(inputs))
        else:
            assert graph.replay is not None
            graph.staging.fill(inputs)
            others = self._descend(graph, graph.replay()) if self._leaves_device else graph.replay()
        graph.count += 1
        return {key: result.clone() for key, result in zip(graph.others, others, strict=True)}

    def refresh(self) -> None:
        if self.weights is not self.state.weights:
            self.weights.copy_(self.state.weights)

    def report(self) -> Report:
        report = Report()
        for graph in self._graphs.values():
            if graph.count and graph.totals is not None:
                for name, total in zip([*graph.scalars, "grad_norm"], graph.totals.tolist(), strict=True):
                    report.log(name, total, graph.count)
                report.updates += graph.count
                graph.totals.zero_()
                graph.count = 0
        return report

    @property
    def _leaves_device(self) -> bool:
        """Whether the gradient goes elsewhere before the step, which one CUDA graph then cannot span."""
        return bool(self.team.average or self.is_mirrored or self.push)

    def _descend(self, graph: _Graph, results: Sequence[Tensor]) -> Sequence[Tensor]:
        gradient, scalars, *others = results
        if self.team.average:
            self.team.average(gradient)  # a traced gradient never passes DDP's own reducer
        lr = self.objective.lr.value
        if self.is_mirrored:
            gradient, scalars, lr = gradient.cpu(), scalars.cpu(), lr.cpu()
        if graph.totals is None:
            graph.totals = scalars.new_zeros(len(scalars) + 1)
        if self.push is not None:
            values = dict(zip(graph.scalars, scalars.tolist(), strict=True))
            loss = sum(values[key] for key in self._losses(values))
            self.push(self._clip(gradient, scalars, graph.totals), float(lr), loss)
            return others
        arguments = [gradient, scalars, graph.totals, lr, *self.state]
        arguments += [] if self.weights is self.state.weights or self.is_mirrored else [self.weights]
        graph.apply = graph.apply or derive(self._step, arguments, self.mode)
        graph.apply(arguments)
        if self.is_mirrored:
            self.refresh()
        return others

    def _losses(self, keys: Iterable[str]) -> Sequence[str]:
        return self.objective.losses or [key for key in keys if key.startswith("loss")]

    def _bind(self, batch: TensorDictBase) -> tuple[_Graph, list[Tensor]]:
        for graph in self._graphs.values():
            if graph.batch is batch:
                return graph, graph.inputs
        items = dict(batch.items(include_nested=True, leaves_only=True))
        device = self.weights.device
        is_staged = can_replay(str(device), self.mode)
        inputs = [(tensor if is_staged else tensor.to(device)).contiguous() for tensor in items.values()]
        signature = tuple((key, tensor.shape, tensor.dtype, tensor.device) for key, tensor in items.items())
        if signature not in self._graphs:
            staging = Staging(inputs, device) if is_staged else None
            self._graphs[signature] = self._record(list(items), batch.shape, inputs, staging)
        graph = self._graphs[signature]
        if batch.is_locked and all(map(operator.is_, inputs, items.values())):
            graph.batch, graph.inputs = batch, inputs
        return graph, inputs

    def _record(
        self, keys: list[Any], shape: torch.Size, examples: list[Tensor], staging: Staging | None
    ) -> _Graph:
        moved, loss = self.objective.moved, self.objective.loss or self.loss

        def gradient(inputs: list[Tensor]) -> list[Tensor]:
            batch = TensorDict(dict(zip(keys, inputs, strict=True)), shape)
            if self.reward_scale is not None and ("next", "reward") in keys:
                batch["next", "reward"] = self.reward_scale(batch["next", "reward"])
            with torch.enable_grad():
                results = dict(loss(batch).items())
                first, *rest = (results[key] for key in self._losses(results))
                gradients = torch.autograd.grad(sum(rest, first), moved, materialize_grads=True)
            graph.scalars = [key for key, value in results.items() if value.ndim == 0]
            graph.others = [key for key, value in results.items() if value.ndim > 0]
            scalars = torch.stack([results[key].detach() for key in graph.scalars])
            return [_flatten(gradients, moved), scalars, *(results[key].detach() for key in graph.others)]

        graph = _Graph(gradient, staging=staging)
        if staging is not None:
            staging.fill(examples)
            examples = staging.tensors
            finish = (lambda results: results) if self._leaves_device else partial(self._descend, graph)
            graph.replay = Replay(lambda: finish(graph.function(examples)))
        graph.function = derive(gradient, examples, self.mode, self.loss.buffers())
        return graph

    def _step(self, arguments: list[Tensor]) -> list[Tensor]:
        gradient, scalars, totals, lr, *tensors = arguments
        state = OptimizerState(*tensors[:4])
        optimizer_step(state, self._clip(gradient, scalars, totals), lr, self.objective.settings)
        for private_weights in tensors[4:]:  # in the graph, so that compiled code makes it in the same pass
            private_weights.copy_(state.weights)
        return [scalars.sum()]  # a graph needs a result

    def _clip(self, gradient: Tensor, scalars: Tensor, totals: Tensor) -> Tensor:
        """Also adds the scalars and the gradient's norm to `totals`."""
        norm, limit = gradient.dot(gradient).sqrt(), self.objective.settings.max_grad_norm
        totals.add_(torch.cat([scalars, norm[None]]))
        return gradient * (limit / (norm + 1e-6)).clamp(max=1) if limit else gradient


def _flatten(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> Tensor:
    """Joins tensors, each in the memory order of its parameter, which for a convolution is channels-last."""
    orders = (sorted(range(parameter.ndim), key=parameter.stride, reverse=True) for parameter in like)
    return torch.cat(
        [tensor.permute(order).reshape(-1) for tensor, order in zip(tensors, orders, strict=True)]
    )
