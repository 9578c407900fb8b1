"""Hindsight experience replay, for environments with Gymnasium-Robotics' goal interface."""

from contextlib import closing
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rlplug import Array, Setup, TrainingError, UserError, VectorEnv, goal_spans
from rlplug_buffers import HindsightSettings
from rlplug_buffers.uniform import UniformBuffer

ACHIEVED, DESIRED = "observation_achieved_goal", "observation_desired_goal"


class GoalFunction:
    """`compute_reward` or `compute_terminated` on a batch, whether or not it was written for one."""

    def __init__(self, env: VectorEnv, name: str) -> None:
        self._env, self._name = env, name
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Array, desired: Array) -> Array:
        if self._takes_batches:
            return self._batched(achieved, desired)
        try:
            rows = zip(achieved, desired, strict=True)
            each = np.array([self._env.call(self._name, *it, {}) for it in rows], np.float32).reshape(
                len(achieved)
            )
        except KeyError as error:
            raise TrainingError(
                f"{self._name} reads info[{error}], and replayed steps have no info. Use info.get there: "
                "what that adds to a step's reward is kept."
            ) from error
        if self._takes_batches is None and np.ptp(each):  # equal results would prove nothing
            try:
                self._takes_batches = np.allclose(self._batched(achieved, desired), each)
            except Exception:
                self._takes_batches = False
        return each

    def _batched(self, achieved: Array, desired: Array) -> Array:
        results = self._env.call(self._name, achieved, desired, np.full(len(achieved), {}))
        return np.asarray(results, np.float32).reshape(len(achieved))


class HindsightBuffer(UniformBuffer):
    """A new goal changes a reward by the difference that it makes, so that any other terms stay."""

    BOOKKEEPING_BYTES = UniformBuffer.BOOKKEEPING_BYTES + 16
    replays_memory = False  # its stored state has seen the real goal

    def __init__(self, settings: HindsightSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.settings, (self._achieved, self._desired) = settings, goal_spans(setup.spaces)
        origin = setup.spaces.origin
        self._shift = 0 if origin is None else origin[self._achieved] - origin[self._desired]
        self._firsts, self._lasts = np.zeros((2, settings.capacity), np.int64)
        """For each slot, the numbers of its episode's first and last step, which is -1 while it goes on."""
        self._began = np.arange(self.transitions.stride)
        self._terminated: GoalFunction | None = None

    @classmethod
    def check_resources(cls, settings: Any, setup: Setup) -> int:
        if dict(setup.settings).get("n_step", 1) > 1:
            raise UserError("should be 1, since later steps were taken for the real goal", "algorithm.n_step")
        if setup.recipe.env.settings.transforms:
            raise UserError("would hide the goals that hindsight computes rewards from", "env.transforms")
        assert setup.environment is not None
        with closing(setup.environment.make(1, cores=1, training=True)) as env:
            env.restart(0)
            _has_method(env, "compute_reward", is_needed=True)
        return super().check_resources(settings, setup)

    def use_environment(self, env: VectorEnv) -> None:
        self._reward = GoalFunction(env, "compute_reward")
        if _has_method(env, "compute_terminated"):
            self._terminated = GoalFunction(env, "compute_terminated")

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        storage, begins = self.transitions, data["is_init"].numpy(force=True)[..., 0]
        stride, size = storage.stride, storage.max_size
        for t, row in enumerate(begins.T):
            numbers = storage.total + t * stride + np.arange(stride)
            for env in row.nonzero()[0]:
                steps = np.arange(self._began[env], numbers[env], stride)
                self._lasts[steps[steps >= numbers[0] - size] % size] = numbers[env] - stride
                self._began[env] = numbers[env]
            self._firsts[numbers % size], self._lasts[numbers % size] = self._began, -1
        return super().extend(data)

    def sample(self, batch_size: int, return_info: bool = False) -> Any:
        batch, info = super().sample(batch_size, True)
        storage, settings, now, after = self.transitions, self.settings, batch, batch["next"]
        count = int(batch_size * settings.goals / (settings.goals + 1) + 0.5)
        goals, vectors = storage.next_of(self._numbers_of_goals(np.asarray(info["index"])[:count]), ACHIEVED)
        achieved, real = (after[key].numpy()[:count] for key in (ACHIEVED, DESIRED))
        both = np.concatenate([achieved, achieved]), np.concatenate([goals, now[DESIRED].numpy()[:count]])
        new, old = self._reward(*both).reshape(2, count, 1)
        after["reward"].numpy()[:count] += new - old
        if self._terminated is not None:
            new, old = self._terminated(*both).reshape(2, count, 1) != 0
            ends = after["terminated"].numpy()[:count]
            ends[:] = new | (ends & ~old)  # an end that had another cause stays
            after["done"].numpy()[:count] |= ends
        joined = vectors[:, self._achieved] + torch.as_tensor(self._shift, device=vectors.device).float()
        real[:] = now[DESIRED].numpy()[:count] = goals
        now["observation"][:count, self._desired] = after["observation"][:count, self._desired] = joined
        return (batch, info) if return_info else batch

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"episodes": [self._firsts, self._lasts, self._began]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({key: it for key, it in state_dict.items() if key != "episodes"})
        self._firsts[:], self._lasts[:], self._began[:] = state_dict["episodes"]

    def _numbers_of_goals(self, slots: Array) -> Array:
        storage, strategy = self.transitions, self.settings.strategy
        newest, stride = storage.total - 1, storage.stride
        numbers = newest - (newest - slots) % storage.max_size
        lasts = np.where(self._lasts[slots] < 0, newest - (newest - numbers) % stride, self._lasts[slots])
        oldest = numbers - (numbers - (storage.total - len(storage))) // stride * stride
        firsts = {"future": numbers, "final": lasts, "episode": np.maximum(self._firsts[slots], oldest)}[
            strategy
        ]
        shares = torch.rand(len(slots), dtype=torch.float64).numpy()
        return firsts + (shares * ((lasts - firsts) // stride + 1)).astype(np.int64) * stride


def _has_method(env: VectorEnv, name: str, is_needed: bool = False) -> bool:
    space: Any = env.spaces.observation_space["achieved_goal"]  # type: ignore[index]
    goal = np.zeros(space.shape, space.dtype) + getattr(space, "start", 0)
    try:
        env.call(name, goal, goal, {})
    except (AttributeError, NotImplementedError) as error:
        if isinstance(error, AttributeError) and error.args != (name,):
            raise
        if is_needed:
            raise UserError(
                f"needs the environment's {name}(achieved, desired, info)", "buffer.name"
            ) from None
        return False
    except KeyError:  # which the first real use explains
        pass
    return True
