from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from rlplug import Array, Arrays, EnvironmentSource, Spaces, Step, UserError, VectorEnv
from rlplug_gymnasium import GymnasiumSettings
from rlplug_gymnasium.lookup import find_spec, missing_dependency


class GymnasiumSource(EnvironmentSource):
    """Holds the registration itself, so that one made in a script reaches the workers."""

    def __init__(self, settings: GymnasiumSettings) -> None:
        super().__init__(settings)
        self.spec = find_spec(settings.id)

    def make(self, num_envs: int, *, cores: int, training: bool) -> VectorEnv:
        return GymnasiumEnv(self._make_one, num_envs)

    def _make_one(self) -> gymnasium.Env[Any, Any]:
        settings = self.settings
        try:
            return gymnasium.make(self.spec, max_episode_steps=settings.max_episode_steps, **settings.kwargs)
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise missing_dependency(self.spec, error) from error
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            if not settings.kwargs:
                raise
            raise UserError(
                f"{self.spec.id} refuses them: {type(error).__name__}: {error}", "env.kwargs"
            ) from error


class GymnasiumEnv(VectorEnv):
    """Steps its copies in a plain loop."""

    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], num_envs: int) -> None:
        with ExitStack() as opened:
            envs = []
            for _ in range(num_envs):
                envs.append(make())
                opened.callback(envs[-1].close)
            super().__init__(Spaces(envs[0].observation_space, envs[0].action_space), num_envs)
            self.envs, self._opened = envs, opened.pop_all()

    def reset_arrays(self, seed: int | None) -> Arrays:
        seeds = [None if seed is None else seed + index for index in range(self.num_envs)]
        return self.spaces.encode([env.reset(seed=own)[0] for env, own in zip(self.envs, seeds, strict=True)])

    def step_arrays(self, actions: Array) -> Step:
        observations: list[Any] = []
        rewards, terminations, truncations = [], [], []
        final: dict[int, Arrays] = {}
        for env, action in zip(self.envs, self.spaces.decode(actions), strict=True):
            observation, reward, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                # Encoded now, since `reset` may write into the same array.
                last = self.spaces.encode([observation])
                final[len(observations)] = {key: array[0] for key, array in last.items()}
                observation = env.reset()[0]
            observations.append(observation)
            rewards.append(reward)
            terminations.append(terminated)
            truncations.append(truncated)
        raw_rewards = np.array(rewards, dtype=np.float64).reshape(-1)
        self.tally(raw_rewards, final)
        flags = np.array(terminations, dtype=bool), np.array(truncations, dtype=bool)
        return Step(self.spaces.encode(observations), raw_rewards, *flags, final)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._opened.close()
        super().close()
