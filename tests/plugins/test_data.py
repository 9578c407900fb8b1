"""Data sets and logs, and what learns from them."""

import random
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pyarrow
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pyarrow import parquet

import rlplug
from rlplug import Spaces, UserError
from rlplug.testing.trial import are_equal
from rlplug_data import LogSettings
from rlplug_data.logs import LogSource
from rlplug_data.record import record

slow = pytest.mark.slow
HEADER = "episode,step,obs_0,obs_1,action,reward,terminated,truncated"
ROWS = [
    "2,0,1.5,0,1,10,0,0",
    "2,1,2.5,0,0,20,1,0",
    "10,0,3.5,1,1,30,0,0",
    "10,1,4.5,1,1,40,0,0",
    "10,2,5.5,1,0,50,0,1",
]
STEPS = [
    (1.5, 1, 10, 2.5, False),
    (2.5, 0, 20, 2.5, True),
    (3.5, 1, 30, 4.5, False),
    (4.5, 1, 40, 5.5, False),
]
PLAIN = Spaces(spaces.Box(0, 9, (2,)), spaces.Discrete(2))


def read(lines, own_spaces=PLAIN, **settings):
    if lines is not None:
        Path("log.csv").write_text("\n".join(lines), encoding="utf-8")
    experience = LogSource(LogSettings(**{"path": "log.csv"} | settings)).read(own_spaces)
    steps = experience.steps(np.arange(len(experience)))
    after = steps["next"]
    columns = (
        steps["observation"][:, 0],
        steps["action"],
        after["reward"],
        after["observation"][:, 0],
        after["terminated"],
    )
    return list(zip(*(it.flatten().tolist() for it in columns), strict=True))


def learn(name, path, steps, env=None, **changes):
    recipe = {"algorithm": {"name": name}, "data": {"path": path}, "run": {"steps": steps, "threads": 1}}
    recipe |= {"env": {"id": env}} if env else {}
    return rlplug.run(recipe, {key.replace("__", "."): it for key, it in changes.items()}, quiet=True)


@pytest.mark.parametrize(
    "lines",
    [
        [HEADER, *ROWS],
        ["\ufeffExport of today", "", HEADER.upper().replace("_", " "), *ROWS[::-1], ",,,,,,,", ""],
        [it.replace(",", ";").replace(".", ",") + "\r" for it in [HEADER, *ROWS]],
        [
            HEADER.replace(",", "\t"),
            *(
                it[:-4].replace(",", "\t") + it[-4:].replace(",0", "\tFALSE").replace(",1", "\tyes")
                for it in ROWS
            ),
        ],
        [it.split(",", 2)[2] for it in [HEADER, *ROWS]],
        [
            "obs[1],obs[0],action,reward,done,timeout",
            "0,1.5,1,10,,",
            "0,2.5,0,20,1,",
            "1,3.5,1,30,,",
            "1,4.5,1,40,1,1",
            "1,5.5,,,,",
        ],
    ],
)
def test_a_log_as_people_export_it_gives_the_same_steps(lines):
    assert read(lines) == STEPS


def test_next_observations_keep_the_last_step_and_a_missing_row_cuts_its_episode():
    nexts = [f"{row},{float(row.split(',')[2]) + 1},{row.split(',')[3]}" for row in ROWS]
    steps = read([f"{HEADER},next_obs_0,next_obs_1", *nexts])
    assert steps == [STEPS[0], (2.5, 0, 20, 3.5, True), *STEPS[2:], (5.5, 0, 50, 6.5, False)]
    long = [f"1,{t},{t},0,0,0,0,0" for t in (0, 1, 2, 4, 5)]
    assert [(it[0], it[3]) for it in read([HEADER, *long])] == [(0, 1), (1, 2), (4, 5)]


def test_parquet_and_parts_by_name():
    numbers = np.array([row.split(",") for row in ROWS], float)
    columns = dict(zip(HEADER.split(","), numbers.T, strict=True))
    parquet.write_table(
        pyarrow.table(
            {"Obs": numbers[:, 2:4].tolist()} | {key: it for key, it in columns.items() if "obs" not in key}
        ),
        "log.parquet",
    )
    assert read(None, path="log.parquet") == STEPS
    parts = Spaces(spaces.Dict(price=spaces.Box(0, 9, (1,)), weekend=spaces.Discrete(2)), spaces.Discrete(2))
    assert read([HEADER.replace("obs_0,obs_1", "Price,Weekend"), *ROWS], parts) == STEPS
    named = [row.replace(",1,10,", ",Buy,10,").replace(",0,20,", ",wait,20,") for row in ROWS[:2]]
    assert read([HEADER, *named], actions=["wait", "buy"]) == STEPS[:2]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, ROWS[0], "2,1,abc,0,0,20,1,0"], "row 3: obs_0 should be a number"),
        ([HEADER, ROWS[0], "2,1,,0,0,20,1,0"], "row 3: the observation"),
        ([HEADER, "2,0,1,0,7,10,0,0", ROWS[1]], r"row 2: the action 7.* not in Discrete\(2\)"),
        ([HEADER, "2,0,1,0,1,,0,0", ROWS[1]], "row 2: the reward is missing"),
        ([HEADER, *ROWS, ROWS[0]], "row 2: has the same episode and step"),
        ([HEADER, "2,0,1,0,1,10,1,0", ROWS[1]], "row 2: ends its episode, which has further rows"),
        (["obs_0,obs_1,action,reward,done", "1,1,1,1,1"], "does not tell a real end from a time limit"),
        (["obs_0,action,reward", "1,1,1"], "observation has 2 numbers"),
        ([HEADER], "has no rows"),
    ],
)
def test_a_fault_is_named_with_its_row(lines, message):
    with pytest.raises(UserError, match=message):
        read(lines)


