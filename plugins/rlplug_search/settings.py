"""The tables of the games and the search methods."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rlplug import EnvironmentSettings, Fraction, OptimizerSettings, Settings

DEFAULT_HORIZON = 100
Filters = Annotated[int, Field(gt=0, le=1024)]
Simulations = Annotated[int, Field(gt=0, le=10_000_000)]


class GameSettings(EnvironmentSettings):
    opponent: str | Annotated[list[str], Field(min_length=1)] = "random"
    """Whom the agent plays: "random", "uct:SIMULATIONS", "gtp:COMMAND" or the folder of another run.
    Several take turns. Self-play meets them only in evaluation."""
    opening_moves: NonNegativeInt = 2
    """Random moves that begin a game against an opponent. Each opening is played from both sides."""

    @property
    def opponents(self) -> list[str]:
        return [self.opponent] if isinstance(self.opponent, str) else self.opponent

    def named_code(self) -> list[str]:
        return [name for name in self.opponents if name.lower().startswith("gtp:")]

    @field_validator("opponent")
    @classmethod
    def _counts_are_counts(cls, opponent: Any) -> Any:
        for name in [opponent] if isinstance(opponent, str) else opponent:
            uct_simulations(name)
        return opponent


def uct_simulations(opponent: str) -> int | None:
    """None for an opponent of another kind."""
    if not (match := re.fullmatch(r"uct(?::(.*))?", opponent.strip(), re.IGNORECASE)):
        return None
    try:
        count = float(match[1] or 1000)
    except ValueError:
        count = 0
    if not 1 <= count <= 10_000_000 or count % 1:
        raise ValueError(f'{opponent!r} should have from 1 to 10,000,000 simulations, as in "uct:1000"')
    return int(count)


class GoSettings(GameSettings):
    size: Annotated[int, Field(ge=2, le=19)] = 9
    """Lines each way."""
    komi: Annotated[float, Field(ge=-361, le=361, multiple_of=0.5)] = 7.5
    """Points that White gets for moving second."""
    superko: Literal["forbid", "draw"] = "forbid"
    """A move that repeats an earlier board is illegal or, as in OpenSpiel, draws. Simple ko is illegal."""
    history: Annotated[int, Field(ge=1, le=8)] = 2
    """Boards in an observation. With one, a network cannot see that its opponent has passed."""


class PuttingSettings(EnvironmentSettings):
    noise: NonNegativeFloat = 0.02
    """The standard deviation of a stroke's error, on a green that is 2 wide."""


class PlannerSettings(Settings):
    gamma: Fraction = 1.0
    """Discount per step."""
    horizon: PositiveInt | None = None
    """A simulation ends after this many steps. Default: at the end of a game, and otherwise 100."""


class DiscretePlannerSettings(PlannerSettings):
    base_policy: str = "random"
    """What plays a simulation out: "random", or the folder of a trained run."""
    model: Literal["true", "counts"] = "true"
    """Simulate the environment itself, or draw from the transitions that have been seen in it."""
    known_visits: PositiveInt = 5
    """While it learns counts, an action that was tried less often in a state is unknown."""
    unknown_return: float = 1.0
    """What an unknown action is then taken to earn. Above any real return, it drives exploration."""
    action_levels: Annotated[int, Field(ge=2)] = 5
    """Continuous actions are tried on a grid with this many values in each dimension."""

    def may_change(self, key: str) -> bool:
        return key != "model"


class RolloutSettings(DiscretePlannerSettings):
    rollouts: Simulations = 20
    """Simulations of each allowed action, for each step."""


class UctSettings(DiscretePlannerSettings):
    simulations: Simulations = 1000
    """For each move."""
    exploration: NonNegativeFloat = 1.0
    """K in mean + K sqrt(2 ln N / n), for returns from -1 to 1. Other returns are scaled to that range."""


