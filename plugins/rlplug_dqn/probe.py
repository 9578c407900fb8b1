from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from rlplug import Spaces

STATES = 128


class Probe(nn.Module):
    """Fixed early states, whose mean predicted value is smoother than a score (Mnih et al., 2015)."""

    count: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.names = list(spaces.observations)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        for key, field in spaces.observations.items():
            self.register_buffer(
                key, torch.zeros(STATES, *field.shape, dtype=torch.uint8 if field.is_image else None)
            )
        self.is_full = False

    def gather(self, segment: TensorDictBase) -> None:
        """Takes one state from each of the first segments."""
        count = int(self.count)
        self.is_full = count >= STATES
        if not self.is_full:
            for key in self.names:
                self.get_buffer(key)[count] = segment[key][count % len(segment), -1]
            self.count.fill_(count + 1)

    def mean_value(self, policy: Any) -> float:
        states = TensorDict({key: self.get_buffer(key) for key in self.names}, [STATES])
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            value = policy.eval()(states)["state_value"].mean()
        policy.train()
        return float(value)
