"""Under the defaults nothing runs unasked, leaks, is lost, or passes for what it is not."""

import json
import resource
import shutil
import sys
from datetime import date
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

import rlplug
import user_envs
from conftest import BASE, QUICK, TESTS
from rlplug import AlgorithmPlugin, TrainingError, UserError, shareable
from rlplug_actor_critic import ActorCriticSettings
from rlplug_actor_critic.algorithm import ActorCritic
from rlplug_report.command import report

TRAP = "import pathlib; pathlib.Path(__file__).with_name('ran').touch()"


def contents(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"
    }


def train_as(algorithm, **options):
    defaults = {"network": {}, "runner": {"name": "sync"}}
    record = AlgorithmPlugin(
        name="mine",
        summary="",
        settings=ActorCriticSettings,
        implementation=algorithm,
        actions=("discrete",),
        defaults=defaults,
    )
    return rlplug.run(BASE, QUICK | {"algorithm.name": "mine"}, plugins=[record], quiet=True, **options)


@pytest.mark.slow
def test_nothing_in_someone_elses_folder_runs_in_any_process(train, shell, monkeypatch):
    env = {"id": "CartPole-v1", "num_envs": 1, "subprocess": True, "wrappers": ["FlattenObservation"]}
    path = train(
        algorithm__name="a3c", runner__workers=2, env=env, run__steps=20, evaluation__episodes=1
    ).path
    for module in ("multiprocessing", "random", "rlplug", "org", "jax", "sitecustomize"):
        (path / f"{module}.py").write_text(TRAP)
    Path("precious").write_text("mine")
    (path / "recipe.toml.partial").symlink_to(Path("precious").resolve())
    shell.environment["XDG_CONFIG_HOME"] = str(Path("another user").resolve())
    monkeypatch.chdir(path)
    shell("resume . --set run.steps=40")
    assert not Path("ran").exists()
    assert Path("../../precious").read_text() == "mine"


def test_a_name_that_is_installed_does_not_put_the_current_folder_on_the_path():
    rlplug.check("a2c", {"env": {"id": "user_envs:Signal", "wrappers": ["FlattenObservation"]}})
    assert str(Path.cwd()) not in sys.path


def test_no_command_trains_over_an_agent_that_it_cannot_continue():
    folder = shutil.copytree(TESTS / "formats/1/a2c-lstm", Path("run"))
    before = contents(folder)
    with pytest.raises(UserError, match=r"not overwritten.*init_from"):
        rlplug.resume(folder)
    with pytest.raises(UserError, match="not overwritten"):
        rlplug.run(folder / "recipe.toml", out=folder, resume=True)
    assert contents(folder) == before


class Hoarder(ActorCritic):
    kept = {"table": np.arange(3.0), "done": np.True_, np.int64(2): date(2024, 2, 29)}  # noqa: RUF012

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        Hoarder.restored = state


def test_numpy_state_comes_back_and_what_could_not_is_refused_at_once(monkeypatch):
    path = train_as(Hoarder, out="run").path
    torch.load(path / "checkpoints/latest.ckpt", weights_only=True)
    (path / "summary.json").unlink()
    train_as(Hoarder, out="run", resume=True)
    np.testing.assert_equal(Hoarder.restored, Hoarder.kept)
    assert isinstance(Hoarder.restored["table"], np.ndarray)
    monkeypatch.setattr(Hoarder, "kept", {"luck": np.random.default_rng()})
    with pytest.raises(TrainingError, match=r"\['luck'\] cannot be saved: it is a Generator"):
        train_as(Hoarder, out="other")
    assert rlplug.RunRecord("other").summary["steps"] == 0


def test_infinity_and_dates_are_stored_as_they_are(train):
    kwargs = {"high": float("inf"), "since": date(2024, 2, 29)}
    run = train(env={"id": "user_envs:Signal", "kwargs": kwargs})
    assert rlplug.resume(run.path, {"run.steps": 440}, quiet=True).recipe["env"]["kwargs"] == kwargs


def test_a_damaged_block_of_a_buffer_is_detected(train):
    path = train(algorithm__name="dqn").path
    block = next(path.glob("checkpoints/parts/*.npy"))
    block.write_bytes(block.read_bytes()[:-512] + bytes(512))
    with pytest.raises(UserError, match=r"\.npy is damaged"):
        rlplug.resume(path, {"run.steps": 500})
    assert rlplug.RunRecord(path).summary["status"] == "finished"


