"""What a collector plugin implements: from environments and a policy to segments."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector

from rlplug.contracts.environment import VectorEnv

if TYPE_CHECKING:
    from rlplug.gradient.actor import Actor


@dataclass(frozen=True)
class CollectorTask:
    """What a learner asks of its collector."""

    envs: Sequence[VectorEnv]
    """Equal groups, whose copies are the rows of a segment, in order. Most runs have one."""
    segment_steps: int
    act: Callable[[TensorDictBase, bool], TensorDictBase]
    """`act(data, explores)` runs the policy on one step [environments], as plain PyTorch."""
    make_actor: "Callable[[int], Actor]"
    """The recorded policy, for so many environments."""
    keys: Sequence[str] = ()
    """Outputs of the policy to store, "action" among them."""
    next_keys: Sequence[str] = ()
    """Those of `keys` to store under "next" too, for the true next observation."""
    memory_keys: Sequence[str] = ()
    """Recurrent state: the output ("next", KEY) is the input KEY of the following step."""
    batch_device: str = "cpu"


class Collector(BaseCollector):
    """A TorchRL collector whose batches are segments [environments, time], each continuing the last."""

    total_frames = -1

    def __init__(self, settings: Any, task: CollectorTask) -> None:
        super().__init__()
        self.settings, self.task = settings, task
        self.num_envs = sum(env.num_envs for env in task.envs)
        self.frames_per_batch = self.requested_frames_per_batch = self.num_envs * task.segment_steps

    @abstractmethod
    def restart(self, seed: int) -> None:
        """Starts new episodes everywhere, row `i` from `seed + i`. It is called before the first segment."""

    @abstractmethod
    def collect(self) -> TensorDictBase:
        """The next segment. It need only last until the next call."""

    def fill(self, is_stopping: Callable[[], bool]) -> bool:
        """Called before `collect`. One that can pause in mid-segment steps here, and says if it is done."""
        return not is_stopping()

    def state_dict(self) -> OrderedDict[str, Any]:
        """The episodes under way."""
        return OrderedDict()

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> bool:
        """False if the episodes could not be restored. They are then restarted."""
        return False

    def iterator(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.collect()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.restart(seed)
        return seed + self.num_envs

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """The learner closes the environments."""
