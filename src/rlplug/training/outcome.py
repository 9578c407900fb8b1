"""How a run ended: in summary.json, and on the screen."""

import platform
import shlex
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rlplug.runs.checkpoints import FORMAT_VERSION
from rlplug.runs.record import RunRecord
from rlplug.runs.run_folder import write_summary
from rlplug.system.console import notice, say, wrapped
from rlplug.system.errors import UserError, without_secrets
from rlplug.system.files import replacing
from rlplug.training.module import Training
from rlplug.training.progress import learning_curve
from rlplug.training.saving import Folder
from rlplug.training.score import Score

LIBRARIES = ("rlplug", "torch", "torchrl", "tensordict", "lightning", "gymnasium", "numpy")


def record_result(training: Training, score: Score | None, best_steps: int) -> None:
    job, folder = training.job, training.folder
    assert job.agent is not None and folder is not None
    for name, content in job.agent.files(job.evaluation_source).items():
        if name in job.history["users_files"]:
            notice(f"The run folder had a {name} before the run, so the run's own is trained-{name}.")
            name = f"trained-{name}"
        with replacing(folder / name) as file:
            file.writelines(content)
    is_cut_short = training.recipe.algorithm.load().converges and not training.report.finished
    outcome = {f"eval_{key}": it for key, it in (score.to_json() if score else {}).items()}
    last = (
        {key: it for row in RunRecord(folder).metrics[-1:] for key, it in row.items()}
        if score is None
        else {}
    )
    outcome |= {key: it for key, it in last.items() if key.startswith("held_out_")} | {
        "best_steps": best_steps
    }
    status = "unconverged" if is_cut_short else "finished"
    write_summary(folder, _summary(training, status, training.ended_by or "callback", outcome))


def show_result(training: Training, run: RunRecord, score: Score | None) -> None:
    summary = run.summary
    table, _, key = summary["ended_by"].partition(".")
    if key:
        cause = f"it reached {table}.{key} = {getattr(getattr(training.recipe, table), key):,.10g}"
    else:
        cause = "it converged" if table == "convergence" else "a callback stopped it"
    say(f"\n{learning_curve(run.metrics, training.recipe.algorithm.load().headline)}\n")
    say(f"Trained for {training.steps:,} steps in {training.seconds:,.1f} s, until {cause}.")
    if summary["status"] == "unconverged":
        say("It has not converged, so its values and policy may be far off. Resume it with a higher limit.")
    if score is None:
        fit = [
            f"{key[9:].replace('_', ' ')} {it:.3g}"
            for key, it in summary.items()
            if key.startswith("held_out_")
        ]
        say(f"On held-out episodes: {', '.join(fit) or 'none were held out'}.")
        say("That is a fit to the data. Only an environment can show what the agent would earn.")
    else:
        say(f"The best agent is from step {summary['best_steps']:,}.\nEvaluated return: {score}")
    for finding in run.findings(training.job.registry):
        say(f"\n{wrapped(finding)}\n")
    say(f"Run folder: {run.path}")


def record_failure(training: Training, place: Folder, error: BaseException) -> None:
    """Also for a stop by a signal."""
    folder, has_failed = training.folder, isinstance(error, Exception)
    if folder is None or not training.trainer.is_global_zero:
        return
    outcome = {"error": without_secrets(f"{type(error).__name__}: {error}")} if has_failed else {}
    status, cause = ("failed", "error") if has_failed else ("stopped", "signal")
    with suppress(OSError):  # a full disk must not hide the error itself
        write_summary(folder, _summary(training, status, cause, outcome))
    shown = place.shown or Path()
    error.add_note(
        f"The run {'failed after' if has_failed else 'is at'} step {training.steps:,}. Run folder: {shown}"
    )
    with suppress(UserError):
        for finding in RunRecord(folder).findings(training.job.registry) if has_failed else ():
            error.add_note(finding)
    if training.checkpoint("latest").exists():
        error.add_note(f"To go on from its last checkpoint: rlplug resume {shlex.quote(str(shown))}")


def _summary(training: Training, status: str, ended_by: str, outcome: dict[str, Any]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    plugins = {}
    for choice in training.recipe.choices():
        plugin = choice.entry.plugin
        key = f"{plugin.kind} {plugin.name}" if plugin.kind in plugins else plugin.kind
        plugins[key] = {"name": plugin.name, "package": choice.entry.package}
        versions[choice.entry.package] = choice.entry.version
        versions |= {name: version(name) for name in plugin.libraries}
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "ended_by": ended_by,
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
