"""Small tasks that each need one feature: structure, memory, goals, novelty or a curriculum."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import rlplug


class Quiz(gymnasium.Env):
    """One question an episode. The right answer pays 1."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen, self.answer = self.ask(self.np_random)
        return self.seen, {}

    def step(self, action):
        return self.seen, self.mark(action), True, False, {}

    def mark(self, action):
        if isinstance(self.action_space, spaces.Box):
            action = action[0] > 0
        return float(action == self.answer)


class Orders(Quiz):
    """Only the order of the words tells the answer."""

    observation_space = spaces.Text(40, charset="abcdefghijklmnopqrstuvwxyz ")

    def ask(self, random):
        answer, filler = int(random.integers(2)), random.choice(["please", "now", "then"])
        return f"{filler} move {['red to blue', 'blue to red'][answer]}", answer


class Customers(Quiz):
    """Forty of 100,000 customers ever come."""

    observation_space = spaces.Discrete(100_000, start=5)

    def ask(self, random):
        index = int(random.integers(40))
        return 5 + 2477 * index, index * index // 3 % 2


class Parcels(Quiz):
    """Is any parcel heavier than the limit? All are in grams."""

    observation_space = spaces.Dict(
        parcels=spaces.Sequence(spaces.Box(0, 1e4, (2,))), limit=spaces.Box(0, 1e4, (1,))
    )

    def __init__(self, most=6):
        self.most = most

    def ask(self, random):
        parcels = random.uniform(0, 1e4, (random.integers(self.most + 1), 2)).astype(np.float32)
        limit = random.uniform(4e3, 1e4, 1).astype(np.float32)
        return {"parcels": tuple(parcels), "limit": limit}, int((parcels[:, 0] > limit).any())


class Board(Quiz):
    """Is the one piece, wherever it is, of an odd kind?"""

    observation_space = spaces.Box(0, 8, (6, 6), np.int64)

    def ask(self, random):
        board, kind = np.zeros((6, 6), np.int64), random.integers(1, 9)
        board[tuple(random.integers(1, 5, 2))] = kind
        return board, int(kind % 2)


class Privileged(Quiz):
    """The policy may see the "sign". The "luck" is added to the reward, and only a critic should know it."""

    def __init__(self, has_luck=True, is_continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)
        parts = {"sign": spaces.Box(-1, 1, (1,)), "luck": spaces.Box(-3, 3, (1,)), "day": spaces.Discrete(3)}
        self.observation_space = spaces.Dict(
            {key: it for key, it in parts.items() if has_luck or key != "luck"}
        )

    def ask(self, random):
        answer, self.luck = int(random.integers(2)), float(random.choice([-3, 3]))
        seen = {"sign": np.float32([2 * answer - 1]), "luck": np.float32([self.luck]), "day": 1}
        return {key: seen[key] for key in self.observation_space}, answer

    def mark(self, action):
        return super().mark(action) + self.luck


class Dispatch(gymnasium.Env):
    """Choose the open gate that is shown, and the load that is shown."""

    observation_space = spaces.Box(0, 10, (2,))
    action_space = spaces.Dict(
        load=spaces.Box(0, 10, (1,)), gate=spaces.Discrete(3, start=1), flags=spaces.MultiBinary(2)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32([self.np_random.integers(1, 4), self.np_random.uniform(2, 8)])
        self.shut = int(self.seen[0]) % 3
        return self.seen, {"action_mask": {"gate": np.arange(3) != self.shut}}

    def step(self, action):
        assert action in self.action_space and action["gate"] - 1 != self.shut
        reward = (action["gate"] == self.seen[0]) - abs(action["load"][0] - self.seen[1]) / 5
        return self.seen, reward, True, False, {}


class Cue(gymnasium.Env):
    """The answer is shown at the first step, and asked for at the last."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, is_continuous=False, delay=3):
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.answer - 1, 0]), {}

    def step(self, action):
        self.time += 1
        is_over = self.time > self.delay
        is_right = (np.ravel(action)[0] > 0) == self.answer
        return np.float32([0, self.time == self.delay]), float(is_over and is_right), is_over, False, {}


class Bits(gymnasium.Env):
    """Flip bits until they equal the goal. Its functions take one goal, or a batch."""

    def __init__(self, bits=10):
        self.bits, row = bits, spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(observation=row, achieved_goal=row, desired_goal=row)
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.time = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8), 0
        return self.show(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.time += 1
        is_there = bool((self.state == self.goal).all())
        return self.show(), is_there - 1.0, is_there, self.time >= self.bits, {"is_success": is_there}

    def show(self):
        return {
            "observation": self.state.copy(),
            "achieved_goal": self.state.copy(),
            "desired_goal": self.goal,
        }

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())  # wrong for a batch, as some real ones are


class Reach(gymnasium.Env):
    """A point must come within 0.2 of a goal, in four dimensions."""

    action_space = box = spaces.Box(-1, 1, (4,))
    observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-0.8, 0.8, (2, 4)).astype(np.float32), 0
        return self.show(), {}

    def step(self, action):
        self.place, self.time = (self.place + 0.3 * action).clip(-1, 1), self.time + 1
        reward = self.compute_reward(self.place, self.goal, {})
        return self.show(), reward, False, self.time == 15, {"is_success": reward == 0}

    def show(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=-1) < 0.2) - 1.0


class Lock(gymnasium.Env):
    """Each tumbler has its own right move of three, and a wrong one ends the episode. Only the last pays."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Discrete(21)

    def __init__(self, tumblers=14):
        self.tumblers = tumblers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.tumblers
        return self.left, {}

    def step(self, action):
        is_right = action == self.left * self.left // 2 % 3
        self.left -= is_right
        info = {"tumblers": self.tumblers, "left": self.left}
        return int(self.left), float(not self.left), not (is_right and self.left), False, info


class Spot(Quiz):
    """Is the square hollow? It is always in the middle, unless it is `moved`."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def __init__(self, moved=0):
        self.moved = moved

    def ask(self, random):
        image, answer = np.zeros((36, 36, 1), np.uint8), int(random.integers(2))
        top, left = 14 + random.integers(-self.moved, self.moved + 1, 2)
        image[top : top + 6, left : left + 6] = 255
        image[top + 2 : top + 4, left + 2 : left + 4] = 255 * answer
        return image, answer


class SignEncoder(nn.Module):
    def __init__(self, units=16):
        super().__init__()
        self.days, self.layer = nn.Embedding(3, 2), nn.LazyLinear(units)

    def forward(self, parts):
        return (self.layer(parts["sign"]) + self.days(parts["day"]).sum(1, keepdim=True)).tanh()


class Bribe(rlplug.Addon):
    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.guess, self.calls = nn.Parameter(torch.zeros(())), 0

    def reward(self, segment):
        self.calls += 1
        return 100.0 * (segment["action"].reshape(segment.shape) <= 0)

    def loss(self, batch, algorithm):
        return {"loss": (self.guess - 1).square(), "guess": self.guess}

    def metrics(self):
        return {"calls": self.calls}
