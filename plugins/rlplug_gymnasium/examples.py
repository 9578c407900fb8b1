"""Small environments for the bundled recipes, and to copy from."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import Tensor, nn


class SplitCartPole(gymnasium.ObservationWrapper[Any, Any, Any]):
    """CartPole with its positions and its velocities as parts, so that a recipe can hide either."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, (2,)) for key in ("position", "velocity")}
        )

    def observation(self, observation: Any) -> Any:
        return {"position": observation[::2], "velocity": observation[1::2]}


class Encoder(nn.Module):
    """A plain module for `SplitCartPole`."""

    def __init__(self, units: int = 64) -> None:
        super().__init__()
        self.position, self.velocity = nn.Linear(2, units), nn.Linear(2, units)

    def forward(self, position: Tensor, velocity: Tensor) -> Tensor:
        return (self.position(position) + self.velocity(velocity)).tanh()


class Depot(gymnasium.Env[Any, Any]):
    """Each day, choose the carrier that a note asks for, and book room for the heaviest parcel."""

    CARRIERS = ("rail", "road", "air")
    observation_space = spaces.Dict(note=spaces.Text(40), parcels=spaces.Sequence(spaces.Box(0, 50, (1,))))
    action_space = spaces.Dict(carrier=spaces.Discrete(3), kilos=spaces.Box(0, 50, (1,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.day = self.shipped = 0
        return self._new_day(), {}

    def step(self, action: Any) -> Any:
        is_shipped = action["carrier"] == self.carrier and action["kilos"][0] >= self.parcels.max()
        self.day, self.shipped = self.day + 1, self.shipped + is_shipped
        profit, info = 100.0 * is_shipped - action["kilos"][0], {"fill_rate": self.shipped / self.day}
        return self._new_day(), profit, self.day == 10, False, info

    def _new_day(self) -> Any:
        self.carrier, other = self.np_random.permutation(3)[:2]
        self.parcels = self.np_random.uniform(1, 30, (self.np_random.integers(1, 9), 1)).astype(np.float32)
        note = f"Send by {self.CARRIERS[self.carrier]}, not {self.CARRIERS[other]}"
        return {"note": note, "parcels": tuple(self.parcels)}


class BitFlipping(gymnasium.Env[Any, Any]):
    """Flip one bit at a time until all equal the goal (Andrychowicz et al., 2017)."""

    def __init__(self, bits: int = 10) -> None:
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        (self.state, self.goal), self.time = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8), 0
        return self._shown(), {}

    def step(self, action: Any) -> Any:
        self.state[action] ^= 1
        self.time += 1
        is_there = bool(self.compute_terminated(self.state, self.goal, {}))
        return self._shown(), is_there - 1.0, is_there, self.time >= self.bits, {"is_success": is_there}

    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved: Any, desired: Any, info: Any) -> Any:
        return (achieved == desired).all(-1)

    def _shown(self) -> Any:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}
