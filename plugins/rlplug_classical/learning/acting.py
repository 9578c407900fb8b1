"""Linear values, and the choice of an action. A table is the case of one feature with the value 1."""

import math

from rlplug import Array
from rlplug.kit import inner
from rlplug_classical.drawing import draw
from rlplug_classical.learning.memory import (
    BEST,
    BOLTZMANN,
    EPSILON_GREEDY,
    FIXED,
    NOW,
    SAMPLED,
    SOFTMAX,
    Memory,
    Rule,
)


@inner
def dot(weights: Array, indices: Array, amounts: Array, row: int, column: int) -> float:
    total = 0.0
    for active in range(indices.shape[1]):
        total += weights[indices[row, active], column] * amounts[row, active]
    return total


@inner
def column_of(memory: Memory, slot: int) -> int:
    return memory.actions[slot] if memory.weights.shape[1] > 1 else 0


@inner
def estimate(memory: Memory, slot: int) -> float:
    """Of the state in this slot or, for action values, of its action."""
    return dot(memory.weights, memory.indices, memory.amounts, slot, column_of(memory, slot))


@inner
def given_chance(memory: Memory, policy: Array, slot: int, action: int) -> float:
    """Under a policy from the recipe, among the allowed actions of the newest state."""
    row, total, count = memory.states[slot] if len(policy) > 1 else 0, 0.0, 0
    for other in range(len(memory.allowed)):
        total, count = total + policy[row, other] * memory.allowed[other], count + memory.allowed[other]
    return memory.allowed[action] * (policy[row, action] / total if total else 1 / max(count, 1))


@inner
def bootstrap(memory: Memory, rule: Rule, slot: int) -> float:
    """The value of the newest state."""
    if rule.bootstrap == SAMPLED:
        return estimate(memory, slot)
    total = -math.inf if rule.bootstrap == BEST else 0.0
    for action in range(len(memory.allowed)):
        if memory.allowed[action]:
            value = dot(memory.weights, memory.indices, memory.amounts, slot, action)
            if rule.bootstrap == BEST:
                total = max(total, value)
            else:
                total += given_chance(memory, memory.policy, slot, action) * value
    return total


@inner
def catch_up(memory: Memory, rule: Rule, feature: int) -> None:
    """Each step moves all preferences along the advantage's weights, which change only at a visit."""
    for action in range(len(memory.allowed)):
        steps = memory.counters[NOW] - memory.moved_at[feature]
        memory.preferences[feature, action] += rule.actor_lr * steps * memory.advantages[feature, action]
    memory.moved_at[feature] = memory.counters[NOW]


@inner
def choose(memory: Memory, rule: Rule, slot: int, at_random: bool) -> None:
    """Sets the slot's action, and the ratio of its chance under the policy to that under the behaviour."""
    chances, allowed, actions = memory.chances, memory.allowed, len(memory.allowed)
    share = min(memory.counters[NOW] / rule.level_steps, 1.0) if rule.level_steps else 1.0
    level = rule.level_start + share * (rule.level_end - rule.level_start)
    if rule.acting == SOFTMAX:
        for feature in memory.indices[slot]:
            catch_up(memory, rule, feature)
    scored = memory.preferences if rule.acting == SOFTMAX else memory.weights
    best, ties, count, total = -math.inf, 0, 0, 0.0
    for action in range(actions):
        count += allowed[action]
        if allowed[action] and rule.acting != FIXED:
            chances[action] = dot(scored, memory.indices, memory.amounts, slot, action)
            if chances[action] >= best:
                best, ties = chances[action], ties + 1 if chances[action] == best else 1
    for action in range(actions):
        if not allowed[action] or at_random:
            chances[action] = allowed[action]
        elif rule.acting == FIXED:
            chances[action] = given_chance(memory, memory.behaviour, slot, action)
        elif rule.acting == EPSILON_GREEDY:
            chances[action] = level / count + ((1 - level) / ties if chances[action] == best else 0.0)
        else:
            chances[action] = math.exp(
                (chances[action] - best) / (level if rule.acting == BOLTZMANN else 1.0)
            )
        total += chances[action]
    for action in range(actions):
        chances[action] /= total
    memory.actions[slot] = action = draw(chances, 0, actions, memory.random)
    memory.ratios[slot] = 1.0
    if rule.off_policy and rule.acting == FIXED:
        memory.ratios[slot] = given_chance(memory, memory.policy, slot, action) / chances[action]
    elif rule.off_policy:
        memory.ratios[slot] = 1 / (ties * chances[action]) if estimate(memory, slot) == best else 0.0
