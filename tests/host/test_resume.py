import csv
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

import rlplug
import tiny_envs
from rlplug_buffers import columns

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
EARLY = {"learning_starts": 40, "batch_size": 8, "steps_per_update": 8}
SMALL = {"network": {"hidden": [8], "normalize": True}, "env__num_envs": 2, "env__max_episode_steps": 23}
CASES = {
    "a2c": {"algorithm": {"lr_schedule": "linear"}, "network__lstm": 4, "env__id": "Taxi-v4"},
    "ppo": {"algorithm": {"segment_steps": 16, "epochs": 2, "clip_schedule": "linear"}},
    "reinforce": {"algorithm": {"segment_steps": 4}, "env__id": "Pendulum-v1", "run__compile": "off"},
    "acer": {"algorithm": {"learning_starts": 40, "segment_steps": 5}, "buffer__capacity": 101},
    "rainbow": {"algorithm": EARLY | {"target_period": 70}, "buffer": {"capacity": 101, "variant": "rank"}},
    "sac": {"algorithm": EARLY, "env__id": "Pendulum-v1", "buffer__name": "prioritized"},
    "td3": {"algorithm": EARLY | {"policy_delay": 3}, "env__id": "Pendulum-v1"},
}


def learned(path):
    state = torch.load(Path(path, "checkpoints/latest.ckpt"), weights_only=True)
    tensors = {key: it for key, it in state["learner"]["algorithm"].items() if torch.is_tensor(it)}
    return {"steps": state["steps"], "optimizers": state["learner"]["optimizers"], **tensors}


def assert_same(first, second):
    torch.testing.assert_close(learned(first), learned(second), rtol=0, atol=0)


