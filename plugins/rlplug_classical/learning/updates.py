"""Each update rule, once. `slot` is the newest step's place in the rings, and `later` its discount."""

from rlplug import Array
from rlplug.kit import inner, uniform
from rlplug_classical.learning.acting import bootstrap, catch_up, column_of, dot, estimate
from rlplug_classical.learning.memory import (
    AVERAGE_REWARD,
    BEST,
    DUTCH,
    INCREMENTAL,
    LEAST_SQUARES,
    LIVE,
    OLD_VALUE,
    PASSES,
    REPLACING,
    STORED,
    TIME,
    Memory,
    Rule,
)

FAINTEST_TRACE = 1e-14


@inner
def step_size(memory: Memory, rule: Rule, indices: Array, row: int, column: int, weight: float) -> float:
    """Counts a visit of this weight to each active feature."""
    if not rule.lr_power:
        return rule.lr * rule.lr_scale * weight
    visits = 0.0
    for feature in indices[row]:
        memory.visits[feature, column] += weight if rule.weighted else 1.0
        visits += memory.visits[feature, column] / indices.shape[1]
    return rule.lr * rule.lr_scale * weight / (visits if rule.lr_power == 1 else visits**rule.lr_power)


@inner
def descend(memory: Memory, indices: Array, amounts: Array, row: int, column: int, change: float) -> None:
    for active in range(indices.shape[1]):
        memory.weights[indices[row, active], column] += change * amounts[row, active]


@inner
def add_equation(
    memory: Memory, feature: int, amount: float, old: int, reward: float, later: float, slot: int
) -> None:
    """One row of A += z (x - later x')^T and b += z reward."""
    memory.vector[feature] += amount * reward
    for active in range(memory.indices.shape[1]):
        memory.matrix[feature, memory.indices[old, active]] += amount * memory.amounts[old, active]
        memory.matrix[feature, memory.indices[slot, active]] -= amount * later * memory.amounts[slot, active]


@inner
def learn(
    memory: Memory, rule: Rule, old: int, reward: float, later: float, slot: int, weight: float
) -> None:
    """Fits the estimate of slot `old` to `reward` plus `later` times the value of the newest state."""
    indices, amounts, column = memory.indices, memory.amounts, column_of(memory, old)
    if rule.fit == INCREMENTAL:
        error = reward + (later * bootstrap(memory, rule, slot) if later else 0.0) - estimate(memory, old)
        descend(
            memory,
            indices,
            amounts,
            old,
            column,
            error * step_size(memory, rule, indices, old, column, weight),
        )
    elif rule.fit == LEAST_SQUARES:
        for active in range(indices.shape[1]):
            add_equation(
                memory, indices[old, active], weight * amounts[old, active], old, reward, later, slot
            )
    else:
        terms, place = memory.stored_terms, memory.counters[STORED] % len(memory.stored_terms)
        terms[place, 0], terms[place, 1], terms[place, 2] = reward, later, weight
        for active in range(indices.shape[1]):
            for row, source in ((2 * place, old), (2 * place + 1, slot)):
                memory.stored_indices[row, active] = indices[source, active]
                memory.stored_amounts[row, active] = amounts[source, active]
        memory.counters[STORED] += 1
        replay(memory, rule)


@inner
def replay(memory: Memory, rule: Rule) -> None:
    indices, amounts, terms = memory.stored_indices, memory.stored_amounts, memory.stored_terms
    for _ in range(rule.replays):
        place = int(uniform(memory.random) * min(memory.counters[STORED], len(terms)))
        target = terms[place, 0] + terms[place, 1] * dot(memory.weights, indices, amounts, 2 * place + 1, 0)
        error = target - dot(memory.weights, indices, amounts, 2 * place, 0)
        size = step_size(memory, rule, indices, 2 * place, 0, terms[place, 2])
        descend(memory, indices, amounts, 2 * place, 0, error * size)


@inner
def n_step(memory: Memory, rule: Rule, slot: int, later: float, has_ended: bool) -> None:
    """The step n back gets its target. At an episode's end, so do all after it, from fewer rewards."""
    time, length = memory.counters[TIME], len(memory.rewards)
    for start in range(max(time - rule.n_step, 0), time if has_ended else time - rule.n_step + 1):
        total, discount = 0.0, 1.0
        for then in range(start, time):
            total += discount * memory.rewards[then % length]
            discount *= rule.gamma if then < time - 1 else later
        weight = memory.ratios[start % length] if memory.weights.shape[1] == 1 else 1.0
        if weight:
            learn(memory, rule, start % length, total, discount, slot, weight)


@inner
def fade_traces(memory: Memory, factor: float) -> None:
    kept = 0
    for position in range(memory.counters[LIVE]):
        entry = memory.live[position]
        memory.traces[entry] *= factor
        if abs(memory.traces[entry]) < FAINTEST_TRACE:
            memory.traces[entry] = 0.0
        else:
            memory.live[kept], kept = entry, kept + 1
    memory.counters[LIVE] = kept


