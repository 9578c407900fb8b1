"""Choosing a device, on a machine whose GPU is only pretended."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlplug
from rlplug.kit import orthogonal
from rlplug.recipe import devices
from rlplug.system.randomness import private_randomness, seed_globally
from rlplug.system.watchdog import polling

pytestmark = pytest.mark.skipif(devices.present_gpus()[1] > 0, reason="needs a machine without a GPU")
LARGE = {"network__hidden": [512, 512]}


@pytest.fixture
def unusable_gpu(monkeypatch):
    """As with an old driver, or a card that the build has no kernels for: it is counted, and cannot run."""
    monkeypatch.setattr(devices, "present_gpus", lambda: ("cuda", 1))


def test_auto_passes_over_a_gpu_that_this_torch_cannot_use(make_setup, unusable_gpu, capsys):
    assert make_setup(trainer__accelerator="auto", **LARGE).recipe.trainer.accelerator == "cpu"
    assert f"on the CPU, since torch {torch.__version__} cannot use cuda:0: " in capsys.readouterr().err
    with pytest.raises(rlplug.UserError, match=r"trainer.accelerator: torch .* cannot use cuda:0"):
        make_setup(trainer__accelerator="gpu")


def test_auto_says_why_it_takes_a_gpu(make_setup, unusable_gpu, monkeypatch, capsys):
    monkeypatch.setattr(devices, "obstacle", lambda *_: None)
    assert make_setup(trainer__accelerator="auto", **LARGE).recipe.trainer.accelerator == "cuda"
    assert "It trains on cuda:0, since each update applies 5" in capsys.readouterr().err
    assert make_setup(trainer__accelerator="auto").recipe.trainer.accelerator == "cpu"
    assert "too small to gain" in capsys.readouterr().err


def test_float64_parts_keep_a_run_off_apples_gpu(make_setup, register, monkeypatch, capsys):
    monkeypatch.setattr(devices, "present_gpus", lambda: ("mps", 1))
    env_id = register(
        observation_space=spaces.Dict(price=spaces.Box(0, 1, (2,), np.float64)),
        action_space=spaces.Discrete(2),
        target=1,
    )
    assert (
        make_setup(trainer__accelerator="auto", env__id=env_id, **LARGE).recipe.trainer.accelerator == "cpu"
    )
    assert "cannot hold the float64" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [{}, {"trainer.accelerator": "auto"}])
def test_a_run_from_a_gpu_evaluates_and_resumes_on_the_cpu(train, changes, capsys):
    run = train()
    for path in (run.path / "checkpoints").glob("*.ckpt"):
        saved = torch.load(path)
        saved["recipe"]["trainer"] |= {"accelerator": "cuda", "devices": [3]}
        saved["recipe"]["run"]["threads"] = 64
        torch.save(saved, path)
    assert rlplug.evaluate(run.path)["return_mean"] == run.summary["eval_return_mean"]
    resumed = rlplug.resume(run.path, {"run.steps": 800} | changes, quiet=True)
    assert (resumed.summary["steps"], resumed.recipe["run"]["threads"]) == (800, 1)
    assert "trained on cuda, and goes on on the CPU" in capsys.readouterr().err
    with pytest.raises(rlplug.UserError, match="no such device"):
        rlplug.load(run.path, device="cuda:0")


def test_an_evaluation_puts_back_the_generator_of_apples_gpu(monkeypatch):
    state = [torch.tensor([1])]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: state[-1])
    monkeypatch.setattr(torch.mps, "set_rng_state", state.append)
    monkeypatch.setattr(torch.mps, "manual_seed", lambda seed: state.append(torch.tensor([seed])))
    with private_randomness():
        seed_globally(5)
    assert [int(it) for it in state] == [1, 5, 1]


def test_orthogonal_weights_are_worked_out_on_the_cpu(monkeypatch):
    places, decompose = [], torch.linalg.qr
    monkeypatch.setattr(torch.linalg, "qr", lambda it: places.append(it.device.type) or decompose(it))
    with torch.device("meta"):
        assert orthogonal(torch.nn.Linear(3, 4)).weight.is_meta
    assert places == ["cpu"]


def test_a_long_search_shows_that_it_has_not_hung():
    changes = {"run.steps": 1, "env.num_envs": 1, "algorithm.simulations": 50, "evaluation.episodes": 1}
    agent, polls = rlplug.run("alphazero", changes, quiet=True).agent, []
    with polling(lambda: polls.append(1)):
        agent.act(agent.game.new())
    assert len(polls) > 5
