"""Known values are from Sutton and Barto (2018), or were worked out exactly."""

import csv
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary
from hypothesis import given, settings
from hypothesis import strategies as st

import rlplug
import tiny_envs
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare
from rlplug_classical import bellman
from rlplug_classical.drawing import Model
from rlplug_classical.learning import loop
from rlplug_classical.mdps import textbook


def learner_of(name, env, steps=10**6, **algorithm):
    env = {"id": env} if isinstance(env, str) else env
    tables = {"algorithm": {"name": name, **algorithm}, "env": env, "run": {"steps": steps}}
    return prepare(read_draft(tables)).setup.make_learner(rlplug.Team())


def trained(name, env, steps=10**6, **algorithm):
    """Its value of each state, and its last metrics."""
    with closing(learner_of(name, env, steps, **algorithm)) as learner:
        learner.advance(0, steps)
        metrics = {key: total / count for key, (total, count) in learner.report().metrics.items()}
        agent = learner.make_agent(learner.setup)
        agent.load_state_dict(learner.agent_state())
    states = np.arange(agent.states.count)
    return agent.consider(states, states)[0], metrics


GRID = [0, -14, -20, -22, -14, -18, -20, -20, -20, -20, -18, -14, -22, -20, -14, 0]
JUMPS = {0: 3.31, 1: 8.79, 3: 5.32, 12: 0.67, 20: -1.86, 24: -1.98}
BEST_JUMPS = {0: 21.98, 1: 10 / (1 - 0.9**5), 4: 17.48, 24: 11.68}
GAMBLER = {1: 0.00206562, 25: 0.16, 50: 0.4, 75: 0.64, 99: 0.96433297}
WALK = {"id": "mdp/random-walk", "kwargs": {"states": 19, "left_reward": -1}}
SOLVERS = [
    ("value-iteration", {}),
    ("value-iteration", {"values": "action"}),
    ("policy-iteration", {}),
    ("policy-iteration", {"method": "iterative"}),
]


@pytest.mark.parametrize("method", ["iterative", "direct"])
@pytest.mark.parametrize(
    ("env", "gamma", "known", "tolerance"),
    [
        ("mdp/gridworld", 1, dict(enumerate(GRID)), 1e-6),
        ("mdp/jump-gridworld", 0.9, JUMPS, 0.005),
        ("mdp/random-walk", 1, {state: state / 6 for state in range(6)}, 1e-6),
        (WALK, 1, {state: state / 10 - 1 for state in range(1, 20)}, 1e-6),
    ],
)
def test_a_random_policy_has_its_known_values(method, env, gamma, known, tolerance):
    values, _ = trained("policy-evaluation", env, gamma=gamma, method=method)
    assert {state: values[state] for state in known} == pytest.approx(known, abs=tolerance)


@pytest.mark.parametrize(("name", "more"), SOLVERS)
@pytest.mark.parametrize(
    ("env", "gamma", "known", "tolerance"),
    [
        ("mdp/jump-gridworld", 0.9, BEST_JUMPS, 0.005),
        ("mdp/gambler", 1, GAMBLER, 1e-7),
        ("mdp/windy-gridworld", 1, {30: -15}, 1e-6),
        ("CliffWalking-v1", 1, {36: -13, 47: 0}, 1e-6),
        ("FrozenLake-v1", 1, {0: 14 / 17}, 1e-6),
    ],
)
def test_the_optimal_values_are_the_known_ones(name, more, env, gamma, known, tolerance):
    values, _ = trained(name, env, gamma=gamma, **more)
    assert {state: values[state] for state in known} == pytest.approx(known, abs=tolerance)


def table_of(path):
    with path.open(encoding="utf-8") as file:
        return {row["state"]: row for row in csv.DictReader(file)}