def test_free_form_text_stays_out_of_reports_and_loggers(train):
    for index, phrase in enumerate(["hunter2", "swordfish"]):
        kwargs = {"phrase": phrase, "mass": 0.25, "account": {"pin": 987654}, "hosts": [{"name": phrase}]}
        logger = {"name": "CSVLogger", "save_dir": "logged", "version": index}
        train(env={"id": "user_envs:Signal", "kwargs": kwargs}, trainer__logger=logger)
    report([Path("runs")], [Path("logged/it.html"), Path("logged/it.csv"), Path("logged/it.svg")])
    shared = b"".join(contents("logged").values()).decode()
    assert [it for it in ("hunter2", "swordfish", "987654") if it in shared] == []
    assert "mass: 0.25" in shared and "phrase = (hidden) #2" in shared


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("env.database", "pg://me:pw@host/db?key=k", "pg://(hidden)@host/db?(hidden)"),
        ("env.api_key", "abc", "(hidden)"),
        ("env.opponent", ["uct:10", "gtp:ssh -p pw host"], ["uct:10", "gtp:ssh (hidden)"]),
        ("evaluation.env.opponent", "random", "random"),
        (
            "env.wrappers",
            [{"name": "Clip", "top": 1, "to": "x"}],
            [{"name": "Clip", "top": 1, "to": "(hidden)"}],
        ),
        ("env.kwargs.token", {"env": "TOKEN"}, {"env": "TOKEN"}),
    ],
)
def test_what_counts_as_private(key, value, shown):
    assert shareable(key, value) == shown


def test_the_value_of_an_environment_variable_is_never_written(train, monkeypatch):
    env = {"id": "user_envs:Guarded", "kwargs": {"login": {"token": {"env": "SIM_TOKEN"}}}}
    with pytest.raises(UserError, match=r"env.kwargs: .* SIM_TOKEN, which is not set"):
        train(env=env)
    monkeypatch.setenv("SIM_TOKEN", "open barley")
    with pytest.raises(UserError, match=r"\$SIM_TOKEN is refused"):
        train(env=env)
    monkeypatch.setenv("SIM_TOKEN", "open sesame")
    path = train(env=env).path
    rlplug.resume(path, {"run.steps": 440}, quiet=True)
    assert [file for file, content in contents(path).items() if b"sesame" in content] == []
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another user").resolve()))
    with pytest.raises(UserError, match=r"SIM_TOKEN.*--trust"):
        rlplug.evaluate(path)


def test_a_target_goes_with_its_task():
    def target(recipe, overrides=None, **more):
        return rlplug.check(recipe, overrides, **more).recipe["run"].get("target_return")

    Path("mine.toml").write_text('extends = "ppo"\n[env]\nid = "Acrobot-v1"')
    assert target("ppo") == target("ppo", {"env.id": "cartpole-v1"}) == 500
    assert target("ppo", {"env.id": "Acrobot-v1"}) is target("ppo", env=user_envs.Signal) is None
    assert target("mine.toml") is None
    assert target("ppo", {"run.target_return": 7, "env.id": "Acrobot-v1"}) == 7
    assert target("ppo", {"run.target_return": 7}, env=user_envs.Signal) == 7


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "run.steps"),
        ({"run__minutes": 1e-9}, "run.minutes"),
        ({"run__target_return": 1, "evaluation__period": 80}, "run.target_return"),
        (
            {
                "trainer__callbacks": {"name": "EarlyStopping", "monitor": "steps", "patience": 1},
                "evaluation__period": 40,
            },
            "callback",
        ),
    ],
)
def test_a_run_says_what_ended_it(train, changes, cause):
    assert train(**changes).summary["ended_by"] == cause


def test_a_setting_for_an_evaluation_is_obeyed_or_refused(train):
    path = train(env__id="user_envs:Signal", evaluation__env={"max_episode_steps": 5}).path
    for limit, length in ((3, 3), ("none", 8)):
        assert rlplug.evaluate(path, overrides={"env.max_episode_steps": limit})["length_mean"] == length
    with pytest.raises(UserError, match=r"run.steps: is for training"):
        rlplug.evaluate(path, overrides={"run.steps": 5})


@pytest.mark.parametrize("scales_rewards", [True, False])
def test_a_new_run_starts_from_an_agent_with_other_normalisers(train, scales_rewards):
    source = train(algorithm__normalize_rewards=scales_rewards, network__normalize=True)
    for changes in ({}, {"algorithm__normalize_rewards": not scales_rewards}):
        run = train(run__init_from=source.path, run__steps=40, algorithm__lr=1e-9, **changes)
        assert run.recipe["network"]["normalize"]
        assert run.recipe["algorithm"]["normalize_rewards"] == (scales_rewards != bool(changes))
        weights = [key for key in source.agent.state_dict() if key.endswith("weight")]
        torch.testing.assert_close(*([it.agent.state_dict()[key] for key in weights] for it in (run, source)))


class Chatty(ActorCritic):
    def learn(self, batch, learner):
        learner.log("pay", batch["next", "reward"].mean())
        learner.log("odd\x1b[2J\nname", np.float32([3]))
        learner.update(batch)


