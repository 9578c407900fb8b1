"""What the compiled loops read and write."""

from typing import NamedTuple

from rlplug import Array

# How a transition is learned from.
N_STEP, TRACES, EPISODES, NATURAL = range(4)
# What a target bootstraps from: the value of the next action, the best, or the mean under the policy.
SAMPLED, BEST, EXPECTED = range(3)
FIXED, EPSILON_GREEDY, BOLTZMANN, SOFTMAX = range(4)
ACCUMULATING, REPLACING, DUTCH = range(3)
INCREMENTAL, LEAST_SQUARES, REPLAY = range(3)
# The entries of `Memory.counters` and of `Memory.numbers`.
NOW, TIME, AGE, LIVE, STORED, ENDED, LENGTHS, PASSES = range(8)
OLD_VALUE, AVERAGE_REWARD, SCORE, SCORES, LARGEST_REWARD = range(5)


class Rule(NamedTuple):
    method: int
    gamma: float
    lr: float
    lr_power: float
    """0 for a constant step size."""
    lr_scale: float
    bootstrap: int = SAMPLED
    acting: int = FIXED
    level_start: float = 0.0
    level_end: float = 0.0
    level_steps: int = 0
    """Of epsilon or the temperature."""
    n_step: int = 1
    td_lambda: float = 0.0
    trace: int = ACCUMULATING
    fit: int = INCREMENTAL
    replays: int = 0
    off_policy: bool = False
    weighted: bool = False
    first_visits: bool = False
    exploring_starts: bool = False
    advantage_lr: float = 0.0
    actor_lr: float = 0.0
    average_reward_lr: float = 0.0


class Memory(NamedTuple):
    """An array that a method does not use is empty."""

    random: Array
    counters: Array
    numbers: Array
    weights: Array
    """[features, 1] for state values, and [features, actions] for action values."""
    visits: Array
    policy: Array
    behaviour: Array
    allowed: Array
    chances: Array
    """Both for the newest state."""

    # The latest steps, in rings indexed by their time in the episode.
    indices: Array
    amounts: Array
    states: Array
    actions: Array
    rewards: Array
    ratios: Array
    is_first: Array
    seen: Array
    """For first visits: the pass over an episode in which each state and action last came up."""

    traces: Array
    """For each flat weight. They include the step size."""
    live: Array
    """The flat weights whose trace is not 0."""

    # Least squares solves `matrix` w = `vector`.
    matrix: Array
    vector: Array
    # Replay keeps the features before and after, and the reward, the discount and the weight.
    stored_indices: Array
    stored_amounts: Array
    stored_terms: Array

    advantages: Array
    preferences: Array
    moved_at: Array
    """The step up to which each feature's preferences have been moved."""