def test_jacks_policy_takes_four_improvements_and_fills_the_run_folder():
    run = rlplug.run("policy-iteration", {"evaluation.episodes": 1}, quiet=True)
    assert [row["states_changed"] > 0 for row in run.metrics] == [True] * 4 + [False]
    values, policy = table_of(run.path / "values.csv"), table_of(run.path / "policy.csv")
    found = [float(values[f"{cars} and {cars}"]["value"]) for cars in (0, 10, 20)]
    assert found == pytest.approx([421.414, 574.948, 636.990], abs=1e-3)
    assert (policy["20 and 0"]["action"], policy["0 and 20"]["action"], values["0 and 0"]["q(1)"]) == (
        "5",
        "-4",
        "",
    )
    assert len(ElementTree.parse(run.path / "values.svg").getroot()) == 441
    again = {"policy": str(run.path / "policy.csv"), "gamma": 0.9, "method": "direct"}
    assert trained("policy-evaluation", "mdp/car-rental", **again)[0][0] == pytest.approx(421.414, abs=1e-3)
    assert rlplug.load(run.path).act(20 * 21) == 10


def test_a_policy_whose_rewards_never_end_is_explained():
    with pytest.raises(rlplug.TrainingError, match="no finite value"):
        trained("policy-evaluation", "mdp/gridworld", gamma=1, method="direct", policy=[1, 0, 0, 0])


processes = st.builds(
    textbook.random, st.integers(1, 8), st.integers(1, 3), st.integers(1, 3), st.integers(0, 999)
)
gammas, seeds = st.floats(0, 0.95), st.integers(0, 999)


@given(processes, gammas, seeds)
def test_the_operators_contract_are_monotone_and_improve(table, gamma, seed):
    model, generator = Model.of(table), np.random.default_rng(seed)
    one, other = 5 * generator.normal(size=(2, table.states))
    policy = generator.dirichlet(np.ones(table.actions), table.states)

    def backup(values, policy=None):
        return bellman.state_values(bellman.action_values(model, values, gamma), policy)

    for own in (None, policy):
        assert abs(backup(one, own) - backup(other, own)).max() <= gamma * abs(one - other).max() + 1e-12
        assert (backup(one + abs(other), own) >= backup(one, own) - 1e-12).all()
    values = bellman.solve(model, gamma, policy)
    np.testing.assert_allclose(backup(values, policy), values, atol=1e-9)
    better = bellman.improve(bellman.action_values(model, values, gamma), policy)
    assert (bellman.solve(model, gamma, better) >= values - 1e-9).all()


@settings(max_examples=8)
@given(st.integers(1, 12), gammas, seeds)
def test_the_solvers_agree_and_their_bound_holds(states, gamma, seed):
    env = {"id": "mdp/random", "kwargs": {"states": states, "seed": seed}}
    best, *others = (trained(name, env, gamma=gamma, **more)[0] for name, more in SOLVERS)
    np.testing.assert_allclose(others, [best] * 3, atol=1e-6)
    early = learner_of("value-iteration", env, gamma=gamma)
    early.advance(0, 1)
    greedy = bellman.solve(early.model, gamma, np.eye(4)[early.ahead().argmax(1)])
    assert (best - greedy).max() <= early.report().metrics["policy_loss_bound"][0] + 1e-8


def with_features(rows):
    lines = [",".join(map(str, [state, *row])) for state, row in enumerate(rows)]
    Path("features.csv").write_text("\n".join([",".join(["state", *map(str, range(rows.shape[1]))]), *lines]))
    return "features.csv"


