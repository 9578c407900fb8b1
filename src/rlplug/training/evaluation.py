"""Scores an agent on environments of its own."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from rlplug.contracts.agent import Agent
from rlplug.contracts.environment import EnvironmentSource, SoleInstance, VectorEnv, make_bound
from rlplug.contracts.report import Episode, info_means
from rlplug.recipe.checking import blame
from rlplug.recipe.setup import Setup
from rlplug.recipe.validation import evaluation_env_settings
from rlplug.runs.saved_run import SavedRun
from rlplug.system.errors import UserError
from rlplug.system.machine import usable_cores
from rlplug.system.randomness import private_randomness, seed_globally
from rlplug.system.watchdog import polling, still_working
from rlplug.training.baselines import RandomPolicy, Rule
from rlplug.training.score import Score


class _TakesTooLong(Exception):
    pass


class Evaluator:
    """Keeps its environments between evaluations, since some are slow to start."""

    def __init__(self, setup: Setup, source: EnvironmentSource, on_frame: Any = None) -> None:
        self.setup, self.source, self._on_frame = setup, source, on_frame
        self.settings = setup.recipe.evaluation
        self._env: VectorEnv | None = None
        self._has_played = False

    def open(self, is_first_copy: bool = True) -> VectorEnv:
        if self._env is None:
            source, is_given = self.source, "num_envs" in map(str.lower, self.settings.env)
            copies = min(
                self.settings.episodes, source.settings.num_envs if is_given else source.evaluation_copies()
            )
            make = partial(source.make, copies, cores=usable_cores(), training=False)
            make = make if self._on_frame is None else partial(source.make_filmed, self._on_frame)
            with private_randomness():
                seed_globally(self.setup.seed("evaluation environments"))  # a constructor may draw a map
                is_lent = self.setup.recipe.env.settings.single_instance
                spaces = self.setup.spaces.raw if is_lent else self.setup.acting_spaces
                self._env = make_bound(make, spaces, is_first_copy)
        return self._env

    def final_score(self, agent: Agent, poll: Callable[[], None] = lambda: None) -> Score:
        """On episodes that no earlier evaluation has chosen by, and that any later one can repeat."""
        if self._has_played and self.source.may_remember_episodes:
            self.close()
        return self.score(agent, self.setup.seed("final evaluation"), poll)

    def beside_random(self, score: Score, poll: Callable[[], None] = lambda: None) -> Score:
        """Random play may never end an episode, so it is given up once it takes far longer than the agent."""
        recipe, steps = self.setup.recipe, count()
        if not (self.settings.random_baseline and recipe.algorithm.load().improves_policy):
            return score
        most = max(3 * sum(score.lengths), min((recipe.run.steps or 100_000) // 5, 20_000))

        def limited() -> None:
            poll()
            if next(steps) > most:
                raise _TakesTooLong

        with suppress(_TakesTooLong):
            random = self.final_score(RandomPolicy(self.setup.spaces.raw), limited)
            return replace(score, baselines=score.baselines | {"random": random})
        return score

    def score(self, agent: Agent, seed: int, poll: Callable[[], None] = lambda: None) -> Score:
        """`poll` is called at every step, and may raise to give up. Training's randomness is untouched."""
        with private_randomness(), polling(poll):
            seed_globally(seed)
            agent.watch(env := self.open())
            self._has_played = True
            episodes: list[Episode] = []
            cut = 0
            # Each environment plays one episode a round. Taking the first to finish would favour short ones.
            while missing := self.settings.episodes - len(episodes):
                finished, unfinished = self._round(env, agent, seed + len(episodes), missing)
                episodes += sorted(finished + unfinished, key=lambda episode: episode.env_index)
                cut += len(unfinished)
        returns = [episode.score for episode in episodes]
        # A normalised score, or a count of wins, means nothing for games that were not played out.
        views = info_means(episodes) if cut else self.source.describe_episodes(episodes)
        return Score(returns, [episode.length for episode in episodes], cut, views)

    def _round(
        self, env: VectorEnv, agent: Agent, seed: int, wanted: int
    ) -> tuple[list[Episode], list[Episode]]:
        observation, first = env.restart(seed, for_one_episode=True), np.ones(env.num_envs, dtype=bool)
        playing, finished = set(range(min(wanted, env.num_envs))), []
        for _ in range(self.settings.max_steps):
            still_working()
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
        env, self._env = self._env, None
        if env is not None:
            env.close()


def evaluate_saved(saved: SavedRun, on_frame: Any = None, rule: Any = None) -> Score:
    """With nothing changed, this repeats the run's final evaluation."""
    setup = Setup(recipe := saved.recipe(), saved.spaces)
    if not recipe.has_environment:
        raise UserError(
            f"{saved.folder} has learned from data alone. Name an environment, with --set env.id=ID."
        )
    rival = None if rule is None else Rule(saved.spaces.raw, rule)
    if rival and on_frame:
        raise UserError("A video shows the agent alone, so it cannot go with a rule.")
    source = saved.source(recipe, evaluation_env_settings(recipe, saved.draft))
    if recipe.env.settings.single_instance and recipe.env.settings.num_envs > 1 and not on_frame:
        source = SoleInstance(source)  # the whole batch, as in the run
    with closing(source), closing(Evaluator(setup, source, on_frame)) as evaluator:
        with blame(saved.draft, "env.id"):
            evaluator.open()
        agent = saved.make_agent("auto")
        with blame(saved.draft, "env.id"):
            score = evaluator.final_score(agent)
            score = score if on_frame else evaluator.beside_random(score)
        if rival:
            score.baselines["rule"] = evaluator.final_score(rival)
        return score
