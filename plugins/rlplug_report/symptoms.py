"""Why is it not learning? Each symptom gives a cause, and the settings that mend it."""

from collections.abc import Iterator
from statistics import fmean, median, stdev
from typing import Any

from rlplug import RunRecord
from rlplug_report.signs import Signs, number

LEAST_UPDATES = 200  # before these, a run has had no chance to learn
USUAL_LR = 1e-3
Finding = tuple[str, dict[str, Any]] | None


def diagnose(run: RunRecord) -> Iterator[str]:
    """Only the first that fits, since the later ones are often its effects."""
    if not run.metrics or run.metrics[-1].get("updates", 0) < LEAST_UPDATES:
        return
    signs = Signs(run)
    if not signs.column("reward_size") or signs.has_reached_target:  # every gradient algorithm logs that
        return
    symptoms = [
        unscaled_units,
        diverging_values,
        odd_learning_rate,
        sampling_beats_greed,
        no_reward,
        short_horizon,
    ]
    symptoms += [collapsed_entropy, saturated_actions, idle_critic] * signs.is_stuck
    for symptom in [*symptoms, still_improving, no_better_than_random]:
        if (finding := symptom(signs)) and (options := signs.options(finding[1])):
            yield f"{finding[0]} Try a new run with {options}"
            return


def unscaled_units(signs: Signs) -> Finding:
    """Both normalisers go together: either alone can make it worse."""

    def odd_size(name: str, is_normalized: bool) -> float | None:
        size = median([it for it in signs.column(name) if it] or [1])
        return None if is_normalized or 0.01 < size < 100 else size

    remedy = {"network.normalize": True} if signs.column("observation_size") else {}
    remedy["normalize_rewards"] = True
    if size := odd_size("observation_size", signs.network.get("normalize", True)):
        return (
            f"Observations are unscaled: they reach {number(size)}, and a network needs numbers near 1.",
            remedy,
        )
    if signs.is_stuck and (size := odd_size("reward_size", signs.algorithm.get("normalize_rewards", True))):
        return f"Rewards are unscaled: they reach {number(size)}, and a network needs numbers near 1.", remedy
    return None


def diverging_values(signs: Signs) -> Finding:
    """Far beyond what any policy could earn from the rewards that were seen."""
    name = next((name for name in ("probe_q", "value", "loss_actor") if signs.column(name)), None)
    algorithm = signs.algorithm
    if name is None or (gamma := algorithm.get("gamma", 1)) == 1:
        return None
    is_scaled = algorithm.get("normalize_rewards")
    reward = 10 if is_scaled else max(signs.column("reward_size"))
    bonus = max(signs.column("temperature") if name == "loss_actor" else [], default=0)
    returns = [] if is_scaled else signs.column("episode_return")
    bound = max((reward + bonus) / (1 - gamma), *map(abs, returns), 1)
    if (size := abs(signs.column(name)[-1])) < 10 * bound:
        return None
    remedy = {
        "target_period": max(2 * algorithm.get("target_period", 0), 250),
        "target_rate": min(algorithm.get("target_rate", 1) / 2, 0.005),
        "double": True,
        "lr": min(algorithm["lr"] / 2, USUAL_LR),
    }
    return (
        f"Values are diverging: they have reached {size:,.0f}, and the rewards allow about {bound:,.0f}.",
        remedy,
    )


def sampling_beats_greed(signs: Signs) -> Finding:
    evaluation, late, score = signs.recipe["evaluation"], signs.late("episode_return"), signs.score
    if score is None or len(late) < 3 or evaluation.get("env") or not evaluation["deterministic"]:
        return None
    highest = (signs.summary.get("eval_return_interval") or [score])[-1]
    sampled, doubt = fmean(late), 3 * stdev(late) / len(late) ** 0.5
    if sampled - doubt - highest <= max(abs(score), abs(sampled)) / 4:
        return None
    return (
        f"Sampled play beats greedy play: it returns {number(sampled)} in training, and the best actions "
        f"alone return {number(score)}. States that look alike may need different actions."
    ), {"evaluation.deterministic": False}


