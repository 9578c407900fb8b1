"""Stable-Baselines3 on the tasks of untuned.py, with RL Zoo's settings where it has any, or its defaults.

As in rlplug, the best of its periodic evaluations is scored again, on 50 other episodes.
"""

import argparse
import copy
import re
import time
from importlib import import_module

import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization
from untuned import budget, chosen, row
from zoo import read_settings


class KeepBest(BaseCallback):
    def __init__(self, scoring, period):
        super().__init__()
        self.scoring, self.period, self.best = scoring, period, (-float("inf"), None, None)

    def _on_step(self):
        if self.num_timesteps % self.period < self.training_env.num_envs:
            self._on_training_end()
        return True

    def _on_training_end(self):
        if self.model.get_vec_normalize_env():
            sync_envs_normalization(self.training_env, self.scoring)
        if (score := evaluate_policy(self.model, self.scoring, 10)[0]) >= self.best[0]:
            kept = self.model.policy.state_dict(), vars(self.scoring).get("obs_rms")
            self.best = score, *copy.deepcopy(kept)


def train(algorithm, task, seed, is_tuned):
    module, _, name = task.rpartition(":")
    make = getattr(import_module(module), name) if module else lambda: gymnasium.make(task)
    settings = {"policy": "MultiInputPolicy" if module else "MlpPolicy"}
    if is_tuned:  # the Zoo lists MuJoCo's tasks as v4
        settings = read_settings(algorithm, re.sub("-v5$", "-v4", task))
    settings.pop("n_timesteps", None)
    env, scoring = make_vec_env(make, settings.pop("n_envs", 1), seed), make_vec_env(make, 10, seed + 1000)
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
        scoring = VecNormalize(scoring, training=False, norm_reward=False)
    began, steps = time.perf_counter(), budget(algorithm, task)
    model = getattr(stable_baselines3, algorithm.upper())(env=env, seed=seed, **settings)
    model.learn(steps, keeper := KeepBest(scoring, max(steps // 10, 10_000)))
    seconds, (_, weights, statistics) = time.perf_counter() - began, keeper.best
    model.policy.load_state_dict(weights)
    if statistics is not None:
        scoring.obs_rms = statistics
    return evaluate_policy(model, scoring, 50)[0], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="+")
    parser.add_argument("--tasks", nargs="+", default=[""], help="the beginnings of their names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--defaults", action="store_true", help="in place of RL Zoo's settings")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for algorithm in options.algorithms:
        for task in chosen(algorithm, options.tasks):
            try:
                results = [train(algorithm, task, seed, not options.defaults) for seed in options.seeds]
            except KeyError:  # the Zoo has no settings for it
                continue
            print(row(algorithm, task, results), flush=True)


if __name__ == "__main__":
    main()
