"""The tensors that learning changes, and how they are saved, shared between workers or served."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rlplug.contracts.learner import Served
from rlplug.contracts.network import Network
from rlplug.gradient.normalizer import Normalizer, RewardScale
from rlplug.gradient.recording.eligibility import modules_in
from rlplug.gradient.transfers import Mirror
from rlplug.gradient.update import Update
from rlplug.gradient.weights import RESIZED, FlatWeights, load_resizing
from rlplug.kit.modes import functional_networks
from rlplug.system.errors import UserError

if TYPE_CHECKING:
    from rlplug.gradient.algorithm import GradientAlgorithm


class LearnedState:
    """The weights, the optimisers' state and every saved buffer, such as a target network."""

    def __init__(self, algorithm: "GradientAlgorithm", flat: FlatWeights, updates: list[Update]) -> None:
        self.flat = flat
        self.algorithm, self.updates, team = algorithm, updates, algorithm.setup.team
        self.mirrors: list[Mirror] = []
        """Of the buffers on a device whose originals are shared in main memory."""
        self.server_updates: Tensor | None = None
        # TorchRL's losses keep their settings in buffers, which a checkpoint must not put back.
        self._scalars = {key: it.clone() for key, it in algorithm.named_buffers() if it.ndim == 0}
        if team.average:  # unlike machines may round the same initialisation differently
            for tensor in [flat.private, *(it[0] for it in self._buffers())]:
                if tensor.is_floating_point():
                    team.average(tensor)

    def refresh(self) -> None:
        """Takes in what other workers have written."""
        self.flat.refresh()
        for mirror in self.mirrors:
            mirror.pull()

    def start_from(self, agent_state: dict[str, Any]) -> None:
        loss = self.algorithm.loss
        load_resizing(self.algorithm.policy, agent_state)
        self.flat.publish()
        self.flat.look()
        for name, targets in loss.named_children():
            if name.startswith("target_") and name.endswith("_params"):
                targets.data.update_(getattr(loss, name.removeprefix("target_")).data)
        for mirror in self.mirrors:
            mirror.push(is_forced=True)

    def state_dict(self) -> dict[str, Any]:
        self.refresh()
        now = dict(self.algorithm.named_buffers())
        return {
            "algorithm": self.marked(self.algorithm.state_dict()),
            "constants": [
                key for key, it in self._scalars.items() if key in now and torch.equal(now[key], it)
            ],
            "optimizers": [update.state_dict() for update in self.updates],
            **self.flat.state_dict(),
            "server_updates": int(self.server_updates or 0),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        algorithm = state["algorithm"]
        constants = {key: self._scalars[key] for key in state.get("constants", ()) if key in algorithm}
        load_resizing(self.algorithm, algorithm | constants)
        self.flat.load_state_dict(state)
        for update, saved in zip(self.updates, state["optimizers"], strict=True):
            update.load_state_dict(saved)
        if self.server_updates is not None:
            self.server_updates.fill_(state.get("server_updates", 0))
        for mirror in self.mirrors:
            mirror.push()

    def share(self, shared: list[Tensor] | None) -> list[Tensor]:
        buffers = self._buffers()
        if shared is None:
            own = [
                self.flat.private,
                *(it for state in self.flat.states for it in state[1:]),
                *(it[0] for it in buffers),
            ]
            shared = [tensor.detach().to("cpu", copy=True).share_memory_() for tensor in own]
        tensors, is_mirrored = iter(shared), self.algorithm.setup.team.device != "cpu"
        self.flat.share(next(tensors), [[next(tensors) for _ in state[1:]] for state in self.flat.states])
        for aliases, tensor in zip(buffers, tensors, strict=True):
            if is_mirrored:
                self.mirrors.append(Mirror(aliases, tensor))
                continue
            for buffer in aliases:
                buffer.data = tensor
        self.flat.look()
        self.refresh()
        return shared

    def serve(self, push: Callable[[int, Tensor, float, float], None]) -> Served:
        if any(update.torch_optimizer for update in self.updates):
            raise UserError(
                "parameter servers each hold a slice of the weights, and so need a built-in rule",
                "algorithm.optimizer",
            )
        self.flat.serve()
        self.flat.mark()
        for index, update in enumerate(self.updates):
            update.push = partial(push, index)
        averaging = [it for it in self.algorithm.modules() if isinstance(it, Normalizer | RewardScale)]
        self.server_updates = torch.zeros((), dtype=torch.int64)
        return Served(
            [update.state for update in self.updates],
            [update.objective.settings for update in self.updates],
            [buffer for module in averaging for buffer in module.buffers()],
            self.server_updates,
        )

    def marked(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {RESIZED: True} if self.flat.is_resized else state

    def network_buffers(self) -> list[tuple[dict[str, Any], str]]:
        """Where the statistics are that a forward pass changes, as batch normalisation's."""
        found: list[tuple[Any, str]] = []
        for module in modules_in([self.algorithm]):
            if isinstance(module, Network | nn.modules.batchnorm._NormBase):
                found += [(it._buffers, name) for it in module.modules() for name in it._buffers]
        for _, _, held, _ in functional_networks(self.algorithm):  # stacked copies have their own
            found += [
                ({"it": held[key]}, "it") for key in held.keys(True, True) if "running_" in str(key[-1])
            ]
        unique = {id(table[name]): (table, name) for table, name in found if table[name] is not None}
        return [
            (table, name)
            for table, name in unique.values()
            if table[name].is_floating_point() and not table[name].is_meta
        ]

    def _buffers(self) -> list[list[Tensor]]:
        """Each saved buffer with its aliases: a TorchRL loss has its own handles on a module's tensors."""
        state = self.algorithm.state_dict().values()
        saved = {value.data_ptr() for value in state if isinstance(value, Tensor)}
        aliases: dict[int, list[Tensor]] = {}
        for buffer in self.algorithm.buffers():
            if buffer.data_ptr() in saved:
                aliases.setdefault(buffer.data_ptr(), []).append(buffer)
        return list(aliases.values())
