"""SB3 with RL Zoo's settings, until it solves a task: python zoo.py ALGORITHM ID SEED SCORE PERIOD EPISODES

It reads the settings from the rl_zoo3 package, and spares SB3 the seconds that importing that would take.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import stable_baselines3
import torch
import yaml
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize


def read_settings(algorithm, env_id):
    path = Path(find_spec("rl_zoo3").origin).with_name("hyperparams") / f"{algorithm}.yml"
    settings = yaml.safe_load(path.read_text())[env_id]
    for key, value in settings.items():
        if str(value).startswith("lin_"):
            settings[key] = LinearSchedule(float(value.removeprefix("lin_")), 0, 1)
    settings["policy_kwargs"] = eval(
        settings.get("policy_kwargs", "{}"), {"nn": torch.nn}
    )  # as RL Zoo reads it
    if settings.pop("noise_type", None):
        settings["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, settings.pop("noise_std")))
    return settings


def solves(algorithm, env_id, seed, score, period, episodes):
    settings = read_settings(algorithm, env_id)
    if algorithm in ("ppo", "a2c"):  # whose small networks are fastest on one thread
        torch.set_num_threads(1)
    env = make_vec_env(env_id, settings.pop("n_envs", 1), seed)
    scoring = make_vec_env(env_id, episodes, seed + 1000)
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings.get("gamma", 0.99))
        scoring = VecNormalize(scoring, training=False, norm_reward=False)
    steps, stop = int(settings.pop("n_timesteps")), StopTrainingOnRewardThreshold(score)
    evaluation = EvalCallback(
        scoring, stop, n_eval_episodes=episodes, eval_freq=period // env.num_envs, verbose=0
    )
    getattr(stable_baselines3, algorithm.upper())(env=env, seed=seed, **settings).learn(steps, evaluation)
    return evaluation.best_mean_reward >= score


if __name__ == "__main__":
    algorithm, env_id, seed, score, period, episodes = sys.argv[1:]
    print(
        "solved"
        if solves(algorithm, env_id, int(seed), float(score), int(period), int(episodes))
        else "failed"
    )
