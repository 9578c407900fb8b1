"""What SAC and TD3 share: the critics, and the policy around an actor."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type

from rlplug import Preprocessor, Schedule, Setup, Trunk, UserError, is_trained_agent
from rlplug.kit import RandomHolds


def make_critics(setup: Setup) -> list[Any]:
    recipe = setup.recipe
    if not setup.spaces.has_bounded_actions:
        raise UserError(
            f"{recipe.algorithm.name} needs finite bounds on the actions, not {setup.spaces.action_space}",
            "algorithm.name",
        )
    trunks = [Trunk(setup, "critic_features", reads_action=True, preprocessed=True) for _ in range(2)]
    return [
        TensorDictSequential(it, TensorDictModule(nn.Linear(it.size, 1), [it.name], ["state_action_value"]))
        for it in trunks
    ]


def weigh(losses: Tensor, batch: TensorDictBase) -> Tensor:
    """TorchRL would divide by the sum of the importance weights, which undoes part of their correction."""
    return (losses * batch["priority_weight"]).mean()


class Policy(TensorDictModuleBase):
    """Acts at random until learning starts, then with the actor and `noise`. One critic gives values."""

    traceable = True

    def __init__(self, setup: Setup, loss: Any, noise: float = 0) -> None:
        super().__init__()
        self.in_keys, self.out_keys = (
            [*setup.spaces.observations, *setup.spaces.parts],
            ["action", "state_value"],
        )
        self.preprocessor: Preprocessor = loss.preprocessor
        self.actor, self.critic_parameters, self.noise = loss.actor_network, loss.qvalue_network_params, noise
        self._critic = [loss.qvalue_network]  # in a list, since its own parameters are not the trained ones
        self.warm_up = Schedule(1, 0, setup.settings.learning_starts)
        self.holds = RandomHolds(setup.settings.longest_hold) if setup.settings.longest_hold > 1 else None

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        seen = self.actor(self.preprocessor(data.select(*self.in_keys)))
        action = seen["action"]
        with self.critic_parameters[0].to_module(self._critic[0], preserve_module_state=False):
            data["state_value"] = self._critic[0](seen)["state_action_value"]
        if exploration_type() == ExplorationType.RANDOM:
            if self.noise:
                action = (action + self.noise * torch.randn_like(action)).clamp(-1, 1)
            if not is_trained_agent():
                is_random, drawn = self.warm_up.value > 0, 2 * torch.rand_like(action) - 1
                if self.holds is not None:
                    is_random, drawn = self.holds(data, drawn, is_random.float())
                action = torch.where(is_random, drawn, action)
        return data.set("action", action)