@inner
def traces(memory: Memory, rule: Rule, old: int, slot: int, later: float) -> None:
    """The backward view: TD(lambda), true online TD(lambda) (van Seijen et al., 2016) and LSTD(lambda)."""
    indices, amounts, column, columns = (
        memory.indices,
        memory.amounts,
        column_of(memory, old),
        memory.weights.shape[1],
    )
    value, after = estimate(memory, old), bootstrap(memory, rule, slot) if later else 0.0
    # Watkins's traces end with an action that is not the best. Otherwise they are weighted by its ratio.
    ratio = 1.0 if rule.bootstrap == BEST else memory.ratios[old]
    fade_traces(memory, rule.gamma * rule.td_lambda * ratio * (memory.ratios[old] > 0))
    size = step_size(memory, rule, indices, old, column, ratio) if rule.fit == INCREMENTAL else ratio
    overlap = 0.0
    for active in range(indices.shape[1] * (rule.trace == DUTCH)):
        overlap += memory.traces[indices[old, active] * columns + column] * amounts[old, active]
    for active in range(indices.shape[1]):
        entry, gain = indices[old, active] * columns + column, size * (1 - overlap) * amounts[old, active]
        if gain and not memory.traces[entry]:
            memory.live[memory.counters[LIVE]] = entry
            memory.counters[LIVE] += 1
        if gain:
            memory.traces[entry] = gain if rule.trace == REPLACING else memory.traces[entry] + gain
    error = memory.rewards[old] + later * after - value
    drift = value - memory.numbers[OLD_VALUE] if rule.trace == DUTCH and memory.counters[TIME] > 1 else 0.0
    for position in range(memory.counters[LIVE]):
        entry = memory.live[position]
        if rule.fit == INCREMENTAL:
            memory.weights[entry // columns, entry % columns] += (error + drift) * memory.traces[entry]
        else:
            add_equation(memory, entry, memory.traces[entry], old, memory.rewards[old], later, slot)
    descend(memory, indices, amounts, old, column, -size * drift)
    memory.numbers[OLD_VALUE] = after


@inner
def whole_episode(memory: Memory, rule: Rule, slot: int, later: float) -> None:
    """Lambda-returns from the weights as they were through the episode. Monte Carlo has lambda = 1."""
    rewards, has_q = memory.rewards, memory.weights.shape[1] > 1
    memory.counters[PASSES] += 1
    for time in range(slot):
        memory.is_first[time] = True
        if rule.first_visits:
            state, column = memory.states[time], column_of(memory, time)
            memory.is_first[time] = memory.seen[state, column] != memory.counters[PASSES]
            memory.seen[state, column] = memory.counters[PASSES]
    # Each reward gives way to its return. A fit that keeps its targets bootstraps anew from the last state.
    is_kept = rule.fit != INCREMENTAL and rule.td_lambda == 1
    rewards[slot - 1] += later * bootstrap(memory, rule, slot) if later and not is_kept else 0.0
    for time in range(slot - 2, -1, -1):
        ahead = rule.td_lambda * rewards[time + 1] + (1 - rule.td_lambda) * estimate(memory, time + 1)
        rewards[time] += rule.gamma * ahead
    product, left = 1.0, later if is_kept else 0.0
    for time in range(slot - 1, -1, -1):
        ratio = product if has_q else product * memory.ratios[time]  # an action's value is given the action
        if memory.is_first[time] and not rule.weighted:
            learn(memory, rule, time, ratio * rewards[time], ratio * left, slot, 1.0)
        elif memory.is_first[time] and ratio:
            learn(memory, rule, time, rewards[time], left, slot, ratio)
        product, left = product * memory.ratios[time], left * rule.gamma


@inner
def natural_gradient(memory: Memory, rule: Rule, old: int, slot: int, later: float) -> None:
    """Algorithm 3 of Bhatnagar et al. (2009). `chances` are still those of slot `old`."""
    indices, amounts, taken = memory.indices, memory.amounts, memory.actions[old]
    memory.numbers[AVERAGE_REWARD] += rule.average_reward_lr * (
        memory.rewards[old] - memory.numbers[AVERAGE_REWARD]
    )
    reward = memory.rewards[old] - memory.numbers[AVERAGE_REWARD]
    error = reward + later * estimate(memory, slot) - estimate(memory, old)
    learn(memory, rule, old, reward, later, slot, 1.0)
    # The compatible features are the gradient of log pi: the state's features, times (taken - chance).
    for action in range(len(memory.chances)):
        error -= ((action == taken) - memory.chances[action]) * dot(
            memory.advantages, indices, amounts, old, action
        )
    for active in range(indices.shape[1]):
        catch_up(memory, rule, indices[old, active])
        for action in range(len(memory.chances)):
            slope = ((action == taken) - memory.chances[action]) * amounts[old, active]
            memory.advantages[indices[old, active], action] += (
                rule.advantage_lr * rule.lr_scale * error * slope
            )
