"""Copies of an environment, stepped in a plain loop. Nothing here imports torch."""

import gc
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from typing import Any, Protocol

import numpy as np

from rlplug import Array, Arrays, Spaces, Step, TrainingError, UserError, seed_globally
from rlplug_gymnasium import GymnasiumSettings, snapshots
from rlplug_gymnasium.changes import set_values
from rlplug_gymnasium.contract import check_observation
from rlplug_gymnasium.maker import Maker, close, is_batched, is_torchrl
from rlplug_gymnasium.seeding import seed_spaces

MASK = "action_mask"
USUAL_INFO = GymnasiumSettings(id="").log_info
Outcome = tuple[Step, Array, dict[int, dict[str, float]]]
"""A step, its rewards before any wrapper changed them, and the numbers to log for each episode it ended."""


class Batch(Protocol):
    spaces: Spaces
    count: int

    def follow(self, spaces: Spaces) -> None: ...

    def reset(self, seed: int | None) -> Arrays: ...

    def reset_once(self, seed: int) -> Arrays: ...

    def step(self, actions: Array) -> Outcome: ...

    def change(self, values: Mapping[str, Any]) -> None: ...

    def call(self, request: tuple[str, tuple[Any, ...]]) -> tuple[Any, ...]:
        """Of the method with this name, on these arguments: its result, or nothing if there is none."""

    def save(self) -> bytes | None: ...

    def load(self, saved: bytes) -> bool: ...

    def close(self) -> None: ...


def open_batch(maker: Maker, count: int, masked: bool | None = None, first: Any = None) -> Batch:
    """At least `count` copies: a TorchRL environment may be a batch itself. With None, it looks for masks."""
    with ExitStack() as opened:
        envs = [maker() if first is None else first]
        opened.callback(close, envs[0])
        if is_batched(envs[0]):
            raise UserError(f"cannot split {maker.settings.id}, which is a batch already", "env.subprocess")
        each = envs[0].batch_size.numel() if is_torchrl(envs[0]) else 1
        while len(envs) * each < count:
            envs.append(_another(maker, envs[0]))
            opened.callback(close, envs[-1])
        if is_torchrl(envs[0]):
            from rlplug_gymnasium.torchrl_copies import TorchRLCopies

            return TorchRLCopies(envs, maker.settings, opened)
        return Copies(envs, maker, opened, masked)


def _another(maker: Maker, first: Any) -> Any:
    advice = "If there can be only one, set env.single_instance; if one in each process, env.subprocess."
    try:
        env = maker()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise UserError(f"a second copy could not be made ({problem}). {advice}", "env.id") from error
    if env is first or (not is_torchrl(env) and env.unwrapped is first.unwrapped):
        raise UserError(f"gives the same environment each time, and not a new one. {advice}", "env.id")
    return env


def logged_values(settings: GymnasiumSettings, info: Mapping[str, Any]) -> dict[str, float]:
    values = {}
    for key in settings.log_info:
        try:
            values[key] = float(np.asarray(info[key]).item())
        except (KeyError, TypeError, ValueError):
            if key not in USUAL_INFO:
                warnings.warn(f"env.log_info: an episode ended with no number in info[{key!r}]", stacklevel=1)
    return values


def encode_mask(spaces: Spaces, name: str, mask: Any, is_last: bool) -> Array:
    """All is allowed where no mask is given. An episode's last mask may allow nothing."""
    if mask is None:
        mask = np.ones(sum(spaces.action_counts))
    try:
        return spaces.encode_mask(mask)
    except ValueError as error:
        if is_last:
            return encode_mask(spaces, name, None, is_last)
        raise TrainingError(f"{name} gave a bad action mask. {error}") from None


class _Waiting:
    """Stands in for a copy that has played its one episode."""

    def __init__(self, observation: Any, info: dict[str, Any]) -> None:
        self._observation, self._info = observation, info

    def reset(self) -> tuple[Any, ...]:
        return self._observation, self._info

    def step(self, action: Any) -> tuple[Any, ...]:
        return self._observation, 0.0, False, False, self._info


