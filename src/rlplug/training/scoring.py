"""Periodic evaluation, and the best checkpoint."""

import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from rlplug import run_folder
from rlplug.agent import Agent
from rlplug.console import notice
from rlplug.evaluation import Evaluator
from rlplug.training.callbacks import ChunkCallback
from rlplug.training.module import Training


class Evaluation(ChunkCallback):
    """Scores the agent on the first rank, keeps the best, and stops the run at its target."""

    def __init__(self, evaluator: Evaluator, agent: Agent | None) -> None:
        self.evaluator, self.agent = evaluator, agent
        self.best, self._scored_at = -math.inf, 0
        self._best_saved = -math.inf
        """After a kill, best.ckpt can be from later than the checkpoint that the run resumed from."""
        self._unscored: dict[str, Any] | None = None
        """The agent in best.ckpt, if it has no score that new ones can be compared with."""
        self._outdated: Path | None = None
        """A best.ckpt that is only the last agent so far, which latest.ckpt has too."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        past = pl_module.job.resumes
        if past is not None and (path := run_folder.checkpoint_path(past.folder, "best")).exists():
            saved, recipe = run_folder.read_checkpoint(path), pl_module.recipe
            if saved.get("eval_return") == -math.inf:
                self._outdated = path
            elif "eval_return" in saved and _protocol(saved["recipe"]) == _protocol(recipe.tables()):
                self._best_saved = saved["eval_return"]
            elif recipe.evaluation.period:
                self._unscored = saved["agent"]

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self.evaluator.open(is_first_copy=False)  # if this fails, it should be before training

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and self._outdated is not None:
            self._outdated.unlink()

    def after_chunk(self, training: Training) -> None:
        trainer, recipe = training.trainer, training.recipe
        has_ended = trainer.should_stop and not training.signal
        # The last agent needs a score only if there is an earlier one to choose between.
        has_rival = max(self.best, self._best_saved) > -math.inf or self._unscored is not None
        needs_last = has_ended and has_rival and training.steps > self._scored_at
        training.owes_evaluation |= training.has_crossed(recipe.evaluation.period) or needs_last
        if training.signal:
            return
        if training.owes_evaluation:
            training.watchdog.is_paused = not trainer.is_global_zero  # the first rank watches itself
            mean = trainer.strategy.broadcast(self._score(training) if trainer.is_global_zero else None)
            training.watchdog.is_paused = False
            if mean is None:  # a signal has come, which the next chunk would have reported
                training.signal, trainer.should_stop = trainer.strategy.broadcast(training.own_signal), True
                return
            training.eval_return, training.owes_evaluation, self.best = mean, False, max(self.best, mean)
            self._scored_at = training.steps
            if trainer.is_global_zero and mean >= self._best_saved:
                self._save(training, mean)
        elif trainer.is_global_zero and has_ended and not has_rival:
            self._save(training, -math.inf)
        if recipe.run.target_return is not None and self.best >= recipe.run.target_return:
            trainer.should_stop, training.ended_by = True, "run.target_return"
            if training.is_resuming and trainer.is_global_zero:
                notice("The run has reached run.target_return. To go on, raise it or set it to none.")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "scored_at": self._scored_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self._scored_at = state_dict["best"], state_dict["scored_at"]

    def _save(self, training: Training, mean: float) -> None:
        self._best_saved = mean
        contents = training.packed_agent() | {"eval_return": mean}
        run_folder.write_checkpoint(training.checkpoint("best"), contents)

    def _score(self, training: Training) -> float | None:
        def poll() -> None:
            training.watchdog.feed()
            if training.own_signal:
                raise InterruptedError

        assert self.agent is not None
        seed = training.job.setup.seed("evaluation")
        try:
            if self._unscored is not None:
                self.agent.load_state_dict(self._unscored)
                self._best_saved, self._unscored = self.evaluator.score(self.agent, seed, poll).mean, None
            self.agent.load_state_dict(training.runner.learner.agent_state())
            score = self.evaluator.score(self.agent, seed, poll)
            training.eval_views = score.views
            return score.mean
        except InterruptedError:
            return None
        finally:
            if training.recipe.env.settings.single_instance:
                training.runner.learner.restart_episodes()


def _protocol(tables: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tables["evaluation"].items() if key != "period"}
