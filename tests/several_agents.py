"""PettingZoo environments with known answers."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Parallel(ParallelEnv):
    metadata = {"name": "test"}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(0, 10, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.random = self.present(0), 0, np.random.default_rng(seed)
        return {it: self.show(it) for it in self.agents}, {it: {} for it in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        rewards, is_cut = self.pay(actions), self.time == self.limit
        present = self.present(self.time)
        everyone = list(dict.fromkeys([*self.agents, *present]))
        self.agents = [] if is_cut else present
        return (
            {it: self.show(it) for it in everyone},
            {it: rewards.get(it, 0) for it in everyone},
            {it: it not in present for it in everyone},
            {it: is_cut and it in present for it in everyone},
            {it: {} for it in everyone},
        )

    def show(self, agent):
        return np.float32([self.time])

    def render(self):
        return np.full((8, 8, 3), self.time, np.uint8)


class Matrix(Parallel):
    """Both earn 1 only if the first plays 2 and the second 0, so a shared policy must know who it is."""

    possible_agents, limit = ("player_0", "player_1"), None

    def present(self, time):
        return [] if time else list(self.possible_agents)

    def pay(self, actions):
        return dict.fromkeys(actions, float((actions["player_0"], actions["player_1"]) == (2, 0)))


class Shifts(Parallel):
    """Each earns 1 a step. One leaves after two steps, one joins after three, and all are cut at five."""

    possible_agents, limit = ("worker_0", "worker_1", "worker_2"), 5

    def __init__(self, render_mode=None): ...

    def present(self, time):
        return ["worker_0", *["worker_1"] * (time < 2), *["worker_2"] * (time >= 3)]

    def pay(self, actions):
        return dict.fromkeys(actions, 1.0)


class Guide(Parallel):
    """Unlike agents: the guide should name what it sees, and the driver steer to what it sees."""

    possible_agents, limit = ("guide", "driver"), 3

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "guide" else spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "guide" else spaces.Box(-1, 1, (1,))

    def present(self, time):
        return list(self.possible_agents)

    def show(self, agent):
        seen = (
            int(self.random.integers(3)) if agent == "guide" else self.random.uniform(-1, 1, 1).astype("f4")
        )
        self.seen = getattr(self, "seen", {}) | {agent: seen}
        return seen

    def pay(self, actions):
        miss = abs(actions["driver"] - self.seen["driver"])[0]
        return {"guide": float(actions["guide"] == self.seen["guide"]), "driver": 1 - miss}


def name_it(observation):
    return observation


class Turns(AECEnv):
    """The first moves twice and then the second once, three times over. Each move pays its number to both."""

    possible_agents, metadata = ("seat_0", "seat_1"), {"name": "test"}

    def observation_space(self, agent):
        return spaces.Box(0, 10, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = list(self.possible_agents), 0, "seat_0"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {it: {} for it in self.agents}

    def observe(self, agent):
        return np.float32([self.time])

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.time += 1
        self._cumulative_rewards[self.agent_selection], self.rewards = (
            0,
            dict.fromkeys(self.agents, self.time),
        )
        self.terminations = dict.fromkeys(self.agents, self.time == 9)
        self.agent_selection = self.possible_agents[self.time % 3 == 2]
        return self._accumulate_rewards()


class Alone(ParallelEnv):
    possible_agents, metadata = ("cart",), {"name": "test"}

    def __init__(self):
        self.env = gymnasium.make("CartPole-v1")

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["cart"]
        return tuple({"cart": it} for it in self.env.reset(seed=seed))

    def step(self, actions):
        results = self.env.step(actions["cart"])
        self.agents = [] if results[2] or results[3] else self.agents
        return tuple({"cart": it} for it in results)
