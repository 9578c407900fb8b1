"""The actor and the critic, for each kind of action."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from tensordict.nn import ProbabilisticTensorDictSequential as Sequential
from torch import Tensor, nn

from rlplug import Setup, Spaces, Trunk, shares_trunk
from rlplug.kit import Categorical, Gaussian, Mixed, mask_scores, orthogonal
from rlplug_actor_critic import PolicySettings

SMALL_GAIN = 0.01  # the policy starts out close to uniform


class Logits(TensorDictModuleBase):
    """The parts of a multi-discrete action are padded to the longest, and the padding is masked."""

    traceable = True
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
        if self.valid is not None:
            logits = logits.unflatten(-1, self.valid.shape)
        return data.set("logits", mask_scores(logits, data.get("action_mask", self.valid)))


class MeanAndScale(TensorDictModuleBase):
    traceable = True

    def __init__(
        self, trunk: Trunk, spaces: Spaces, variance: str, initial_std: float, squashed_mean: bool
    ) -> None:
        super().__init__()
        self.is_squashed = squashed_mean and spaces.has_bounded_actions
        self.in_keys, self.out_keys = [trunk.name], ["loc", "scale"]
        size, self.is_bounded = spaces.action.shape[0] - len(spaces.action_counts), spaces.has_bounded_actions
        self.mean = orthogonal(nn.Linear(trunk.size, size), SMALL_GAIN)
        self.variance = (
            orthogonal(nn.Linear(trunk.size, size), SMALL_GAIN) if variance == "softplus" else None
        )
        log_scale = torch.full((size,), math.log(initial_std))
        self.log_scale = nn.Parameter(log_scale) if self.variance is None else None

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        features = data[self.in_keys[0]]
        data["loc"] = loc = self.mean(features).tanh() if self.is_squashed else self.mean(features)
        if self.variance is not None:
            return data.set("scale", (nn.functional.softplus(self.variance(features)) + 1e-6).sqrt())
        assert self.log_scale is not None
        return data.set("scale", self.log_scale.exp().expand_as(loc))


def make_networks(setup: Setup, keep_activations: bool = False) -> tuple[Any, Any, Any]:
    """The trunks, and the actor's and the critic's head on their features."""
    settings: PolicySettings = setup.settings
    shared = shares_trunk(setup)
    names = ["features"] if shared else ["actor_features", "critic_features"]
    trunks = [
        Trunk(setup, name, keep_activations=keep_activations, is_critic=name == "critic_features")
        for name in names
    ]
    actor = make_actor(
        trunks[0], setup.spaces, settings.variance, settings.initial_std, settings.squashed_mean
    )
    critic = TensorDictModule(orthogonal(nn.Linear(trunks[-1].size, 1), 1.0), names[-1:], ["state_value"])
    return TensorDictSequential(*trunks), actor, critic


def make_actor(
    trunk: Trunk,
    spaces: Spaces,
    variance: str = "parameter",
    initial_std: float = 1,
    squashed_mean: bool = False,
) -> Any:
    heads: list[Any] = (
        [MeanAndScale(trunk, spaces, variance, initial_std, squashed_mean)]
        if spaces.action.dtype == np.float32
        else []
    )
    heads += [Logits(trunk, spaces)] if spaces.action_counts else []
    distribution: Any = {"continuous": Gaussian, "mixed": Mixed}.get(spaces.action_kind, Categorical)
    options = {"joint": True} if spaces.action_kind == "multi-discrete" else {}
    sampler = ProbabilisticTensorDictModule(
        [key for head in heads for key in head.out_keys],
        ["action"],
        distribution_class=distribution,
        distribution_kwargs=options,
        default_interaction_type=InteractionType.RANDOM,
        return_log_prob=True,
        log_prob_key="action_log_prob",
    )
    return Sequential(*heads, sampler)


def explained_variance(values: Tensor, advantage: Tensor) -> float:
    return float(1 - advantage.var() / ((advantage + values).var() + 1e-8))


def with_bounds_loss(
    losses: TensorDictBase, batch: TensorDictBase, actor: Any, weight: float
) -> TensorDictBase:
    """Far beyond a bound no sample is better than another, so nothing else would bring the mean back."""
    head = actor[0]
    if weight and isinstance(head, MeanAndScale) and head.is_bounded and not head.is_squashed:
        excess = (head.mean(batch[head.in_keys[0]]).abs() - 1).clamp_min(0)
        losses["loss_bounds"] = weight * excess.square().sum(-1).mean()
    return losses
