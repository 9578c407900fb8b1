"""Exported policies under onnxruntime and torch, and videos."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import rlplug
from rlplug.cli.video import recording
from rlplug_export.command import export
from rlplug_export.raw import RawPolicy

MIXED = spaces.Dict(
    camera=spaces.Box(0, 255, (3, 36, 40), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    place=spaces.Box(-50, 90, (2, 2), np.float64),
)


class Sampled(gymnasium.Env):
    def __init__(self, observation_space, action_space, is_masked=False):
        self.observation_space, self.action_space, self.is_masked = observation_space, action_space, is_masked

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.step(None)[-1]

    def step(self, action):
        mask = (
            {"action_mask": [1, 0, 1, 1, 0] if np.random.rand() < 0.5 else [0, 1, 0, 0, 1]}
            if self.is_masked
            else {}
        )
        return self.observation_space.sample(), np.random.rand(), np.random.rand() < 0.1, False, mask


VECTOR, TORQUES = spaces.Box(-50, 90, (3,)), spaces.Box(np.float32([-2, 5]), np.float32([4, 6]))
SMALL_CNN = {"convolutions": [[4, 4, 4]], "hidden": [8]}
CASES = {
    "recurrent": ("a2c", {"lstm": 8, "normalize": True}, VECTOR, TORQUES),
    "mixed": (
        "ppo",
        SMALL_CNN | {"normalize": True},
        MIXED,
        spaces.MultiDiscrete([3, 2], start=[1, -1]),
        True,
    ),
    "rainbow": ("rainbow", {}, VECTOR, spaces.Discrete(5, start=-2), True),
    "sac": ("sac", {"hidden": [8], "normalize": True}, VECTOR, TORQUES),
    "table": ("q-learning", {}, spaces.Discrete(6), spaces.Discrete(5), True),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_both_files_act_as_the_agent_does(case):
    name, network, *arguments = CASES[case]
    tables = {"algorithm": {"name": name}, "network": network, "run": {"steps": 256, "compile": "off"}}
    run = rlplug.run(tables, {"evaluation.episodes": 1}, env=lambda: Sampled(*arguments), quiet=True)
    export(run.path)
    session, program = (
        onnxruntime.InferenceSession(run.path / "policy.onnx"),
        torch.export.load(run.path / "policy.pt2"),
    )
    agent, env, raw, memory = run.agent, Sampled(*arguments), RawPolicy(run.agent), None
    assert [it.name for it in session.get_inputs()] == raw.inputs
    agent.reset()
    for _ in range(30):
        observation, *_, info = env.step(None)
        mask = info.get("action_mask")
        inputs = [torch.cat([it] * 2) for it in raw.tensors(observation, mask, memory)]
        value, action = agent.value(observation, mask=mask), agent.act(observation, mask=mask)
        outputs = session.run(None, {key: it.numpy() for key, it in zip(raw.inputs, inputs, strict=True)})
        for found in (outputs, [it.detach().numpy() for it in program.module()(*inputs)]):
            assert found[0][1] == pytest.approx(action, abs=1e-5) and found[1][1] == pytest.approx(
                value, abs=1e-4
            )
        memory = torch.tensor(outputs[-1][:1])


@pytest.mark.slow
def test_the_manuals_script_needs_no_rlplug(shell):
    rlplug.run("ppo", {"network.lstm": 8, "run.steps": 1000}, out="runs/first", quiet=True)
    assert "next_memory" in shell("export runs/first").stdout
    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    script = page.split("```python\n")[1].split("```")[0] + "import sys; assert 'rlplug' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    env, agent, total = gymnasium.make("CartPole-v1"), rlplug.load("runs/first"), 0
    observation, *flags = env.reset(seed=0)[0], False
    while not any(flags):
        observation, reward, *flags, _ = env.step(agent.act(observation))
        total += reward
    assert (done.returncode, float(done.stdout)) == (0, total), done.stderr
    assert str(Path(rlplug.__file__).parents[1]).encode() not in Path("runs/first/policy.onnx").read_bytes()


def test_a_planner_is_not_exported():
    run = rlplug.run(
        "uct", {"run.steps": 1, "evaluation.episodes": 1, "algorithm.simulations": 5}, quiet=True
    )
    with pytest.raises(rlplug.UserError, match="no fixed function"):
        export(run.path)


def test_eval_films_the_episode_that_it_scores(shell, train):
    run = train()
    score = json.loads(shell(f"eval {run.path} --json --video Film.MP4").stdout)
    assert score["returns"] == run.summary["eval_returns"][:1]
    assert imageio_ffmpeg.count_frames_and_secs("Film.MP4")[0] == score["lengths"][0] + 1


@pytest.mark.parametrize(
    ("name", "env_id", "size"),
    [
        ("a2c", "ALE/Pong-v5", (480, 420)),
        ("uct", "tic-tac-toe", (220, 200)),
        ("uct", "CartPole-v1", (600, 400)),
    ],
)
@pytest.mark.slow
def test_atari_games_and_planners_are_filmed_in_colour(name, env_id, size):
    tables = {"algorithm": {"name": name}, "env": {"id": env_id}, "run": {"steps": 1, "compile": "off"}}
    changes = {"evaluation": {"max_steps": 20, "episodes": 1}} | (
        {"algorithm.simulations": 4} if name == "uct" else {}
    )
    run = rlplug.run(tables, changes, quiet=True)
    with recording(Path("film.gif")) as on_frame:
        rlplug.evaluate(run.path, on_frame=on_frame)
    with Image.open("film.gif") as film:
        assert film.size == size and 4 < film.n_frames <= 21
        assert np.ptp(np.asarray(film.convert("RGB")), axis=2).max() > 50


def test_what_cannot_be_filmed_leaves_no_file():
    run = rlplug.run("classical/gambler", quiet=True)
    with pytest.raises(rlplug.UserError, match="cannot be drawn"), recording(Path("film.mp4")) as on_frame:
        rlplug.evaluate(run.path, on_frame=on_frame)
    assert sorted(path.name for path in Path().iterdir()) == ["config", "runs"]


@pytest.mark.slow
def test_an_export_says_which_wrappers_to_apply_first(train, shell):
    wrappers = ["TimeAwareObservation", {"name": "FrameStackObservation", "stack_size": 2}]
    shown = shell(f"export {train(env__wrappers=wrappers).path} --out policy.onnx").stdout
    assert shown.endswith("order:\n  TimeAwareObservation(env)\n  FrameStackObservation(env, stack_size=2)\n")
    assert "stack_size=2" in onnxruntime.InferenceSession("policy.onnx").get_modelmeta().description
