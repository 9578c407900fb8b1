"""A simulator that steps all its copies in one call, on NumPy arrays or on tensors."""

from collections.abc import Callable, Mapping
from functools import cache, reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rlplug import Array, Spaces, Step, TensorEnv, TrainingError, join_parts, nest, notice, split_actions
from rlplug_gymnasium import snapshots
from rlplug_gymnasium.changes import set_values
from rlplug_gymnasium.contract import broken
from rlplug_gymnasium.copies import MASK, encode_mask, logged_values
from rlplug_gymnasium.film import first_image
from rlplug_gymnasium.maker import Maker, close
from rlplug_gymnasium.torchrl_copies import TorchRLBatch

Tensors = dict[str, Tensor]
MODES = {
    AutoresetMode.NEXT_STEP: "next-step",
    AutoresetMode.SAME_STEP: "same-step",
    AutoresetMode.DISABLED: "disabled",
}
ADVICE = 'Set env.autoreset to "next-step", "same-step" or "disabled".'
_say_once = cache(notice)


def declared_mode(sim: Any) -> str | None:
    """ale-py writes its own mode into the dict that all vector environments inherit."""
    metadata = getattr(sim, "metadata", {})
    own = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
    mode = vars(getattr(sim, "unwrapped", sim)).get("autoreset_mode", own)
    return None if mode is None else MODES[AutoresetMode(mode)]


