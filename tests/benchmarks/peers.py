"""Trains one peer on one row, and prints its steady rate as JSON: python peers.py PEER RECIPE THREADS STEPS

RECIPE is the row's recipe as `rlplug check --show` prints it, so both sides have the same settings.
"""

import json
import multiprocessing
import random
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import gymnasium
import numpy as np
import torch
from torch import nn

WARM_UP = 0.25  # the share of a run that is left out of its steady rate


class Stopwatch:
    """Times the steps after the warm-up, from any process."""

    def __init__(self, steps):
        self.steps, self.marks = steps, multiprocessing.RawArray("d", 4)

    def see(self, step):
        if step >= WARM_UP * self.steps:
            offset = 2 if self.marks[0] else 0
            self.marks[offset : offset + 2] = step, time.monotonic()

    def rate(self):
        first, began, last, ended = self.marks
        if last < 0.99 * self.steps:  # PFRL returns without an error when its workers crash
            sys.exit(f"The peer stopped after {last:,.0f} of {self.steps:,} steps.")
        return (last - first) / (ended - began)


def atari(env, num_envs, threads):
    """The same emulator as rlplug's, which is faster than either peer's own Atari wrappers."""
    from ale_py.vector_env import AtariVectorEnv

    game = env["id"].removeprefix("ALE/").removesuffix("-v5").lower()
    return AtariVectorEnv(
        game, num_envs, num_threads=threads, autoreset_mode="SameStep", use_fire_reset=False
    )


def sb3_env(env):
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

    if env["name"] != "atari":
        makers = [partial(gymnasium.make, gymnasium.spec(env["id"]), **env["kwargs"])] * env["num_envs"]
        return SubprocVecEnv(makers, "fork") if env["subprocess"] else DummyVecEnv(makers)

    class Atari(VecEnv):
        def __init__(self):
            self.ale = atari(env, env["num_envs"], min(env["num_envs"], multiprocessing.cpu_count()))
            super().__init__(env["num_envs"], self.ale.single_observation_space, self.ale.single_action_space)

        def reset(self):
            return self.ale.reset(seed=0)[0]

        def step_async(self, actions):
            self.ale.send(actions)

        def step_wait(self):
            screens, rewards, terminated, truncated, info = self.ale.recv()
            done = terminated | truncated
            infos = [{"terminal_observation": info["final_obs"][i]} if d else {} for i, d in enumerate(done)]
            return screens, rewards.astype(np.float32), done, infos

        def get_attr(self, name, indices=None):
            return [None] * self.num_envs

        close = set_attr = env_method = env_is_wrapped = lambda *_: None

    return Atari()


