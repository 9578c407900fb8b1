"""Scores an agent on environments of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from rlplug.agent import Agent
from rlplug.environment import EnvironmentSource, VectorEnv
from rlplug.learner import Episode
from rlplug.machine import seed_globally, usable_cores
from rlplug.recipe.tables import EvaluationSettings
from rlplug.setup import private_randomness


@dataclass(frozen=True)
class Score:
    returns: list[float]
    lengths: list[int]
    cut: int
    """How many episodes ran into `evaluation.max_steps`."""
    views: dict[str, float]
    """What the environment makes of the mean, such as a normalised score, and its mean `info` values."""

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    def to_json(self) -> dict[str, Any]:
        return {
            "return_mean": self.mean,
            "return_std": pstdev(self.returns),
            **self.views,
            "length_mean": fmean(self.lengths),
            "episodes_cut": self.cut,
            "returns": self.returns,
            "lengths": self.lengths,
        }

    def __str__(self) -> str:
        parts = [f"{self.mean:,.2f} +/- {pstdev(self.returns):,.2f} over {len(self.returns)} episodes"]
        parts += [f"{self.cut} cut at evaluation.max_steps"] * bool(self.cut)
        views = [
            f"{name.replace('_', ' ')} {value:,.{0 if isinstance(value, int) else 2}f}"
            for name, value in self.views.items()
        ]
        return ("\n  " if len(views) > 3 else ", ").join([", ".join(parts), *views])


class Evaluator:
    """Keeps its environments between evaluations, since some are slow to start."""

    def __init__(self, source: EnvironmentSource, settings: EvaluationSettings, on_frame: Any = None) -> None:
        self.source, self.settings, self._on_frame = source, settings, on_frame
        self._env: VectorEnv | None = None

    def open(self) -> VectorEnv:
        if self._env is None:
            count = min(self.settings.episodes, self.source.settings.num_envs)
            with private_randomness():
                if self._on_frame is None:
                    self._env = self.source.make(count, cores=usable_cores(), training=False)
                else:
                    self._env = self.source.make_filmed(self._on_frame)
        return self._env

    def score(self, agent: Agent, seed: int, poll: Callable[[], None] = lambda: None) -> Score:
        """`poll` is called at every step, and may raise to give up. Training's randomness is untouched."""
        with private_randomness():
            seed_globally(seed)
            agent.watch(env := self.open())
            episodes: list[Episode] = []
            cut = 0
            # Each environment plays one episode a round. Taking the first to finish would favour short ones.
            while missing := self.settings.episodes - len(episodes):
                finished, unfinished = self._round(env, agent, seed + len(episodes), missing, poll)
                episodes += sorted(finished + unfinished, key=lambda episode: episode.env_index)
                cut += len(unfinished)
        returns = [episode.score for episode in episodes]
        views = self.source.describe_episodes(episodes)
        return Score(returns, [episode.length for episode in episodes], cut, views)

    def _round(
        self, env: VectorEnv, agent: Agent, seed: int, wanted: int, poll: Callable[[], None]
    ) -> tuple[list[Episode], list[Episode]]:
        observation, first = env.restart(seed), np.ones(env.num_envs, dtype=bool)
        playing, finished = set(range(min(wanted, env.num_envs))), []
        for _ in range(self.settings.max_steps):
            poll()
            if len(env.idle) + len(playing) < env.num_envs:
                env.idle.update(set(range(env.num_envs)) - playing)
            observation = {key: observation[key] for key in agent.spaces.fields if key in observation}
            step = env.step_arrays(agent.act_batch(observation, first, self.settings.deterministic))
            observation, first = step.observation, step.terminated | step.truncated
            for episode in env.take_episodes():
                if episode.env_index in playing:
                    playing.remove(episode.env_index)
                    finished.append(episode)
            if not playing:
                break
        return finished, [env.tally.episode_so_far(index) for index in playing]

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