def balance(observation):
    return int(observation[2] + 0.3 * observation[3] > 0)


def test_minari_opens_what_is_recorded_and_it_replays_exactly(here):
    record("here:balance", Path("play"), 3, env="CartPole-v1", epsilon=0.8)
    env = gymnasium.make("CartPole-v1")
    for seed, episode in enumerate(minari.MinariDataset("play/data")):
        seen = [env.reset(seed=seed)[0], *(env.step(it)[0] for it in episode.actions)]
        assert np.array_equal(seen, episode.observations) and episode.terminations.tolist()[-2:] == [
            False,
            True,
        ]
    with pytest.raises(UserError, match="nothing is overwritten"):
        record("here:balance", Path("play"), 1, env="CartPole-v1")
    with pytest.raises(UserError, match="does not fit the environment"):
        learn("bc", "play", 10, "Acrobot-v1")


def write_bandit(folder, action_space, data_format="hdf5"):
    """Two steps. Random actions, of which the high ones pay in the second."""
    space, generator = spaces.Dict(time=spaces.Discrete(3)), np.random.default_rng(0)
    Path(folder).mkdir(parents=True)
    storage, episodes = (
        MinariStorage.new(Path(folder, "data").resolve(), space, action_space, data_format=data_format),
        [],
    )
    action_space.seed(int(generator.integers(9)))
    for _ in range(60):
        actions = np.array([action_space.sample() for _ in range(2)])
        flags = {"terminations": [False, True], "truncations": [False, False]}
        rewards = [0.0, float(actions[1].sum())]
        episodes.append(
            EpisodeBuffer(observations={"time": np.arange(3)}, actions=actions, rewards=rewards, **flags)
        )
    storage.update_episodes(episodes)


@pytest.mark.parametrize(
    ("algorithm", "is_continuous"),
    [("iql", False), pytest.param("iql", True, marks=slow), pytest.param("td3-bc", True, marks=slow)],
)
def test_better_actions_are_found_in_random_data_with_no_environment(monkeypatch, algorithm, is_continuous):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    write_bandit(
        "store/bandit-v0",
        spaces.Box(0, 2, (1,)) if is_continuous else spaces.Discrete(3),
        "arrow" if is_continuous else "hdf5",
    )
    run = learn(
        algorithm, "bandit-v0", 1000, network__hidden=[32], algorithm__lr=3e-3, algorithm__batch_size=64
    )
    assert np.ravel(rlplug.load(run.path).act({"time": 1}))[0] > 1.5
    assert run.summary["eval_return_mean"] is None and any(key.startswith("held_out_") for key in run.summary)
    with pytest.raises(UserError, match="from data alone"):
        rlplug.evaluate(run.path)


def test_a_clone_plays_as_its_teacher_resumes_exactly_and_survives_ppo(here):
    record("here:balance", Path("play"), 6, env="CartPole-v1", epsilon=0.1)
    changes = {"network__hidden": [32], "run__horizon": 600, "evaluation__episodes": 2}
    whole, half = (learn("bc", "play", steps, **changes) for steps in (600, 200))
    assert are_equal(
        whole.agent.state_dict(), rlplug.resume(half.path, {"run.steps": 600}, quiet=True).agent.state_dict()
    )
    assert whole.summary["held_out_agreement"] > 0.85
    assert rlplug.evaluate(whole.path, overrides={"env.id": "CartPole-v1"})["return_mean"] == 500
    changes = {
        "run.init_from": str(whole.path),
        "run.steps": 12_000,
        "run.target_return": None,
        "evaluation.episodes": 2,
    }
    tuned = rlplug.run("ppo", changes | {"evaluation.period": 4000}, quiet=True)
    assert {row["eval_return"] for row in tuned.metrics if "eval_return" in row} == {500}


def swing(observation):
    return np.float32([1.5 * observation[1]])


@slow
def test_sac_starts_with_the_actions_of_a_clone(here):
    record("here:swing", Path("play"), 5, env="Pendulum-v1")
    clone = learn("bc", "play", 500, "Pendulum-v1", network__hidden=[32])
    changes = {"run.init_from": str(clone.path), "run.steps": 800, "run.target_return": None}
    agent, seen = rlplug.run("sac", changes, quiet=True).agent, [[0, 1, 0], [0, -1, 0], [-1, 0, 1]]
    assert agent.act_many(seen) == pytest.approx(clone.agent.act_many(seen), abs=0.3)


