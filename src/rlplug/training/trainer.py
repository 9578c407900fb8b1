"""Assembles Lightning's Trainer for a job, fits it, and closes the run."""

import logging
import platform
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from rlplug.api import Run
from rlplug.errors import Stopped
from rlplug.evaluation import Evaluator
from rlplug.job import Job
from rlplug.learner import Runner
from rlplug.run_folder import write_summary
from rlplug.saved import SavedAgent
from rlplug.training.callbacks import (
    Evaluation,
    Folder,
    LatestCheckpoint,
    Metrics,
    Signals,
    StreamingCheckpointIO,
)
from rlplug.training.module import Training
from rlplug.training.progress import ProgressDisplay, learning_curve
from rlplug.training.ranks import OwnReductionDDP, cluster

LIBRARIES = ("rlplug", "torch", "torchrl", "tensordict", "lightning", "gymnasium", "numpy")


def train(job: Job, runner: Runner, out: Path | None, quiet: bool) -> Run | None:
    """Gives None on every rank but the first."""
    training, folder = Training(job.setup, runner), Folder(out)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        evaluator = stack.enter_context(
            closing(Evaluator(job.evaluation_source, job.setup.recipe.evaluation))
        )
        evaluation = Evaluation(evaluator, job.agent, folder)
        try:
            _fit(job, training, [evaluation, folder, Metrics(), LatestCheckpoint(folder)], quiet)
            if signal := training.signal or training.own_signal:
                raise Stopped(signal)
            if folder.path is None:
                return None
            saved = SavedAgent(folder.path, "best")
            score = evaluator.score(saved.agent, job.setup.seed("final evaluation"))
        except BaseException as error:
            if folder.path is not None:
                failed = isinstance(error, Exception)
                outcome: dict[str, Any] = {"error": f"{type(error).__name__}: {error}"} if failed else {}
                write_summary(folder.path, _summary(training, "failed" if failed else "stopped", outcome))
                error.add_note(f"Run folder: {folder.path}")
            raise
    outcome = {f"eval_{key}": value for key, value in score.to_json().items()} | {"best_steps": saved.steps}
    run = Run(folder.path, _summary(training, "finished", outcome), saved.agent)
    write_summary(run.path, run.summary)
    saved.agent.reset()
    if not quiet:
        print(f"\n{learning_curve(run.metrics)}\n")
        print(f"Trained for {training.steps:,} steps in {training.seconds:,.1f} s.", end=" ")
        print(f"The best agent is from step {saved.steps:,}.")
        print(f"Evaluated return: {score}\nRun folder: {run.path}", flush=True)
    return run


def _fit(job: Job, training: Training, callbacks: list[Callback], quiet: bool) -> None:
    settings = training.recipe.trainer
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)  # banners and tips
        strategy: Any = "auto"
        if settings.ranks > 1 or settings.strategy == "ddp":
            strategy = OwnReductionDDP()
            stack.enter_context(strategy.launching(job))
        callbacks = [stack.enter_context(closing(Signals(training))), *callbacks]
        if not quiet:
            callbacks = [*callbacks, stack.enter_context(closing(ProgressDisplay()))]
        trainer = Trainer(
            # Not its precision, which would reach returns and log-probabilities too. `Trunk` sees to that.
            **settings.model_dump(exclude={"strategy", "precision"}),
            strategy=strategy,
            benchmark=settings.accelerator == "cuda" or None,
            callbacks=callbacks,
            plugins=[StreamingCheckpointIO(), cluster(settings.ranks)],
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(training)


def _summary(training: Training, status: str, outcome: dict[str, Any]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    plugins = {}
    for choice in training.recipe.choices():
        plugin = choice.entry.plugin
        plugins[plugin.kind] = {"name": plugin.name, "package": choice.entry.package}
        versions[choice.entry.package] = choice.entry.version
        versions |= {name: version(name) for name in plugin.libraries}
    return {
        "status": status,
        "steps": training.steps,
        "updates": training.updates,
        "seconds": training.seconds,
        "steps_per_second": training.steps / training.seconds if training.seconds else 0.0,
        "eval_return_mean": None,
        **outcome,
        "plugins": plugins,
        "versions": versions | {name: version(name) for name in LIBRARIES},
    }
