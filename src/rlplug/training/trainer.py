"""Assembles Lightning's Trainer for a job, fits it, and closes the run."""

import logging
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from rlplug.api import Run
from rlplug.errors import Stopped, UserError
from rlplug.evaluation import Evaluator
from rlplug.job import Job
from rlplug.learner import Runner
from rlplug.lightning_extras import build_extras
from rlplug.run_folder import (
    checkpoint_path,
    find_checkpoint,
    read_checkpoint,
)
from rlplug.training.callbacks import Signals
from rlplug.training.extras import Extras
from rlplug.training.metrics import Metrics
from rlplug.training.module import Training
from rlplug.training.outcome import record_failure, record_result, show_result
from rlplug.training.progress import ProgressDisplay
from rlplug.training.ranks import OwnReductionDDP, cluster
from rlplug.training.saving import Folder, LatestCheckpoint, StreamingCheckpointIO
from rlplug.training.scoring import Evaluation
from rlplug.watchdog import Watchdog


def train(
    job: Job, runner: Runner, watchdog: Watchdog, out: Path | None, quiet: bool, starts_over: bool = False
) -> Run | None:
    """Gives None on every rank but the first."""
    training = Training(job, runner, watchdog)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        evaluator = stack.enter_context(closing(Evaluator(job.setup, job.evaluation_source)))
        signals = stack.enter_context(closing(Signals(training)))
        named, loggers = (build_extras(job.setup.recipe.trainer, key) for key in ("callbacks", "logger"))
        folder, extras = Folder(out, starts_over, stack, loggers), Extras(named)
        watchdog.last_words = partial(record_failure, training, folder)
        # A named callback comes early, so that the others see it if it ends the run.
        callbacks = [signals, folder, *named, Evaluation(evaluator, job.agent), Metrics(extras.validate)]
        callbacks += [*[extras] * bool(named), LatestCheckpoint()]

        def poll() -> None:
            watchdog.feed()
            if signal := training.signal or training.own_signal:
                raise Stopped(signal)

        try:
            _fit(job, training, callbacks, quiet)
            poll()
            if not training.trainer.is_global_zero:
                return None
            if training.folder is None:
                raise UserError("one of them stopped the run before it began", "trainer.callbacks")
            assert folder.shown is not None and job.agent is not None
            best = read_checkpoint(find_checkpoint(training.folder, None))
            job.agent.load_state_dict(best["agent"])
            score = evaluator.final_score(job.agent, poll)
            record_result(training, score, best["steps"])
        except BaseException as error:
            if isinstance(error, OSError):
                folder.require_in_place(training)
            record_failure(training, folder, error)
            raise
        run = Run(folder.shown if folder.shown.absolute() == training.folder else training.folder, job.agent)
    if not quiet:
        show_result(training, run, score)
    return run


def _fit(job: Job, training: Training, callbacks: list[Callback], quiet: bool) -> None:
    recipe = training.recipe
    # Not its precision, which would reach returns and log-probabilities too. `Trunk` sees to that.
    settings = recipe.trainer.model_dump(exclude={"strategy", "precision", "callbacks", "logger"})
    if training.runner.asynchronous:
        settings |= {"accelerator": "cpu", "devices": 1}
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)  # banners and tips
        strategy: Any = "auto"
        if recipe.ranks > 1 or recipe.trainer.strategy == "ddp":
            strategy = OwnReductionDDP()
            stack.enter_context(strategy.launching(job))
        if not quiet:
            callbacks = [*callbacks, stack.enter_context(closing(ProgressDisplay()))]
        trainer = Trainer(
            **settings,
            strategy=strategy,
            callbacks=callbacks,
            plugins=[StreamingCheckpointIO(), cluster(recipe.ranks)],
            max_epochs=-1,
            logger=False,
            check_val_every_n_epoch=2,  # with 1, callbacks would wait for the end of an epoch, and none comes
            enable_checkpointing=any(isinstance(it, Checkpoint) for it in callbacks),
            enable_progress_bar=any(isinstance(it, ProgressBar) for it in callbacks),
            enable_model_summary=False,
        )
        trainer.fit(
            training, ckpt_path=job.resumes and checkpoint_path(job.resumes.folder.resolve(), "latest")
        )
