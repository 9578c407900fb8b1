"""Packages from outside, found through real entry points by the installed command."""

import csv
import inspect
import json
import math
import re
from pathlib import Path

import pytest
import torch

from rlplug.plugins import hooks

SOURCE = Path(__file__).with_name("outside_plugin.py").read_text()
CLASH = """
import rlplug

@rlplug.hookimpl
def rlplug_algorithms():
    yield rlplug.AlgorithmPlugin(name="a3c", summary="", implementation="x:y", actions=())
"""
MANUAL = Path(__file__).parents[2].joinpath("docs/plugins.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n# (\w+)\.py\n(.*?)```(.*?)```sh\n(.*?)```", MANUAL, re.DOTALL)
SPY = "run a2c --out run --set algorithm.name=spy --set run.steps=3200 --set trainer.accelerator=cpu"
SPY += " --set run.defaults=plain --set env.num_envs=16"


@pytest.fixture
def outside(shell):
    shell.install("rlplug-outside", SOURCE)
    return shell


def summary():
    return json.loads(Path("run/summary.json").read_text())


def test_two_lightning_ranks_see_different_data_and_keep_equal_weights(outside):
    done = outside(SPY, "--set", "trainer.devices=2", "--set", "network.normalize=true")
    first, second = torch.load("spy0.pt"), torch.load("spy1.pt")
    assert torch.equal(first["weights"], second["weights"])
    assert not torch.equal(first["seen"], second["seen"])
    assert (summary()["steps"], summary()["updates"]) == (3200, 3200 // (2 * 16 * 5))
    assert summary()["versions"]["rlplug-outside"] == "1.2"
    assert (done.stdout.count("Evaluated return"), done.stderr) == (1, "")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_outside_plugins_reach_hogwild_workers_which_each_learn_on_one_thread(outside):
    outside.environment.pop("OMP_NUM_THREADS", None)
    hogwild = "--set runner.name=hogwild --set runner.workers=3 --set network.name=squares"
    outside(f"{SPY} {hogwild} --set run.steps=20000 --set run.log_period=20000")
    with Path("run/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [{row[f"learner_{index}"] for row in rows} - {""} for index in range(3)] == [{"1.0"}] * 3
    assert len({torch.load(f"spy{index}.pt")["seen"].sum().item() for index in range(3)}) == 3
    # A worker with weights of its own would have made only its own share of the shared optimiser's steps.
    filled = torch.load("run/checkpoints/latest.ckpt")["learner"]["optimizers"][0]["filled"][1]
    assert math.log(1 - filled, 0.999) > 0.9 * summary()["updates"]


@pytest.mark.slow
def test_a_learner_without_gradients_gets_the_same_run_folder_and_commands(outside):
    Path("bandit.toml").write_text(
        'algorithm.name = "bandit"\nenv.id = "tiny_envs:Chain-v0"\nenv.kwargs.rewards = [3]\nrun.steps = 99'
    )
    outside("run bandit.toml --out run")
    assert (summary()["steps"], summary()["eval_return_mean"]) == (2, 3)
    message = outside("check bandit.toml --set env.id=Pendulum-v1 --set env.kwargs=none", code=2).stderr
    assert "bandit cannot take the continuous actions of Pendulum-v1" in message
    assert "These can: a2c, a3c, acer" in message


@pytest.mark.slow
def test_a_plugin_adds_a_command(outside):
    assert "Says hello" in outside("--help").stdout
    outside("greet ab --times 2")
    assert Path("greeting").read_text() == "abab"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_library", "No module named 'absent_library'"),
        ("raise SystemExit(3)", "SystemExit"),
        (CLASH.replace("rlplug_algorithms", "rlplug_algoritms"), "rlplug_algoritms"),
        (CLASH.replace("rlplug_algorithms", "rlplug_runners"), "must give RunnerPlugin records"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_others_are_listed(shell, source, cause):
    shell.install("rlplug-broken", f"print('noise')\n{source}")
    listing = json.loads(shell("plugins --json").stdout)
    assert [(it["package"], cause in it["error"]) for it in listing["broken"]] == [("rlplug-broken", True)]
    assert "a3c" in [plugin["name"] for plugin in listing["plugins"]]


def test_a_clash_stops_only_the_recipes_that_use_the_name(shell):
    shell.install("rlplug-rival", CLASH)
    shell.install("rlplug-broken", "import absent_library")
    assert "claimed by the packages rlplug and rlplug-rival" in shell("run a3c", code=2).stderr
    done = shell("check a2c")
    assert "a2c is valid" in done.stdout
    assert "rlplug-broken failed to load" in done.stderr


def test_the_manuals_plugin_trains(shell):
    package, algorithm = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[:2]
    shell.install("rlplug-cautious", package.replace("rlplug_cautious.algorithm", "cautious_algorithm"))
    (shell.site / "cautious_algorithm.py").write_text(algorithm)
    shell("run a2c --set algorithm.name=cautious --set run.steps=400 --out run")
    assert summary()["plugins"]["algorithm"] == {"name": "cautious", "package": "rlplug-cautious"}


def test_the_manual_has_an_example_of_every_hook():
    assert set(re.findall(r"^def (rlplug_\w+)", MANUAL, re.MULTILINE)) == {
        name for name, _ in inspect.getmembers(hooks.Hooks) if name.startswith("rlplug_")
    }


@pytest.mark.slow
@pytest.mark.parametrize(("name", "source", "between", "commands"), EXAMPLES, ids=[it[0] for it in EXAMPLES])
def test_the_manuals_examples_run(shell, name, source, between, commands):
    if "--plugin" in commands:
        Path(f"{name}.py").write_text(source)
    else:
        shell.install(name, source)
    for recipe, path in re.findall(r"```toml\n(# (\S+):.*?)```", between, re.DOTALL):
        (shell.site / path).parent.mkdir()
        (shell.site / path).write_text(recipe)
    done = [shell(line.removeprefix("rlplug ")) for line in commands.splitlines()]
    assert [it.stderr for it in done] == [""] * len(done)
    if name == "extras":
        assert "Too short" in done[0].stdout
        assert done[1].stdout == "1,024 steps\n"
