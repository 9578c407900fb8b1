"""Times what no row covers, at its usual size and at ten times that, beside Stable-Baselines3.

Each measurement has a process of its own, forked from one that has imported the libraries.
"""

import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import peers
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

import rlplug
from rlplug_gymnasium import examples

ROOT = Path(__file__).parents[2]
ENCODER = "rlplug_gymnasium.examples:Encoder"
QUIET = {"evaluation": {"period": 0, "episodes": 1, "max_steps": 1}, "trainer.accelerator": "cpu"}


class Parts(gymnasium.ObservationWrapper):
    def __init__(self, count):
        super().__init__(CartPoleEnv())
        self.observation_space = spaces.Dict(
            {f"part{index}": self.env.observation_space for index in range(count)}
        )

    def observation(self, observation):
        return dict.fromkeys(self.observation_space, observation)


class Traceable(examples.Encoder):
    traceable = True


class Slow(CartPoleEnv):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


gymnasium.register("Parts-v0", Parts, max_episode_steps=500)
gymnasium.register("Bits-v0", examples.BitFlipping)
gymnasium.register("Split-v0", examples.SplitCartPole)
gymnasium.register("Slow-v0", Slow, max_episode_steps=500)


def recipe(name, steps, env_id="CartPole-v1", **changes):
    base = {"algorithm.name": name, "env.id": env_id, "run": {"steps": steps, "log_period": steps // 8}}
    return base | QUIET | {key.replace("__", "."): value for key, value in changes.items()}


def ppo(steps, envs=8, **changes):
    return recipe("ppo", steps, env__num_envs=envs, algorithm__epochs=4, **changes)


def dqn(**changes):
    return recipe("dqn", 6000, **{"algorithm__learning_starts": 100} | changes)


def wide(name, steps, width, **changes):
    return recipe(name, steps, network__hidden=[width, width], **changes)


# For each: what its size counts, the two sizes, its recipe for a size, and whether SB3 has the like.
TRAINING = {
    "reinforce": ("units", (64, 200), lambda n: wide("reinforce", 24_000, n, env__num_envs=8), False),
    "acer": ("units", (64, 200), lambda n: wide("acer", 12_000, n), False),
    "rainbow": ("units", (64, 200), lambda n: wide("rainbow", 4800, n), False),
    "async-q": ("units", (64, 200), lambda n: wide("async-q", 40_000, n), False),
    "td3": (
        "units",
        (80, 256),
        lambda n: wide("td3", 800, n, env__id="Pendulum-v1", algorithm__learning_starts=100),
        True,
    ),
    "pqn, a third party's": ("units", (64, 200), lambda n: wide("pqn", 24_000, n), False),
    "ppo with an LSTM": ("cells", (64, 200), lambda n: ppo(4096, network__lstm=n), True),
    "ppo on a Dict": (
        "keys",
        (3, 30),
        lambda n: ppo(8192, env__id="Parts-v0", env__kwargs={"count": n}),
        True,
    ),
    "dqn, prioritized": (
        "entries",
        (10**5, 10**6),
        lambda n: dqn(buffer={"name": "prioritized", "capacity": n}),
        False,
    ),
    "dqn, n-step": ("steps", (3, 30), lambda n: dqn(algorithm__n_step=n), True),
    "dqn, hindsight": (
        "bits",
        (10, 100),
        lambda n: dqn(
            env__id="Bits-v0",
            env__kwargs={"bits": n},
            buffer__name="hindsight",
            algorithm__learning_starts=500,
        ),
        True,
    ),
    "ppo, your own module": (
        "units",
        (64, 640),
        lambda n: ppo(16_384, env__id="Split-v0", network__module={"name": ENCODER, "units": n}),
        True,
    ),
    "the same, `traceable`": (
        "units",
        (64, 640),
        lambda n: ppo(
            16_384, env__id="Split-v0", network__module={"name": "workloads:Traceable", "units": n}
        ),
        True,
    ),
    "ppo, a critic of its own": ("units", (64, 200), lambda n: ppo(16_384, critic__hidden=[n, n]), True),
    "ppo with a GRU": (
        "cells",
        (64, 200),
        lambda n: ppo(8192, network__memory={"name": "gru", "size": n}),
        False,
    ),
    "dqn with a GRU": ("cells", (64, 200), lambda n: dqn(network__memory={"name": "gru", "size": n}), False),
    "ppo with rnd": (
        "units",
        (64, 200),
        lambda n: ppo(16_384, algorithm__addons="rnd", network__hidden=[n, n]),
        False,
    ),
    "ppo on text and a set": (
        "places",
        (10, 100),
        lambda n: ppo(8192, env__id="rlplug_gymnasium.examples:Depot", env__largest_set=n),
        False,
    ),
    "ppo, vectorized": (
        "copies",
        (256, 2560),
        lambda n: ppo(
            8 * 32 * n, n, env__vectorized=True, algorithm__segment_steps=32, algorithm__batch_size=256
        ),
        False,
    ),
    "ppo, few copies": ("copies", (1, 10), lambda n: ppo(10_240, n), True),
    "ppo, many copies": ("copies", (256, 2560), lambda n: ppo(32 * n, n, algorithm__segment_steps=8), True),
    "ppo, 2 ms a step in subprocesses": (
        "copies",
        (3, 30),
        lambda n: ppo(512 * n, n, env__id="Slow-v0", env__subprocess=True),
        True,
    ),
}


def plugins():
    sys.path.append(str(ROOT / "plugins/standalone/rlplug-pqn/src"))
    return [] if "pqn" in rlplug.plugin_names() else [__import__("rlplug_pqn")]


def ours(changes, folder):
    rows = rlplug.run({}, changes, plugins=plugins(), out=folder / "run", quiet=True).metrics
    first = next(row for row in rows if row["steps"] >= peers.WARM_UP * rows[-1]["steps"])
    return (rows[-1]["steps"] - first["steps"]) / (rows[-1]["seconds"] - first["seconds"])


def theirs(changes, folder):
    resolved = rlplug.check({}, changes).recipe
    torch.set_num_threads(resolved["run"]["threads"])
    peers.sb3(resolved, watch := peers.Stopwatch(resolved["run"]["steps"]))
    return watch.rate()


def rate(count, function):
    function()
    began = time.perf_counter()
    function()
    return count / (time.perf_counter() - began)


def sb3_model():
    from stable_baselines3 import PPO

    return PPO("MlpPolicy", "CartPole-v1", device="cpu")


def acting(is_ours, calls, folder):
    act = (
        rlplug.run({}, ppo(1024), out=folder / "run", quiet=True).agent.act
        if is_ours
        else partial(sb3_model().predict, deterministic=True)
    )
    observation = np.zeros(4, np.float32)
    return rate(calls, lambda: [act(observation) for _ in range(calls)])


def acting_for_many(is_ours, rows, folder):
    act = (
        rlplug.run({}, ppo(1024), out=folder / "run", quiet=True).agent.act_many
        if is_ours
        else partial(sb3_model().predict, deterministic=True)
    )
    observations = np.random.default_rng(0).normal(size=(rows, 4)).astype(np.float32)
    return rate(20 * rows, lambda: [act(observations) for _ in range(20)])


def evaluating(is_ours, episodes, folder):
    """On MountainCar, where an untrained agent's episodes all have 200 steps. Ours also opens the run."""
    if is_ours:
        run = rlplug.run({}, ppo(1024, env__id="MountainCar-v0"), out=folder / "run", quiet=True)
        whole = {"evaluation.max_steps": 200}
        return rate(episodes, lambda: rlplug.evaluate(run.path, episodes=episodes, overrides=whole))
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model = PPO("MlpPolicy", env := make_vec_env("MountainCar-v0", 10), device="cpu")
    return rate(episodes, lambda: evaluate_policy(model, env, episodes))


def reporting(is_ours, runs, folder):
    from rlplug_report.command import report

    run = rlplug.run({}, recipe("a2c", 20_000, run__log_period=100), out=folder / "run", quiet=True)
    text = (run.path / "recipe.toml").read_text()
    for index in range(runs):
        shutil.copytree(
            run.path, copy := folder / "all" / str(index), ignore=shutil.ignore_patterns("check*", "tens*")
        )
        changed = text.replace("seed = 0", f"seed = {index}").replace("lr = 0.001", f"lr = {1 + index % 5}")
        (copy / "recipe.toml").write_text(changed)
    sys.stdout = sys.stderr
    return rate(runs, lambda: report([folder / "all"], [folder / "report.html"]))


OTHERS = {
    "`agent.act`": ("calls", (2000, 20_000), acting, True),
    "`agent.act_many`": ("rows", (10_000, 100_000), acting_for_many, True),
    "evaluation": ("episodes", (10, 100), evaluating, True),
    "a report's page": ("runs", (100, 1000), reporting, False),
}


def measure(pipe, name, size, is_ours):
    with tempfile.TemporaryDirectory() as folder:
        if name in TRAINING:
            speed = (ours if is_ours else theirs)(TRAINING[name][2](size), Path(folder))
        else:
            torch.set_num_threads(1)
            speed = OTHERS[name][2](is_ours, size, Path(folder))
    pipe.send((speed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000))


def main():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rlplug_sweep.preloaded", "stable_baselines3"])
    print("| Workload | Size | A second | Peak MB | SB3 | Ratio |\n|---|---|---|---|---|---|")
    for name, (unit, sizes, _, has_peer) in (TRAINING | OTHERS).items():
        for size in sizes if not sys.argv[1:] or any(word in name for word in sys.argv[1:]) else ():
            results = []
            for is_ours in (True, False)[: 1 + has_peer]:
                near, far = context.Pipe(duplex=False)
                (process := context.Process(target=measure, args=(far, name, size, is_ours))).start()
                far.close()
                results.append(near.recv())
                process.join()
            (speed, memory), *peer = results
            comparison = f"{peer[0][0]:,.0f} | {speed / peer[0][0]:.1f}" if peer else " | "
            print(f"| {name} | {size:,} {unit} | {speed:,.0f} | {memory:,.0f} | {comparison} |", flush=True)


if __name__ == "__main__":
    main()
