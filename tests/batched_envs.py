"""Simulators that step all their copies in one call."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Counter(gymnasium.vector.VectorEnv):
    """Shows the episode's step, and pays 1. Even copies terminate and odd ones are cut."""

    single_observation_space, single_action_space = spaces.Box(0, 100, (2,)), spaces.Discrete(2)

    def __init__(self, num_envs, mode="NextStep", on_tensors=False, is_declared=True, render_mode=None):
        self.num_envs, self.mode = num_envs, mode
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if is_declared else {}
        self.wrap = torch.from_numpy if on_tensors else np.asarray
        self.lengths, self.shown = np.resize([1, 100, 3, 2], num_envs), np.zeros((num_envs, 2), np.float32)
        self.shown[:, 1] = np.arange(num_envs) % 4

    def reset(self, *, seed=None, options=None):
        self.shown[np.asarray(options["reset_mask"]) if options else slice(None), 0] = 0
        return self.wrap(self.shown), {}  # the same array each time

    def step(self, actions):
        time, info = self.shown[:, 0], {}
        was_over = time == self.lengths
        assert self.mode == "NextStep" or not was_over.any()
        time[:] = np.where(was_over, 0, time + 1)
        is_over, is_odd = time == self.lengths, np.arange(self.num_envs) % 2 == 1
        info["length"] = self.wrap(time.copy())
        if self.mode == "SameStep" and is_over.any():
            info = {"final_obs": self.wrap(self.shown.copy()), "final_info": info}
            time[is_over] = 0
        return *map(self.wrap, (self.shown, 1.0 - was_over, is_over & ~is_odd, is_over & is_odd)), info

    def render(self):
        return [np.full((8, 8, 3), it, np.uint8) for it in self.shown[:, 0]]


class OnlyOne(Counter):
    open = 0

    def __init__(self, num_envs, render_mode=None):
        assert not OnlyOne.open
        OnlyOne.open += 1
        super().__init__(num_envs, "SameStep", on_tensors=True)

    def close(self):
        OnlyOne.open -= 1


class Pendulums(gymnasium.Env):
    """Gymnasium's Pendulum on tensors, with the members that Isaac Lab's simulators have."""

    single_observation_space = spaces.Dict(policy=spaces.Box(-8, 8, (3,)))
    single_action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, num_envs, device="cpu", gives_last=True):
        self.num_envs, self.device, self.gives_last = num_envs, device, gives_last
        self.generator = torch.Generator(device)

    def reset(self, *, seed=None, options=None):
        self.generator.manual_seed(seed)
        self.state, self.time = self.draw(), torch.zeros(self.num_envs, device=self.device)
        return self.show(), {}

    def step(self, actions):
        (angle, speed), torque = self.state, actions[:, 0]
        tilt = (angle + torch.pi) % (2 * torch.pi) - torch.pi
        cost = tilt**2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = (speed + 0.75 * angle.sin() + 0.15 * torque).clamp(-8, 8)
        self.state, self.time = torch.stack([angle + 0.05 * speed, speed]), self.time + 1
        is_cut, info = self.time == 200, {"final_observation": self.show()} if self.gives_last else {}
        self.state, self.time = self.draw().where(is_cut, self.state), self.time * ~is_cut
        return self.show(), -cost, torch.zeros_like(is_cut), is_cut, info

    def draw(self):
        angle, speed = 2 * torch.rand(2, self.num_envs, generator=self.generator, device=self.device) - 1
        return torch.stack([torch.pi * angle, speed])

    def show(self):
        return {"policy": torch.stack([self.state[0].cos(), self.state[0].sin(), self.state[1]], 1)}


def synchronous(num_envs, mode, env_id="Taxi-v4"):
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    return gymnasium.make_vec(env_id, num_envs, max_episode_steps=4, **options)
