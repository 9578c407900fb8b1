"""Assembles Lightning's Trainer for a job, fits it, and closes the run."""

import logging
import platform
import shlex
import textwrap
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from rlplug.api import Run
from rlplug.errors import Stopped
from rlplug.evaluation import Evaluator
from rlplug.job import Job
from rlplug.learner import Runner
from rlplug.lightning_extras import build_extras
from rlplug.record import RunRecord
from rlplug.run_folder import (
    FORMAT_VERSION,
    checkpoint_path,
    find_checkpoint,
    read_checkpoint,
    replacing,
    write_summary,
)
from rlplug.training.callbacks import Signals
from rlplug.training.extras import Extras
from rlplug.training.metrics import Metrics
from rlplug.training.module import Training
from rlplug.training.progress import ProgressDisplay, learning_curve
from rlplug.training.ranks import OwnReductionDDP, cluster
from rlplug.training.saving import Folder, LatestCheckpoint, StreamingCheckpointIO
from rlplug.training.scoring import Evaluation
from rlplug.watchdog import Watchdog

LIBRARIES = ("rlplug", "torch", "torchrl", "tensordict", "lightning", "gymnasium", "numpy")


def train(
    job: Job, runner: Runner, watchdog: Watchdog, out: Path | None, quiet: bool, starts_over: bool = False
) -> Run | None:
    """Gives None on every rank but the first."""
    training = Training(job, runner, watchdog)
    watchdog.last_words = partial(_record_end, training)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        evaluator = stack.enter_context(
            closing(Evaluator(job.evaluation_source, job.setup.recipe.evaluation))
        )
        signals = stack.enter_context(closing(Signals(training)))
        named, loggers = (build_extras(job.setup.recipe.trainer, key) for key in ("callbacks", "logger"))
        # A named callback comes early, so that the others see it if it ends the run.
        callbacks = [
            signals,
            Folder(out, starts_over, stack, loggers),
            *named,
            Evaluation(evaluator, job.agent),
        ]
        callbacks += [Metrics(), *[Extras(named)] * bool(named), LatestCheckpoint()]

        def poll() -> None:
            watchdog.feed()
            if signal := training.signal or training.own_signal:
                raise Stopped(signal)

        try:
            _fit(job, training, callbacks, quiet)
            poll()
            if not training.trainer.is_global_zero:
                return None
            assert training.folder is not None and job.agent is not None
            best = read_checkpoint(find_checkpoint(training.folder, None))
            job.agent.load_state_dict(best["agent"])
            score = evaluator.score(job.agent, job.setup.seed("final evaluation"), poll)
            for name, content in job.agent.files(job.evaluation_source).items():
                with replacing(training.folder / name) as file:
                    file.writelines(content)
        except BaseException as error:
            _record_end(training, error)
            raise
        outcome = {f"eval_{key}": it for key, it in score.to_json().items()} | {"best_steps": best["steps"]}
        write_summary(training.folder, _summary(training, "finished", outcome))
        run = Run(training.folder, job.agent)
    if not quiet:
        print(f"\n{learning_curve(run.metrics, training.recipe.algorithm.load().headline)}\n")
        print(f"Trained for {training.steps:,} steps in {training.seconds:,.1f} s.", end=" ")
        print(f"The best agent is from step {best['steps']:,}.")
        print(f"Evaluated return: {score}")
        for finding in run.findings(job.registry):
            print(f"\n{textwrap.fill(finding, 100)}\n")
        print(f"Run folder: {run.path}", flush=True)
    return run


def _record_end(training: Training, error: BaseException) -> None:
    folder, has_failed = training.folder, isinstance(error, Exception)
    if folder is None or not training.trainer.is_global_zero:
        return
    outcome = {"error": f"{type(error).__name__}: {error}"} if has_failed else {}
    with suppress(OSError):  # a full disk must not hide the error itself
        write_summary(folder, _summary(training, "failed" if has_failed else "stopped", outcome))
    error.add_note(
        f"The run {'failed after' if has_failed else 'is at'} step {training.steps:,}. Run folder: {folder}"
    )
    for finding in RunRecord(folder).findings(training.job.registry) if has_failed else ():
        error.add_note(finding)
    if training.checkpoint("latest").exists():
        error.add_note(f"To go on from its last checkpoint: rlplug resume {shlex.quote(str(folder))}")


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


def _summary(training: Training, status: str, outcome: dict[str, Any]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    plugins = {}
    for choice in training.recipe.choices():
        plugin = choice.entry.plugin
        plugins[plugin.kind] = {"name": plugin.name, "package": choice.entry.package}
        versions[choice.entry.package] = choice.entry.version
        versions |= {name: version(name) for name in plugin.libraries}
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "steps": training.steps,
        "updates": training.updates,
        "seconds": training.seconds,
        "steps_per_second": training.steps / training.seconds if training.seconds else 0.0,
        "eval_return_mean": None,
        **outcome,
        "changes": training.job.history["changes"],
        "plugins": plugins,
        "versions": versions | {name: version(name) for name in LIBRARIES},
    }
