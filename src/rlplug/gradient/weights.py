"""One flat tensor that holds the parameters of all an algorithm's objectives, which index into it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rlplug.contracts.learner import OptimizerState
from rlplug.gradient.objective import Objective
from rlplug.gradient.recording.eligibility import modules_in
from rlplug.gradient.recording.snapshot import Snapshot
from rlplug.kit.modes import functional_networks
from rlplug.system.errors import TrainingError, UserError

RESIZED = "rlplug:resized"
"""A key in a module's saved state, if training has given any tensor another shape."""


class FlatWeights:
    """Clipping, stepping, sharing and averaging are then each one operation."""

    private: Tensor
    _sizes: list[list[int]]

    def __init__(
        self, root: nn.Module, make_objectives: Callable[[], Sequence[Objective]], device: str
    ) -> None:
        self.root, self._make_objectives = root, make_objectives
        self.objectives = [objective.to(device) for objective in make_objectives()]
        self.shared: Tensor | None = None
        """What asynchronous workers step together. `private` is then refreshed from it after each update."""
        self.is_served = False
        self.layouts = 0
        """How often the parameters have been laid out."""
        self.states: list[OptimizerState] = []
        """For each objective. If its parameters are not one span, `weights` is empty."""
        self.renewed: set[int] = set()
        """The ids of the parameters that stand for new ones since the last layout."""
        self._first_shapes = _shapes(root)
        self._holders = _functional_holders(root)
        self._lay_out([{} for _ in self.objectives])

    @property
    def stepped(self) -> Tensor:
        return self.private if self.shared is None else self.shared

    @property
    def is_resized(self) -> bool:
        return any(self._first_shapes.get(name, shape) != shape for name, shape in _shapes(self.root).items())

    def pattern(self) -> tuple[bool, ...]:
        """What a graph of the loss takes as given, and which may switch back and forth."""
        return (*[it.requires_grad for it in self.parameters], *[it.training for it in self._modules])

    def share(self, weights: Tensor, states: Sequence[Sequence[Tensor]]) -> None:
        self.shared = weights
        self.states = [
            OptimizerState(self._view(spans), *own) for spans, own in zip(self.spans, states, strict=True)
        ]
        self.refresh()

    def serve(self) -> None:
        if any(len(spans) > 1 for spans in self.spans) or sum(len(it.mean) for it in self.states) > len(
            self.private
        ):
            raise UserError("parameter servers cannot step objectives that share parameters", "runner.name")
        self.is_served = True

    def refresh(self) -> None:
        if self.shared is not None:
            self.private.copy_(self.shared)
        self.mark()

    def publish(self) -> None:
        """After the parameters have been loaded."""
        if self.shared is not None:
            self.shared.copy_(self.private)
        self.mark()

    def mark(self) -> None:
        """What the algorithm writes to its parameters from now on is to reach the other workers."""
        if self.shared is not None or self.is_served:
            self._marked = self.private.clone()

    def look(self) -> bool:
        """Takes in what code has done to the parameters. Says whether any tensor or module is another."""
        has_moved = self._snapshot.change() is not None or any(it.requires_grad for it in self._left_out)
        if has_moved:
            self._adopt()
        self.publish_changes()
        return has_moved

    def publish_changes(self) -> None:
        """Adds what has been written since `mark` to the shared weights."""
        is_apart = self.shared is not None or self.is_served
        if is_apart and not torch.equal(self.private, self._marked):
            if self.shared is None:
                raise TrainingError(
                    "The algorithm writes to its parameters, which parameter servers would undo."
                )
            self.shared.add_((self.private - self._marked).to(self.shared.device))
            self.mark()

    def state_dict(self) -> dict[str, Any]:
        names = {id(it): name for name, it in self.root.named_parameters()}
        return {
            "trained": [names[id(it)] for it in self.parameters if id(it) in names],
            "frozen": [name for name, it in self.root.named_parameters() if not it.requires_grad],
            "in_evaluation_mode": [name for name, it in self.root.named_modules() if not it.training],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After the modules' own state."""
        parameters, modules = dict(self.root.named_parameters()), dict(self.root.named_modules())
        for name in state.get("trained", ()):
            parameters[name].requires_grad_(True)
        if self._snapshot.change() is not None or any(it.requires_grad for it in self._left_out):
            self._adopt()
        for name in state.get("frozen", ()):
            parameters[name].requires_grad_(False)
        for name, module in modules.items() if "in_evaluation_mode" in state else ():
            module.training = name not in state["in_evaluation_mode"]
        self.publish()

    def load_optimizer(self, index: int, saved: dict[str, Any]) -> None:
        if self.states[index].filled.shape != saved["filled"].shape:
            self.count_steps_apart(index)
        for name, tensor in self.states[index]._asdict().items():
            if name != "weights":
                tensor.copy_(saved[name])

    def count_steps_apart(self, index: int) -> None:
        """Once some parameters have had fewer steps than others, each needs its own bias correction."""
        state = self.states[index]
        if state.filled.ndim == 1 and self.shared is None:
            self.states[index] = state._replace(filled=state.filled[:, None].repeat(1, len(state.mean)))

    def _adopt(self) -> None:
        self.renewed = renewed = _keep_functional_parameters(self._holders)
        past = [
            {
                id(parameter): (
                    state.mean[span],
                    state.square[span],
                    state.filled[:, span] if state.filled.ndim > 1 else state.filled[:, None],
                )
                for parameter, span in zip(objective.moved, _spans(sizes), strict=True)
                if id(parameter) not in renewed and parameter.numel() == span.stop - span.start
            }
            for objective, state, sizes in zip(self.objectives, self.states, self._sizes, strict=True)
        ]
        trained = {id(it) for it in self.parameters}
        if {id(it) for it in self.root.parameters()} != self._identities:
            for objective, new in zip(self.objectives, self._make_objectives(), strict=True):
                objective.listed, objective.loss = new.listed, new.loss
        for objective in self.objectives:
            objective.moved = [it for it in objective.listed if it.requires_grad or id(it) in trained]
        self._lay_out(past)

    def _lay_out(self, past: list[dict[int, Any]]) -> None:
        """`past` has, for each objective, the optimiser's state of each parameter that keeps it."""
        sizes = [[it.numel() for it in objective.moved] for objective in self.objectives]
        if (self.shared is not None or self.is_served) and sizes != self._sizes:
            raise TrainingError(
                'Asynchronous workers cannot change the sizes of their parameters. Use runner.name = "sync".'
            )
        self.parameters = list(
            {id(it): it for objective in self.objectives for it in objective.moved}.values()
        )
        if len({it.dtype for it in self.parameters}) != 1:
            raise TrainingError("An algorithm needs parameters to train, and they must all have one type.")
        dense = [it.detach().clone() for it in self.parameters]
        self.private = flatten(dense, dense)
        """What the networks read. It is new each time, since code may have kept a view of the old one."""
        places = dict(zip(map(id, self.parameters), _spans([it.numel() for it in dense]), strict=True))
        for parameter, own in zip(self.parameters, dense, strict=True):
            parameter.data = self.private.as_strided(own.shape, own.stride(), places[id(parameter)].start)
        self.spans = [_joined([places[id(it)] for it in objective.moved]) for objective in self.objectives]
        self.states = [self._state(index, own) for index, own in enumerate(past)]
        for loss, *_ in functional_networks(self.root):
            vars(loss)["_cache"] = {}  # of detached views
        self._sizes, self._identities = sizes, {id(it) for it in self.root.parameters()}
        self._left_out = [
            it for objective in self.objectives for it in objective.listed if id(it) not in places
        ]
        self._modules, self._snapshot = modules_in([self.root]), Snapshot([self.root], only_parameters=True)
        self._holders = _functional_holders(self.root)
        self.layouts += 1

    def _state(self, index: int, past: dict[int, Any]) -> OptimizerState:
        moved, weights = self.objectives[index].moved, self._view(self.spans[index])
        spans = _spans([it.numel() for it in moved])
        if self.shared is not None:
            for parameter, span in zip(moved, spans, strict=True):
                if id(parameter) not in past:
                    self.states[index].mean[span] = 0  # the squares stay, since the count of steps does
            return self.states[index]
        size = spans[-1].stop if spans else 0
        mean, square, filled = (self.private.new_zeros(shape) for shape in (size, size, (2, size)))
        for parameter, span in zip(moved, spans, strict=True):
            if id(parameter) in past:
                mean[span], square[span], filled[:, span] = past[id(parameter)]
        is_even = not past or (self.states[index].filled.ndim == 1 and bool((filled == filled[:, :1]).all()))
        return OptimizerState(weights, mean, square, filled[:, 0].clone() if is_even else filled)

    def _view(self, spans: list[slice]) -> Tensor:
        return self.stepped[spans[0] if len(spans) == 1 else slice(0)]


def flatten(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> Tensor:
    """Joins tensors, each in the memory order of its parameter, which for a convolution is channels-last."""
    orders = (sorted(range(parameter.ndim), key=parameter.stride, reverse=True) for parameter in like)
    return torch.cat(
        [tensor.permute(order).reshape(-1) for tensor, order in zip(tensors, orders, strict=True)]
    )


def load_resizing(module: nn.Module, state: dict[str, Any]) -> None:
    """`load_state_dict`, which first gives tensors the saved shapes if training has changed any."""
    if state.get(RESIZED):
        for name, tensor in [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]:
            if name in state and state[name].shape != tensor.shape:
                tensor.data = torch.empty_like(state[name], device=tensor.device)
    for path, loss in module.named_modules():  # TorchRL's losses make some buffers on first use
        for key in state if isinstance(loss, LossModule) else ():
            owner, _, name = key.rpartition(".")
            if (
                owner == path
                and isinstance(state[key], Tensor)
                and loss._buffers.get(name) is None
                and name not in loss._parameters
                and name != "_extra_state"
            ):
                vars(loss).pop(name, None)
                loss.register_buffer(name, state[key].to(next(module.parameters()).device, copy=True))
    (plain := state.copy()).pop(RESIZED, None)
    module.load_state_dict(plain)


def _shapes(root: nn.Module) -> dict[str, torch.Size]:
    return {name: it.shape for name, it in root.named_parameters()}


def _spans(sizes: list[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _joined(spans: list[slice]) -> list[slice]:
    joined: list[slice] = []
    for span in spans:
        joined.append(
            slice(joined.pop().start, span.stop) if joined and joined[-1].stop == span.start else span
        )
    return joined


def _functional_holders(root: nn.Module) -> list[tuple[nn.Module, str, nn.Module, Tensor, Tensor | None]]:
    """For each tensor that a TorchRL loss holds too: its network, its name, its layer, it and its target."""
    found = []
    for _, network, held, targets in functional_networks(root):
        for name, tensor in network.named_parameters():
            if held.get(key := tuple(name.split(".")), None) is tensor:
                layer = network.get_submodule(name.rpartition(".")[0])
                found.append(
                    (network, name, layer, tensor, None if targets is None else targets.get(key, None))
                )
    return found  # type: ignore[return-value]


def _keep_functional_parameters(holders: list[Any]) -> set[int]:
    """The loss would go on training a layer that was replaced, so the new one takes over its parameters."""
    renewed = set()
    for network, name, old_layer, old, target in holders:
        new = dict(network.named_parameters()).get(name, old)
        if new is not old and not any(it is old for it in network.parameters()):
            path, _, key = name.rpartition(".")
            old_layer._parameters[key] = nn.Parameter(old.detach().clone(), old.requires_grad)
            network.get_submodule(path)._parameters[key] = old.requires_grad_(new.requires_grad)
            old.data = new.data
            renewed.add(id(old))
        if target is not None and target.shape != old.shape:
            target.data = old.detach().clone()
    return renewed
