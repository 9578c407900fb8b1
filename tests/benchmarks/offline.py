"""Offline methods on the play of a PPO teacher: at its best, and at each stage of its training."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import rlplug
from rlplug_data.minari_sets import write

TEACHERS = {
    "LunarLander-v3": ("control/ppo-lunarlander", 400_000),
    "Hopper-v5": ("control/ppo-hopper", 400_000),
}
STAGES, STEPS_OF_A_STAGE = (0.02, 0.05, 0.1, 0.2, 0.4, 1), 25_000
QUIET = {"run.threads": 1, "evaluation.episodes": 30, "evaluation.random_baseline": False}


def played(run, steps, **options):
    for episode in rlplug.play(run, 10**6, **options):
        yield episode
        if (steps := steps - len(episode.rewards)) <= 0:
            return


def record(task, folder):
    recipe, budget = TEACHERS[task]
    teacher, mixed = folder / "teacher", []
    changes = QUIET | {"run.target_return": None, "run.horizon": budget, "evaluation.episodes": 10}
    for index, share in enumerate(STAGES):
        changes["run.steps"] = int(share * budget)
        rlplug.run(recipe, changes, out=teacher, resume=bool(index), quiet=True)
        mixed += played(
            teacher, STEPS_OF_A_STAGE, checkpoint="latest", deterministic=False, seed=index * 1000
        )
    sets = {"mixed": mixed, "expert": played(teacher, 4 * STEPS_OF_A_STAGE, seed=10**6)}
    for name in sets:
        (folder / name).mkdir()
    return {name: fmean(write(folder / name, name, it)) for name, it in sets.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--tasks", nargs="+", default=list(TEACHERS))
    arguments = parser.parse_args()
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as name:
            means = record(task, folder := Path(name))
            for data, recipe in (("expert", "bc"), ("mixed", "bc"), ("mixed", "iql")):
                changes = QUIET | {
                    "env.id": task,
                    "data.path": str(folder / data),
                    "evaluation.period": 10**9,
                }
                runs = [
                    rlplug.run(recipe, changes, seed=it, out=folder / f"{data}-{recipe}-{it}", quiet=True)
                    for it in arguments.seeds
                ]
                scores = "; ".join(f"{it.score:,.0f}" for it in runs)
                rate = fmean(it.summary["steps_per_second"] for it in runs)
                print(
                    f"| {task} | {data} | {means[data]:,.0f} | `{recipe}` | {scores} | {rate:,.0f} |",
                    flush=True,
                )
