"""Agent steps a second on simple_spread, on one thread: alone, with rlplug, and with SB3 and SuperSuit."""

import tempfile
import time
from statistics import median

import numpy as np
import torch
from mpe2.simple_spread_v4 import parallel_env

import rlplug

STEPS, COPIES, SEGMENT, BATCH, EPOCHS = 30_720, 8, 128, 256, 4


def alone():
    env, actions = parallel_env(), np.random.default_rng(0).integers(5, size=(STEPS // 3, 3)).tolist()
    env.reset(seed=0)
    began = time.perf_counter()
    for own in actions:
        env.step(dict(zip(env.agents, own, strict=True)))
        if not env.agents:
            env.reset()
    return STEPS / (time.perf_counter() - began)


def ours():
    recipe = {
        "algorithm": {"name": "ppo", "segment_steps": SEGMENT, "batch_size": BATCH, "epochs": EPOCHS},
        "env": {"id": "mpe2.simple_spread_v4:parallel_env", "num_envs": COPIES},
        "evaluation": {"period": 0, "episodes": 1},
        "run": {"steps": STEPS, "log_period": STEPS // 5, "threads": 1},
    }
    with tempfile.TemporaryDirectory() as out:
        first, *_, last = rlplug.run(recipe, out=out, quiet=True).metrics
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def sb3():
    import supersuit
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    env = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env())
    env = supersuit.concat_vec_envs_v1(env, COPIES, base_class="stable_baselines3")
    model = PPO("MlpPolicy", env, n_steps=SEGMENT, batch_size=BATCH, n_epochs=EPOCHS, device="cpu")
    began = time.perf_counter()
    return model.learn(STEPS).num_timesteps / (time.perf_counter() - began)


if __name__ == "__main__":
    sides = alone, ours, sb3
    for side, rates in zip(sides, zip(*([it() for it in sides] for _ in range(3)), strict=True), strict=True):
        print(f"| {side.__name__} | {median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) |")
