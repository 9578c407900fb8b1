"""Run folders that a release wrote. They are never regenerated: later releases must still open them."""

from pathlib import Path

import numpy as np
import pytest

import rlplug
from rlplug.recipe.validation import read_draft, validate

VALUES = {
    "1/a2c-lstm": -0.02319316,
    "1/rainbow": 18.99129,
    "1/dqn-atari": 0.4335648,
}


@pytest.mark.parametrize("name", VALUES)
def test_a_released_run_gives_the_value_that_it_gave_then(name):
    folder = Path(__file__).parent / name
    agent = rlplug.load(folder)
    space = agent.spaces.observation_space
    observation = (
        np.arange(np.prod(space.shape)).reshape(space.shape) % 7 * (30 if agent.spaces.has_images else 1)
    )
    assert agent.value(observation) == pytest.approx(VALUES[name], rel=1e-4)
    assert validate(read_draft(folder / "recipe.toml")).algorithm.name in name


@pytest.mark.parametrize("name", ["1/a2c-lstm", "1/rainbow"])
def test_a_released_run_goes_on_from_its_weights(name, capsys):
    folder = shutil.copytree(Path(__file__).parent / name, "run")
    if not Path("run/checkpoints/latest.ckpt").exists():
        pytest.fail("no latest")
    before = torch.load("run/checkpoints/latest.ckpt")
    changes = {"run.steps": before["steps"] + 40, "run.horizon": before["recipe"]["run"]["horizon"]}
    run = rlplug.resume(folder, changes | {"evaluation.episodes": 1, "algorithm.lr": 1e-12}, quiet=True)
    assert run.summary["steps"] > before["steps"]
    assert "episodes and any buffer start anew" in capsys.readouterr().err
