import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rlplug
import tiny_envs
from rlplug.runs import run_folder
from rlplug.runs.checkpoints import write_checkpoint
from rlplug.training.progress import learning_curve


def weights(run, checkpoint="latest"):
    state = rlplug.load(run.path, checkpoint).state_dict()
    return torch.cat([tensor.flatten() for tensor in state.values()])


def test_a_saved_recipe_repeats_its_run_whatever_is_evaluated_or_logged(train):
    first = train(run__steps=2000, evaluation__period=300, evaluation__deterministic=False)
    changes = {"evaluation.period": 0, "run.log_period": 777}
    assert torch.equal(weights(first), weights(rlplug.run(first.path / "recipe.toml", changes, quiet=True)))
    assert not torch.equal(weights(first), weights(train(run__steps=2000, run__seed=1)))


def test_a_budget_below_one_batch_takes_one_batch(train):
    run = train(run__steps=1)
    assert (run.summary["steps"], run.summary["updates"], len(run.metrics)) == (40, 1, 1)


def test_a_run_with_no_finished_episode_still_ends_with_a_score(train):
    run = train(env__id="Counter-v0", evaluation__max_steps=30)
    assert all("episode_return" not in row for row in run.metrics)
    assert (run.summary["eval_return_mean"], run.summary["eval_episodes_cut"]) == (30, 2)
    assert learning_curve(run.metrics) == "No training episode finished."


def test_the_first_limit_ends_the_run(train):
    chain = {"env__id": "Chain-v0", "run__steps": 100_000}
    assert train(**chain, run__target_return=1, evaluation__period=200).summary["steps"] == 200
    assert train(**chain, run__minutes=1e-9).summary["steps"] == 40


def test_load_gives_the_best_agent_which_need_not_be_the_last(train):
    run = train(run__steps=4000, evaluation__period=400, algorithm__lr=0.3)
    scores = {row["steps"]: row["eval_return"] for row in run.metrics if "eval_return" in row}
    assert len(scores) == 10
    assert scores[run.summary["best_steps"]] == max(scores.values())
    assert run.summary["best_steps"] == 4000 or not torch.equal(weights(run, None), weights(run))


def test_runs_started_in_the_same_second_get_folders_of_their_own():
    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(lambda _: run_folder.create(None, "a3c-ALE/Pong", ExitStack()), range(8)))
    assert len(folders) == 8
    assert {folder.parent for folder in folders} == {Path("runs")}


def test_an_existing_run_is_never_overwritten(train):
    path = train().path
    before = (path / "summary.json").read_bytes()
    with pytest.raises(rlplug.UserError, match="already holds a run"):
        rlplug.run("a2c", out=path)
    assert (path / "summary.json").read_bytes() == before


def test_a_failed_write_keeps_the_old_checkpoint(tmp_path):
    path = tmp_path / "latest.ckpt"
    write_checkpoint(path, {"steps": 1})
    with pytest.raises(rlplug.TrainingError, match=r"\['steps'\] cannot be saved: it is a generator"):
        write_checkpoint(path, {"steps": (step for step in [2])})
    assert (torch.load(path)["steps"], list(tmp_path.iterdir())) == (1, [path])


def test_a_damaged_or_newer_checkpoint_is_explained(train):
    path = train().path
    torch.save({"format_version": 99}, path / "checkpoints/best.ckpt")
    (path / "checkpoints/latest.ckpt").write_bytes(b"PK")
    with pytest.raises(rlplug.UserError, match="has format 99"):
        rlplug.load(path)
    with pytest.raises(rlplug.UserError, match="is damaged"):
        rlplug.load(path, "latest")


WORKER = {"algorithm__name": "a3c", "runner__workers": 2, "env__kwargs__only_in_workers_of": os.getpid()}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "caught fire"),
        ({"env__kwargs__failure": "nan"}, "a reward that is NaN"),
        (WORKER, "(?s)Worker 1 failed.*caught fire"),
        (WORKER | {"env__kwargs__failure": "exit"}, "Worker 1 died with exit code 7"),
    ],
)
def test_a_failure_ends_the_run_with_its_cause(train, changes, expected):
    with pytest.raises((OSError, rlplug.TrainingError), match=expected):
        train(
            env__id="Counter-v0", env__kwargs__fail_at=20, run__steps=10**6, evaluation__period=0, **changes
        )
    (path,) = Path("runs").glob("*/summary.json")
    assert json.loads(path.read_text())["status"] == "failed"


def test_a_run_leaves_the_process_as_it_was_and_closes_every_environment(train, register):
    opened = []

    class Tracked(tiny_envs.Chain):
        def __init__(self):
            super().__init__()
            opened.append(self)

        def close(self):
            opened.remove(self)

    def state():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), torch.get_num_threads()

    before = state()
    train(env__id=register(Tracked), run__threads=2)
    assert (state(), opened) == (before, [])


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_own_environment_reaches_the_workers():
    Path("script.py").write_text(
        Path(tiny_envs.__file__).read_text()
        + "\nimport rlplug\nprint('started')\n"
        + "run = rlplug.run('a3c', {'env.id': 'Chain-v0', 'run.steps': 500}, quiet=True)\n"
        + "print(run.summary['eval_return_mean'])\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["started", "1.0"], done.stderr


def test_evaluation_does_not_favour_short_episodes(train, register):
    class ByParity(tiny_envs.Counter):
        def reset(self, *, seed=None, options=None):
            self.length = getattr(self, "length", 1) if seed is None else (1, 100)[seed % 2]
            return super().reset(seed=seed)

        def step(self, action):
            count = super().step(action)[0]
            return count, 1.0, count[0] == self.length, False, {}

    assert train(env__id=register(ByParity), evaluation__episodes=24).summary["eval_length_mean"] == 50.5


def test_evaluation_can_change_the_environment(train):
    run = train(env__id="Counter-v0", env__max_episode_steps=3, evaluation__env={"max_episode_steps": 8})
    assert ({row["episode_return"] for row in run.metrics}, run.summary["eval_return_mean"]) == ({3}, 8)


def test_an_agent_takes_raw_observations_masks_and_a_choice_of_greed(train):
    agent = rlplug.load(train(run__steps=1).path)
    observation, _ = gymnasium.make("CartPole-v1").reset(seed=0)
    assert len({agent.act(observation) for _ in range(30)}) == 1
    assert {agent.act(observation, deterministic=False) for _ in range(60)} == {0, 1}
    for greedy in (True, False):
        assert {agent.act(observation, mask=[0, 1], deterministic=greedy) for _ in range(20)} == {1}
        assert {agent.act(observation, mask=[1, 0], deterministic=greedy) for _ in range(20)} == {0}
    assert type(agent.value(list(observation))) is float
    with pytest.raises(ValueError, match="Expected one observation"):
        agent.act(np.zeros(1))
    with pytest.raises(ValueError, match="at least one true"):
        agent.act(observation, mask=[0, 0])


def test_the_learning_curve_places_each_return():
    rows = [{"steps": steps, "episode_return": score} for steps, score in ((10, 0), (20, 5), (30, 10))]
    assert learning_curve(rows, width=3, height=3).splitlines()[1:4] == ["10.0 |  *", "     | *", " 0.0 |*"]