@settings(max_examples=4)
@given(seeds, st.sampled_from([0, 0.5, 0.9]))
def test_linear_td_reaches_its_projected_fixed_point(seed, td_lambda):
    kwargs, gamma = {"states": 6, "outcomes": 4, "seed": seed}, 0.7
    table, features = (
        textbook.random(**kwargs),
        np.linalg.qr(np.random.default_rng(seed).normal(size=(6, 3)))[0],
    )
    moves, rewards, sources = np.zeros((6, 6)), np.zeros(6), np.arange(6).repeat(16)
    np.add.at(moves, (sources, table.next_states), table.probabilities / 4)
    np.add.at(rewards, sources, table.probabilities * table.rewards / 4)
    weighted = (
        features.T
        * np.linalg.matrix_power(moves, 500)[0]
        @ np.linalg.inv(np.eye(6) - gamma * td_lambda * moves)
    )
    fixed = features @ np.linalg.solve(weighted @ (np.eye(6) - gamma * moves) @ features, weighted @ rewards)
    common = {"gamma": gamma, "td_lambda": td_lambda, "features": with_features(features), "lr": 1}
    for more in ({}, {"view": "true-online"}, {"view": "forward"}, {"fit": "least-squares"}):
        env = {"id": "mdp/random", "kwargs": kwargs}
        found, _ = trained("td", env, 300_000, lr_schedule="robbins-monro", **common, **more)
        np.testing.assert_allclose(found, fixed, atol=0.03)


def feed(learner, features, rewards):
    """One episode that terminates, through rows of features. Gives the weights."""
    memory, rule = learner.memory, learner.rule
    seen = [(np.arange(len(row)), row, 0, memory.allowed.copy()) for row in features]
    loop.begin(memory, rule, seen[0])
    for time, reward in enumerate(rewards, 1):
        loop.step(
            memory, rule, float(reward), time == len(rewards), time == len(rewards), seen[time % len(seen)]
        )
    return memory.weights[:, 0]


@settings(max_examples=15)
@given(st.integers(1, 7), st.floats(0.05, 1), st.floats(0.1, 1), seeds)
def test_true_online_td_equals_its_forward_view(steps, td_lambda, gamma, seed):
    generator = np.random.default_rng(seed)
    x, rewards, first = (
        generator.normal(size=(steps, 3)),
        generator.normal(size=steps),
        generator.normal(size=3),
    )
    # The online lambda-return algorithm: at each horizon, all updates are made again from the start.
    history = [first]
    for horizon in range(1, steps + 1):
        later = [history[t] @ x[t + 1] if t + 1 < steps else 0 for t in range(horizon)]
        returns, weights = [later[-1]], first
        for t in reversed(range(horizon)):
            returns.insert(0, rewards[t] + gamma * ((1 - td_lambda) * later[t] + td_lambda * returns[0]))
        for t in range(horizon):
            weights = weights + 0.1 * (returns[t] - weights @ x[t]) * x[t]
        history.append(weights)
    rule = {"view": "true-online", "td_lambda": td_lambda, "gamma": gamma, "initial_weights": first.tolist()}
    learner = learner_of("td", "mdp/baird", features=with_features(np.ones((7, 3))), **rule)
    np.testing.assert_allclose(feed(learner, x, rewards), history[-1], atol=1e-10)


@pytest.mark.parametrize(
    ("name", "rule", "expected"),
    [
        # States A, B, A pay 1, 2 and 4, so with gamma = 0.5 the returns are 3, 4 and 4.
        ("monte-carlo", {"task": "state-values", "visits": "every"}, [3.5, 4]),
        ("monte-carlo", {"task": "state-values", "visits": "first"}, [3, 4]),
        ("td", {"lr": 0.5}, [2.25, 1.125]),
        ("td", {"lr": 1, "n_step": 2}, [4, 4]),
        ("td", {"lr": 0.5, "td_lambda": 1, "view": "replacing"}, [2.53125, 1.859375]),
    ],
)
def test_updates_match_values_worked_by_hand(name, rule, expected):
    learner = learner_of(name, "mdp/baird", gamma=0.5, **rule)
    memory, one = learner.memory, np.ones(1)
    seen = [(np.array([state]), one, state, memory.allowed.copy()) for state in (0, 1, 0, 2)]
    loop.begin(memory, learner.rule, seen[0])
    for reward, after in zip((1.0, 2.0, 4.0), seen[1:], strict=True):
        loop.step(memory, learner.rule, reward, reward == 4, reward == 4, after)
    assert memory.weights[:2, 0].tolist() == expected


