"""The one update step: loss, gradient, average over ranks, clip, optimiser."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlplug.contracts.compiler import Function
from rlplug.contracts.learner import OptimizerState, Team
from rlplug.contracts.model import Model
from rlplug.contracts.report import Report
from rlplug.gradient.addons import Addons
from rlplug.gradient.model import UpdatedModel
from rlplug.gradient.objective import Objective
from rlplug.gradient.optimizers import optimizer_step
from rlplug.gradient.recording.function import Options, Part
from rlplug.gradient.torch_optimizer import TorchOptimizer
from rlplug.gradient.transfers import Staging, has_pinned_transfers
from rlplug.gradient.weights import FlatWeights, flatten
from rlplug.plugins.registry import installed
from rlplug.recipe.tables import CompileMode
from rlplug.system.errors import TrainingError, UserError


@dataclass
class _Graph:
    """The gradient function for batches of one shape, and what its results mean."""

    function: Function
    staging: Staging | None
    scalars: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    totals: Tensor | None = None
    """The sums of the scalars, and of the gradient's norm, over `count` updates."""
    count: int = 0
    step: Function | None = None
    stepped: list[Tensor] = field(default_factory=list)
    state: OptimizerState | None = None
    """What `stepped` was made for."""
    steps: dict[Any, Function] = field(default_factory=dict)
    """For each set of shapes."""
    batch: TensorDictBase | None = None
    """A locked batch that is refilled in place, whose tensors are `inputs`."""
    inputs: list[Tensor] = field(default_factory=list)