class Batched(TensorEnv):
    """Whatever the simulator does at an episode's end, a step's observation is what to act on next."""

    gives_parts = True

    def __init__(self, sim: Any, maker: Maker, masked: bool | None) -> None:
        owner = sim if hasattr(sim, "single_action_space") else sim.unwrapped
        observation, info = sim.reset(seed=0)
        tensors = [
            it
            for it in tree_leaves(dict(observation) if isinstance(observation, Mapping) else observation)
            if torch.is_tensor(it)
        ]
        both = owner.single_observation_space, owner.single_action_space
        spaces, settings = Spaces(*both), maker.settings
        if settings.action_masks and spaces.action_counts and masked is not False:
            spaces = Spaces(*both, masked=_find_masks(sim, observation, info) is not None)
        super().__init__(spaces, int(owner.num_envs), tensors[0].device if tensors else "cpu")
        self._parts = [sim]  # in a list, so that torch does not take it for a submodule
        self.settings, self._on_tensors, self._maker = settings, bool(tensors), maker
        if not maker.takes_num_envs and not isinstance(sim, TorchRLBatch):
            self.settled = {"num_envs": self.num_envs}
        mode = settings.autoreset or declared_mode(sim)
        self._is_guessed = mode is None
        self.mode = mode or ("next-step" if isinstance(sim, VectorEnv) else "same-step")
        if self.mode == "next-step" and type(sim) in (SyncVectorEnv, AsyncVectorEnv):
            self.mode = "disabled"  # these can restart single copies at once
        self.has_reset_steps = self.mode == "next-step" and self.num_envs > 1
        self.on_frame: Callable[[Array, float], None] | None = None
        self._latest: dict[str, Any] = {}
        """The last "observation", and where it "ended" or was "cut"."""

    @property
    def sim(self) -> Any:
        return self._parts[0]

    def reset_tensors(self, seed: int | None) -> Tensors:
        observation = self._encode(*self.sim.reset(seed=seed))
        no = torch.zeros(self.num_envs, dtype=torch.bool, device=self.tensor_device)
        self._latest.update(observation=observation, ended=no, cut=no, is_new=True)
        return observation

    def step_tensors(self, actions: Tensor) -> Step:
        latest = self._latest
        if self.on_frame and latest.pop("is_new", False):
            self.on_frame(*first_image(self.sim))
        decoded = self._decode(actions)
        raw, reward, terminated, truncated, info = self._step(decoded)
        ended, final_key = (
            terminated | truncated,
            next(filter(info.__contains__, ("final_obs", "final_observation")), None),
        )
        if self._is_guessed and final_key:
            self.mode, self._is_guessed = "same-step", False
        is_idle = latest["ended"] if self.mode == "next-step" else torch.zeros_like(ended)
        faults = (is_idle & (ended | (reward != 0))) | (latest["cut"] & truncated & self._is_guessed)
        rewards, ends, idles, wrong = torch.stack([reward, ended, is_idle, faults]).numpy(force=True)
        if wrong.any():
            raise broken(self.settings.id, f"its episodes do not restart as under {self.mode!r}. {ADVICE}")
        rows = ends.nonzero()[0].tolist()
        self.tally.skip(idles != 0)
        self.tally(rewards, rows, self._logged(info, rows))
        observation = final = self._encode(raw, info, ended if self.mode != "same-step" else None)
        if self.on_frame:
            self.on_frame(*first_image(self.sim))
        if rows and self.mode == "same-step":
            final = self._final(final_key, info, rows, observation, truncated & ~terminated)
        elif rows and self.mode == "disabled":
            mask = ended.clone() if self._on_tensors else ends != 0
            raw, info = self.sim.reset(options={"reset_mask": mask})
            fresh = self._encode(raw, info, ~ended)
            observation = {key: _where(ended, fresh[key], it) for key, it in final.items()}
        waits = ended
        if self.mode == "next-step" and len(rows) == self.num_envs:
            raw, *_, info = self._step(decoded)
            observation, waits = self._encode(raw, info), torch.zeros_like(ended)
        latest.update(observation=observation, ended=waits, cut=truncated)
        if self.mode == "next-step":
            reward = reward.nan_to_num(torch.inf, torch.inf, -torch.inf).masked_fill(is_idle, torch.nan)
        return Step(observation, reward, terminated | is_idle, truncated, final)  # type: ignore[arg-type]

    def change(self, values: Mapping[str, Any]) -> None:
        for env in getattr(self.sim.unwrapped, "envs", [self.sim]):
            set_values(env, values)

    def call(self, name: str, *arguments: Any) -> Any:
        owners = [*getattr(self.sim.unwrapped, "envs", ())[:1], self.sim]
        method = next((getattr(it.unwrapped, name) for it in owners if hasattr(it.unwrapped, name)), None)
        if method is None:
            return super().call(name)
        if not self._on_tensors:
            return method(*arguments)
        goals = (torch.as_tensor(it, device=self.tensor_device) for it in arguments[:-1])
        return torch.as_tensor(method(*goals, arguments[-1])).numpy(force=True)

    def save_simulators(self) -> bytes | None:
        is_allowed = not self.settings.single_instance and not self._maker.has_secrets
        return snapshots.take([self.sim]) if is_allowed else None

    def load_simulators(self, saved: bytes) -> bool:
        """First tries, on the fresh simulator, whether a snapshot goes on as its original does."""

        def future() -> list[list[Any]]:
            self._latest.update(latest)
            torch.manual_seed(0)  # the learner's own random state is restored after this
            return [[it.tolist() for it in self._play().values()] for _ in range(3)]

        self.reset_tensors(0)
        self._play()
        trial, latest = snapshots.take([self.sim]), dict(self._latest)
        expected, original = future(), self.sim
        try:
            self._parts[:] = snapshots.restore(trial)
            is_faithful = future() == expected
            self._parts[:] = snapshots.restore(saved) if is_faithful else [original]
        except Exception:
            is_faithful, self._parts[0] = False, original
        if is_faithful:
            close(original)
        self.take_episodes()
        return is_faithful

    def save_episodes(self) -> dict[str, Any]:
        return super().save_episodes() | {"latest": dict(self._latest), "mode": (self.mode, self._is_guessed)}

    def load_episodes(self, state: dict[str, Any]) -> bool:
        if is_restored := "latest" in state and super().load_episodes(state):
            on_device = tree_map_only(Tensor, lambda it: it.to(self.tensor_device), state["latest"])
            self._latest, (self.mode, self._is_guessed) = on_device, state["mode"]
        return is_restored

    def close(self, *, raise_if_closed: bool = True) -> None:
        while self._parts:
            close(self._parts.pop())
        super().close(raise_if_closed=False)

    def _play(self) -> Any:
        mask = self._latest["observation"].get(MASK)
        actions = self.spaces.actions.first(self.num_envs, None if mask is None else mask.numpy(force=True))
        return self.step_tensors(torch.tensor(actions, device=self.tensor_device)).observation

    def _step(self, actions: Any) -> tuple[Any, ...]:
        """With copies of the columns, which a simulator may write to again."""
        result = self.sim.step(actions)
        try:
            raw, *columns, info = result
            kinds = torch.float32 if self._on_tensors else torch.float64, torch.bool, torch.bool
            columns = [
                torch.as_tensor(it).to(self.tensor_device, kind, copy=True).reshape(self.num_envs)
                for it, kind in zip(columns, kinds, strict=True)
            ]
        except (TypeError, ValueError, RuntimeError):
            rule = f"step should return Gymnasium's five values, each for {self.num_envs} copies."
            raise broken(self.settings.id, rule) from None
        return raw, *columns, info

    def _decode(self, actions: Tensor) -> Any:
        if self._on_tensors:
            return nest(self.spaces.action_space, split_actions(self.spaces, actions))
        return self.spaces.actions.decode_batch(actions.numpy(force=True))

    def _encode(self, raw: Any, info: Any, is_last: Tensor | None = None) -> Tensors:
        """New tensors. The masks of rows where `is_last` is true may allow nothing."""
        spaces = self.spaces
        try:
            if self._on_tensors:
                parts = {path: reduce(getitem, path, raw) for path, _ in spaces.leaves}
                arrays = {
                    key: it if key == "observation" else it.clone()
                    for key, it in join_parts(spaces, parts).items()
                }
            else:
                arrays = {key: torch.from_numpy(it) for key, it in spaces.encode_batch(raw).items()}
            if any(len(it) != self.num_envs for it in arrays.values()):
                raise ValueError("the number of rows differs")
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            how = f"its observations should be {self.num_envs} rows of {spaces.observation_space} ({error})."
            raise broken(self.settings.id, how) from error
        if spaces.masked:
            arrays[MASK] = self._masks(_find_masks(self.sim, raw, info), is_last)
        return arrays

    def _masks(self, masks: Any, is_last: Tensor | None) -> Tensor:
        spaces = self.spaces
        if spaces.action_kind != "discrete" or masks is None:
            rows = [None] * self.num_envs if masks is None else torch.as_tensor(masks).numpy(force=True)
            lasts = [False] * self.num_envs if is_last is None else is_last.tolist()
            encoded = [encode_mask(spaces, self.settings.id, *it) for it in zip(rows, lasts, strict=True)]
            return torch.tensor(np.array(encoded), device=self.tensor_device)
        allowed = torch.as_tensor(masks, device=self.tensor_device).reshape(self.num_envs, -1) != 0
        is_empty = ~allowed.any(1)
        if (
            allowed.shape[1:] != spaces.action_counts
            or (is_empty if is_last is None else is_empty & ~is_last).any()
        ):
            raise TrainingError(
                f"{self.settings.id} gave a mask that allows no action, or has the wrong length."
            )
        return allowed | is_empty[:, None]

    def _final(
        self, key: str | None, info: Any, rows: list[int], observation: Tensors, is_cut: Tensor
    ) -> Tensors:
        if key is None:
            if is_cut.any():
                _say_once(
                    f'{self.settings.id} gives no info["final_obs"], so a time limit bootstraps '
                    "from the observation before it."
                )
            return self._latest["observation"]
        lasts, own, is_last = info[key], info.get("final_info"), torch.ones_like(is_cut)
        own = own if isinstance(own, Mapping) else {}
        if not (isinstance(lasts, list) or (isinstance(lasts, np.ndarray) and lasts.dtype == object)):
            return self._encode(lasts, {MASK: None} | dict(own) if self.spaces.masked else own, is_last)
        final = {name: it.clone() for name, it in observation.items()}
        for name, array in self.spaces.encode([lasts[row] for row in rows]).items():
            final[name][rows] = torch.from_numpy(array).to(self.tensor_device)
        if self.spaces.masked:
            final[MASK] = self._masks(own.get(MASK), is_last)
            for row in (it for it in rows if isinstance(lasts[it], Mapping) and MASK in lasts[it]):
                final[MASK][row] = torch.from_numpy(
                    encode_mask(self.spaces, self.settings.id, lasts[row][MASK], True)
                )
        return final

    def _logged(self, info: Any, rows: list[int]) -> dict[int, dict[str, float]] | None:
        own = info.get("final_info", info)
        if not isinstance(own, Mapping):  # a dict for each copy
            return {row: logged_values(self.settings, own[row]) for row in rows}
        keys = [key for key in self.settings.log_info if rows and key in own]
        if not keys:
            return dict.fromkeys(rows, logged_values(self.settings, {})) if rows else None
        columns = {
            key: own[key].tolist() if np.ndim(own[key]) else [own[key]] * self.num_envs for key in keys
        }
        given = {key: own.get(f"_{key}", np.ones(self.num_envs, bool)) for key in keys}
        return {
            row: logged_values(self.settings, {key: columns[key][row] for key in keys if given[key][row]})
            for row in rows
        }


def _find_masks(sim: Any, observation: Any, info: Any) -> Any:
    if isinstance(observation, Mapping) and MASK in observation:
        return observation[MASK]
    if MASK in info:
        return info[MASK]
    return sim.action_masks() if hasattr(sim, "action_masks") else None


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(rows.view(-1, *[1] * (chosen.ndim - 1)), other)
