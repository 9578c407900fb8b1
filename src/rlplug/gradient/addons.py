"""Runs the add-ons that a recipe names."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlplug.contracts.addon import Addon
from rlplug.contracts.report import Report
from rlplug.gradient.objective import Objective
from rlplug.gradient.recording.function import Options, Part
from rlplug.kit.modes import acting
from rlplug.recipe.setup import Setup
from rlplug.system.errors import TrainingError


def make_addons(setup: Setup) -> nn.ModuleList:
    with torch.device(setup.team.device):
        return nn.ModuleList(it.load()(it.settings, setup) for it in setup.recipe.algorithm.inner)


class Addons:
    """Their modules are the algorithm's `rlplug_addons`, and so are saved and shared with it."""

    def __init__(self, algorithm: Any, options: Options) -> None:
        setup, self._algorithm = algorithm.setup, algorithm
        self._device, self._report = setup.team.device, Report()
        algorithm.rlplug_addons = self._modules = make_addons(setup)
        self._named: dict[str, Any] = dict(
            zip((it.name for it in setup.recipe.algorithm.inner), self._modules, strict=True)
        )
        self.loss_keys: set[str] = set()
        self.in_update: list[Any] = [
            *self._that_write("transform").values(),
            *self._that_write("loss").values(),
        ]
        """The modules that an update may run."""
        self.in_update += [algorithm.policy] * bool(self._that_write("loss"))
        self._rewarding = self._that_write("reward")
        self.part = Part("add-on's reward", self._rewarding.values(), options) if self._rewarding else None
        self._rewards: Any = None

    def join(self, objectives: Sequence[Objective]) -> Sequence[Objective]:
        """Gives the first objective those of their parameters that none has."""
        listed = {id(it) for objective in objectives for it in objective.listed}
        own = [it for it in self._modules.parameters() if id(it) not in listed]
        objectives[0].listed += own
        objectives[0].moved += [it for it in own if it.requires_grad]
        return objectives

    def add_rewards(self, segment: TensorDictBase) -> None:
        if self.part is None:
            return
        tensors, shape, part = dict(segment.items(True, True)), segment.shape, self.part
        keys = list(tensors)

        def rewards(inputs: list[Tensor]) -> list[Tensor]:
            data = TensorDict(dict(zip(keys, inputs, strict=True)), shape)
            with acting(part.modules, is_trained=False):
                return [
                    _as_reward(name, it.reward(data.copy()), shape) for name, it in self._rewarding.items()
                ]

        self._rewards = self._rewards or part.bind(rewards)
        results = self._rewards([it.to(self._device).contiguous() for it in tensors.values()])
        for name, reward in zip(self._rewarding, results, strict=True):
            self._report.log(f"{name}_reward", float(reward.sum()), reward.numel())
        tensors["next", "reward"].add_(sum(results[1:], results[0]).to(tensors["next", "reward"].device))

    def transform(self, batch: TensorDictBase) -> TensorDictBase:
        for addon in self._named.values():
            batch = addon.transform(batch)
        return batch

    def losses(self, batch: TensorDictBase) -> dict[str, Tensor]:
        results = {}
        for name, addon in self._that_write("loss").items():
            for key, value in addon.loss(batch.copy(), self._algorithm).items():
                if not isinstance(value, Tensor) or value.ndim:
                    raise TrainingError(
                        f"The add-on {name} should give {key!r} as a tensor with no dimensions."
                    )
                own = f"loss_{name}{key.removeprefix('loss')}" if key.startswith("loss") else f"{name}_{key}"
                self.loss_keys |= {own} if key.startswith("loss") else set()
                results[own] = value
        return results

    def report(self) -> Report:
        report, self._report = self._report, Report()
        for name, addon in self._named.items():
            for key, value in addon.metrics().items():
                report.log(f"{name}_{key}", value)
        return report

    def _that_write(self, method: str) -> dict[str, Any]:
        inherited = getattr(Addon, method)
        return {name: it for name, it in self._named.items() if getattr(type(it), method) is not inherited}


def _as_reward(name: str, reward: Any, shape: torch.Size) -> Tensor:
    if not isinstance(reward, Tensor) or reward.shape not in (shape, (*shape, 1)):
        found = tuple(reward.shape) if isinstance(reward, Tensor) else reward
        raise TrainingError(f"The add-on {name} should give a tensor of rewards {(*shape, 1)}, not {found}.")
    return reward.reshape(*shape, 1).float()
