"""Assembles Lightning's Trainer for a job, fits it, and closes the run."""

import logging
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from rlplug.contracts.runner import Runner
from rlplug.runs.checkpoints import checkpoint_path, find_checkpoint, read_checkpoint
from rlplug.runs.record import Run
from rlplug.system.errors import Stopped, UserError
from rlplug.system.watchdog import Watchdog, polling
from rlplug.training.bookkeeping import Bookkeeping
from rlplug.training.job import Job
from rlplug.training.module import Training
from rlplug.training.named_callbacks import find_extras
from rlplug.training.outcome import record_failure, record_result, show_result
from rlplug.training.progress import ProgressDisplay
from rlplug.training.ranks import OwnReductionDDP, cluster
from rlplug.training.saving import Folder, StreamingCheckpointIO
from rlplug.training.scoring import Evaluation, JobEvaluator
from rlplug.training.signals import Signals

# Banners and tips are hidden, and what a recipe's callbacks say is shown.
LOG_LEVELS = {
    "lightning.pytorch": logging.ERROR,
    "lightning.fabric": logging.ERROR,
    "torchrl": logging.WARNING,
    "lightning.pytorch.callbacks": logging.INFO,
}


def train(
    job: Job, runner: Runner, watchdog: Watchdog, out: Path | None, quiet: bool, starts_over: bool = False
) -> Run | None:
    """Gives None on every rank but the first."""
    settings = job.setup.recipe.trainer
    named, loggers = ([make() for make in find_extras(settings, key)] for key in ("callbacks", "logger"))
    training = Training(job, runner, watchdog, named)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        evaluator = stack.enter_context(closing(JobEvaluator(job)))
        signals = stack.enter_context(closing(Signals(training)))
        folder, progress = Folder(out, starts_over, stack, loggers), None if quiet else ProgressDisplay()
        bookkeeping = Bookkeeping(folder, Evaluation(evaluator), named, progress)
        stack.enter_context(polling(watchdog.feed))
        watchdog.last_words = partial(record_failure, training, folder)

        def poll() -> None:
            watchdog.feed()
            if signal := training.signal or training.own_signal:
                raise Stopped(signal)

        try:
            with closing(progress) if progress else nullcontext():
                _fit(job, training, [signals, *named, bookkeeping])
            poll()
            if not training.trainer.is_global_zero:
                return None
            if training.folder is None:
                raise UserError("one of them stopped the run before it began", "trainer.callbacks")
            assert folder.shown is not None and job.agent is not None
            best = read_checkpoint(find_checkpoint(training.folder, None))
            job.agent.load_state_dict(best["agent"])
            evaluator.agent.load_state_dict(best["agent"])
            score = None
            if training.recipe.has_environment:
                score = evaluator.beside_random(evaluator.final_score(evaluator.agent, poll), poll)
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


def _fit(job: Job, training: Training, callbacks: list[Callback]) -> None:
    recipe = training.recipe
    # Not its precision, which would reach returns and log-probabilities too. `Trunk` sees to that.
    settings = recipe.trainer.model_dump(include={"accelerator", "devices", "num_nodes"})
    if training.runner.asynchronous:
        settings |= {"accelerator": "cpu", "devices": 1}
    with ExitStack() as stack:
        for name, level in LOG_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        strategy: Any = "auto"
        if recipe.ranks > 1 or recipe.trainer.strategy == "ddp":
            strategy = OwnReductionDDP(job, training.watchdog)
            stack.enter_context(strategy.launching())
        trainer = Trainer(
            **settings,
            strategy=strategy,
            callbacks=callbacks,
            plugins=[StreamingCheckpointIO(), cluster(recipe.ranks)],
            max_epochs=-1,
            logger=False,
            log_every_n_steps=1,
            check_val_every_n_epoch=2,  # with 1, callbacks would wait for the end of an epoch, and none comes
            enable_checkpointing=any(isinstance(it, Checkpoint) for it in callbacks),
            enable_progress_bar=any(isinstance(it, ProgressBar) for it in callbacks),
            enable_model_summary=False,
        )
        trainer.fit(
            training, ckpt_path=job.resumes and checkpoint_path(job.resumes.folder.resolve(), "latest")
        )