class Update:
    """Minimises one objective. A learner with several gives them its `FlatWeights` and its options."""

    def __init__(
        self,
        loss: nn.Module,
        objective: Objective,
        mode: CompileMode | Options,
        team: Team,
        reward_scale: nn.Module | None = None,
        flat: FlatWeights | None = None,
        addons: Addons | None = None,
    ) -> None:
        self._addons = addons
        self.loss, self.objective, self.team, self.reward_scale = loss, objective, team, reward_scale
        self.flat = flat or FlatWeights(loss, lambda: [objective], team.device)
        self._index = self.flat.objectives.index(objective)
        options = mode if isinstance(mode, Options) else Options(installed().compilers(mode))
        self.part = Part(
            "loss", [objective.loss or loss, reward_scale, *(addons.in_update if addons else ())], options
        )
        self._stepping = Part("optimiser", [], Options(options.compilers, is_watched=False, say=options.say))
        self.push: Callable[[Tensor, float, float], None] | None = None
        """Takes the gradient, the learning rate and the loss, in place of the optimiser."""
        self.is_watching = options.is_watched
        """Whether to look, before each step, for what has been done to the modules."""
        self.torch_optimizer = (
            None if objective.settings.has_built_in_optimizer else TorchOptimizer(objective)
        )
        self.before_step: Callable[[Tensor], None] | None = None
        """Sees the averaged gradient before it is clipped, and may change it."""
        self.last_gradient: Tensor | None = None
        self._graphs: dict[Any, _Graph] = {}
        self._earlier = Report()
        self._pattern, self._layouts = self.flat.pattern(), self.flat.layouts

    @property
    def state(self) -> OptimizerState:
        if self.torch_optimizer:
            raise UserError("this algorithm or runner works only with a built-in rule", "algorithm.optimizer")
        return self.flat.states[self._index]

    @property
    def weights(self) -> Tensor:
        """What the networks read: a view, or a copy if the parameters are not side by side."""
        spans = [self.flat.private[span] for span in self.flat.spans[self._index]]
        return spans[0] if len(spans) == 1 else torch.cat(spans)

    def __call__(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """Takes one step. Returns those results of the loss that are not scalars, such as priorities."""
        if self.is_watching:
            self.look()
        graph, inputs = self._bind(batch)
        if graph.staging is not None:
            inputs = graph.staging.fill(inputs)
        gradient, scalars, *others = graph.function(inputs)
        results = {key: result.clone() for key, result in zip(graph.others, others, strict=True)}
        if self.team.average:
            self.team.average(gradient)  # a recorded gradient never passes DDP's own reducer
        self.last_gradient = gradient
        if self.before_step is not None:
            self.before_step(gradient)
        if self.torch_optimizer is None:
            self._descend(graph, gradient, scalars)
        else:
            self._step_plainly(self.torch_optimizer, graph, inputs, gradient, scalars)
        if self.is_watching:
            self.flat.mark()
        graph.count += 1
        return results

    def model_for_callbacks(self) -> Model:
        """What `Learner.model_for_callbacks` gives, for a learner with this one update."""
        return UpdatedModel(self.loss, [self], self.look)

    def show_gradient(self, gradient: Tensor) -> list[Tensor]:
        """Gives each parameter its span of a flat gradient as `grad`."""
        moved, views = self.objective.moved, []
        for parameter, span in zip(moved, gradient.split([it.numel() for it in moved]), strict=True):
            views.append(span.as_strided(parameter.shape, parameter.stride()))
            parameter.grad = views[-1] if parameter.requires_grad else None
        return views

    def hold_rate(self, lr: float) -> None:
        """Takes a learning rate that a callback has set, until the schedule next moves."""
        plain = self.torch_optimizer
        self.objective.lr.value.fill_(lr / plain.shares[0] if plain else lr)
        if plain:
            plain.lr = float(self.objective.lr.value)

    def state_dict(self) -> dict[str, Any]:
        """The optimiser's state, with the weights of a built-in rule."""
        own = self.torch_optimizer.state_dict() if self.torch_optimizer else self.state._asdict()
        return own | {"rates": (self.objective.settings.lr, float(self.objective.lr.value))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After the modules' own state."""
        self.look()
        if self.torch_optimizer:
            self.torch_optimizer.load_state_dict(state)
        else:
            self.flat.load_optimizer(self._index, state)
        settings, (recipes_rate, held_rate) = self.objective.settings, state.get("rates", (None, None))
        if recipes_rate == settings.lr and settings.lr_schedule == "constant":
            self.objective.lr.value.fill_(held_rate)

    def look(self) -> None:
        self.flat.look()
        if self._layouts != self.flat.layouts:
            self._layouts, self.part.roots[0] = self.flat.layouts, self.objective.loss or self.loss
            self.part.start_anew()
            self.last_gradient = None
            if self.torch_optimizer:
                self.torch_optimizer.follow_parameters(self.flat.renewed)
        self.part.look()
        if (pattern := self.flat.pattern()) != self._pattern:
            self._pattern = pattern
            for graph in self._graphs.values():
                graph.batch = None

    def report(self) -> Report:
        report, self._earlier = self._earlier, Report()
        for graph in self._graphs.values():
            if graph.count and graph.totals is not None:
                for name, total in zip([*graph.scalars, "grad_norm"], graph.totals.tolist(), strict=True):
                    report.log(name, total, graph.count)
                report.updates += graph.count
                graph.totals.zero_()
                graph.count = 0
        return report

    def _descend(self, graph: _Graph, gradient: Tensor, scalars: Tensor) -> None:
        lr, state = self.objective.lr.value, self.flat.states[self._index]
        is_mirrored = self.flat.shared is not None and not gradient.is_cpu
        if is_mirrored:
            gradient, scalars, lr = gradient.cpu(), scalars.cpu(), lr.cpu()
        if graph.totals is None:
            graph.totals, graph.step = scalars.new_zeros(len(scalars) + 1), None
        if self.push is not None:
            if not all(it.requires_grad for it in self.objective.moved):
                raise TrainingError(
                    "The algorithm freezes parameters, which parameter servers would still move."
                )
            loss = float(self._total_loss(graph, scalars))
            return self.push(self._clip(gradient, scalars, graph.totals), float(lr), loss)
        if graph.state is not state or graph.step is None:
            graph.step = self._make_step(graph, is_mirrored)
        graph.step([gradient, scalars, graph.totals, lr, *graph.stepped])
        return self.flat.refresh() if is_mirrored else None

    def _step_plainly(
        self,
        optimizer: TorchOptimizer,
        graph: _Graph,
        inputs: list[Tensor],
        gradient: Tensor,
        scalars: Tensor,
    ) -> None:
        if graph.totals is None:
            graph.totals = scalars.new_zeros(len(scalars) + 1)
        totals, losses = graph.totals, [self._total_loss(graph, scalars)]
        self.show_gradient(self._clip(gradient, scalars, totals).clone())

        def closure() -> Tensor:
            if not losses:  # as L-BFGS asks for, after it has moved the weights
                gradient, scalars, *_ = graph.function(inputs)
                if self.team.average:
                    self.team.average(gradient)
                self.show_gradient(self._clip(gradient, scalars, totals.clone()).clone())
                losses.append(self._total_loss(graph, scalars))
            if self.team.average:
                self.team.average(losses[0])
            return losses.pop()

        self.flat.mark()
        optimizer.step(closure)
        for parameter in self.objective.moved:
            parameter.grad = None
        self.flat.look()  # some optimisers assign to `data`
        self.flat.refresh()

    def _total_loss(self, graph: _Graph, scalars: Tensor) -> Tensor:
        values = dict(zip(graph.scalars, scalars, strict=True))
        return torch.stack([values[key] for key in self._losses(values)]).sum()

    def _losses(self, keys: Iterable[str]) -> Sequence[str]:
        if self.objective.losses:
            return [*self.objective.losses, *sorted(self._addons.loss_keys if self._addons else ())]
        return [key for key in keys if key.startswith("loss")]

    def _bind(self, batch: TensorDictBase) -> tuple[_Graph, list[Tensor]]:
        for graph in self._graphs.values():
            if graph.batch is batch:
                return graph, graph.inputs
        items = dict(batch.items(include_nested=True, leaves_only=True))
        device = self.flat.private.device
        is_staged = has_pinned_transfers(device)
        inputs = [(it if is_staged else it.to(device)).contiguous() for it in items.values()]
        shapes = tuple((key, tensor.shape, tensor.dtype, tensor.device) for key, tensor in items.items())
        if (signature := (shapes, batch.shape, self._pattern)) not in self._graphs:
            self._graphs[signature] = self._make_graph(list(items), batch.shape)
            self._graphs[signature].staging = Staging(inputs, device) if is_staged else None
        graph = self._graphs[signature]
        if batch.is_locked and not self.is_watching and all(map(operator.is_, inputs, items.values())):
            graph.batch, graph.inputs = batch, inputs
        return graph, inputs

    def _make_graph(self, keys: list[Any], shape: torch.Size) -> _Graph:
        def gradient(inputs: list[Tensor]) -> list[Tensor]:
            batch, moved = TensorDict(dict(zip(keys, inputs, strict=True)), shape), self.objective.moved
            if self.reward_scale is not None and ("next", "reward") in keys:
                batch["next", "reward"] = self.reward_scale(batch["next", "reward"])
            with torch.enable_grad():
                batch = self._addons.transform(batch) if self._addons else batch
                added = self._addons.losses(batch) if self._addons else {}
                results = added | {
                    key: it
                    for key, it in (self.objective.loss or self.loss)(batch).items()
                    if isinstance(it, Tensor)
                }
                if not (losses := [results[key] for key in self._losses(results)]):
                    raise TrainingError(
                        f'The loss gives {list(results)}, and no key of these begins with "loss".'
                    )
                total, trainable = sum(losses[1:], losses[0]), [it for it in moved if it.requires_grad]
                is_reached = trainable and total.requires_grad
                found = torch.autograd.grad(total, trainable, materialize_grads=True) if is_reached else ()
            by_parameter = dict(zip(map(id, trainable), found, strict=False))
            gradients = [
                by_parameter[id(it)] if id(it) in by_parameter else torch.zeros_like(it) for it in moved
            ]
            scalars = [key for key, value in results.items() if value.ndim == 0]
            if graph.scalars and scalars != graph.scalars:  # a plain loss may log a value only now and then
                self._earlier, graph.totals = self.report(), None
            graph.scalars, graph.others = scalars, [key for key, value in results.items() if value.ndim > 0]
            logged = torch.stack([results[key].detach().float() for key in scalars])
            return [
                flatten(gradients, moved).detach(),
                logged,
                *(results[key].detach() for key in graph.others),
            ]

        graph = _Graph(self.part.bind(gradient), None)
        return graph

    def _make_step(self, graph: _Graph, is_mirrored: bool) -> Function:
        flat, moved, spans = self.flat, self.objective.moved, self.flat.spans[self._index]
        is_whole = all(it.requires_grad for it in moved)
        if not is_whole:
            flat.count_steps_apart(self._index)
        graph.state = state = self.state
        weights = [flat.stepped[span] for span in spans]
        copies = [flat.private[span] for span in spans] if flat.shared is not None and not is_mirrored else []
        trainable = [torch.full((it.numel(),), it.requires_grad) for it in moved]
        graph.stepped = [*state[1:], *weights, *copies] + (
            [] if is_whole else [torch.cat(trainable).to(state.mean.device)]
        )
        sizes, settings, count = [len(it) for it in weights], self.objective.settings, len(weights)

        def step(arguments: list[Tensor]) -> list[Tensor]:
            gradient, scalars, totals, lr, mean, square, filled, *rest = arguments
            gradient, own = self._clip(gradient, scalars, totals), rest[:count]
            if count == 1 and is_whole:
                optimizer_step(OptimizerState(own[0], mean, square, filled), gradient, lr, settings)
            else:
                averages = [it if is_whole else it.clone() for it in (mean, square, filled)]
                optimizer_step(
                    OptimizerState(change := torch.zeros_like(gradient), *averages), gradient, lr, settings
                )
                if not is_whole:  # as in torch, a frozen parameter and its averages stay as they are
                    change = torch.where(rest[-1], change, 0)
                    for old, new in zip((mean, square, filled), averages, strict=True):
                        old.copy_(torch.where(rest[-1], new, old) if old.shape[-1] == len(change) else new)
                for span, part in zip(own, change.split(sizes), strict=True):
                    span.add_(part)
            for private, span in zip(rest[count : count + len(copies)], own, strict=False):
                private.copy_(span)  # in the graph, so that compiled code makes it in the same pass
            return [scalars.sum()]  # a graph needs a result

        shapes = (*(it.shape for it in graph.stepped), len(graph.scalars))
        if shapes not in graph.steps:
            graph.steps[shapes] = self._stepping.bind(step)
        return graph.steps[shapes]

    def _clip(self, gradient: Tensor, scalars: Tensor, totals: Tensor) -> Tensor:
        """Also adds the scalars and the gradient's norm to `totals`."""
        norm, limit = gradient.dot(gradient).sqrt(), self.objective.settings.max_grad_norm
        totals.add_(torch.cat([scalars, norm[None]]))
        return gradient * (limit / (norm + 1e-6)).clamp(max=1) if limit else gradient
