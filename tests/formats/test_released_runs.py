"""Run folders that a release wrote. They are never regenerated: later releases must still open them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import rlplug
from rlplug.recipe.validation import read_draft, validate

VALUES = {
    "1/a2c-lstm": -0.02319316,
    "1/rainbow": 18.99129,
    "1/dqn-atari": 0.4335648,
    "2/ppo": 0.7011805,
    "2/acer": -77.55645,
    "2/sac": -27.83221,
    "2/td3": -29.4971,
    "2/sarsa": 0.7079594,
}


@pytest.mark.parametrize("name", VALUES)
def test_a_released_run_gives_the_value_that_it_gave_then(name):
    folder = Path(__file__).parent / name
    agent = rlplug.load(folder)
    space = agent.spaces.observation_space
    observation = (
        np.arange(np.prod(space.shape, dtype=int)).reshape(space.shape)
        % 7
        * (30 if agent.spaces.has_images else 1)
    )
    assert agent.value(observation) == pytest.approx(VALUES[name], rel=1e-4)
    assert validate(read_draft(folder / "recipe.toml")).algorithm.name in name


def test_a_run_of_format_1_goes_on_from_its_weights_optimiser_and_metrics(capsys):
    folder = shutil.copytree(Path(__file__).parent / "1/dqn", Path("run"))
    before, rows = torch.load(folder / "checkpoints/latest.ckpt"), (folder / "metrics.csv").read_text()
    rlplug.resume(folder, {"run.steps": 480}, quiet=True)  # less than a new buffer's warm-up
    after = torch.load(folder / "checkpoints/latest.ckpt")
    assert (after["steps"], after["updates"]) == (480, before["updates"])
    torch.testing.assert_close(
        after["learner"]["optimizers"], before["learner"]["optimizers"], rtol=0, atol=0
    )
    assert (folder / "metrics.csv").read_text().startswith(rows)
    assert "episodes and any buffer start anew" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["2/ppo", "2/acer", "2/td3", "2/sarsa"])
def test_a_run_of_format_2_goes_on_with_its_buffer_and_episodes(name, capsys):
    folder = shutil.copytree(Path(__file__).parent / name, Path("run"))
    before = torch.load(folder / "checkpoints/latest.ckpt")
    run = rlplug.resume(
        folder, {"run.steps": before["steps"] + 8, "run.compile": "off"}, trust=True, quiet=True
    )
    assert run.summary["updates"] > before["updates"]
    assert "anew" not in capsys.readouterr().err
