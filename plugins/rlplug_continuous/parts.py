"""What SAC and TD3 share: the critics, and the policy around an actor."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type
from torchrl.objectives import LossModule

from rlplug import Preprocessor, Schedule, Setup, Trunk, UserError, is_trained_agent
from rlplug.kit import Follower, RandomHolds

UNITS = 128


def make_critics(setup: Setup, history: "History | None") -> list[Any]:
    recipe = setup.recipe
    if not setup.spaces.has_bounded_actions:
        raise UserError(
            f"{recipe.algorithm.name} needs finite bounds on the actions, not {setup.spaces.action_space}",
            "algorithm.name",
        )
    if history is not None:
        inputs = history.trunk.size + setup.spaces.action.shape[0]
        keys = [history.trunk.name, "action"], ["state_action_value"]
        return [TensorDictModule(QOfFeatures(inputs), *keys) for _ in range(2)]
    trunks = [Trunk(setup, "critic_features", reads_action=True, preprocessed=True) for _ in range(2)]
    return [
        TensorDictSequential(it, TensorDictModule(nn.Linear(it.size, 1), [it.name], ["state_action_value"]))
        for it in trunks
    ]


class QOfFeatures(nn.Sequential):
    traceable = True

    def __init__(self, inputs: int) -> None:
        super().__init__(
            nn.Linear(inputs, UNITS), nn.ReLU(), nn.Linear(UNITS, UNITS), nn.ReLU(), nn.Linear(UNITS, 1)
        )

    def forward(self, features: Tensor, action: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([features, action], -1))


class History(LossModule):
    """The memory of both critics. It reads no actions, since a loss tries others than those taken."""

    traceable = True
    trunk: Trunk

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        trunk = Trunk(setup, "critic_features", is_critic=True, preprocessed=True)
        self.convert_to_functional(trunk, "trunk", create_target_params=True)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        name = self.trunk.name
        with torch.no_grad(), self.target_trunk_params.to_module(self.trunk, preserve_module_state=False):
            after = self.trunk(batch["next"].copy())[name]
        return batch.set(name, self.trunk(batch.copy())[name]).set(("next", name), after)

    def for_actor(self, batch: TensorDictBase) -> TensorDictBase:
        return batch.copy().set(self.trunk.name, batch[self.trunk.name].detach())


def make_history(setup: Setup) -> History | None:
    critic = setup.recipe.critic or setup.recipe.network
    return History(setup) if critic and critic.inner else None


def followers(loss: Any, *names: str) -> list[Follower]:
    return [Follower(loss, *names), *([Follower(loss.history, "trunk")] if loss.history else [])]


def weigh(losses: Tensor, batch: TensorDictBase) -> Tensor:
    """TorchRL would divide by the sum of the importance weights, which undoes part of their correction."""
    return (losses * batch["priority_weight"]).mean()


class Policy(TensorDictModuleBase):
    """Acts at random until learning starts, then with the actor and `noise`. One critic gives values."""

    traceable = True

    def __init__(self, setup: Setup, loss: Any, noise: float = 0, is_trusted: bool = False) -> None:
        super().__init__()
        self.in_keys, self.out_keys = (
            [*setup.spaces.observations, *setup.spaces.parts],
            ["action", "state_value"],
        )
        self.preprocessor: Preprocessor = loss.preprocessor
        self.actor, self.critic_parameters, self.noise = loss.actor_network, loss.qvalue_network_params, noise
        self._critic = [loss.qvalue_network]  # in a list, since its own parameters are not the trained ones
        self.history = loss.history.trunk if loss.history else None
        self._kept_keys = [key for it in self.modules() if isinstance(it, Trunk) for key in it.kept_keys]
        self.warm_up = Schedule(1, 0, 0 if is_trusted else setup.settings.learning_starts)
        self.holds = RandomHolds(setup.settings.longest_hold) if setup.settings.longest_hold > 1 else None

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        seen = self.actor(self.preprocessor(data.copy()))
        action, is_asked = seen["action"], is_trained_agent() and "action" in data
        seen = seen if self.history is None else self.history(seen)
        data.update(seen.select("next", *self._kept_keys, strict=False))  # recurrent state
        with self.critic_parameters[0].to_module(self._critic[0], preserve_module_state=False):
            values = self._critic[0](seen.set("action", data["action"]) if is_asked else seen)
        data["state_action_value" if is_asked else "state_value"] = values["state_action_value"]
        if exploration_type() == ExplorationType.RANDOM:
            if self.noise:
                action = (action + self.noise * torch.randn_like(action)).clamp(-1, 1)
            if not is_trained_agent():
                is_random, drawn = self.warm_up.value > 0, 2 * torch.rand_like(action) - 1
                if self.holds is not None:
                    is_random, drawn = self.holds(data, drawn, is_random.float())
                action = torch.where(is_random, drawn, action)
        return data.set("action", action)
