"""A batch of environments whose arrays are torch tensors, on any device."""

from abc import abstractmethod

import torch
from torch import Tensor

from rlplug.contracts.environment import VectorEnv
from rlplug.contracts.spaces import Array, Arrays, Spaces
from rlplug.contracts.step import Step


class TensorEnv(VectorEnv):
    """The default collector keeps its tensors on their device. All else sees copies, as NumPy arrays."""

    def __init__(self, spaces: Spaces, num_envs: int, device: str | torch.device) -> None:
        super().__init__(spaces, num_envs)
        self.tensor_device = torch.device(device)

    @abstractmethod
    def reset_tensors(self, seed: int | None) -> dict[str, Tensor]:
        """As `reset_arrays`."""

    @abstractmethod
    def step_tensors(self, actions: Tensor) -> Step:
        """As `step_arrays`, with tensors in the `Step`, whose `final` has a row for every copy."""

    def tally_tensors(self, raw_rewards: Tensor, ended: Tensor) -> None:
        """`tally`, for which both come to main memory in one transfer."""
        rewards, ends = torch.stack([raw_rewards, ended]).numpy(force=True)
        self.tally(rewards, ends != 0)

    def reset_arrays(self, seed: int | None) -> Arrays:
        return _arrays(self.reset_tensors(seed))

    def step_arrays(self, actions: Array) -> Step:
        step = self.step_tensors(torch.tensor(actions, device=self.tensor_device))
        columns = (torch.as_tensor(it).numpy(force=True) for it in step[1:4])
        return Step(_arrays(step.observation), *columns, _arrays(step.final))  # type: ignore[call-arg, arg-type]


def _arrays(tensors: dict[str, Tensor] | Arrays) -> Arrays:
    return {key: torch.as_tensor(it).numpy(force=True) for key, it in tensors.items()}