def extractor_of(module):
    """The recipe's module as all of SB3's network: one for the actor, and one for the critic."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, module["units"])
            self.module = resolve_name(module["name"])(module["units"])

        def forward(self, observations):
            return self.module(**observations)

    return {"features_extractor_class": Extractor, "share_features_extractor": False, "net_arch": []}


def sb3(recipe, watch, package="stable_baselines3"):
    from stable_baselines3.common.callbacks import BaseCallback

    library, settings = import_module(package), recipe["algorithm"]
    policy = "CnnPolicy" if recipe["env"]["name"] == "atari" else "MlpPolicy"
    common = {"env": sb3_env(recipe["env"]), "learning_rate": settings["lr"], "seed": 0}
    policy = (
        "MultiInputPolicy" if isinstance(common["env"].observation_space, gymnasium.spaces.Dict) else policy
    )
    common["device"] = recipe["trainer"]["accelerator"]
    if settings["name"] == "a2c":
        model = library.A2C(policy, n_steps=settings["segment_steps"], **common)
    elif settings["name"] == "ppo":
        schedule = {"n_steps": settings["segment_steps"], "n_epochs": settings["epochs"]}
        make = partial(library.PPO, policy)
        if cells := recipe["network"]["lstm"]:
            recurrent = import_module("sb3_contrib").RecurrentPPO
            make = partial(recurrent, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": cells})
        elif module := recipe["network"].get("module"):
            make = partial(make, policy_kwargs=extractor_of(module))
        elif critic := recipe.get("critic"):
            sizes = {"pi": recipe["network"]["hidden"], "vf": critic["hidden"]}
            make = partial(make, policy_kwargs={"net_arch": sizes})
        model = make(batch_size=settings["batch_size"], **schedule, **common)
    elif settings["name"] == "td3":
        sizes = {
            "batch_size": settings["batch_size"],
            "policy_kwargs": {"net_arch": recipe["network"]["hidden"]},
        }
        model = library.TD3(policy, learning_starts=settings["learning_starts"], **sizes, **common)
    elif settings["name"] == "sac":
        model = library.SAC(policy, learning_starts=settings["learning_starts"], **common)
    else:
        model = library.DQN(
            policy,
            buffer_size=recipe["buffer"]["capacity"],
            batch_size=settings["batch_size"],
            train_freq=settings["segment_steps"],
            learning_starts=settings["learning_starts"],
            target_update_interval=settings["target_period"],
            exploration_fraction=settings["exploration_steps"] / watch.steps,
            policy_kwargs={"net_arch": recipe["network"]["hidden"]} if policy != "CnnPolicy" else None,
            **common,
            **{"replay_buffer_class": library.HerReplayBuffer}
            if recipe["buffer"]["name"] == "hindsight"
            else {},
            **{"n_steps": settings["n_step"]} if settings["n_step"] > 1 else {},
        )

    class Timing(BaseCallback):
        """Marks the time between whole rounds of collecting and learning."""

        def _on_rollout_start(self):
            watch.see(model.num_timesteps)

        _on_training_end = _on_rollout_start

        def _on_step(self):
            return True

    model.learn(watch.steps, callback=Timing())


class OldGymEnv:
    """The four-value step that PFRL expects."""

    def __init__(self, env, seed):
        self.is_atari = env["name"] == "atari"
        self.env = atari(env, 1, 1) if self.is_atari else gymnasium.make(env["id"])
        self.observation = self.env.reset(seed=seed)[0]

    def reset(self):
        return self.observation[0] if self.is_atari else self.env.reset()[0]

    def step(self, action):
        if self.is_atari:
            self.observation, *rest = self.env.step(np.array([action]))[:4]
            observation, (reward, terminated, truncated) = self.observation[0], (part[0] for part in rest)
        else:
            observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, float(reward), terminated, {"needs_reset": truncated}

    def close(self):
        pass


def pfrl(recipe, watch):
    import pfrl
    from pfrl.optimizers import SharedRMSpropEpsInsideSqrt

    seed = random.seed
    random.seed = lambda value: seed(int(value))  # PFRL passes a NumPy integer
    settings, is_atari = recipe["algorithm"], recipe["env"]["name"] == "atari"
    if is_atari:
        convolutions = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
        trunk, size, actions = [*convolutions, nn.Flatten(), nn.Linear(2592, 256), nn.ReLU()], 256, 6
    else:
        trunk, size, actions = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()], 64, 2
    policy = nn.Sequential(nn.Linear(size, actions), pfrl.policies.SoftmaxCategoricalHead())
    model = nn.Sequential(*trunk, pfrl.nn.Branched(policy, nn.Linear(size, 1)))
    agent = pfrl.agents.A3C(
        model,
        SharedRMSpropEpsInsideSqrt(model.parameters(), lr=settings["lr"], eps=settings["optimizer_eps"]),
        t_max=settings["segment_steps"],
        gamma=settings["gamma"],
        max_grad_norm=settings["max_grad_norm"],
        phi=(lambda screens: np.asarray(screens, dtype=np.float32) / 255) if is_atari else lambda x: x,
    )
    with tempfile.TemporaryDirectory() as folder:
        pfrl.experiments.train_agent_async(
            folder,
            recipe["runner"]["workers"],
            lambda index, test: OldGymEnv(recipe["env"], index),
            steps=watch.steps,
            eval_interval=None,
            agent=agent,
            global_step_hooks=[lambda env, agent, step: watch.see(step)],
        )


def bettermdptools(recipe, watch):
    from bettermdptools.algorithms.rl import RL

    class Counted(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps % 1000 == 0:
                watch.see(self.steps)
            if self.steps == watch.steps:
                raise StopIteration
            return self.env.step(action)

    with suppress(StopIteration):  # it counts episodes, which take some 30 steps or more
        RL(Counted(gymnasium.make(recipe["env"]["id"]))).q_learning(n_episodes=watch.steps // 20)


def open_spiel(recipe, watch):
    """As in rlplug's run: games against a random player, from both sides, after random opening moves."""
    import pyspiel

    env, settings = recipe["env"], recipe["algorithm"]
    game = pyspiel.load_game(f"go(board_size={env['size']})" if env["name"] == "go" else "connect_four")
    count, constant = settings["simulations"], settings["exploration"] * 2**0.5
    bot = pyspiel.MCTSBot(
        game, pyspiel.RandomRolloutEvaluator(1, 0), constant, count, 10_000, False, 0, False
    )
    state, side, steps = game.new_initial_state(), 0, 0
    random.seed(0)
    while steps < watch.steps:
        if state.is_terminal():
            state, side = game.new_initial_state(), 1 - side
        elif state.current_player() == side and state.move_number() >= env["opening_moves"]:
            root = bot.mcts_search(state)
            state.apply_action(root.best_child().action)
            watch.see(steps := steps + root.explore_count)
        else:
            state.apply_action(random.choice(state.legal_actions()))


if __name__ == "__main__":
    peer, path, threads, steps = sys.argv[1:]
    torch.set_num_threads(int(threads))
    stopwatch = Stopwatch(int(steps))
    peers = {"SB3": sb3, "SBX": partial(sb3, package="sbx"), "PFRL": pfrl, "bettermdptools": bettermdptools}
    peers["OpenSpiel"] = open_spiel
    peers[peer](tomllib.loads(Path(path).read_text()), stopwatch)
    print(json.dumps(stopwatch.rate()))
