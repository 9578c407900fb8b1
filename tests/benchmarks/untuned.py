"""Trains on varied tasks with nothing but an algorithm, an environment and a budget, and prints the scores.

A third of the tasks were set aside before the defaults were tuned, on seeds from 100.
"""

import argparse
import tempfile
import time
import tomllib
from statistics import median

import rlplug

# Each task's kind of action, and its budget: RL Zoo's for each algorithm that has a smaller one.
TUNED_ON = {
    "CartPole-v1": ("discrete", {"ppo": 100_000, "dqn": 50_000}),
    "MountainCar-v0": ("discrete", {"dqn": 120_000}),
    "LunarLander-v3": ("discrete", {"dqn": 100_000}),
    "Taxi-v4": ("discrete", {}),
    "Pendulum-v1": ("continuous", {"ppo": 100_000, "sac": 20_000}),
    "MountainCarContinuous-v0": ("continuous", {"ppo": 20_000, "sac": 50_000}),
    "Hopper-v5": ("continuous", {}),
    "HalfCheetah-v5": ("continuous", {}),
    "business:Stockroom": ("continuous", {"sac": 50_000}),
    "business:Arbitrage": ("discrete", {}),
    "business:Maintenance": ("discrete", {}),
    "business:Negotiation": ("discrete", {}),
}
SET_ASIDE = {
    "Acrobot-v1": ("discrete", {"dqn": 100_000}),
    "FrozenLake-v1": ("discrete", {}),
    "LunarLanderContinuous-v3": ("continuous", {}),
    "Walker2d-v5": ("continuous", {}),
    "business:Reservoir": ("continuous", {"sac": 50_000}),
    "business:Fares": ("discrete", {}),
}
TASKS = TUNED_ON | SET_ASIDE
ONLY = {
    "dqn": "discrete",
    "rainbow": "discrete",
    "async-q": "discrete",
    "sac": "continuous",
    "td3": "continuous",
}


def budget(algorithm, task):
    return TASKS[task][1].get(algorithm, 150_000)


def chosen(algorithm, beginnings):
    fitting = [task for task, (kind, _) in TASKS.items() if ONLY.get(algorithm, kind) == kind]
    return [task for task in fitting if task.removeprefix("business:").startswith(tuple(beginnings))]


def row(algorithm, task, results):
    scores, seconds = zip(*results, strict=True)
    each = ", ".join(f"{it:.4g}" if abs(it) < 1000 else f"{it:,.0f}" for it in scores)
    return f"| {algorithm} | {task.removeprefix('business:')} | {each} | {median(seconds):.0f} s |"


def train(algorithm, task, seed, changes):
    """On one core, so that runs can go side by side. The final score is over 50 episodes."""
    recipe = {
        "algorithm": {"name": algorithm},
        "env": {"id": task},
        "run": {"steps": budget(algorithm, task)},
    }
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        run = rlplug.run(recipe, {"run.threads": 1} | changes, out=out, seed=seed, quiet=True)
        seconds = time.perf_counter() - began
        return rlplug.evaluate(run.path, episodes=50)["return_mean"], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="+")
    parser.add_argument("--tasks", nargs="+", default=[""], help="the beginnings of their names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=TOML")
    options = parser.parse_args()
    changes = {
        key: tomllib.loads(f"it = {text}")["it"] for key, text in (it.split("=", 1) for it in options.set)
    }
    for algorithm in options.algorithms:
        for task in chosen(algorithm, options.tasks):
            print(
                row(algorithm, task, [train(algorithm, task, it, changes) for it in options.seeds]),
                flush=True,
            )


if __name__ == "__main__":
    main()
