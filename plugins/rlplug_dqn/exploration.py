import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, exploration_type

from rlplug import Schedule, is_trained_agent
from rlplug.kit import Categorical, JointActions, RandomHolds, mask_scores, sometimes_random
from rlplug_dqn import DqnSettings
from rlplug_dqn.pop_art import PopArt


class Explorer(TensorDictModuleBase):
    """Varies the greedy action, and writes the state's value in the units of the rewards."""

    traceable = True

    def __init__(
        self, settings: DqnSettings, worker: int, joint: JointActions, pop_art: PopArt | None
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = ["action_value", "action", "state_value"], ["action", "state_value"]
        self.settings, self.joint, self.pop_art = settings, joint, pop_art
        ends = settings.epsilon_end if isinstance(settings.epsilon_end, list) else [settings.epsilon_end]
        self.is_boltzmann = settings.exploration == "boltzmann"
        self.holds = RandomHolds(settings.longest_hold) if settings.longest_hold > 1 else None
        if self.is_boltzmann:
            self.level = Schedule(
                settings.temperature_start, settings.temperature_end, settings.exploration_steps
            )
        else:
            self.level = Schedule(
                settings.epsilon_start, ends[worker % len(ends)], settings.exploration_steps
            )

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        values = data["action_value"]
        if self.pop_art is not None:
            values, data["state_value"] = self.pop_art(values), self.pop_art(data["state_value"])
        if is_trained_agent():
            data["action_value"], data["probs"] = values, self._probabilities(values, data)
        return data.set("action", self.joint.action(self._choose(values, data)))

    def _probabilities(self, values: Tensor, data: TensorDictBase) -> Tensor:
        uniform = mask_scores(
            torch.zeros_like(values), self.joint.mask(data.get("action_mask", None))
        ).softmax(-1)
        greedy = torch.zeros_like(values).scatter(-1, data["action"][..., None], torch.ones_like(values))
        return greedy.lerp(uniform, self.settings.evaluation_epsilon)

    def _choose(self, values: Tensor, data: TensorDictBase) -> Tensor:
        if exploration_type() != ExplorationType.RANDOM:
            return data["action"]
        if self.is_boltzmann and not is_trained_agent():
            return Categorical(values / self.level.value).sample()
        epsilon = self.settings.evaluation_epsilon if is_trained_agent() else self.level.value
        allowed = self.joint.mask(data.get("action_mask", None))
        if self.holds is None or is_trained_agent():
            return sometimes_random(data["action"], values, allowed, epsilon)
        drawn = mask_scores(torch.rand_like(values), allowed).argmax(-1, keepdim=True)
        is_random, held = self.holds(data, drawn.float(), self.level.value)
        action = held.long() if allowed is None else held.long().where(allowed.gather(-1, held.long()), drawn)
        return torch.where(is_random[:, 0], action[:, 0], data["action"])
