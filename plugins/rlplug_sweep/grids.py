"""Every variant, with every combination of the grid, on every seed."""

import hashlib
import json
import re
from fnmatch import fnmatchcase
from itertools import product
from math import prod
from typing import Any

from rlplug import Plan, RunRecord, UserError, read_recipe, say, suggest
from rlplug_sweep import MOST_RUNS, SweepSettings, dotted
from rlplug_sweep.pool import Job
from rlplug_sweep.sweeper import Sweeper


def seeds_of(settings: SweepSettings, base: dict[str, Any]) -> list[int]:
    if isinstance(settings.seeds, list):
        return list(dict.fromkeys(settings.seeds))
    try:
        first = int(float(base.get("run", {}).get("seed", 0)))
    except (TypeError, ValueError):
        raise UserError("run.seed should be a whole number.") from None
    return list(range(first, first + settings.seeds))


def of_runs(tables: dict[str, Any]) -> dict[str, Any]:
    """Without the tables of commands."""
    return {name: table for name, table in tables.items() if isinstance(table, dict)}


def changed(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return of_runs(read_recipe(base, changes))


def jobs_of(sweeper: Sweeper, name: str, tables: dict[str, Any], seeds: list[int]) -> list[Job]:
    names = [f"{name}/seed-{seed}".lstrip("/") for seed in seeds]
    return [
        Job(own, changed(tables, {"run.seed": seed}), sweeper.folder / own)
        for own, seed in zip(names, seeds, strict=True)
    ]


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def folder_name(label: str) -> str:
    """Safe on any file system. A name that had to change gets a checksum."""
    name = re.sub(r"[^\w.=,+-]+", "_", label).strip(".")[:80]
    is_plain = name == label and not re.search(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)$", name)
    return name if is_plain else f"{name}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def run_grid(sweeper: Sweeper, base: dict[str, Any], settings: SweepSettings, kept: dict[str, Any]) -> None:
    """`kept` has settings that hold also where the sweep changes the environment."""
    seeds, grid, variants = seeds_of(settings, base), settings.grid, settings.variants or {"": {}}
    if (count := len(seeds) * len(variants) * prod(map(len, grid.values()))) > MOST_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and one can have {MOST_RUNS:,}.")
    ends = [key.rpartition(".")[2] for key in grid]
    short = [end if ends.count(end) == 1 else key for key, end in zip(grid, ends, strict=True)]
    groups: dict[str, list[Job]] = {}
    for (variant, own), values in product(variants.items(), product(*grid.values())):
        parts = [variant, *(f"{key}={show(value)}" for key, value in zip(short, values, strict=True))]
        name, tables = (
            folder_name(",".join(filter(None, parts))),
            dotted(own) | dict(zip(grid, values, strict=True)),
        )
        groups[name] = jobs_of(sweeper, name, changed(base, kept | tables), seeds)
    open_groups = {name: jobs for name, jobs in groups.items() if not all([*map(sweeper.is_done, jobs)])}
    plans = dict(
        zip(open_groups, sweeper.pool.plan([it[0].tables for it in open_groups.values()]), strict=True)
    )
    faults = {name: plan for name, plan in plans.items() if not isinstance(plan, Plan)}
    if len(faults) == len(groups):
        name, fault = next(iter(faults.items()))
        raise UserError(f"{name}: {fault}" if name else fault)
    if settings.metric and len(plans) == len(groups):
        _require_logged(
            settings.metric, {it for plan in plans.values() if isinstance(plan, Plan) for it in plan.metrics}
        )
    say(f"{len(groups) * len(seeds):,} runs in {sweeper.folder}")
    with sweeper.opened():
        sweeper.total = len(groups) * len(seeds)
        # Seed by seed, so that an early report already has every group.
        for jobs in zip(*groups.values(), strict=True):
            for name, job in zip(groups, jobs, strict=True):
                sweeper.add(job, plans.get(name))
        firsts = [jobs[0] for jobs in groups.values()]

        def look_for_metric() -> None:
            """A plugin need not list its metrics, and then each group's first run shows them."""
            if settings.metric and firsts and all(sweeper.outcomes.get(job) == "finished" for job in firsts):
                rows = (row for job in firsts for row in RunRecord(job.folder).metrics)
                _require_logged(settings.metric, {name for row in rows for name in row})
                firsts.clear()

        sweeper.run(look_for_metric)


def _require_logged(metric: str, names: set[str]) -> None:
    if not any(metric.lower() == name.lower() or fnmatchcase(metric.lower(), name.lower()) for name in names):
        advice = suggest(metric, (name for name in names if "*" not in name), listed=40)
        raise UserError(f"sweep.metric: no run of this sweep logs {metric!r}. {advice}")
