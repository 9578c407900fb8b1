"""The one update step: loss, gradient, average over ranks, clip, optimiser."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlplug.gradient.graph import Function, derive
from rlplug.gradient.optimizers import RULES, OptimizerState
from rlplug.gradient.schedule import Schedule, horizon
from rlplug.learner import Report, Team
from rlplug.recipe.tables import CompileMode
from rlplug.setup import Setup


class Objective(nn.Module):
    """One optimiser: the parameters that it moves, and the losses whose sum it minimises.

    `losses` are keys of the loss module's result; by default, all that begin with "loss".
    `settings` is a `GradientSettings`; by default, the `[algorithm]` table.
    """

    def __init__(
        self, setup: Setup, parameters: Iterable[Tensor], losses: Sequence[str] = (), settings: Any = None
    ) -> None:
        super().__init__()
        self.moved = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self.losses = losses
        self.settings = settings = settings or setup.settings
        if settings.lr_schedule == "linear":
            self.lr = Schedule(settings.lr, 0.0, horizon(setup, "algorithm.lr_schedule"))
        else:
            self.lr = Schedule(settings.lr, settings.lr, 0)


@dataclass
class _Graph:
    """The gradient function for batches of one shape, and what its results mean."""

    function: Function
    scalars: list[str]
    others: list[str]


class Update:
    """Minimises one objective. Its parameters become views of one flat tensor."""

    def __init__(self, loss: nn.Module, objective: Objective, mode: CompileMode, team: Team) -> None:
        self.loss, self.objective, self.mode, self.team = loss, objective, mode, team
        self.weights = _flatten([parameter.detach() for parameter in objective.moved], objective.moved)
        """What the network reads. With shared state it is a private copy, refreshed after each update."""
        offset = 0
        for parameter in objective.moved:
            parameter.data = self.weights.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
        averages = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.state = OptimizerState(self.weights, *averages, self.weights.new_zeros(2))
        self._graphs: dict[Any, _Graph] = {}
        self._bound: tuple[TensorDictBase, _Graph, list[Tensor]] | None = None
        self._apply: Function | None = None
        self._scalars: list[str] = []
        self._totals = torch.zeros(0)
        self._count = 0

    def __call__(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """Takes one step. Returns those results of the loss that are not scalars, such as priorities."""
        graph, inputs = self._bind(batch)
        gradient, scalars, *others = graph.function(inputs)
        if self.team.average:
            self.team.average(gradient)  # a traced gradient never passes DDP's own reducer
        if self._apply is None:
            self._scalars, self._totals = [*graph.scalars, "grad_norm"], scalars.new_zeros(len(scalars) + 1)
        arguments = [gradient, scalars, self._totals, self.objective.lr.value, *self.state]
        arguments += [] if self.weights is self.state.weights else [self.weights]
        self._apply = self._apply or derive(self._step, arguments, self.mode)
        self._apply(arguments)
        self._count += 1
        return dict(zip(graph.others, others, strict=True))

    def refresh(self) -> None:
        if self.weights is not self.state.weights:
            self.weights.copy_(self.state.weights)

    def report(self) -> Report:
        report = Report(updates=self._count)
        if self._count:
            for name, total in zip(self._scalars, self._totals.tolist(), strict=True):
                report.log(name, total, self._count)
            self._totals.zero_()
            self._count = 0
        return report

    def _bind(self, batch: TensorDictBase) -> tuple[_Graph, list[Tensor]]:
        # A locked TensorDict that is refilled in place need not be searched again.
        if self._bound is not None and self._bound[0] is batch:
            return self._bound[1:]
        items = dict(batch.items(include_nested=True, leaves_only=True))
        inputs = [tensor.to(self.weights.device).contiguous() for tensor in items.values()]
        signature = tuple((key, tensor.shape, tensor.dtype) for key, tensor in items.items())
        if signature not in self._graphs:
            self._graphs[signature] = self._record(list(items), batch.shape, inputs)
        if batch.is_locked and all(map(operator.is_, inputs, items.values())):
            self._bound = batch, self._graphs[signature], inputs
        return self._graphs[signature], inputs

    def _record(self, keys: list[Any], shape: torch.Size, examples: list[Tensor]) -> _Graph:
        moved, chosen = self.objective.moved, self.objective.losses

        def gradient(inputs: list[Tensor]) -> list[Tensor]:
            with torch.enable_grad():
                results = dict(self.loss(TensorDict(dict(zip(keys, inputs, strict=True)), shape)).items())
                first, *rest = (results[key] for key in chosen or results if chosen or key.startswith("loss"))
                gradients = torch.autograd.grad(sum(rest, first), moved, materialize_grads=True)
            graph.scalars = [key for key, value in results.items() if value.ndim == 0]
            graph.others = [key for key, value in results.items() if value.ndim > 0]
            scalars = torch.stack([results[key].detach() for key in graph.scalars])
            return [_flatten(gradients, moved), scalars, *(results[key].detach() for key in graph.others)]

        graph = _Graph(gradient, [], [])
        graph.function = derive(gradient, examples, self.mode, self.loss.buffers())
        return graph

    def _step(self, arguments: list[Tensor]) -> list[Tensor]:
        gradient, scalars, totals, lr, *tensors = arguments
        settings, state = self.objective.settings, OptimizerState(*tensors[:4])
        norm = gradient.dot(gradient).sqrt()
        if settings.max_grad_norm:
            gradient = gradient * (settings.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        RULES[settings.optimizer](state, gradient, lr, settings)
        for private_weights in tensors[4:]:  # in the graph, so that compiled code makes it in the same pass
            private_weights.copy_(state.weights)
        totals.add_(torch.cat([scalars, norm[None]]))
        return [norm]


def _flatten(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> Tensor:
    """Joins tensors, each in the memory order of its parameter, which for a convolution is channels-last."""
    orders = (sorted(range(parameter.ndim), key=parameter.stride, reverse=True) for parameter in like)
    return torch.cat(
        [tensor.permute(order).reshape(-1) for tensor, order in zip(tensors, orders, strict=True)]
    )
