"""Rollouts beside their base policies, and KR-UCT beside UCT on grids of actions."""

import statistics
import tempfile
from pathlib import Path

import gymnasium

import rlplug


def row(label, returns):
    radius = 1.96 * statistics.stdev(returns) / len(returns) ** 0.5
    print(f"| {label} | {statistics.fmean(returns):.3g} ± {radius:.2g} | {len(returns)} |", flush=True)


def run(label, folder, recipe, **changes):
    overrides = {key.replace("__", "."): value for key, value in changes.items()}
    done = rlplug.run(recipe, overrides, out=tempfile.mkdtemp(dir=folder), quiet=True)
    row(label, done.summary["eval_returns"])
    return done.path


def at_random(env_id):
    env, returns = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(env_id)), []
    env.reset(seed=0), env.action_space.seed(0)
    while len(returns) < 2000:
        if episode := env.step(env.action_space.sample())[-1].get("episode"):
            returns.append(episode["r"])
            env.reset()
    row(f"{env_id}, at random", returns)


def main(folder):
    print("| Policy | Return, with its 95% interval | Episodes |\n|---|---|---|")
    at_random("CartPole-v1")
    run("rollouts on it: `rollout`", folder, "rollout", run__steps=1, evaluation__episodes=10)
    at_random("FrozenLake-v1")
    lake = {"env": {"id": "FrozenLake-v1"}, "evaluation": {"episodes": 2000}, "run": {"steps": 1}}
    rollouts = {"algorithm__name": "rollout", "algorithm__rollouts": 200}
    run("200 rollouts an action on it", folder, lake, **rollouts)
    run(
        "the same in a counted model: `planning/rollout-counts`",
        folder,
        "planning/rollout-counts",
        evaluation__episodes=2000,
        evaluation__period=0,
    )
    base = run(
        "FrozenLake-v1, 3,000 steps of Q-learning",
        folder,
        lake,
        algorithm__name="q-learning",
        run__steps=3000,
    )
    run("200 rollouts an action on it", folder, lake, algorithm__base_policy=str(base), **rollouts)
    run("putting, `kr-uct` with 200 simulations", folder, "kr-uct", run__steps=1)
    for levels in (8, 11, 12, 13, 14):
        grid = {"algorithm__name": "uct", "algorithm__action_levels": levels, "run__steps": 1}
        run(f"UCT with as many, on {levels} x {levels} actions", folder, "kr-uct", **grid)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
