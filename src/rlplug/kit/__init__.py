"""Public building blocks that several plugins share."""

from rlplug.kit.distributions import Categorical, Gaussian
from rlplug.kit.layers import mask_scores, orthogonal

__all__ = ["Categorical", "Gaussian", "mask_scores", "orthogonal"]
