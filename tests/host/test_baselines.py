"""A final score's interval, and the policies that are put beside an agent."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import rlplug


class Shop(gymnasium.Env):
    """One step, which pays the demand less the square of the gap between it and the order."""

    observation_space = spaces.Dict(
        demand=spaces.Box(0, 1e3, (1,), np.float64), day=spaces.Discrete(7, start=1)
    )
    action_space = spaces.Box(0, 2000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"demand": self.np_random.uniform(0, 1e3, 1), "day": 3}
        return self.seen, {}

    def step(self, action):
        return (
            self.seen,
            float(self.seen["demand"][0] - (action[0] - self.seen["demand"][0]) ** 2),
            True,
            False,
            {},
        )


def test_a_final_score_has_students_interval_and_a_random_policy_beside_it(train):
    summary = train(evaluation__episodes=400, run__steps=80).summary
    returns = summary["eval_returns"]
    expected = stats.ttest_1samp(returns, 0).confidence_interval()
    assert summary["eval_return_interval"] == pytest.approx(list(expected))
    assert summary["eval_random_return_mean"] == pytest.approx(22.2, abs=2)  # CartPole's known figure
    paired = stats.ttest_rel(returns, summary["eval_random_returns"]).confidence_interval()
    assert summary["eval_random_lead_interval"] == pytest.approx(list(paired))
    assert "eval_random_returns" not in train(evaluation__random_baseline=False).summary


def test_random_play_that_would_not_end_is_given_up():
    run = rlplug.run("value-iteration", {"env": {"id": "CliffWalking-v1"}, "run.steps": 1000}, quiet=True)
    assert (run.summary["eval_return_mean"], "eval_random_returns" in run.summary) == (-13, False)


def test_a_rule_sees_raw_observations_on_the_agents_seeds(train, register):
    run, seen = train(env__id=register(Shop), evaluation__episodes=5), []

    def rule(observation):
        seen.append(observation)
        return observation["demand"]

    result = rlplug.evaluate(run.path, rule=rule)
    assert all(it in Shop.observation_space and it["day"] == 3 for it in seen)
    assert result["rule_returns"] == pytest.approx([it["demand"][0] for it in seen], abs=1e-3)
    orders = [run.agent.act(it)[0] for it in seen]
    own = [it["demand"][0] - (order - it["demand"][0]) ** 2 for it, order in zip(seen, orders, strict=True)]
    assert result["returns"] == pytest.approx(own, rel=1e-4)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("math:pi", "should be a function"),
        ("absent:rule", "No module named"),
        (lambda seen: 2, "no action in"),
    ],
)
def test_a_rule_that_cannot_play_is_refused(train, rule, cause):
    with pytest.raises(rlplug.UserError, match=cause):
        rlplug.evaluate(train().path, rule=rule)


def test_the_command_takes_a_rule_from_the_current_folder(train, shell):
    Path("mine.py").write_text("def lean(seen):\n    return int(seen[2] + seen[3] > 0)\n")
    result = json.loads(shell(f"eval {train().path} --rule mine:lean --episodes 5 --json").stdout)
    assert result["rule_return_mean"] > 400 > result["return_mean"]