class Copies:
    envs: list[Any]
    _last_seed: int | None

    def __init__(self, envs: list[Any], maker: Maker, opened: ExitStack, masked: bool | None) -> None:
        self.maker, self.settings, self.count = maker, maker.settings, len(envs)
        settings = maker.settings
        self._can_save = not settings.single_instance and not maker.has_secrets  # a pickle would hold them
        self.place = 0, len(envs)
        """The index of the first of these among all copies of their batch, and the count of those."""
        self._stops_after_one, self._last_seed = False, None
        self._changes: Mapping[str, Any] = {}
        self.latest: Sequence[Any] = ()
        """The raw observations to act on next."""
        self._take(envs)
        first = envs[0]
        if any(
            (it.observation_space, it.action_space) != (first.observation_space, first.action_space)
            for it in envs
        ):
            raise UserError("its copies have different spaces, and one agent cannot fit them all", "env.id")
        self.spaces = Spaces(first.observation_space, first.action_space)
        self._declared = copy(self.spaces)
        self._seeks_masks = settings.action_masks and bool(self.spaces.action_counts)
        if masked is None:  # the look costs a reset, which may use up a scenario
            observation, info = first.reset(seed=0)
            self._check([observation])
            masked = self._seeks_masks and find_mask(first, observation, info) is not None
        else:
            self._seeks_masks &= masked
        if masked and self._seeks_masks:
            self.spaces = Spaces(first.observation_space, first.action_space, masked=True)
        self._is_new, self._no_ends = True, (np.zeros(self.count, bool), np.zeros(self.count, bool))
        opened.pop_all()

    def follow(self, spaces: Spaces) -> None:
        self.spaces.follow(spaces)

    def reset_once(self, seed: int) -> Arrays:
        """Each copy then plays one episode, and waits.

        An environment may ignore its seed, and go through its scenarios in turn. So each copy passes over
        the resets that stand for the episodes of the others.
        """
        first, total = self.place
        if not self.maker.is_stock:
            for index, env in enumerate(self.envs, first):
                skipped = (
                    index if self._last_seed is None else (total - 1) * (seed == self._last_seed + total)
                )
                for _ in range(skipped):
                    env.reset()
        arrays = self.reset(seed)
        self._stops_after_one, self._last_seed = True, seed
        return arrays

    def reset(self, seed: int | None) -> Arrays:
        self._stops_after_one, self._stepped = False, list(self.envs)
        for index, env in enumerate(self.envs) if seed is not None and not self.maker.is_stock else ():
            seed_spaces(env, (seed or 0) + index)
        seeds = [None if seed is None else seed + index for index in range(self.count)]
        results = [env.reset(seed=own) for env, own in zip(self.envs, seeds, strict=True)]
        for take in self._takers:
            take()
        observations, infos = zip(*results, strict=True)
        self.latest = observations
        if self._is_new:
            self._check(observations)
        return self._encode(observations, infos)

    def step(self, actions: Array) -> Outcome:
        observations: list[Any] = []
        rewards, infos, flags = [], [], self._no_ends
        final: dict[int, Arrays] = {}
        logged = {}
        for env, action in zip(self._stepped, self.spaces.decode(actions), strict=True):
            observation, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                index = len(observations)
                flags = flags if final else (flags[0].copy(), flags[1].copy())
                flags[0][index], flags[1][index] = terminated, truncated
                # Encoded now, since `reset` may write into the same array.
                last = self._encode([observation], [info], index)
                final[index] = {key: array[0] for key, array in last.items()}
                logged[index] = logged_values(self.settings, info)
                if self._stops_after_one:
                    env = self._stepped[index] = _Waiting(
                        observation, {MASK: None} if self.spaces.masked else {}
                    )
                observation, info = env.reset()
            observations.append(observation)
            rewards.append(reward)
            infos.append(info)
        if self._is_new:
            self._is_new = False
            self._check(observations)
        arrays, self.latest = self._encode(observations, infos), observations
        step = Step(arrays, np.array(rewards, dtype=np.float64), *flags, final)
        return step, np.array([take() for take in self._takers]) if self._takers else step.reward, logged

    def change(self, values: Mapping[str, Any]) -> None:
        self._changes = values
        for env in self.envs:
            set_values(env, values)

    def call(self, request: tuple[str, tuple[Any, ...]]) -> tuple[Any, ...]:
        (name, arguments), env = request, self.envs[0]
        return (env.get_wrapper_attr(name)(*arguments),) if env.has_wrapper_attr(name) else ()

    def save(self) -> bytes | None:
        saved = snapshots.take(self.envs) if self._can_save else None
        self._can_save = saved is not None
        return saved

    def load(self, saved: bytes) -> bool:
        """First tries, on the fresh copies, whether a snapshot goes on as its original does."""
        start = self._play(self.reset(0))[-1]

        def future() -> list[dict[str, bytes]]:
            seed_globally(0)  # the learner's own random state is restored after this
            return [
                {key: it.tobytes() for key, it in seen.items()}
                for seen in [*self._play(start), self.reset(None)]
            ]

        trial, expected = snapshots.take(self.envs), future()
        self.close()
        try:
            self._take(snapshots.restore(trial))
            is_faithful = future() == expected
            with suppress(Exception):  # what it held may have gone with its original
                self.close()
            if is_faithful:
                self._take(snapshots.restore(saved))
        except Exception:
            is_faithful = False
        if not is_faithful:
            self._take([])
            gc.collect()  # a copy's finaliser may release a handle, such as PyBullet's, that new ones reuse
            self._take([self.maker() for _ in range(self.count)])
            self.change(self._changes)
        return is_faithful

    def close(self) -> None:
        envs, self.envs = self.envs, []
        with ExitStack() as stack:
            for env in envs:
                stack.callback(env.close)

    def _take(self, envs: list[Any]) -> None:
        self.envs, self._stepped = envs, list(envs)
        self._takers = [env.get_wrapper_attr("take_earnings") for env in envs if self.settings.wrappers]

    def _play(self, arrays: Arrays, steps: int = 3) -> list[Arrays]:
        """What the copies show in a few steps from `arrays`, each with the first allowed action."""
        seen = [arrays]
        for _ in range(steps):
            step = self.step(self.spaces.actions.first(self.count, seen[-1].get(MASK)))[0]
            seen.append(step.observation | {"reward": step.reward, "done": step.terminated | step.truncated})
        return seen

    def _encode(self, observations: Any, infos: Any, ended: int | None = None) -> Arrays:
        """For every copy or, with `ended`, for the one whose episode has just ended."""
        try:
            arrays = self.spaces.encode(observations)
        except (ValueError, TypeError, LookupError, OverflowError):
            self._check(observations)
            raise
        if self.spaces.masked:
            results = enumerate(zip(observations, infos, strict=True), ended or 0)
            masks = [find_mask(self.envs[index], *result) for index, result in results]
            arrays[MASK] = np.array(
                [encode_mask(self.spaces, self.settings.id, mask, ended is not None) for mask in masks]
            )
        elif self._seeks_masks and MASK in infos[0]:
            raise TrainingError(
                f'{self.settings.id} gives info["{MASK}"] in step but not in reset. Give it in both, '
                "or set env.action_masks = false."
            )
        return arrays

    def _check(self, observations: Iterable[Any]) -> None:
        for observation in observations:
            check_observation(self.settings.id, self._declared, observation)


def find_mask(env: Any, observation: Any, info: Mapping[str, Any]) -> Any:
    if MASK in info:
        return info[MASK]
    if isinstance(observation, Mapping) and MASK in observation:
        return observation[MASK]
    return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else None