class Logging(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("each_chunk", torch.tensor(2.0))
        trainer.logger.log_metrics({"direct": 4})

    def on_validation_end(self, trainer, module):
        self.log_dict({"twice": 2 * trainer.callback_metrics["eval_return"]})


def test_whatever_is_logged_is_a_number_in_its_row(train):
    assert {(row["pay"], row[r"odd\x1b[2J\nname"]) for row in train_as(Chatty).metrics} == {(1, 3)}
    sys.modules["logging_callback"] = sys.modules[__name__]
    run = train(trainer__callbacks="logging_callback:Logging", evaluation__period=200)
    assert len((run.path / "metrics.csv").read_text().splitlines()) == 1 + len(run.metrics) == 5
    assert {(row["each_chunk"], row["direct"]) for row in run.metrics} == {(2, 4)}
    assert [row["twice"] / row["eval_return"] for row in run.metrics if "twice" in row] == [2, 2]


def test_metrics_that_a_spreadsheet_saved_again_are_continued_or_left_alone(train):
    run = train()
    rows, file = run.metrics, run.path / "metrics.csv"
    saved = "\ufeff" + file.read_text().replace(",", ";").replace(".", ",").replace("\n", "\r\n").strip()
    file.write_text(saved.replace(";120;", ";") + "\r\nmean;;;")
    before = contents(run.path)
    with pytest.raises(UserError, match=r"metrics.csv, row 6"):
        rlplug.resume(run.path, {"run.steps": 600})
    assert contents(run.path) == before
    file.write_text(saved)
    assert rlplug.resume(run.path, {"run.steps": 600}, quiet=True).metrics[: len(rows)] == rows


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("ppo", "network.lstm", 1e6),
        ("ppo", "network.hidden", [8] * 100_000),
        ("ppo", "network.hidden", [65_536] * 200),
        ("rainbow", "algorithm.atoms", 1e9),
        ("dqn", "algorithm.batch_size", 1e10),
        ("alphazero", "algorithm.batch_size", 1e10),
        ("alphazero", "algorithm.head_filters", [10**11, 1]),
        ("ppo", "evaluation.env.num_envs", 1e9),
        ("a3c", "runner.workers", 100_000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_size_that_cannot_fit_is_refused_by_name(recipe, key, value):
    with pytest.raises(UserError, match=f"^overrides: {key}"):
        rlplug.check(recipe, {key: value})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a = " + "[" * 2000 + "]" * 2000, "nested at most 32"),
        ("a = " + "{a=" * 40 + "1" + "}" * 40, "nested at most 32"),
        ("a." * 400_000 + "a = 1", "nested at most 32"),
        ("a =\u00a01", r"line 2.* no-break space \(U\+00A0\)"),
        ("a = " + "9" * 5000, "not valid TOML"),
    ],
    ids=range(5),
)
def test_a_recipe_that_cannot_be_read_names_the_cause(line, cause):
    Path("mine.toml").write_text(f"[env.kwargs]\n{line}")
    with pytest.raises(UserError, match=cause):
        rlplug.check("mine.toml")


def test_a_program_that_does_not_speak_gtp_is_refused():
    with pytest.raises(UserError, match=r"env.opponent: 'cat' answers 'boardsize 5' with 'boardsize 5'"):
        rlplug.check("uct", {"env": {"id": "go", "size": 5, "opponent": "gtp:cat"}})


def test_control_characters_stay_text(capsys):
    class Loud(user_envs.Signal):
        def step(self, action):
            return *super().step(action)[:4], {"a\x1b[31m": 1}

    Loud.__qualname__ = "Loud\x1b[2J"
    run = rlplug.run(BASE, QUICK | {"env.log_info": ["a\x1b[31m"], "env.kwargs.b\x1b": 1}, env=Loud)
    report([run.path], [Path("it.svg"), Path("it.html"), Path("it.csv")], r"info_a\x1b[31m")
    ElementTree.parse("it.svg")
    shown = capsys.readouterr().out + Path("it.html").read_text() + Path("it.csv").read_text()
    assert "\x1b" not in shown and r"Loud\x1b[2J" in shown and r"a\x1b[31m" in shown


def test_a_name_with_separate_accents_is_found():
    Path("accented.py").write_text("import user_envs\ndef café(durée): return user_envs.Signal()", "utf-8")
    plan = rlplug.check("a2c", {"env": {"id": "accented:cafe\u0301", "kwargs": {"dure\u0301e": 1}}})
    assert plan.recipe["network"]["name"] == "mlp"


class Mover(ActorCritic):
    def learn(self, batch, learner):
        if learner.steps == 200:
            Path("run").rename("moved")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_folder_that_is_renamed_in_training_is_named_and_can_be_resumed():
    with pytest.raises(TrainingError, match="run was moved, renamed or deleted"):
        train_as(Mover, out="run")
    assert not Path("run").exists()
    assert train_as(ActorCritic, out="moved", resume=True).summary["steps"] == 400


def test_a_limit_on_the_size_of_files_is_named(shell):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    process = shell.start("run dqn --out run", preexec_fn=limit)
    message = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in message
    assert "latest.ckpt: File too large, beyond the limit on a file's size" in message
    assert json.loads(Path("run/summary.json").read_bytes())["ended_by"] == "error"


def test_no_time_is_estimated_before_there_is_a_rate(monkeypatch, capsys):
    monkeypatch.setattr("rlplug.training.progress.LINE_SECONDS", 0)
    monkeypatch.setattr("rlplug.training.progress.LEAST_SECONDS_FOR_A_RATE", float("inf"))
    rlplug.run(BASE, QUICK)
    assert " left" not in (shown := capsys.readouterr().out) and "400 steps | return" in shown
