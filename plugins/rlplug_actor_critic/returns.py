"""What the actor-critics make of a segment, outside their losses."""

from tensordict import TensorDictBase
from torch import Tensor

from rlplug import GradientAlgorithm
from rlplug.kit import advantages


def segment_advantages(algorithm: GradientAlgorithm, batch: TensorDictBase) -> Tensor:
    after, settings = batch["next"].copy(), algorithm.settings
    if algorithm.reward_scale is not None:
        after["reward"] = algorithm.reward_scale(after["reward"])
    return advantages(batch["state_value"], after, settings.gamma, settings.gae_lambda)


def explained_variance(values: Tensor, advantage: Tensor) -> float:
    return float(1 - advantage.var() / ((advantage + values).var() + 1e-8))
