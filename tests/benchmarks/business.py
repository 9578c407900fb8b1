"""Tasks of the kind that people bring, in their own units. Each `rule` is a sensible rule of thumb."""

import gymnasium
import numpy as np
from gymnasium import spaces


def amounts(*shape, low=0):
    return spaces.Box(low, np.inf, shape, np.float32)


class Task(gymnasium.Env):
    """An episode is cut after `periods`."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return self._shown(), {}

    def step(self, action):
        reward, terminated = self.advance(action)
        self.time += 1
        return self._shown(), float(reward), bool(terminated), self.time >= self.periods, {}

    def _shown(self):
        return {
            key: it if type(it) is int else np.array(it, np.float32, ndmin=1)
            for key, it in self.show().items()
        }


class Stockroom(Task):
    """Orders three products that take two days to come. Demand follows the week, and unmet demand is lost."""

    periods = 60
    DEMAND, PRICE, COST, STORAGE = np.array([[300, 120, 60], [12, 30, 55], [8, 20, 38], [0.4, 1, 1.9]])
    WEEK = np.array([0.7, 0.8, 0.9, 1, 1.2, 1.6, 0.8])
    action_space = spaces.Box(np.zeros(3, np.float32), np.float32([1000, 400, 200]))
    observation_space = spaces.Dict(
        stock=amounts(3), ordered=amounts(2, 3), forecast=amounts(3), weekday=spaces.Discrete(7)
    )

    def begin(self):
        self.usual = self.DEMAND * self.np_random.uniform(0.7, 1.3, 3)
        self.stock, self.ordered = 1.5 * self.DEMAND, [self.DEMAND, self.DEMAND]

    def show(self):
        forecast = self.usual * self.WEEK.take(range(self.time, self.time + 3), mode="wrap").sum()
        return {"stock": self.stock, "ordered": self.ordered, "forecast": forecast, "weekday": self.time % 7}

    def advance(self, action):
        order = np.clip(action, 0, self.action_space.high)
        shelf, self.ordered = np.minimum(self.stock + self.ordered[0], 5000), [self.ordered[1], order]
        sales = np.minimum(shelf, self.np_random.gamma(9, self.usual * self.WEEK[self.time % 7] / 9))
        self.stock = shelf - sales
        return sales @ self.PRICE - order @ self.COST - self.stock @ self.STORAGE, False

    @staticmethod
    def rule(seen):
        return (1.15 * seen["forecast"] - seen["stock"] - seen["ordered"].sum(0)).clip(0)


class Arbitrage(Task):
    """A battery of 100 MWh sells, waits or buys 25 MWh each hour for a week."""

    periods = 168
    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(kwh=amounts(1), prices=amounts(4, low=-np.inf), hour=spaces.Discrete(24))

    def begin(self):
        self.stored, self.noise, self.prices = 0, 0.0, [150.0] * 4
        self._quote(0)

    def _quote(self, hour):
        self.noise = 0.8 * self.noise + 15 * self.np_random.standard_normal()
        self.prices = [*self.prices[1:], 150 - 70 * np.sin(hour * np.pi / 12) + self.noise]

    def show(self):
        return {"kwh": 1000.0 * self.stored, "prices": self.prices, "hour": self.time % 24}

    def advance(self, action):
        flow, price = min(max(25 * (int(action) - 1), -self.stored), 100 - self.stored), self.prices[-1]
        self.stored += flow
        self._quote(self.time + 1)
        return -flow * (price / 0.95 if flow > 0 else 0.95 * price - 5), False

    @staticmethod
    def rule(seen):
        return {1: 2, 4: 0}.get(seen["hour"] // 4, 1)


class Maintenance(Task):
    """A machine earns less as it wears, and may break. The right action is nearly always to leave it."""

    periods = 500
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(vibration=amounts(1, low=-np.inf), hours=amounts(1))

    def begin(self):
        self.wear, self.age = 0.0, 0

    def show(self):
        return {
            "vibration": 0.002 + 0.001 * self.wear + 5e-5 * self.np_random.normal(),
            "hours": 8.0 * self.age,
        }

    def advance(self, action):
        breaks = not action and self.np_random.random() < 0.1 * self.wear**4
        if action or breaks:
            self.begin()
            return -40_000 if breaks else -6000, False
        self.wear, self.age = min(self.wear + self.np_random.exponential(0.015), 1.5), self.age + 1
        return 800 * (1 - 0.3 * self.wear), False

    @staticmethod
    def rule(seen):
        return int(seen["hours"][0] >= 240)


class Negotiation(Task):
    """Pays only when a deal closes. Each of five stages needs its own approach, and others cost patience."""

    periods = 40
    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(stage=spaces.Discrete(6), patience=amounts(1), worth=amounts(1))

    def begin(self):
        self.stage, self.patience, self.worth = 0, 100.0, self.np_random.uniform(2e5, 9e5)

    def show(self):
        return {"stage": self.stage, "patience": self.patience, "worth": self.worth}

    def advance(self, action):
        if action == (3 * self.stage + 1) % 4:
            self.stage += int(self.np_random.random() < 0.5)
        else:
            self.patience -= 10
        return self.worth * (self.stage == 5), self.stage == 5 or self.patience <= 0

    @staticmethod
    def rule(seen):
        return (3 * seen["stage"] + 1) % 4


class Reservoir(Task):
    """Releases water each day of a year. The gates allow ten times what the turbines can use."""

    periods = 365
    action_space = spaces.Box(0, 2e7, (1,), np.float32)
    observation_space = spaces.Dict(volume=amounts(1), inflow=amounts(1), price=amounts(1), day=amounts(1))

    def begin(self):
        self.volume = self.np_random.uniform(2e7, 6e7)
        self._draw()

    def _draw(self):
        wetness = 1 + 0.8 * np.cos(2 * np.pi * self.time / 365)
        self.inflow, self.price = self.np_random.gamma(4, 2.5e5 * wetness), self.np_random.lognormal(-4, 0.4)

    def show(self):
        return {"volume": self.volume, "inflow": self.inflow, "price": self.price, "day": float(self.time)}

    def advance(self, action):
        release = min(float(action[0]), self.volume)
        income = min(release, 2e6) * self.price * (0.5 + self.volume / 2e8)
        self.volume = min(self.volume - release + self.inflow, 1e8)
        self._draw()
        return income, False

    @staticmethod
    def rule(seen):
        return seen["inflow"].clip(0, 2e6)


class Fares(Task):
    """Sells 80 seats over 100 days, at one of five fares. Late travellers pay more."""

    periods = 100
    FARES = (60, 100, 160, 240, 400)
    action_space = spaces.Discrete(len(FARES))
    observation_space = spaces.Dict(seats=amounts(1), days=amounts(1))

    def begin(self):
        self.seats = 80

    def show(self):
        return {"seats": float(self.seats), "days": float(100 - self.time)}

    def advance(self, action):
        fare = self.FARES[action]
        sold = min(self.np_random.poisson(5 * np.exp(-fare / (60 + 0.02 * self.time**2))), self.seats)
        self.seats -= sold
        return fare * sold, not self.seats or self.time == 99

    @staticmethod
    def rule(seen):
        return 3
