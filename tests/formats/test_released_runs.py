"""Run folders that a release wrote. They are never regenerated: later releases must still open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlplug
from rlplug.recipe.validation import read_draft, validate

HERE = Path(__file__).parent
# What `agent.value` gave for `example`, in the release that wrote the run.
VALUES = {
    "1/a2c-lstm": -0.02319316,
    "1/rainbow": 18.99129,
    "1/dqn-atari": 0.4335648,
    "2/ppo": 0.7011805,
    "2/acer": -77.55645,
    "2/sac": -27.83221,
    "2/td3": -29.4971,
    "2/sarsa": 0.7079594,
    "2/a2c-half-bounded": 0.5328677,
    "2/a2c-own-normalizer": 0.5260606,
    "2/a2c-tiles": -0.004892343,
    "2/a3c-atari": 0.2387386,
    "2/async-q": 0.5381251,
    "2/dqn-atari": 0.447637,
    "2/dqn-masked": 0.9293295,
    "2/gorila": 0.5600088,
    "2/ppo-dict": 0.6960415,
    "2/q-learning": 27.77517,
    "2/rainbow": 23.42287,
    "2/reinforce": 0.6808248,
    "2/value-iteration": 7.111111,
}
WHOLE = sorted(f"2/{folder.name}" for folder in HERE.glob("2/*"))
ON_RAY = "2/gorila"


@pytest.fixture(autouse=True)
def _beside_their_process(_in_a_scratch_folder):
    shutil.copy(HERE / "robot.csv", ".")


def example(space):
    if isinstance(space, spaces.Dict):
        return {key: example(part) for key, part in space.items()}
    counting = np.arange(np.prod(space.shape, dtype=int)).reshape(space.shape)
    if space.dtype == np.uint8:
        return counting % 7 * 30 if space.high.max() == 255 else counting % 4
    return counting % 7


def value_of(name):
    agent = rlplug.load(HERE / name, trust=True)
    mask = np.ones(sum(agent.spaces.action_counts)) if agent.spaces.masked else None
    return agent.value(example(agent.spaces.observation_space), mask=mask)


@pytest.mark.parametrize("name", VALUES)
def test_a_released_run_gives_the_value_that_it_gave_then(name):
    assert value_of(name) == pytest.approx(VALUES[name], rel=1e-4)
    assert validate(read_draft(HERE / name / "recipe.toml")).algorithm.name in name


@pytest.mark.parametrize("name", WHOLE)
def test_a_run_of_format_2_repeats_its_final_evaluation(name):
    then = json.loads((HERE / name / "summary.json").read_bytes())["eval_returns"]
    assert rlplug.evaluate(HERE / name, trust=True)["returns"] == pytest.approx(then, rel=1e-3)


def test_a_run_of_format_1_goes_on_from_its_weights_optimiser_and_metrics(capsys):
    folder = shutil.copytree(HERE / "1/dqn", Path("run"))
    before, rows = torch.load(folder / "checkpoints/latest.ckpt"), (folder / "metrics.csv").read_text()
    rlplug.resume(folder, {"run.steps": 480}, quiet=True)  # less than a new buffer's warm-up
    after = torch.load(folder / "checkpoints/latest.ckpt")
    assert (after["steps"], after["updates"]) == (480, before["updates"])
    (old,), (new,) = (it["learner"]["optimizers"] for it in (before, after))
    torch.testing.assert_close({key: new[key] for key in old}, old, rtol=0, atol=0)
    assert (folder / "metrics.csv").read_text().startswith(rows)
    assert "episodes and any buffer start anew" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == ON_RAY)) for name in WHOLE]
)
def test_a_run_of_format_2_goes_on_with_its_buffer_episodes_and_metrics(name, capsys):
    folder = shutil.copytree(HERE / name, Path("run"))
    before = rlplug.RunRecord(folder)
    steps, rows = before.summary["steps"], before.metrics
    has_converged = "bellman_residual" in rows[-1]
    changes = {"run.steps": steps + 1, "run.compile": "off"}
    if before.recipe["algorithm"].get("lr_schedule") == "linear":
        changes["algorithm.lr_schedule"] = "constant"
    run = rlplug.resume(folder, changes, trust=True, quiet=True)
    assert run.summary["status"] == "finished"
    assert run.summary["steps"] == steps if has_converged else run.summary["steps"] > steps
    assert run.metrics[: len(rows)] == rows
    assert ("anew" in capsys.readouterr().err) == ("atari" in name)  # an emulator's state is not saved
