"""Copies of a TorchRL `EnvBase`, each of which may be a batch."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torchrl import data as specs
from torchrl.envs import StepCounter

from rlplug import Array, Arrays, Spaces, Step, UserError, to_space
from rlplug_gymnasium import GymnasiumSettings
from rlplug_gymnasium.changes import set_values
from rlplug_gymnasium.copies import MASK, Outcome, encode_mask, logged_values


class TorchRLCopies:
    """An observation is a dict of the observation spec's entries or, if it has just one, that entry."""

    def __init__(self, envs: list[Any], settings: GymnasiumSettings, opened: ExitStack) -> None:
        first = envs[0]
        self.settings, self.count = settings, len(envs) * first.batch_size.numel()
        self._keys, *both = _spaces(first, settings)
        self._action_spec = first.action_spec_unbatched
        masked = settings.action_masks and MASK in self._keys and not isinstance(both[1], gym.Box)
        self.spaces = Spaces(*both, masked=masked)  # type: ignore[misc]
        self.envs, self._upcoming = [_limited(env, settings) for env in envs], list[Any]()
        self._opened = opened.pop_all()

    def follow(self, spaces: Spaces) -> None:
        self.spaces.follow(spaces)

    def reset_once(self, seed: int) -> Arrays:
        """A lone copy is not reset at its episode's end, which could use up a scenario."""
        arrays = self.reset(seed)
        self._restarts = self.count > 1
        return arrays

    def reset(self, seed: int | None) -> Arrays:
        self._restarts = True
        if seed is not None:
            with torch.random.fork_rng([]):  # `set_seed` may seed the generator that the agent explores with
                for index, env in enumerate(self.envs):
                    env.set_seed(seed + index * env.batch_size.numel())
        self._upcoming = [env.reset() for env in self.envs]
        return self._encode(_rows(self._upcoming), is_last=False)

    @torch.no_grad()
    def step(self, actions: Array) -> Outcome:
        results, chosen = [], torch.tensor(np.array(self.spaces.decode(actions)))
        for index, (env, own) in enumerate(zip(self.envs, chosen.chunk(len(self.envs)), strict=True)):
            self._upcoming[index]["action"] = _as_spec(env, self._action_spec, own)
            if self._restarts:
                transition, self._upcoming[index] = env.step_and_maybe_reset(self._upcoming[index])
            else:
                self._upcoming[index] = env.step_mdp(transition := env.step(self._upcoming[index]))
            results.append(transition["next"])
        rows = _rows(results)
        rewards, terminated, done = (
            np.array([row[key].item() for row in rows]) for key in ("reward", "terminated", "done")
        )
        ended = done.nonzero()[0].tolist()
        lasts = {index: self._encode([rows[index]], is_last=True) for index in ended}
        final = {index: {key: array[0] for key, array in last.items()} for index, last in lasts.items()}
        arrays = self._encode(_rows(self._upcoming), is_last=bool(ended) and not self._restarts)
        step = Step(arrays, rewards.astype(np.float64), terminated, done & ~terminated, final)
        return step, step.reward, {index: logged_values(self.settings, rows[index]) for index in ended}

    def change(self, values: Mapping[str, Any]) -> None:
        for env in self.envs:
            set_values(getattr(env, "base_env", env), values)

    def call(self, request: tuple[str, tuple[Any, ...]]) -> tuple[Any, ...]:
        return (getattr(self.envs[0], request[0])(*request[1]),) if hasattr(self.envs[0], request[0]) else ()

    def save(self) -> None:
        """An `EnvBase` has no way to save its simulator."""

    def load(self, saved: bytes) -> bool:
        return False

    def close(self) -> None:
        self._opened.close()

    def _encode(self, rows: list[Any], is_last: bool) -> Arrays:
        arrays = self.spaces.encode(rows if len(self._keys) > 1 else [row[self._keys[0]] for row in rows])
        if self.spaces.masked:
            arrays[MASK] = np.array(
                [encode_mask(self.spaces, self.settings.id, it[MASK], is_last) for it in rows]
            )
        return arrays


class TorchRLBatch:
    """One batched `EnvBase` as a vector environment, whose tensors stay where they are."""

    def __init__(self, env: Any, settings: GymnasiumSettings) -> None:
        self._keys, self.single_observation_space, self.single_action_space = _spaces(env, settings)
        self.env, self.num_envs, self._spec = (
            _limited(env, settings),
            env.batch_size.numel(),
            env.action_spec_unbatched,
        )
        self.unwrapped, self.metadata = env, {"autoreset_mode": "SameStep"}

    def reset(self, seed: int | None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            with torch.random.fork_rng([]):
                self.env.set_seed(seed)
        self._upcoming = self.env.reset()
        return self._observation(self._upcoming), {}

    @torch.no_grad()
    def step(self, actions: Any) -> tuple[Any, ...]:
        self._upcoming["action"] = _as_spec(self.env, self._spec, actions)
        transition, self._upcoming = self.env.step_and_maybe_reset(self._upcoming)
        after = transition["next"]
        ends = after["terminated"], after["done"] & ~after["terminated"]
        info = {"final_obs": self._observation(after), "final_info": dict(after.items())}
        return self._observation(self._upcoming), after["reward"], *ends, info

    def close(self) -> None:
        self.env.close(raise_if_closed=False)

    def __reduce__(self) -> Any:
        raise TypeError("An `EnvBase` has no way to save its simulator")

    def _observation(self, data: Any) -> Any:
        return data.select(*self._keys).to_dict() if len(self._keys) > 1 else data[self._keys[0]]


def _spaces(env: Any, settings: GymnasiumSettings) -> tuple[list[str], Any, Any]:
    if env.action_keys != ["action"] or env.reward_keys != ["reward"] or env.ndim > 1:
        raise UserError('should have one "action", one "reward" and at most one batch dimension', "env.id")
    observed = env.observation_spec_unbatched
    keys = [key for key in observed if key not in settings.log_info]
    whole = gym.Dict({key: to_space(observed[key]) for key in keys})
    return (
        keys,
        whole if len(keys) > 1 else whole[keys[0]],
        to_space(env.action_spec_unbatched, is_action=True),
    )


def _limited(env: Any, settings: GymnasiumSettings) -> Any:
    limit = settings.max_episode_steps
    return env.append_transform(StepCounter(limit, step_count_key="rlplug_steps")) if limit else env


def _as_spec(env: Any, spec: Any, actions: torch.Tensor) -> torch.Tensor:
    if isinstance(spec, specs.OneHot):
        actions = torch.nn.functional.one_hot(actions, spec.shape[-1])
    return actions.reshape((*env.batch_size, *spec.shape)).to(spec.device, spec.dtype)


def _rows(batches: list[Any]) -> list[Any]:
    """A nested dict of arrays for each single environment."""

    def row(arrays: Any, index: int) -> Any:
        return (
            {key: row(it, index) for key, it in arrays.items()} if isinstance(arrays, dict) else arrays[index]
        )

    rows = []
    for batch in batches:
        arrays = batch.filter_non_tensor_data().cpu().numpy()
        rows += [row(arrays, index) for index in range(len(batch))] if batch.ndim else [arrays]
    return rows
