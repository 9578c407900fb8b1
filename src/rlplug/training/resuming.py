"""From a run folder, and what the user now asks for, to the job that continues it."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlplug.recipe.checking import blame
from rlplug.recipe.devices import obstacle
from rlplug.recipe.files import Draft, is_bundled
from rlplug.recipe.model import Choice, Recipe
from rlplug.recipe.validation import validate
from rlplug.runs.saved_run import SavedRun
from rlplug.runs.trust import refuse
from rlplug.system.console import notice
from rlplug.system.errors import UserError
from rlplug.training.job import Job, prepare, require_learning_to_the_end


def prepare_resume(folder: Path, asked: Draft, trust: bool, is_whole_recipe: bool) -> Job:
    """`asked` holds changes or, with `is_whole_recipe`, the recipe of a command that is being repeated."""
    saved = SavedRun(folder, "latest", asked, trust)
    before, draft = saved.recipe(), saved.draft
    vouched = validate(asked).named_code() if is_whole_recipe else []
    if not saved.is_trusted:
        named = before.named_code(has_env_function=asked.env_function is not None)
        refuse(folder, (name for name in named if name not in vouched))

    given = set(asked.dotted_keys)
    # A bundled recipe had settings of its own before format 3, and the run keeps those.
    was_tuned = saved.contents["format_version"] < 3 and is_bundled(asked.source)
    if is_whole_recipe and not was_tuned:
        for key in set(saved.contents.get("given", ())) - given:
            draft.override(key, None, asked.source)
    for key, origin in asked.origins.items():
        table, _, name = key.partition(".")
        value = asked.tables[table].get(name)
        # What "auto" became is settled, as is the name of a function, which a notebook may have changed.
        is_settled = (is_whole_recipe and str(value).lower() == "auto") or origin == "env"
        if name == "name" and str(value).lower() != before.tables().get(table, {}).get(name, "").lower():
            raise UserError(f"{origin}: {key}: {folder} holds another run, and this cannot change in it.")
        if name and not is_settled and (value is not None or not is_whole_recipe):
            if is_whole_recipe:
                draft.override(key, None, origin)  # or an inner table would keep keys that it has lost
            draft.override(key, value, origin)
    if str(asked.tables.get("trainer", {}).get("accelerator", "auto")).lower() == "auto":
        _leave_a_missing_gpu(before, saved, given)
    draft.env_function = asked.env_function
    # Once resolved, the number of environments may be rounded to what it was.
    _refuse_fixed(before, validate(draft, saved.spaces), draft, but="env.num_envs")

    job = prepare(draft, saved.spaces)
    with ExitStack() as on_failure:
        on_failure.callback(job.close)
        _refuse_fixed(before, job.setup.recipe, draft)
        limits = {"run.steps", "run.minutes"}
        if any(key in limits for key, *_ in _differences(before, job.setup.recipe)):
            with blame(draft):
                require_learning_to_the_end(job.setup.recipe, saved.steps)
        try:
            assert job.agent is not None
            job.agent.load_state_dict(saved.contents["agent"])
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(
                f"The agent of {folder} does not fit the changed settings or spaces: {error}"
            ) from error
        on_failure.pop_all()
    changes = [
        {"steps": saved.steps, "key": key, "old": old, "new": new}
        for key, old, new in _differences(before, job.setup.recipe)
    ]
    history = job.history | {
        "given": sorted(given) if is_whole_recipe else saved.contents.get("given", []),
        "changes": saved.contents.get("changes", []) + changes,
        "users_files": saved.contents.get("users_files", []),
    }
    return replace(job, history=history, resumes=Job.Past(folder, trust, bool(changes)))


def _leave_a_missing_gpu(before: Recipe, saved: SavedRun, given: set[str]) -> None:
    """The run keeps its number of ranks, and so all their buffers and episodes."""
    trainer = before.trainer
    if trainer.accelerator == "cpu" or not (problem := obstacle(f"{trainer.accelerator}:0", saved.spaces)):
        return
    notice(f"The run trained on {trainer.accelerator}, and goes on on the CPU, since {problem}.")
    changes = {"trainer.accelerator": "cpu", "trainer.devices": trainer.ranks_per_node, "run.threads": None}
    for key in changes.keys() - (given - {"trainer.accelerator"}):
        saved.draft.override(key, changes[key], saved.draft.source)


def _differences(before: Recipe, after: Recipe) -> list[tuple[str, Any, Any]]:
    old, new = before.by_dotted_key(), after.by_dotted_key()
    return [(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def _refuse_fixed(before: Recipe, after: Recipe, draft: Draft, but: str = "") -> None:
    for key, old, new in _differences(before, after):
        table, name = key.split(".")
        owner = getattr(after, table)
        is_resolved = key == "env.groups" and old is None  # format 1 had none
        if owner is None or (
            old is None and table in ("critic", "curriculum") and not getattr(before, table)
        ):
            raise UserError(f"{draft.origin(table)}: [{table}]: cannot come or go within a run.")
        if not (
            key == but
            or is_resolved
            or (owner.settings if isinstance(owner, Choice) else owner).may_change(name)
        ):
            raise UserError(
                f"{draft.origin(key)}: {key}: cannot change from {old!r} to {new!r} within a run. "
                "A new run can start from this one's agent, with run.init_from."
            )
