"""EnvPool's C++ environments."""

from typing import Any

import gymnasium

from rlplug import UserError, suggest


class Pool(gymnasium.vector.VectorEnv):
    """EnvPool takes its seed when it is made, so a seeded reset makes it anew."""

    def __init__(self, task: str, num_envs: int, **options: Any) -> None:
        import envpool

        if task not in (known := envpool.list_all_envs()):
            raise UserError(
                f"EnvPool has no environment {task!r}. {suggest(task, known, listed=0)}", "env.id"
            )
        self._make = lambda seed: envpool.make(task, "gymnasium", num_envs=num_envs, seed=seed, **options)
        self.pool, self.num_envs = self._make(0), num_envs
        self.single_observation_space = self.pool.single_observation_space
        self.single_action_space, self.metadata = self.pool.single_action_space, self.pool.metadata

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.pool.close()
            self.pool = self._make(seed % 2**30)
        return self.pool.reset()

    def step(self, actions: Any) -> Any:
        return self.pool.step(actions)

    def render(self) -> Any:
        return self.pool.render()

    def close_extras(self, **_: Any) -> None:
        self.pool.close()