SKEWED = {"policy": [0.4, 0.6], "behaviour": "uniform"}
FALLING = {"lr": 1, "lr_schedule": "robbins-monro"}


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("monte-carlo", {"task": "state-values"}),
        ("monte-carlo", {"task": "state-values", "visits": "every", "fit": "least-squares"}),
        ("monte-carlo", {"task": "state-values", **SKEWED}),
        ("monte-carlo", {"task": "action-values", **SKEWED}),
        ("monte-carlo", {"task": "action-values", "importance": "ordinary", **SKEWED}),
        ("td", FALLING | {"n_step": 4}),
        ("td", FALLING | SKEWED),
        ("td", FALLING | SKEWED | {"td_lambda": 0.5}),
        ("td", FALLING | {"fit": "replay"}),
        ("td", FALLING | {"use_model": False}),
    ],
)
def test_prediction_finds_the_true_values_and_logs_its_error(name, rule):
    steps = 10_000 if "use_model" in rule else 300_000
    values, metrics = trained(name, "mdp/random-walk", steps, gamma=1, **rule)
    truth = (1 - (2 / 3) ** np.arange(1, 6)) / (1 - (2 / 3) ** 6) if "policy" in rule else np.arange(1, 6) / 6
    assert metrics["value_error"] == pytest.approx(np.sqrt(np.square(values[1:6] - truth).mean()), abs=1e-7)
    assert metrics["value_error"] < (0.05 if "use_model" in rule else 0.02)


def test_replay_converges_to_the_least_squares_fit():
    features = with_features(np.column_stack([np.ones(7), np.linspace(-1, 1, 7) ** 3]))
    rule = {"task": "state-values", "features": features, "gamma": 1, "lr_power": 0.7}
    exact, _ = trained("monte-carlo", "mdp/random-walk", 100_000, fit="least-squares", **rule)
    replayed, metrics = trained("monte-carlo", "mdp/random-walk", 100_000, fit="replay", replays=30, **rule)
    np.testing.assert_allclose(replayed[1:6], exact[1:6], atol=0.02)
    assert metrics["value_error"] > 0.04  # these features cannot hold the true values


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("monte-carlo", {"epsilon_end": 0.1}),
        ("monte-carlo", {"exploring_starts": True, "epsilon_start": 0, "epsilon_end": 0, "lr_power": 0.7}),
        ("monte-carlo", {"off_policy": True}),
        ("sarsa", {"n_step": 3, "exploration": "boltzmann", "lr": 0.01}),
        ("sarsa", {"td_lambda": 0.5, "view": "replacing", "lr": 0.01}),
        ("q-learning", {"td_lambda": 0.5}),
        ("natural-actor-critic", {}),
    ],
)
def test_control_finds_the_optimal_policy(name, rule):
    env = {"id": "mdp/gridworld", "max_episode_steps": 30}
    assert trained(name, env, 500_000, gamma=0.9, **rule)[1]["optimal_actions"] == 1


def test_q_learning_learns_the_edge_of_the_cliff_and_sarsa_earns_more_on_the_way():
    rule = {"gamma": 1, "lr": 0.5, "epsilon_start": 0.1, "epsilon_end": 0.1}
    (values, bold), (_, careful) = (
        trained(name, "CliffWalking-v1", 100_000, **rule) for name in ("q-learning", "sarsa")
    )
    assert values[36] == pytest.approx(-13)
    assert (bold["episode_return"], careful["episode_return"]) == pytest.approx((-50, -27), abs=5)


def test_the_short_corridor_has_its_known_values():
    moves = [
        (0, "left", 0),
        (0, "right", 1),
        (1, "left", 2),
        (1, "right", 0),
        (2, "left", 1),
        (2, "right", 3),
    ]
    Path("corridor.csv").write_text(
        "state,action,next state,probability,reward\n" + "".join(f"{s},{a},{n},1,-1\n" for s, a, n in moves)
    )
    values = [
        trained("policy-evaluation", "corridor.csv", gamma=1, policy=[1 - p, p])[0][0]
        for p in (0.5, 0.585786)
    ]
    assert values == pytest.approx([-12, -11.65685], abs=1e-5)


