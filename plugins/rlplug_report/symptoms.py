"""Why is it not learning? Each symptom says what the metrics show, and which setting to try."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from rlplug import RunRecord

LEAST_UPDATES = 200  # before these, a run has had no chance to learn


class Signs:
    def __init__(self, run: RunRecord) -> None:
        self.rows, self.recipe = run.metrics, run.recipe
        self.algorithm: dict[str, Any] = run.recipe["algorithm"]
        self.is_continuous = bool(self.column("actions_at_bounds"))

    def column(self, name: str, start: float = 0, end: float = 1) -> list[float]:
        """Its values in a part of the run."""
        last = self.rows[-1]["steps"]
        return [row[name] for row in self.rows if name in row and start * last <= row["steps"] <= end * last]

    def late(self, name: str) -> list[float]:
        return self.column(name, 0.75)

    @property
    def has_improved(self) -> bool:
        """Whether the return has risen by a quarter of its size."""
        returns = self.column("episode_return")
        if len(returns) < 4:
            return False
        early, late = fmean(returns[: len(returns) // 20 + 1]), fmean(returns[-len(returns) // 4 :])
        return late - early > max(abs(early), abs(late)) / 4

    def try_setting(self, **advice: str) -> str:
        """Of the keys of `[algorithm]`, those that it has."""
        return ", or ".join(
            f"{way} algorithm.{key} (now {self.algorithm[key]})"
            for key, way in advice.items()
            if key in self.algorithm
        )


def diagnose(run: RunRecord) -> Iterator[str]:
    if not run.metrics or run.metrics[-1].get("updates", 0) < LEAST_UPDATES:
        return
    signs, target = Signs(run), run.recipe["run"].get("target_return")
    if not signs.column("reward_size"):  # which every gradient algorithm logs
        return
    if target is not None and max(signs.column("eval_return"), default=target - 1) >= target:
        return
    symptoms = [diverging_values, unscaled_observations]
    symptoms += [] if signs.has_improved else [no_reward, collapsed_entropy, idle_critic, saturated_actions]
    for symptom in symptoms:
        yield from filter(None, [symptom(signs)])


def no_reward(signs: Signs) -> str | None:
    returns, sizes = signs.column("episode_return"), signs.column("reward_size")
    if returns and max(returns) == min(returns) <= 0 and (len(returns) >= 5 or not any(sizes)):
        seen = f"every episode has returned {returns[0]:g}, so none was better than another"
    elif not any(sizes) and not any(returns):
        seen = "every reward that was logged is 0"
    else:
        return None
    more = signs.try_setting(exploration_steps="a longer", entropy_weight="a larger", noise="a larger")
    return f"No reward seen: {seen}. Try a reward for progress{f', or {more}' * bool(more)}."


def collapsed_entropy(signs: Signs) -> str | None:
    """A continuous policy's entropy has no floor, so it counts as collapsed 3 nats below its start."""
    entropies, early = signs.column("entropy"), signs.column("entropy", 0.15, 0.3)
    if not early or "entropy_weight" not in signs.algorithm:
        return None
    floor = entropies[0] - 3 if signs.is_continuous or min(entropies) < 0 else 0.05
    if median(early) > floor or median(signs.late("entropy") or early) > floor:
        return None
    advice = signs.try_setting(entropy_weight="a larger", lr="a smaller")
    return (
        f"Entropy collapsed early: it was down to {median(early):.2g} within a third of the run, so the "
        f"policy stopped exploring before it was good. Try {advice}."
    )


def diverging_values(signs: Signs) -> str | None:
    """Far beyond what any policy could earn from the rewards that were seen."""
    name = next((name for name in ("probe_q", "value", "loss_actor") if signs.column(name)), None)
    gamma, sizes = signs.algorithm.get("gamma", 1), signs.column("reward_size")
    if name is None or gamma == 1:
        return None
    reward = 10 if signs.algorithm.get("normalize_rewards") else max(sizes)
    bonus = max(signs.column("temperature") if name == "loss_actor" else [], default=0)
    bound = max((reward + bonus) / (1 - gamma), *map(abs, signs.column("episode_return")), 1)
    if (size := abs(signs.column(name)[-1])) < 10 * bound:
        return None
    advice = signs.try_setting(target_period="a longer", target_rate="a smaller", lr="a smaller")
    return (
        f"Values are diverging: they have reached {size:,.0f}, and the rewards allow about {bound:,.0f}. "
        f"Try {advice}."
    )


def idle_critic(signs: Signs) -> str | None:
    explained, returns = signs.late("explained_variance"), signs.column("episode_return")
    if len(explained) < 3 or median(explained) > 0.05 or len(set(returns)) < 2:
        return None
    advice = signs.try_setting(value_weight="a larger", gamma="a smaller")
    scaling = "" if signs.algorithm.get("normalize_rewards") else "algorithm.normalize_rewards = true, or "
    return (
        f"The critic explains nothing: its explained variance is {median(explained):.2f}, so the advantages "
        f"are mostly noise. Try {scaling}{advice}. If the observation hides part of the state, try "
        "network.lstm."
    )


def unscaled_observations(signs: Signs) -> str | None:
    sizes = signs.column("observation_size")
    if not sizes or median(sizes) < 100 or signs.recipe.get("network", {}).get("normalize", True):
        return None
    return (
        f"Observations are unscaled: they reach {median(sizes):,.0f}, and a network learns best from numbers "
        "near 1. Try network.normalize = true."
    )


def saturated_actions(signs: Signs) -> str | None:
    shares = signs.late("actions_at_bounds")
    if not shares or fmean(shares) < 0.8:
        return None
    advice = signs.try_setting(initial_std="a smaller", entropy_weight="a smaller", lr="a smaller")
    return (
        f"Actions are saturated: {fmean(shares):.0%} of them are at their bounds, where a change has no "
        f"effect to learn from. Try {advice}."
    )
