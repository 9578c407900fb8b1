"""The formulas of Wang et al. (2017). Tensors are [sequences, time, 1] unless stated."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlplug.kit import discounted_sums

TINY = 1e-6  # keeps quotients of probabilities finite


def retrace(values: Tensor, traces: Tensor, after: TensorDictBase, gamma: float) -> Tensor:
    """Targets for the action values (Munos et al., 2016): r + gamma (V' + c' (target' - Q')).

    `traces` are the c of each step. `after` has "reward", "state_value", "terminated" and "done".
    """
    errors = after["reward"] + gamma * ~after["terminated"] * after["state_value"] - values
    return values + discounted_sums(errors, gamma * ~after["done"] * traces.roll(-1, 1))


def trust_region(ascent: Tensor, kl_gradient: Tensor, limit: float) -> Tensor:
    """The direction nearest to `ascent` [..., statistics] on which the KL grows by at most `limit`."""
    excess = ((kl_gradient * ascent).sum(-1, keepdim=True) - limit).clamp_min(0)
    return ascent - excess / (kl_gradient.square().sum(-1, keepdim=True) + TINY**2) * kl_gradient


def correction_weight(ratio: Tensor, truncation: float) -> Tensor:
    """The share of an importance ratio that truncation cuts off."""
    return 1 - truncation / torch.clamp_min(ratio, truncation)