def test_bairds_example_is_reported_as_diverging():
    with pytest.raises(rlplug.TrainingError, match="weights are diverging"):
        rlplug.run("classical/baird", quiet=True)
    assert (
        rlplug.run("classical/baird", {"algorithm.behaviour": None}, quiet=True).metrics[-1]["largest_weight"]
        < 20
    )


def test_linear_sarsa_solves_mountain_car():
    run = rlplug.run("classical/sarsa-mountaincar", {"run.target_return": -120}, quiet=True)
    assert run.summary["eval_return_mean"] > -130
    assert len(table_of(run.path / "policy.csv")) == 625


def test_fourier_features_and_a_users_function_learn_values_from_vectors():
    Path("mine.py").write_text("def squares(vector):\n    return vector**2")
    for features in ("fourier", "mine:squares"):
        rule = {"name": "td", "features": features, "gamma": 0.5, "lr": 0.5, "fourier_order": 1}
        tables = {
            "algorithm": rule,
            "env": {"id": "Chain-v0", "kwargs": {"rewards": [0, 2]}},
            "run": {"steps": 400},
        }
        agent = rlplug.load(rlplug.run(tables, quiet=True).path)
        assert [agent.value(state) for state in np.eye(3)[:2]] == pytest.approx([1, 2], abs=1e-3)


@pytest.mark.parametrize("use_model", [True, False])
def test_an_extended_run_equals_a_longer_one(use_model):
    changes = {"algorithm": {"name": "sarsa", "td_lambda": 0.8, "use_model": use_model}, "run.horizon": 900}
    changes |= {"env": {"id": "Taxi-v4"}, "evaluation": {"period": 0, "episodes": 1}}
    short, long = (rlplug.run({"run": {"steps": steps}}, changes, quiet=True) for steps in (437, 1000))
    rlplug.resume(short.path, {"run.steps": 1000}, quiet=True)
    assert (short.path / "values.csv").read_bytes() == (long.path / "values.csv").read_bytes()


ROBOT = """state,action,next_state,probability,reward
high,search,high,0.75,4
high,search,low,1/4,4
low,search,low,50%,4
low,search,=flat,0.5,-30
low,recharge,high,1,0
"""


def test_a_users_file_is_read_as_people_save_it_and_its_names_stay_text(capsys):
    messy = (
        ROBOT.replace("state,action,next_state", "State, Action ,Next State").replace("\n", ",\r\n")
        + ",,\r\n"
    )
    Path("Robot.CSV").write_bytes(messy.encode("utf-8-sig"))
    tables = {
        "algorithm": {"name": "value-iteration", "gamma": 0.5},
        "env": {"id": "Robot.CSV", "max_episode_steps": 9},
    }
    run = rlplug.run(tables, quiet=True)
    # V(high) = 4 + (0.75 V(high) + 0.25 V(low)) / 2, and V(low) = V(high) / 2.
    values = {name: float(row["value"]) for name, row in table_of(run.path / "values.csv").items()}
    assert values == pytest.approx({"high": 64 / 9, "low": 32 / 9, "'=flat": 0})
    assert table_of(run.path / "policy.csv")["low"]["action"] == "recharge"
    assert "end an episode: '=flat'" in capsys.readouterr().err
    assert (
        rlplug.run(
            tables | {"algorithm": {"name": "a2c"}}, {"run.steps": 80, "run.defaults": "plain"}, quiet=True
        ).summary["steps"]
        == 80
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("0.75", "0.7", "state 'high' and action 'search' sum to 0.95"),
        ("-30", "lots", "row 5: the reward should be a number, not 'lots'"),
        ("0.75", "0,75", "row 2: has 6 cells"),
        ("1,0", "-1,0", "row 6: the probability should be from 0 to 1"),
        ("recharge,high", "recharge,High", "row 6: the states 'high' and 'High' differ only in letter case"),
        ("probability", "chance", "row 1: should name the columns"),
        ("1/4,4", '1/4,"4,000"', "could be 4000 or 4.000"),
    ],
)
def test_a_malformed_file_is_explained(old, new, expected):
    Path("robot.csv").write_text(ROBOT.replace(old, new))
    with pytest.raises(rlplug.UserError, match=f"env.id: robot.csv.*{expected}"):
        learner_of("value-iteration", "robot.csv")


