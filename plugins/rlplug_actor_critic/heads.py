"""The policy's last layer, for each kind of action."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, ProbabilisticTensorDictModule, TensorDictModuleBase
from tensordict.nn import ProbabilisticTensorDictSequential as Sequential
from torch import Tensor, nn

from rlplug import Spaces, Trunk
from rlplug.kit import Categorical, Gaussian, mask_scores, orthogonal

SMALL_GAIN = 0.01  # the policy starts out close to uniform


class Logits(TensorDictModuleBase):
    """The parts of a multi-discrete action are padded to the longest, and the padding is masked."""

    valid: Tensor | None

    def __init__(self, trunk: Trunk, spaces: Spaces) -> None:
        super().__init__()
        self.in_keys, self.out_keys = [trunk.name, "action_mask"], ["logits"]
        counts = spaces.action_counts
        self.linear = orthogonal(nn.Linear(trunk.size, len(counts) * max(counts)), SMALL_GAIN)
        valid = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        self.register_buffer("valid", None if spaces.action_kind == "discrete" else valid, persistent=False)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        logits = self.linear(data[self.in_keys[0]])
        if self.valid is None:
            return data.set("logits", mask_scores(logits, data.get("action_mask", None)))
        return data.set("logits", mask_scores(logits.unflatten(-1, self.valid.shape), self.valid))


class MeanAndScale(TensorDictModuleBase):
    def __init__(self, trunk: Trunk, spaces: Spaces, variance: str) -> None:
        super().__init__()
        self.in_keys, self.out_keys = [trunk.name], ["loc", "scale"]
        (size,) = spaces.action.shape
        self.mean = orthogonal(nn.Linear(trunk.size, size), SMALL_GAIN)
        self.variance = (
            orthogonal(nn.Linear(trunk.size, size), SMALL_GAIN) if variance == "softplus" else None
        )
        self.log_scale = nn.Parameter(torch.zeros(size)) if self.variance is None else None

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        features = data[self.in_keys[0]]
        data["loc"] = loc = self.mean(features)
        if self.variance is not None:
            return data.set("scale", (nn.functional.softplus(self.variance(features)) + 1e-6).sqrt())
        assert self.log_scale is not None
        return data.set("scale", self.log_scale.exp().expand_as(loc))


def make_actor(trunk: Trunk, spaces: Spaces, variance: str) -> Any:
    """From the trunk's features to an action."""
    if spaces.action_kind == "continuous":
        head, distribution, options = MeanAndScale(trunk, spaces, variance), Gaussian, {}
    else:
        head, distribution = Logits(trunk, spaces), Categorical  # type: ignore[assignment]
        options = {"joint": spaces.action_kind == "multi-discrete"}
    sampler = ProbabilisticTensorDictModule(
        head.out_keys,
        ["action"],
        distribution_class=distribution,
        distribution_kwargs=options,
        default_interaction_type=InteractionType.RANDOM,
    )
    return Sequential(head, sampler)