def no_reward(signs: Signs) -> Finding:
    returns, score, random = signs.column("episode_return"), signs.score, signs.random_score
    is_idle = score is not None and random is not None and random / 200 < score <= 0
    if returns and max(returns) == min(returns) <= 0 and (len(returns) >= 5 or not any(returns)):
        seen = f"every episode has returned {returns[0]:g}, so none was better than another"
    elif not any(signs.column("reward_size")) and not any(returns):
        seen = "every reward that was logged is 0"
    elif is_idle and returns and max(returns) <= 0 and len(set(signs.column("episode_length"))) == 1:
        seen = "every episode ran to its limit, and the agent has learned only to avoid the costs"
    else:
        return None
    algorithm = signs.algorithm
    length = "exploration_steps" if "exploration_steps" in algorithm else "learning_starts"
    remedy = {
        "longest_hold": min(max(3 * algorithm.get("longest_hold", 0), 100), 10_000),
        length: max(2 * algorithm.get(length, 0), signs.steps // 2),
        "run.steps": 2 * signs.steps,
    }
    return f"No reward seen: {seen}. Holding random actions for longer explores further.", remedy


def short_horizon(signs: Signs) -> Finding:
    """A usual discount is blamed only if the run is stuck: many long tasks need no foresight."""
    gamma, lengths = signs.algorithm.get("gamma", 1), signs.late("episode_length")
    if gamma == 1 or not lengths or (gamma >= 0.9 and not signs.is_stuck):
        return None
    is_flawless = signs.beats_random and signs.summary.get("eval_return_std") == 0
    if (length := fmean(lengths)) * (1 - gamma) < (20 if gamma >= 0.9 else 5) or is_flawless:
        return None
    longer = 0.99 if gamma < 0.98 else 0.999
    return (
        f"The discount's horizon is too short: the agent looks about {1 / (1 - gamma):,.0f} steps ahead, and "
        f"episodes last {length:,.0f}."
    ), {"gamma": max(longer, gamma)}


def collapsed_entropy(signs: Signs) -> Finding:
    """A continuous policy's entropy has no floor, so it counts as collapsed 3 nats below its start."""
    entropies, early, algorithm = signs.column("entropy"), signs.column("entropy", 0.15, 0.3), signs.algorithm
    if not early or "entropy_weight" not in algorithm:
        return None
    floor = entropies[0] - 3 if signs.is_continuous or min(entropies) < 0 else 0.05
    if median(early) > floor or median(signs.late("entropy") or early) > floor:
        return None
    remedy = {
        "entropy_weight": max(3 * algorithm["entropy_weight"], 0.01),
        "lr": min(algorithm["lr"], USUAL_LR),
    }
    return (
        f"Entropy collapsed early: it was down to {median(early):.2g} within a third of the run, so the "
        "policy stopped exploring before it was good."
    ), remedy


def saturated_actions(signs: Signs) -> Finding:
    if not (shares := signs.late("actions_at_bounds")) or fmean(shares) < 0.8:
        return None
    remedy = {"initial_std": 0.5, "bounds_weight": 0.1, "lr": min(signs.algorithm["lr"], USUAL_LR)}
    return (
        f"Actions are saturated: {fmean(shares):.0%} of them are at their bounds, where a change has no "
        "effect to learn from."
    ), remedy


def odd_learning_rate(signs: Signs) -> Finding:
    lr = signs.algorithm["lr"]
    if signs.algorithm["optimizer"] != "adam" or 1e-5 <= lr <= 0.03 or not signs.is_stuck:
        return None
    return f"The learning rate is too {'small' if lr < USUAL_LR else 'large'}: it is {lr:g}.", {
        "lr": USUAL_LR
    }


def idle_critic(signs: Signs) -> Finding:
    explained, returns = signs.late("explained_variance"), signs.column("episode_return")
    has_memory = signs.network.get("lstm") or signs.network.get("memory")
    if len(explained) < 3 or median(explained) > 0.05 or len(set(returns)) < 2 or has_memory:
        return None
    return (
        f"The critic explains nothing: its explained variance is {median(explained):.2f}, so one observation "
        "does not tell what follows. It may hide part of the state, which a memory can keep."
    ), {"network.lstm": 64}


def still_improving(signs: Signs) -> Finding:
    """Episodes that all score the same have most often reached the task's limit."""
    parts = [signs.column("episode_return", *it) for it in ((0, 0.1), (0.6, 0.8), (0.8, 1))]
    has_ended = signs.summary.get("ended_by") in ("run.steps", "run.minutes")
    if not has_ended or min(map(len, parts[1:])) < 3 or not parts[0] or not signs.summary["eval_return_std"]:
        return None
    first, before, last = map(fmean, parts)
    doubt = 2 * sum(stdev(it) ** 2 / len(it) for it in parts[1:]) ** 0.5
    if last <= first or last - before <= max(doubt, (last - first) / 8):
        return None
    return (
        f"Still improving: the training return rose from {number(before)} to {number(last)} in the last "
        "fifth of the run, when the budget ended."
    ), _budget(signs, 3)


def no_better_than_random(signs: Signs) -> Finding:
    if signs.beats_random is not False or signs.score is None or signs.random_score is None:
        return None
    if not signs.summary["eval_return_std"] and signs.score == signs.random_score:
        return None  # the actions make no difference
    return (
        f"No better than random: it scores {number(signs.score)}, and random actions "
        f"{number(signs.random_score)}. No other cause shows in the metrics, so it may need more steps."
    ), _budget(signs, 10)


def _budget(signs: Signs, factor: int) -> dict[str, Any]:
    run = signs.recipe["run"]
    return {f"run.{key}": factor * run[key] for key in ("steps", "minutes") if key in run}
