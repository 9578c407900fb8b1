"""Sums over the future of a batch [environments, time, ...]."""

from tensordict import TensorDictBase
from torch import Tensor


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solves y[t] = terms[t] + discounts[t] * y[t + 1], with y = 0 past the end, in log(time) passes."""
    sums, span = terms.clone(), 1
    while span < terms.shape[1]:
        length = terms.shape[1] - span
        sums[:, :length] += discounts[:, :length] * sums[:, span:]
        shorter = max(length - span, 0)
        discounts, span = discounts[:, :shorter] * discounts[:, span : span + shorter], 2 * span
    return sums


def advantages(values: Tensor, after: TensorDictBase, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), as TorchRL's, without its step for each time.

    `after` has "reward", "state_value", "terminated" and "done", each [environments, time, 1].
    """
    errors = after["reward"] + gamma * ~after["terminated"] * after["state_value"] - values
    return discounted_sums(errors, gamma * gae_lambda * ~after["done"])
