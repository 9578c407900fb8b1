"""Periodic evaluation, and the best checkpoint."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlplug.contracts.agent import Agent
from rlplug.contracts.learner import Team
from rlplug.recipe.model import Recipe
from rlplug.runs.checkpoints import checkpoint_path, read_checkpoint, write_checkpoint
from rlplug.system.console import notice
from rlplug.system.errors import UserError
from rlplug.system.randomness import private_randomness
from rlplug.training.evaluation import Evaluator
from rlplug.training.job import Job
from rlplug.training.module import Training


class JobEvaluator(Evaluator):
    def __init__(self, job: Job) -> None:
        super().__init__(job.setup, job.evaluation_source)
        self._on_cpu = job.agent

    @cached_property
    def agent(self) -> Agent:
        """On the first rank's device. The job's own stays on the CPU, for the caller."""
        recipe = self.setup.recipe
        if (device := recipe.trainer.device_names[0]) == "cpu" and self._on_cpu is not None:
            return self._on_cpu
        with private_randomness():
            return recipe.implementation().make_agent(replace(self.setup, team=Team(device=device)))


class Evaluation:
    """Scores the agent on the first rank, keeps the best, and stops the run at its target."""

    def __init__(self, evaluator: JobEvaluator) -> None:
        self.evaluator = evaluator
        self.best, self._scored_at = -math.inf, 0
        self.is_owed = False
        """Whether an evaluation is due that a signal has put off."""
        self._best_saved = -math.inf
        """After a kill, best.ckpt can be from later than the checkpoint that the run resumed from."""
        self._unscored: dict[str, Any] | None = None
        """The agent in best.ckpt, if it has no score that new ones can be compared with."""
        self._outdated: Path | None = None
        """A best.ckpt that is only the last agent so far, which latest.ckpt has too."""

    def open(self, training: Training) -> None:
        past = training.job.resumes
        if past is not None and (path := checkpoint_path(past.folder, "best")).exists():
            saved, recipe = read_checkpoint(path), training.recipe
            if saved.get("eval_return") == -math.inf:
                self._outdated = path
            elif "eval_return" in saved and _protocol(saved["recipe"]) == _protocol(recipe.tables()):
                self._best_saved = saved["eval_return"]
            elif recipe.evaluation.period:
                self._unscored = saved["agent"]
        if training.trainer.is_global_zero:
            self.evaluator.open(is_first_copy=False)

    def drop_outdated_best(self, training: Training) -> None:
        if training.trainer.is_global_zero and self._outdated is not None:
            self._outdated.unlink()

    def run_if_due(self, training: Training) -> dict[str, float]:
        """The mean "return" and what else the evaluation shows, or nothing if there was none."""
        trainer, recipe, scores = training.trainer, training.recipe, dict[str, float]()
        has_ended = trainer.should_stop and not training.signal
        # The last agent needs a score only if there is an earlier one to choose between.
        has_rival = max(self.best, self._best_saved) > -math.inf or self._unscored is not None
        needs_last = has_ended and has_rival and training.steps > self._scored_at
        self.is_owed |= training.has_crossed(recipe.evaluation.period) or needs_last
        if training.signal:
            return {}
        if self.is_owed:
            training.watchdog.is_paused = not trainer.is_global_zero  # the first rank watches itself
            scores = trainer.strategy.broadcast(self._score(training) if trainer.is_global_zero else {})
            training.watchdog.is_paused = False
            if not scores:  # a signal has come, which the next chunk would have reported
                training.signal, trainer.should_stop = trainer.strategy.broadcast(training.own_signal), True
                return {}
            mean = _merit(training.recipe, scores)
            self.is_owed, self.best, self._scored_at = False, max(self.best, mean), training.steps
            if trainer.is_global_zero and mean >= self._best_saved:
                self._save(training, mean)
        elif trainer.is_global_zero and has_ended and not has_rival:
            self._save(training, -math.inf)
        if recipe.target is not None and self.best >= recipe.evaluation.sign * recipe.target:
            key = "run.target_return" if recipe.evaluation.target is None else "evaluation.target"
            trainer.should_stop, training.ended_by = True, key
            if training.is_resuming and trainer.is_global_zero:
                notice(f"The run has reached {key}. To go on, change it or set it to none.")
        return scores

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "scored_at": self._scored_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self._scored_at = state_dict["best"], state_dict["scored_at"]

    def _save(self, training: Training, mean: float) -> None:
        self._best_saved = mean
        contents = training.packed_agent() | {"eval_return": mean}
        write_checkpoint(training.checkpoint("best"), contents)

    def _score(self, training: Training) -> dict[str, float]:
        def poll() -> None:
            training.watchdog.feed()
            if training.own_signal:
                raise InterruptedError

        agent, seed = self.evaluator.agent, training.job.setup.seed("evaluation")
        try:
            if self._unscored is not None:
                agent.load_state_dict(self._unscored)
                earlier = self.evaluator.score(agent, seed, poll)
                self._best_saved = _merit(training.recipe, {"return": earlier.mean} | earlier.views)
                self._unscored = None
            agent.load_state_dict(training.runner.learner.agent_state())
            score = self.evaluator.score(agent, seed, poll)
            return {"return": score.mean} | score.views
        except InterruptedError:
            return {}
        finally:
            if training.recipe.env.settings.single_instance:
                training.runner.learner.restart_episodes()


def _merit(recipe: Recipe, scores: dict[str, float]) -> float:
    """What the best agent has most of."""
    if (metric := recipe.evaluation.metric or "return") not in scores:
        raise UserError(
            f"no episode of the evaluation ended with a number in info[{metric[5:]!r}]", "evaluation.metric"
        )
    return recipe.evaluation.sign * scores[metric]


def _protocol(tables: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in tables["evaluation"].items()
        if key not in ("period", "random_baseline", "target")
    }
