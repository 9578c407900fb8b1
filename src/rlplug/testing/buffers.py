"""Does a buffer give back what a plain list would?"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from tensordict import TensorDict

from rlplug.contracts.buffer import samples_sequences
from rlplug.contracts.spaces import Spaces
from rlplug.gradient.stock_buffer import buffer_state, load_buffer_state, make_buffer
from rlplug.plugins.records import Plugin
from rlplug.plugins.registry import PluginSource
from rlplug.recipe.setup import Setup
from rlplug.recipe.validation import validate
from rlplug.testing.trial import Overrides, Trial, are_equal, checkpoint_of, undisturbed

ENVS, SEGMENT, SEGMENTS, CAPACITY, GAMMA, LAST = 2, 4, 12, 21, 0.5, 100
SPACES = Spaces(
    gym.Dict(vector=gym.Box(0, 255, (1,)), image=gym.Box(0, 255, (36, 36, 1), np.uint8)), gym.Discrete(7)
)
ROW_SHAPES: dict[Any, tuple[int, ...]] = {"action": (), "steps_to_next_obs": (1,), "priority_weight": ()}
ROW_SHAPES |= {("next", key): (1,) for key in ("reward", "terminated", "done")}


def check_buffer(
    plugin: str | Plugin, overrides: Overrides = None, plugins: Iterable[PluginSource] = ()
) -> None:
    """Fills it several times over with numbered steps, and compares each sample with a plain record."""
    trial = Trial("buffer", plugin, overrides, plugins)
    names = trial.harness("buffer") | {"buffer.name": trial.plugin.name, "env.id": "none needed"}
    sizes = {"env.num_envs": ENVS, "algorithm.segment_steps": SEGMENT, "algorithm.gamma": GAMMA}
    is_bounded = "capacity" in trial.plugin.settings.model_fields
    sizes |= {"buffer.capacity": CAPACITY} if is_bounded else {}
    history = _history()
    with undisturbed():
        for n_step in (1,) if samples_sequences(trial.plugin.load()) else (1, 3):
            setup = Setup(validate(trial.draft({}, names | sizes | {"algorithm.n_step": n_step})), SPACES)
            buffer, restored = (make_buffer(setup, has_sequences=False) for _ in range(2))
            torch.manual_seed(0)
            segment = history[:, :SEGMENT].clone().lock_()
            for end in range(SEGMENT, SEGMENT * SEGMENTS, SEGMENT):
                buffer.extend(segment.update_(history[:, end - SEGMENT : end]))  # refilled, as a collector's
                sample = buffer.sample(32)
                _compare(trial, sample.reshape(-1), history[:, :end], n_step)
                if sample.ndim == 1:
                    buffer.update_priority(sample["index"], torch.rand(32) + 0.5)
            numbers = buffer.sample(500)["observation"]
            trial.require(numbers.max() >= ENVS * (end - n_step), "never samples its newest steps.")
            trial.require(
                not is_bounded or len(numbers.unique()) <= CAPACITY, "keeps more than its capacity."
            )
            with checkpoint_of(trial, _Holder(buffer)) as load:
                expected = _go_on(buffer, history[:, end:])
                load(_Holder(restored))
                is_same = len(restored) > 0 and are_equal(_go_on(restored, history[:, end:]), expected)
            trial.require(is_same, "samples differently once its state has been saved and loaded.")


class _Holder:
    """Saves a buffer as its learner would."""

    def __init__(self, buffer: Any) -> None:
        self.state_dict = partial(buffer_state, buffer)
        self.load_state_dict = partial(load_buffer_state, buffer)


def _history() -> Any:
    """Step number `n` shows n, and pays n. An episode's last observation is n + LAST."""
    numbers = torch.arange(ENVS * SEGMENT * SEGMENTS).view(-1, ENVS).T[..., None]
    terminated, truncated = numbers % 11 == 3, numbers % 7 == 5
    done = terminated | truncated

    def seen(shown: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"observation": shown.float(), "pixels": shown[..., None, None].byte().repeat(1, 1, 36, 36, 1)}

    after = {"reward": numbers.float(), "terminated": terminated, "truncated": truncated, "done": done}
    after |= seen(numbers + torch.where(done, LAST, ENVS))
    first = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
    return TensorDict(
        {**seen(numbers), "action": numbers[..., 0] % 7, "is_init": first, "next": after}, numbers.shape[:2]
    )


def _compare(trial: Trial, sample: Any, history: Any, n_step: int) -> None:
    for key, row_shape in ROW_SHAPES.items():
        trial.require(
            key in sample.keys(True),
            f"gives samples without {key!r}. A buffer with an `extend` of its own is given whole segments, "
            "and makes the transitions itself, as with `SegmentsToRows`.",
        )
        found, expected = list(sample[key].shape), [len(sample), *row_shape]
        trial.require(found == expected, f"gives {key!r} with the shape {found}, not {expected}.")
    trial.require("index" in sample, "gives samples without 'index'.")
    for row in sample.unbind(0):
        t, env = divmod(int(row["observation"]), ENVS)
        trial.require(0 <= t < history.shape[1], "gives a step that was never stored.")
        window = history[env, t : t + n_step]
        steps = next((count for count, done in enumerate(window["next", "done"], 1) if done), len(window))
        first, last, where = (
            window[0],
            window[steps - 1]["next"],
            f"(step {t} of environment {env}, n_step {n_step})",
        )
        for key in ("pixels", "action"):
            trial.require(
                row[key].equal(first[key]), f"pairs an observation with another step's {key} {where}."
            )
        counted = int(row["steps_to_next_obs"])
        trial.require(
            counted == steps,
            f"counts {counted} steps to the next observation, not {steps}: a window has n_step steps, and "
            f"ends early with its episode or with the stored data {where}.",
        )
        loss = "loses an episode's last observation" if last["done"] else "gives a wrong next observation"
        trial.require(
            all(row["next", key].equal(last[key]) for key in SPACES.observations), f"{loss} {where}."
        )
        reward = window["next", "reward"][:steps, 0] @ GAMMA ** torch.arange(steps)
        trial.require(
            row["next", "reward"].isclose(reward), f"gives a wrong discounted sum of rewards {where}."
        )
        for key in ("terminated", "done"):
            trial.require(
                row["next", key].equal(last[key]),
                f"gives a wrong {key!r}: a time limit is done, and not terminated {where}.",
            )


def _go_on(buffer: Any, segment: Any) -> dict[str, Any]:
    buffer.extend(segment)
    return buffer.sample(64).clone().to_dict()
