"""One step of any method, whether a table or an environment gave it."""

from rlplug import Array
from rlplug.kit import inner, kernel
from rlplug_classical.drawing import Model, draw_row, draw_start
from rlplug_classical.learning import updates
from rlplug_classical.learning.acting import choose
from rlplug_classical.learning.memory import (
    AGE,
    BEST,
    ENDED,
    EPISODES,
    LARGEST_REWARD,
    LENGTHS,
    N_STEP,
    NATURAL,
    NOW,
    SCORE,
    SCORES,
    TIME,
    TRACES,
    Memory,
    Rule,
)

Seen = tuple[Array, Array, int, Array]
"""The indices and values of a state's features, its number or -1, and its allowed actions."""


@inner
def _enter(memory: Memory, slot: int, seen: Seen) -> None:
    indices, amounts, memory.states[slot], allowed = seen
    for active in range(len(indices)):
        memory.indices[slot, active], memory.amounts[slot, active] = indices[active], amounts[active]
    for action in range(len(allowed)):
        memory.allowed[action] = allowed[action]


@kernel
def begin(memory: Memory, rule: Rule, seen: Seen) -> None:
    """Starts an episode, and chooses its first action."""
    memory.counters[TIME] = memory.counters[AGE] = 0
    memory.numbers[SCORE] = 0.0
    updates.fade_traces(memory, 0.0)
    _enter(memory, 0, seen)
    choose(memory, rule, 0, rule.exploring_starts)


@kernel
def step(memory: Memory, rule: Rule, reward: float, terminated: bool, has_ended: bool, seen: Seen) -> None:
    """Learns from what the last action led to, and chooses the next. After an end, `begin` must follow."""
    time, length = memory.counters[TIME] + 1, len(memory.rewards)
    old, slot, later = (time - 1) % length, time % length, 0.0 if terminated else rule.gamma
    memory.counters[TIME], memory.rewards[old] = time, reward
    memory.counters[NOW] += 1
    memory.numbers[LARGEST_REWARD] = max(memory.numbers[LARGEST_REWARD], abs(reward))
    _enter(memory, slot, seen)
    # Where the target does not need the next action, it is chosen with what this step has taught.
    chooses_last = rule.method == NATURAL or (rule.method == N_STEP and rule.bootstrap == BEST)
    if not chooses_last and not terminated:
        choose(memory, rule, slot, False)
    if rule.method == N_STEP:
        updates.n_step(memory, rule, slot, later, has_ended)
    elif rule.method == TRACES:
        updates.traces(memory, rule, old, slot, later)
    elif rule.method == NATURAL:
        updates.natural_gradient(memory, rule, old, slot, later)
    elif rule.method == EPISODES and (has_ended or time == length - 1):
        updates.whole_episode(memory, rule, slot, later)
        memory.counters[TIME], slot, chooses_last = 0, 0, True
        _enter(memory, 0, seen)
    if chooses_last and not has_ended:
        choose(memory, rule, slot, False)


@kernel
def run(
    memory: Memory,
    rule: Rule,
    model: Model,
    time_limit: int,
    indices: Array,
    amounts: Array,
    allowed: Array,
    steps: int,
) -> None:
    """Takes steps in the model. The three arrays have a row for each state. `AGE` is -1 between episodes."""
    counters, numbers = memory.counters, memory.numbers
    for _ in range(steps):
        if counters[AGE] < 0:
            state = draw_start(model, memory.random)
            begin(memory, rule, (indices[state], amounts[state], state, allowed[state]))
        slot = counters[TIME] % len(memory.rewards)
        row = draw_row(model, memory.states[slot], memory.actions[slot], memory.random)
        state, reward = int(model.next_states[row]), model.rewards[row]
        counters[AGE] += 1
        numbers[SCORE] += reward
        has_ended = model.ends[row] or counters[AGE] == time_limit
        step(
            memory,
            rule,
            reward,
            model.ends[row],
            has_ended,
            (indices[state], amounts[state], state, allowed[state]),
        )
        if has_ended:
            numbers[SCORES] += numbers[SCORE]
            counters[ENDED], counters[LENGTHS], counters[AGE] = (
                counters[ENDED] + 1,
                counters[LENGTHS] + counters[AGE],
                -1,
            )