@pytest.mark.parametrize(
    ("name", "env", "rule", "expected"),
    [
        ("value-iteration", "Blackjack-v1", {}, "needs a transition table"),
        ("sarsa", "CartPole-v1", {}, "algorithm.bounds: should have a finite"),
        ("sarsa", "MountainCar-v0", {"tiles": 9999}, "algorithm.tiles: .*limit"),
        ("td", "mdp/baird", {"policy": [1]}, "algorithm.policy: should have 2 probabilities"),
        ("td", "mdp/baird", {"behaviour": [1, 0]}, "never takes an action that the policy does"),
        ("td", "mdp/gamblr", {}, "Did you mean 'mdp/gambler'"),
        ("td", {"id": "mdp/gambler", "kwargs": {"heads": 2}}, {}, "env.kwargs: heads"),
    ],
)
def test_what_cannot_work_is_refused(name, env, rule, expected):
    with pytest.raises(rlplug.UserError, match=expected):
        learner_of(name, env, **rule)


class Tabled(tiny_envs.Counter):
    observation_space = Discrete(2)

    def __init__(self, outcomes, starts=(1, 0), info=None):
        self.P, self.initial_state_distrib, self.info = {0: [outcomes, outcomes]}, starts, info or {}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        return 1, 5.0, True, False, {}


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({"outcomes": [(2.0, 1, 5, True)]}, "state 0 and action 0 sum to 2"),
        ({"outcomes": [(1.0, 7, 5, True)]}, "next state 7 is not among"),
        ({"outcomes": [(1.0, 1)]}, "should list .probability, next state"),
        ({"outcomes": [(1.0, 1, 5, True)], "starts": [0, 1]}, "in states that have actions"),
        ({"outcomes": [(1.0, 1, 5, True)], "info": {"action_mask": [1, 0]}}, "has none that says all"),
    ],
)
def test_an_environments_own_table_is_checked(register, kwargs, expected):
    assert trained("value-iteration", register(Tabled, outcomes=[(1.0, 1, 5, True)]))[0].tolist() == [5, 0]
    with pytest.raises(rlplug.UserError, match=expected):
        learner_of("value-iteration", register(Tabled, **kwargs))


def test_a_sampled_action_is_one_that_the_table_allows():
    agent = rlplug.run(
        "q-learning", {"env.id": "mdp/gambler", "algorithm.epsilon_end": 1, "run.steps": 1000}, quiet=True
    ).agent
    assert len({agent.act(1, deterministic=False) for _ in range(50)}) == 1


def test_policy_iteration_that_starts_from_its_own_result_needs_one_round():
    first = rlplug.run("policy-iteration", quiet=True)
    again = rlplug.run("policy-iteration", {"run.init_from": str(first.path)}, quiet=True)
    assert (first.summary["steps"] > 1, again.summary["steps"]) == (True, 1)


def test_too_many_states_for_a_table_can_still_have_features(register):
    env = register(observation_space=MultiBinary(30), action_space=Discrete(2), target=1)
    with closing(learner_of("sarsa", env, features="numpy:asarray")) as learner:
        assert learner.agent_state()["values"].shape == (30, 2)
    with pytest.raises(rlplug.UserError, match="up to 16,777,216 states"):
        learner_of("sarsa", env, features="table")
