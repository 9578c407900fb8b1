from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from rlplug import Spaces, acting

STATES = 128


class Probe(nn.Module):
    """Fixed early states, whose mean predicted value is smoother than a score (Mnih et al., 2015)."""

    count: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.names = list(spaces.fields)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        for key, field in spaces.fields.items():
            self.register_buffer(key, torch.tensor(np.zeros((STATES, *field.shape), field.dtype)))
        self.is_full = False

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if "action_mask" in self.names:  # checkpoints up to release 0.3.0 have none
            state.setdefault(f"{prefix}action_mask", torch.ones_like(self.get_buffer("action_mask")))
        super()._load_from_state_dict(state, prefix, *rest)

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
        states["is_init"] = torch.ones(STATES, 1, dtype=torch.bool, device=self.count.device)
        with (
            acting(list(policy.modules()), is_trained=True),
            set_exploration_type(ExplorationType.DETERMINISTIC),
        ):
            return float(policy(states)["state_value"].mean())