def test_data_fills_a_buffer_first(make_learner):
    Path("log.csv").write_text("\n".join([HEADER, *ROWS]))
    changes = {
        "algorithm": {"name": "dqn", "n_step": 3, "gamma": 0.5},
        "data.path": "log.csv",
        "env.id": "real_envs:Cue",
    }
    learner = make_learner(**changes)
    learner.advance(0, 1)
    sample = learner.buffer.transitions.get(np.arange(4))
    assert sample["next", "reward"].flatten().tolist() == [20, 20, 50, 40]
    assert sample["next", "terminated"].flatten().tolist() == [True, True, False, False]
    with pytest.raises(UserError, match="should hold the data's 4 steps"):
        make_learner(**changes, buffer__capacity=3)
    with pytest.raises(UserError, match="only from its own play"):
        make_learner(data__path="log.csv")


def test_fitted_q_equals_value_iteration_on_a_covered_table():
    table = gymnasium.make("FrozenLake-v1").unwrapped.P
    rows = [
        f"{s},{a},{reward},{after},{int(end)}"
        for s in table
        for a in table[s]
        for _, after, reward, end in table[s][a] * (3 // len(table[s][a]))
    ]
    random.Random(0).shuffle(rows)
    Path("log.csv").write_text("\n".join(["obs,action,reward,next_obs,terminated", *rows]))
    settings = {"regressor": "sklearn.tree:DecisionTreeRegressor", "gamma": 0.8, "tolerance": 1e-6}
    run = learn("fitted-q", "log.csv", 500, "FrozenLake-v1", algorithm=settings)
    values = np.zeros((16, 4))
    for _ in range(200):
        values = np.array(
            [
                [
                    sum(p * (r + 0.8 * values[t].max() * (not end)) for p, t, r, end in table[s][a])
                    for a in range(4)
                ]
                for s in range(16)
            ]
        )
    assert run.summary["ended_by"] == "convergence"
    assert rlplug.load(run.path).action_values(np.arange(16)) == pytest.approx(values, abs=1e-4)


def test_neighbours_converge_where_a_linear_fit_diverges():
    """Each step doubles the state, and the second pays 1."""
    Path("log.csv").write_text(
        "\n".join(["obs,action,reward,next_obs", *(f"{x},0,{x - 1},{2 * x}" for x in (1, 2))])
    )
    regressors = (
        "sklearn.linear_model:LinearRegression",
        {"name": "sklearn.neighbors:KNeighborsRegressor", "n_neighbors": 1},
    )
    linear, near = (
        learn("fitted-q", "log.csv", 120, algorithm={"regressor": it, "gamma": 0.9, "held_out": 0})
        for it in regressors
    )
    assert linear.agent.value([2]) > 1e6
    assert near.summary["ended_by"] == "convergence" and near.agent.value([2]) == pytest.approx(10, abs=0.01)


def test_a_saved_regressor_runs_no_code():
    import skops.io

    Path("log.csv").write_text("\n".join([HEADER, *ROWS]))
    agent = learn("fitted-q", "log.csv", 2).agent
    hostile = torch.frombuffer(bytearray(skops.io.dumps([random.seed, print])), dtype=torch.uint8)
    with pytest.raises(ValueError, match="no class of scikit-learn"):
        agent.load_state_dict(agent.state_dict() | {"models": hostile})


def test_self_play_begins_from_recorded_games():
    Path("games.txt").write_text(
        "# the first player stacks the third column\n3131313\n\n3, 2, 3, 2, 3, 2 1-0\n"
    )
    tiny = {
        "env.id": "connect-four",
        "env.num_envs": 2,
        "env.opponent": "random",
        "run.steps": 2,
        "evaluation.episodes": 2,
    }
    tiny |= {"network": {"blocks": 0, "filters": 4}, "data.path": "games.txt", "run.target_return": None}
    tiny |= {"algorithm": {"simulations": 4, "record_updates": 80, "batch_size": 16, "symmetries": False}}
    agent = rlplug.run("alphazero", tiny, quiet=True).agent
    start = agent.game.new()
    assert (
        agent.probabilities(start.observation, mask=np.ones(7))[2] > 0.8
        and agent.value(start.observation, mask=np.ones(7)) > 0.5
    )
    Path("games.txt").write_text("3131\n")
    with pytest.raises(UserError, match="line 1: the game is not over"):
        rlplug.check("alphazero", tiny)


def test_sgf_is_read_along_its_main_line(make_setup):
    from rlplug_search.alphazero.records import read_positions

    game = make_setup(algorithm__name="uct", env={"id": "go", "size": 5}).environment
    Path("a.sgf").write_text(
        "(;GM[1]SZ[5]RE[W+R]C[a (note\\]];B[ae](;W[ea];B[])(;W[cc]))\n(;SZ[5]RE[B+1.5];B[cc])"
    )
    positions = read_positions("a.sgf", game)
    assert positions["move"].tolist() == [0, 24, 25, 12] and positions["value"].tolist() == [-1, 1, -1, 1]