class KrUctSettings(PlannerSettings):
    simulations: Annotated[int, Field(gt=0, le=1_000_000)] = 200
    """For each step."""
    exploration: NonNegativeFloat = 0.3
    """C in mean + C sqrt(ln W_all / W), with returns scaled to the range from -1 to 1."""
    bandwidth: PositiveFloat = 0.05
    """The kernel's standard deviation, for actions from -1 to 1. The execution noise is a good choice."""
    initial_actions: Annotated[int, Field(gt=0, le=4096)] = 32
    """Evenly spread actions that each node begins with."""
    widening: PositiveFloat = 4.0
    """A node gains an action while it has added fewer than this times the root of its visits."""
    candidates: Annotated[int, Field(gt=0, le=1000)] = 4
    """The new action is the least explored of this many, drawn near the selected one."""


class AlphaZeroSettings(OptimizerSettings):
    uses_data = "first"

    lr: PositiveFloat = 2e-3
    max_grad_norm: NonNegativeFloat = 0
    lr_drops: list[PositiveInt] = Field(default_factory=list)
    """Counts of updates after each of which the learning rate is a tenth of what it was."""
    gamma: Fraction = 1.0
    """Discount per move. Below 1, it prefers to win soon and to lose late."""
    simulations: Annotated[int, Field(ge=2, le=1_000_000)] = 100
    """New simulations for each move."""
    c_puct: NonNegativeFloat = 1.5
    """The weight of the prior in Q + c P sqrt(N) / (1 + n)."""
    unvisited: Literal["parent", "zero"] = "parent"
    """The Q of a move that has no visits: its parent's mean value or, as in the paper, 0."""
    parallel_leaves: Annotated[int, Field(gt=0, le=1024)] = 8
    """The most leaves of one tree in a batch. Virtual losses keep them apart."""
    cache_megabytes: Annotated[int, Field(ge=0, le=65_536)] = 16
    """Evaluations are kept, and used again, until the weights change."""
    root_noise: Fraction = 0.25
    """The share of Dirichlet noise in the root's prior, in self-play."""
    dirichlet_alpha: PositiveFloat | None = None
    """Its concentration. Default: 10 over the number of legal moves."""
    temperature: PositiveFloat = 1.0
    """Early moves are drawn in proportion to visits to the power of 1 over this."""
    sampled_moves: NonNegativeInt = 30
    """How many moves of a game are drawn so. Later ones are the most visited."""
    reuse_tree: bool = True
    """Begin each search from the subtree of the move that was played."""
    symmetries: bool = True
    """Turn or mirror the board at random, for each evaluation and each sample."""
    resign_below: Annotated[float, Field(ge=-1, le=0)] = -1.0
    """In self-play, resign below this value, or the lower one that `false_resignations` needs; -1 never."""
    played_out: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of games with no resignation, which show how often it would have been wrong."""
    false_resignations: Fraction = 0.05
    """The largest share of resignations that may give up a game that would not have been lost."""
    gate_period: NonNegativeInt = 0
    """Updates between matches that new weights must win to take over self-play; 0 to take over at once."""
    gate_games: PositiveInt = 400
    """Games in such a match, for each rank, rounded up to pairs."""
    gate_score: Fraction = 0.55
    """The share of its points that they must exceed."""
    segment_steps: PositiveInt = 8
    """Moves that each game makes, on average, between two rounds of learning."""
    window: PositiveInt = 100_000
    """The latest positions that each rank keeps to learn from."""
    batch_size: Annotated[int, Field(ge=2)] = 256
    """Positions in each rank's minibatch."""
    record_updates: PositiveInt = 1000
    """With `[data]`: updates on the recorded games, before self-play begins."""
    replay_ratio: PositiveFloat = 4.0
    """Positions learned from, for each one that is played."""
    weight_decay: NonNegativeFloat = 1e-4
    """c in the loss (z - v)^2 - pi . log p + c |weights|^2."""
    search_value_weight: Fraction = 0.0
    """The share of the search's own value in the value's target, beside the game's result."""
    head_filters: tuple[Filters, Filters] = (2, 1)
    """Filters of the 1 x 1 convolutions that begin the policy's head and the value's."""
    value_hidden: Annotated[int, Field(gt=0, le=65_536)] = 256
    """Units in the value head's hidden layer."""

    def may_change(self, key: str) -> bool:
        return super().may_change(key) and key not in ("window", "head_filters", "value_hidden")
