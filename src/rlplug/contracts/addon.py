"""What an add-on plugin implements."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tensordict import TensorDictBase
from torch import Tensor, nn

if TYPE_CHECKING:
    from rlplug.recipe.setup import Setup


class Addon(nn.Module):
    """Adds to any gradient algorithm. A subclass writes any of the four methods.

    Its parameters are trained with the algorithm's first objective, and its state is saved with the run's.
    """

    traceable: ClassVar[bool] = False
    """True, in this very class, lets `reward`, `transform` and `loss` be recorded."""

    def __init__(self, settings: Any, setup: "Setup") -> None:
        super().__init__()
        self.settings = settings

    def reward(self, segment: TensorDictBase) -> Tensor:
        """What to add to each new step's reward, [environments, time, 1], in the environment's units."""
        raise NotImplementedError

    def transform(self, batch: TensorDictBase) -> TensorDictBase:
        """Changes each minibatch before the loss sees it. It should set keys, and not write into tensors."""
        return batch

    def loss(self, batch: TensorDictBase, algorithm: Any) -> Mapping[str, Tensor]:
        """Scalars to log for a minibatch. Those whose keys begin with "loss" are also minimised."""
        return {}

    def metrics(self) -> Mapping[str, float]:
        """Further numbers to log, a few times a second."""
        return {}
