"""Times whole commands that solve a task: a bundled recipe, and SB3 with each of RL Zoo's tuned settings.

Both sides stop once 20 greedy episodes, played side by side at the same period, average the task's score.
"""

import argparse
import subprocess
import sys
import tempfile
from math import inf
from pathlib import Path
from statistics import median
from typing import NamedTuple

from speed import timed

from rlplug import RunRecord

EPISODES = 20
PATIENCE = 3  # times rlplug's median. SB3's PPO takes many minutes on LunarLander.


class Task(NamedTuple):
    recipe: str
    score: float
    """Gymnasium's threshold. Pendulum has none."""
    period: int
    rivals: tuple[str, ...]
    """All that RL Zoo has tuned among SB3's own, with the likely winner first."""


TASKS = {
    "CartPole-v1": Task("control/ppo-cartpole", 475, 5000, ("ppo", "a2c", "dqn")),
    "Acrobot-v1": Task("control/ppo-acrobot", -100, 10_000, ("ppo", "a2c", "dqn")),
    "LunarLander-v3": Task("control/ppo-lunarlander", 200, 25_000, ("ppo", "a2c", "dqn")),
    "Pendulum-v1": Task("control/td3-pendulum", -200, 2000, ("ppo", "sac", "td3", "ddpg", "a2c")),
}


def ours(task, seed):
    changes = [f"run.target_return={task.score}", f"evaluation.period={task.period}"]
    changes += [f"evaluation.episodes={EPISODES}", "evaluation.deterministic=true", f"run.seed={seed}"]
    with tempfile.TemporaryDirectory() as out:
        _, seconds = timed(
            "-m", "rlplug", "run", task.recipe, "--out", out, *(f"--set={it}" for it in changes)
        )
        best = max(row.get("eval_return", -inf) for row in RunRecord(out).metrics)
    return seconds if best >= task.score else inf


def theirs(env_id, algorithm, seed, patience):
    task, script = TASKS[env_id], Path(__file__).with_name("zoo.py")
    try:
        output, seconds = timed(
            script, algorithm, env_id, seed, task.score, task.period, EPISODES, timeout=patience
        )
    except subprocess.TimeoutExpired:
        return inf
    return seconds if "solved" in output else inf


def fastest_rival(env_id, seeds, longest):
    """A rival is given up once most seeds have taken longer than the best median so far."""
    best = "none", [inf]
    for algorithm in TASKS[env_id].rivals:
        times, patience = [], min(median(best[1]), longest)
        for seed in seeds:
            times.append(
                theirs(env_id, algorithm, seed, patience) if times.count(inf) <= len(seeds) / 2 else inf
            )
        print(env_id, algorithm, listed(times), file=sys.stderr, flush=True)
        if median(times) < median(best[1]):
            best = algorithm, times
    return best


def listed(times):
    return ", ".join("unsolved" if it == inf else f"{it:.1f}" for it in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    print(
        "| Task | Score | Recipe | Seconds | SB3's fastest | Seconds | Ratio |\n|---|---|---|---|---|---|---|"
    )
    for env_id in options.tasks:
        task = TASKS[env_id]
        own = [ours(task, seed) for seed in options.seeds]
        rival, times = fastest_rival(env_id, options.seeds, min(PATIENCE * median(own), 600))
        ratio = f"over {PATIENCE}" if median(times) == inf else f"{median(times) / median(own):.2f}"
        figures = f"{listed(own)} | {rival} | {listed(times)} | {ratio}"
        print(f"| {env_id} | {task.score} | `{task.recipe}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