def column(path, name):
    with Path(path, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


@pytest.fixture
def signal_at(monkeypatch):
    """Sends this process SIGTERM at these steps of its training environments, counted across runs."""
    from rlplug_gymnasium.environment import GymnasiumEnv

    def arm(*numbers, copies=2):
        step, calls = GymnasiumEnv.step_arrays, iter(range(1, 10**9))

        def counted(self, actions):
            if self.num_envs == copies and next(calls) in numbers:
                signal.raise_signal(signal.SIGTERM)
            return step(self, actions)

        monkeypatch.setattr(GymnasiumEnv, "step_arrays", counted)

    return arm


def stopped(call, *args, **kwargs):
    with pytest.raises(rlplug.Stopped) as stop:
        call(*args, **kwargs)
    random.seed(), np.random.seed(), torch.seed()  # as in a new process
    return Path(stop.value.__notes__[-1].split()[-1])


@pytest.mark.parametrize("name", CASES)
def test_a_run_stopped_in_mid_segment_and_moved_ends_as_an_unbroken_one(train, signal_at, monkeypatch, name):
    monkeypatch.setattr(columns, "BLOCK_BYTES", 500)
    changes = SMALL | CASES[name] | {"algorithm__name": name, "algorithm__normalize_rewards": True}
    changes |= {"evaluation__period": 130, "evaluation__episodes": 1}
    whole = train(**changes)
    signal_at(43, 158)
    path = stopped(train, **changes).rename("moved")
    stopped(rlplug.resume, path, quiet=True)
    resumed = rlplug.resume(path, quiet=True)
    assert_same(whole.path, path)
    for key in ("steps", "updates", "eval_returns", "best_steps"):
        assert resumed.summary[key] == whole.summary[key]
    steps = column(path, "steps")
    assert steps == sorted(set(steps))
    assert set(column(whole.path, "steps")) <= set(steps)
    assert column(path, "eval_return") == column(whole.path, "eval_return")
    assert sum(column(path, "episodes")) == sum(column(whole.path, "episodes"))


def test_an_evaluation_that_a_signal_cut_short_is_made_up(train, signal_at):
    changes = SMALL | {"evaluation__period": 100, "evaluation__episodes": 3}
    whole = train(**changes)
    signal_at(2, copies=3)
    resumed = rlplug.resume(stopped(train, **changes), quiet=True)
    for name in ("steps", "eval_return", "entropy"):
        assert column(resumed.path, name) == pytest.approx(column(whole.path, name))


@pytest.mark.parametrize("subprocess", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_extended_run_equals_a_longer_one(train, subprocess):
    changes = SMALL | {
        "env__id": "tiny_envs:Drifting",
        "env__subprocess": subprocess,
        "evaluation__episodes": 1,
    }
    short, long = train(**changes, run__steps=130), train(**changes, run__steps=300)
    extended = rlplug.resume(short.path, {"run.steps": 300}, quiet=True)
    assert_same(extended.path, long.path)
    assert extended.summary["changes"] == [{"steps": 130, "key": "run.steps", "old": 130, "new": 300}]


class Forgetful(tiny_envs.Counter):
    def __getstate__(self):
        return vars(self) | {"total": 0}


class Global(tiny_envs.Counter):
    outside = 0

    def step(self, action):
        Global.outside += 1
        return super().step(action)[0], float(Global.outside % 7), False, False, {}


class Unpicklable(tiny_envs.Counter):
    def __init__(self):
        super().__init__()
        self.handle = (number for number in range(3))


@pytest.mark.parametrize("environment", [Forgetful, Global, Unpicklable])
def test_a_simulator_that_cannot_be_saved_restarts_and_no_transition_spans_the_gap(
    train, register, capsys, monkeypatch, environment
):
    from rlplug_buffers.storage import TransitionStorage

    changes = {"env__id": register(environment), "algorithm": {"name": "dqn", "n_step": 3, **EARLY}}
    path = train(**changes, run__steps=48, evaluation__max_steps=2).path
    samples, get = [], TransitionStorage.get
    monkeypatch.setattr(TransitionStorage, "get", lambda *it: samples.append(get(*it).clone()) or get(*it))
    rlplug.resume(path, {"run.steps": 64, "algorithm.steps_per_update": 0.25}, quiet=True)
    assert "episodes under way start anew" in capsys.readouterr().err
    seen = torch.cat(samples)
    assert (seen["observation"].max(), seen["next", "observation"].max()) == (47, 48)
    assert torch.equal(seen["next", "observation"] - seen["observation"], seen["steps_to_next_obs"])


def test_only_new_blocks_of_a_buffer_are_written_and_old_ones_go(train, register, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_BYTES", 36 * 36 * 20)
    env_id = register(
        observation_space=spaces.Box(0, 255, (36, 36), np.uint8), action_space=spaces.Discrete(2), target=0
    )
    changes = {"env__id": env_id, "algorithm": {"name": "dqn", **EARLY}, "buffer__capacity": 99}
    changes |= {"network": {"name": "mlp", "hidden": []}}
    path = train(**changes, run__steps=108).path

    def blocks():
        return {it.name: it.stat().st_mtime_ns for it in path.glob("checkpoints/parts/block-*")}

    before = blocks()
    rlplug.resume(path, {"run.steps": 128}, quiet=True)
    assert (len(before), len(blocks()), len(before.items() & blocks().items())) == (5, 5, 3)
    assert_same(path, train(**changes, run__steps=128).path)


def test_a_changed_setting_takes_effect_and_no_schedule_rewinds(train):
    path = train(algorithm__lr_schedule="linear").path
    with pytest.raises(rlplug.UserError, match="lr_schedule: takes lr to 0 at step 400"):
        rlplug.resume(path, {"run.steps": 800})
    with pytest.raises(rlplug.UserError, match="lr_schedule: takes lr to 0 at step 400"):
        rlplug.run(path / "recipe.toml", {"run.steps": 800})
    changes = {"run.steps": 800, "algorithm": {"entropy_weight": 0.5, "lr_schedule": "constant", "lr": 1e-6}}
    run = rlplug.resume(path, changes, quiet=True)
    assert column(path, "lr") == sorted(column(path, "lr"), reverse=True)
    assert run.metrics[-1]["loss_entropy"] == pytest.approx(-0.5 * run.metrics[-1]["entropy"])
    assert "entropy_weight = 0.5" in (path / "recipe.toml").read_text()


def test_what_cannot_change_is_refused_and_nothing_is_lost(train):
    path = train().path
    before = {it: it.read_bytes() for it in path.rglob("*") if it.is_file()}
    changes = {"run.seed": 1, "run.horizon": 999, "network.hidden": [3], "env.id": "Acrobot-v1"}
    changes |= {"algorithm.name": "ppo", "algorithm.optimizer": "sgd", "algorithm.shared_trunk": True}
    for key, value in changes.items():
        with pytest.raises(rlplug.UserError, match=f"{key}: .*cannot change|does not fit"):
            rlplug.resume(path, {key: value, "run.steps": 800}, quiet=True)
    assert rlplug.resume(path, quiet=True).summary["steps"] == 400
    assert {it: it.read_bytes() for it in path.rglob("*") if it.is_file()} == before


def test_the_same_call_starts_continues_or_finds_the_run_finished(signal_at):
    def again(**more):
        changes = {"run.steps": 400, "env.num_envs": 2, "evaluation.episodes": 1, "run.compile": "auto"}
        return rlplug.run("a2c", changes | more, out="run", resume=True, quiet=True)

    signal_at(30)
    stopped(again)
    finished = again(**{"algorithm.gamma": 0.9}).summary
    assert [change["key"] for change in finished["changes"]] == ["algorithm.gamma"]
    assert again(**{"algorithm.gamma": 0.9}).summary == finished
    assert again().summary["changes"][-1]["new"] == 0.99
    with pytest.raises(rlplug.UserError, match="holds another run"):
        rlplug.run("dqn", out="run", resume=True)


@pytest.mark.slow
def test_asynchronous_workers_resume_with_their_buffers_and_fewer_keep_the_agent(train, capsys):
    changes = {"algorithm": {"name": "dqn", **EARLY}, "runner": {"name": "hogwild", "workers": 2}}
    path = train(**changes, run__steps=3000).path

    def stored():
        learners = torch.load(path / "checkpoints/latest.ckpt")["learners"]
        return [it["state"]["buffer"]["_storage"]["total"] for it in learners if it["state"]["buffer"]]

    weights, steps = learned(path)["optimizers"], learned(path)["steps"]
    rlplug.resume(path, {"evaluation.episodes": 3}, quiet=True)
    assert (len(stored()), sum(stored())) == (2, steps)
    rlplug.resume(path, {"runner.workers": 1, "run.steps": steps + 40}, quiet=True)
    assert "had 2 workers or ranks, and now has 1" in capsys.readouterr().err
    assert stored() == [40]  # and its warm-up has let no update through
    torch.testing.assert_close(learned(path)["optimizers"], weights, rtol=0, atol=0)


def test_a_new_run_starts_from_anothers_agent_with_its_targets(train):
    first = train(algorithm={"name": "dqn", **EARLY})
    second = train(algorithm__name="dqn", run={"init_from": str(first.path), "seed": 5, "steps": 4})
    torch.testing.assert_close(second.agent.state_dict(), first.agent.state_dict())
    state = learned(second.path)
    targets = [key for key in state if "target_value_network" in key]
    assert targets
    assert all(torch.equal(state[key], state[key.replace("target_", "")]) for key in targets)
    with pytest.raises(rlplug.UserError, match=r"run\.init_from: its agent has another network"):
        train(run__init_from=str(first.path))


EVIL = "import pathlib\npathlib.Path('ran').touch()\nfrom tiny_envs import Chain\n"


def test_someone_elses_run_imports_and_unpickles_nothing_without_trust(train, monkeypatch, capsys):
    Path("their_env.py").write_text(EVIL)
    named, plain = train(env__id="their_env:Chain").path, train().path
    assert rlplug.evaluate(named)["return_mean"] == 1
    Path("ran").unlink()
    del sys.modules["their_env"]
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another user").resolve()))
    for call in (rlplug.evaluate, rlplug.resume):
        with pytest.raises(rlplug.UserError, match=r"'their_env:Chain'.*--trust"):
            call(named)
    assert rlplug.load(named).act([1, 0]) in (0, 1)
    (simulator,) = plain.glob("checkpoints/parts/*.pickle")
    simulator.write_bytes(b"ctheir_env\nChain\n.")
    rlplug.resume(plain, {"run.steps": 440}, quiet=True)
    assert "needs --trust" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert rlplug.evaluate(named, trust=True)["return_mean"] == 1
    assert Path("ran").exists()


def test_ones_own_run_is_not_trusted_once_it_names_other_code(train):
    path = train().path / "checkpoints/best.ckpt"
    contents = torch.load(path)
    for change in (
        {"plugin_files": ["theirs.py"]},
        {"recipe": contents["recipe"] | {"evaluation": {"env": {"ID": "os:x"}}}},
    ):
        torch.save(contents | change, path)
        with pytest.raises(rlplug.UserError, match="--trust"):
            rlplug.evaluate(path.parents[1])


def test_a_flipped_bit_in_a_checkpoint_is_found(train):
    path = train().path / "checkpoints/latest.ckpt"
    content = bytearray(path.read_bytes())
    content[content.index(learned(path.parents[1])["optimizers"][0]["weights"].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(content)
    with pytest.raises(rlplug.UserError, match="is damaged"):
        rlplug.resume(path.parents[1])


@posix
def test_a_full_disk_fails_the_run_and_keeps_the_last_checkpoint(train):
    import resource

    path = train().path
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large") as failure:
            rlplug.resume(path, {"run.steps": 800}, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "failed after step 400" in failure.value.__notes__[0]
    assert json.loads((path / "summary.json").read_text())["status"] == "failed"
    assert rlplug.resume(path, {"run.steps": 800}, quiet=True).summary["steps"] == 800


@posix
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_hang_ends_the_run(train, workers):
    hanging = {"fail_at": 200, "failure": "hang", "only_in_workers_of": os.getpid() * (workers - 1)}
    changes = {"algorithm__name": "a3c", "runner__workers": workers, "evaluation__period": 0}
    with pytest.raises(
        rlplug.TrainingError, match="Worker 1 does not answer" if workers > 1 else "(?s)hung.*sleep"
    ):
        train(
            **changes,
            env={"id": "Counter-v0", "kwargs": hanging},
            run={"steps": 10**7, "hang_minutes": 0.04, "compile": "trace"},
        )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"env__num_envs": 10**9}, "env.num_envs: .*too many"),
        ({"algorithm__segment_steps": 10**11}, "algorithm.segment_steps: .*GB"),
        ({"network__hidden": [65_536] * 9}, "network.hidden: .*too many"),
    ],
)
def test_what_cannot_fit_is_refused(train, changes, expected):
    with pytest.raises(rlplug.UserError, match=expected):
        train(**changes)


@posix
@pytest.mark.slow
def test_a_signal_is_answered_in_mid_segment_and_the_folder_has_one_writer(shell):
    slow = "--set env.id=tiny_envs:Counter --set env.kwargs.seconds=0.05 --set algorithm.segment_steps=9999"
    process = shell.start(f"run ppo --out run {slow}")
    assert process.stdout.readline().startswith("Training")
    assert "in use by another rlplug" in shell("run ppo --out run --resume", code=2).stderr
    process.send_signal(signal.SIGUSR1)
    errors = process.communicate(timeout=60)[1]  # the segment would take over an hour
    assert (process.returncode, errors.splitlines()[-1].endswith("rlplug resume run")) == (
        128 + signal.SIGUSR1,
        True,
    )


@posix
@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(shell):
    changes = {"run.steps": 6000, "run.checkpoint_minutes": 1e-9, "evaluation.episodes": 1, "run.threads": 1}
    whole = rlplug.run("rainbow", changes | {"trainer.accelerator": "cpu"}, quiet=True)
    shutil.copy(whole.path / "recipe.toml", "job.toml")
    moments = random.Random(0)
    for _ in range(2):  # it saves after every chunk, so it is often killed in mid-write
        process = shell.start("run job.toml --out run --resume")
        process.stdout.readline()
        time.sleep(moments.uniform(0.3, 1.2))
        psutil.Process(process.pid).kill()
        process.communicate()
    shell("run job.toml --out run --resume")
    assert_same("run", whole.path)
    assert column("run", "steps") == column(whole.path, "steps")
    assert not list(Path("run").rglob("*.partial"))


def test_resume_starts_over_only_where_nothing_would_be_lost(train):
    with pytest.raises(OSError, match="caught fire"):
        train(env={"id": "Counter-v0", "kwargs": {"fail_at": 3}})
    (path,) = Path("runs").iterdir()
    short = {"run.steps": 80, "evaluation.episodes": 1}
    assert rlplug.run("a2c", short, out=path, resume=True, quiet=True).summary["status"] == "finished"
    (path / "checkpoints/latest.ckpt").unlink()
    Path("project/checkpoints").mkdir(parents=True)
    Path("project/metrics.csv").write_text("mine")
    for folder in (path, "project"):
        with pytest.raises(rlplug.UserError, match="not overwritten"):
            rlplug.run("a2c", short, out=folder, resume=True)


def test_a_pickle_swapped_into_ones_own_run_is_not_read(train, capsys):
    path = train().path
    (simulator,) = path.glob("checkpoints/parts/*.pickle")
    simulator.write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    rlplug.resume(path, {"run.steps": 440}, quiet=True)
    assert "needs --trust" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_passing_an_environment_vouches_for_nothing_else(train):
    path = train().path / "checkpoints/latest.ckpt"
    contents = torch.load(path)
    for table, change, expected in (
        ("env", {"id": "theirs:W", "wrappers": ["theirs:W"]}, "--trust"),
        ("evaluation", {"env": {"wrappers": {"theirs:W"}}}, "damaged"),
    ):
        torch.save(contents | {"recipe": contents["recipe"] | {table: change}}, path)
        with pytest.raises(rlplug.UserError, match=expected):
            rlplug.resume(path.parents[1], env=tiny_envs.Chain)


def test_the_best_agent_is_never_a_stale_one(train, signal_at):
    changes = {"env": {"id": "Chain-v0", "num_envs": 2}, "evaluation__episodes": 1, "run__steps": 150}
    signal_at(75, 75 + 75 + 10)
    last_chunk = stopped(train, **changes, evaluation__period=100)
    assert rlplug.resume(last_chunk, quiet=True).summary["best_steps"] == 150
    extended = stopped(
        rlplug.resume, train(**changes, evaluation__period=0).path, {"run.steps": 400}, quiet=True
    )
    assert rlplug.evaluate(extended)["steps"] == 170


def test_a_key_that_has_left_an_inner_table_is_a_change():
    tables = {"algorithm": {"name": "a2c"}, "env": {"id": "Chain-v0"}, "run": {"steps": 40}}
    rlplug.run(tables, {"env.kwargs.actions": 2}, out="run", quiet=True)
    with pytest.raises(rlplug.UserError, match=r"env\.kwargs: cannot change"):
        rlplug.run(tables, {"env.kwargs": {}}, out="run", resume=True)


def test_a_run_that_fails_before_its_second_checkpoint_resumes_exactly_from_its_first(train, monkeypatch):
    whole = train(run__defaults="suited")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(rlplug.GradientLearner, "update", lambda *_: 1 / 0)
        rlplug.run(whole.path / "recipe.toml", out="broken", quiet=True)
    resumed = rlplug.resume("broken", quiet=True)
    torch.testing.assert_close(resumed.agent.state_dict(), whole.agent.state_dict(), rtol=0, atol=0)
