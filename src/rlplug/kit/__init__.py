"""Public building blocks that several plugins share."""

from rlplug.kit.actions import JointActions
from rlplug.kit.distributions import Categorical, Gaussian, SquashedGaussian
from rlplug.kit.exploration import EpsilonGreedy, sometimes_random
from rlplug.kit.layers import mask_scores, orthogonal
from rlplug.kit.returns import advantages, discounted_sums
from rlplug.kit.targets import Follower

__all__ = [
    "Categorical",
    "EpsilonGreedy",
    "Follower",
    "Gaussian",
    "JointActions",
    "SquashedGaussian",
    "advantages",
    "discounted_sums",
    "mask_scores",
    "orthogonal",
    "sometimes_random",
]
