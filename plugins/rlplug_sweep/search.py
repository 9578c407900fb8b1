"""A search with Optuna. Its study is a file in the sweep's folder, and a trial is a run for each seed."""

import json
from collections import defaultdict
from statistics import fmean
from typing import Any

import tomli_w

from rlplug import RunRecord, TrainingError, UserError, say
from rlplug_sweep import Range, SweepSettings
from rlplug_sweep.grids import changed, jobs_of, seeds_of, show
from rlplug_sweep.pool import Job
from rlplug_sweep.sweeper import Sweeper

try:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from optuna.trial import TrialState
except ModuleNotFoundError:
    raise UserError("A search needs the optuna extra. Run: pip install optuna") from None


class _NoLock:
    """The sweep's own lock keeps others out, and unlike Optuna's it does not outlive a kill."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None: ...


class Search:
    def __init__(self, sweeper: Sweeper, base: dict[str, Any], settings: SweepSettings) -> None:
        self.sweeper, self.base, self.settings, self.seeds = sweeper, base, settings, seeds_of(settings, base)
        self.trials: dict[optuna.Trial, list[Job]] = {}
        self._pruned: set[optuna.Trial] = set()
        self._reported: dict[optuna.Trial, int] = defaultdict(int)

    def run(self) -> None:
        sweeper, settings = self.sweeper, self.settings
        ends = [
            {
                key: (it.low, it.high)[end] if isinstance(it, Range) else it[-end]
                for key, it in settings.search.items()
            }
            for end in (0, 1)
        ]
        plans = sweeper.pool.plan([changed(self.base, end) for end in ends])
        if all(isinstance(plan, str) for plan in plans):
            raise UserError(str(plans[0]))
        evaluation = next(it for it in plans if not isinstance(it, str)).recipe["evaluation"]
        self._sign = -1 if evaluation.get("direction") == "min" else 1
        say(f"{settings.trials:,} trials in {sweeper.folder}")
        with sweeper.opened():
            self._open_study()
            # Trials that failed before are made up for, since their cause may have been mended.
            self._wanted = settings.trials + len(self.study.get_trials(False, [TrialState.FAIL]))
            left = self._wanted - sum(it.state.is_finished() for it in self.study.get_trials(False))
            sweeper.total = max(left, 0) * len(self.seeds)
            for frozen in self.study.get_trials(False, [TrialState.RUNNING]):
                self._begin(optuna.Trial(self.study, frozen._trial_id))
            sweeper.run(self._look)
        if not self.study.get_trials(False, [TrialState.COMPLETE]):
            raise TrainingError("No trial has finished.")
        # Runs that stop at a target tie in their return, and then the quicker is the better.
        complete = self.study.get_trials(False, [TrialState.COMPLETE])
        best = max(complete, key=lambda trial: (self._sign * (trial.value or 0), -trial.user_attrs["steps"]))
        changes = self._changes(optuna.trial.FixedTrial(best.params))
        path = sweeper.folder / "best.toml"
        path.write_text(
            f"# Trial {best.number} of a search.\n\n{tomli_w.dumps(changed(self.base, changes))}", "utf-8"
        )
        metric = evaluation.get("metric", "return")
        say(f"\nTrial {best.number} is the best, with a mean {metric} of {best.value:,.2f}:")
        say("\n".join(f"  {key} = {show(value)}" for key, value in changes.items()))
        say(f"It was picked for that score, so try it on other seeds: rlplug sweep {path} --seeds 100-104")

    def _open_study(self) -> None:
        settings = self.settings
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(self.sweeper.folder / "study.log"), _NoLock())),
            study_name="sweep",
            direction="maximize" if self._sign > 0 else "minimize",
            load_if_exists=True,
            pruner=optuna.pruners.MedianPruner(settings.startup_trials),
        )
        # Seeded anew by the count of trials, or a search that goes on would draw its first ones again.
        seed = self.seeds[0] + len(self.study.get_trials(False))
        self.study.sampler = optuna.samplers.TPESampler(
            seed=seed % 2**32, n_startup_trials=settings.startup_trials
        )
        facts = json.dumps([self.base, settings.search, self.seeds], default=str, sort_keys=True)
        if self.study.user_attrs.get("facts", facts) != facts:
            raise UserError(
                f"{self.sweeper.folder} holds a search with other settings. Choose another --out."
            )
        self.study.set_user_attr("facts", facts)

    def _changes(self, trial: Any) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for key, values in self.settings.search.items():
            if not isinstance(values, Range):
                changes[key] = json.loads(trial.suggest_categorical(key, list(map(json.dumps, values))))
            elif (
                isinstance(values.low, int) and isinstance(values.high, int) and values.high - values.low > 1
            ):
                changes[key] = trial.suggest_int(key, values.low, values.high, log=values.log)
            else:
                drawn = trial.suggest_float(key, values.low, values.high, log=values.log)
                short = float(f"{drawn:.6g}")
                changes[key] = short if values.low < short < values.high else drawn
        return changes

    def _begin(self, trial: optuna.Trial) -> None:
        changes = self._changes(trial)
        tables = changed(self.base, changes)
        say(f"trial-{trial.number}: {', '.join(f'{key} = {show(it)}' for key, it in changes.items())}")
        self.trials[trial] = jobs = jobs_of(self.sweeper, f"trial-{trial.number}", tables, self.seeds)
        (plan,) = self.sweeper.pool.plan([tables])
        for job in jobs:
            self.sweeper.add(job, plan)

    def _look(self) -> None:
        sweeper = self.sweeper
        while True:
            for trial, jobs in list(self.trials.items()):
                self._follow(trial, jobs)
            is_due = len(self.study.get_trials(False)) < self._wanted
            if not is_due or sweeper.waiting or sweeper.signal or not sweeper.pool.has_room:
                return
            self._begin(self.study.ask())

    def _follow(self, trial: optuna.Trial, jobs: list[Job]) -> None:
        """The first seed's evaluations decide on pruning, so that a bad trial's other seeds need not run."""
        outcomes = [self.sweeper.outcomes.get(job) for job in jobs]
        record = RunRecord(jobs[0].folder)
        rows = record.metrics if trial not in self._pruned and self.settings.prune else []
        scores = [row[record.score_column] for row in rows if record.score_column in row]
        for index in range(self._reported[trial], len(scores)):
            if index not in self.study.get_trials(False)[trial.number].intermediate_values:
                trial.report(scores[index], index)
            self._reported[trial] = index + 1
            if index and trial.should_prune():  # one evaluation says too little
                self._pruned.add(trial)
        for job in jobs if trial in self._pruned else ():
            self.sweeper.prune(job)
        outcomes = [self.sweeper.outcomes.get(job) for job in jobs]
        if None in outcomes:
            return
        del self.trials[trial]
        # A run may end before it is next looked at, and the verdict must not depend on that.
        if set(outcomes) == {"finished"} and trial not in self._pruned:
            summaries = [RunRecord(job.folder).summary for job in jobs]
            trial.set_user_attr("steps", fmean(it["steps"] for it in summaries))
            self.study.tell(trial, fmean(RunRecord(job.folder).score for job in jobs))
        else:
            self.study.tell(trial, state=TrialState.FAIL if "failed" in outcomes else TrialState.PRUNED)
