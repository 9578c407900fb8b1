import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

NOISY = """
import os
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

print("importing")

class Noisy(CartPoleEnv):
    def reset(self, **options):
        print("from Python")
        os.write(1, b"from C\\n")
        return super().reset(**options)

gymnasium.register("Noisy-v0", entry_point="my_env:Noisy", max_episode_steps=50)
"""


def test_the_a3c_recipe_solves_cartpole_and_fills_its_folder(shell):
    done = shell("run recipes/a3c.toml --seed 1")
    (folder,) = Path("runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["status"] == "finished"
    assert summary["eval_return_mean"] >= 400  # workers race, so no seed fixes the score
    assert done.stderr == ""
    assert "\x1b" not in done.stdout
    for expected in ("steps |", "Training return", f"{summary['eval_return_mean']:.2f}", str(folder)):
        assert expected in done.stdout

    with (folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert int(rows[-1]["steps"]) == summary["steps"]
    assert {"seconds", "episode_return", "entropy", "loss_critic"} <= rows[0].keys()
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("entropy")
    assert [event.step for event in events] == [int(row["steps"]) for row in rows]
    latest = torch.load(folder / "checkpoints/latest.ckpt", weights_only=True)
    assert (latest["format_version"], latest["steps"]) == (3, summary["steps"])
    assert latest["global_step"] >= len(rows)
    assert json.loads(shell(f"eval {folder} --json").stdout)["returns"] == summary["eval_returns"]


@pytest.mark.slow
def test_an_environment_in_the_current_folder_trains_in_workers_and_cannot_spoil_json(shell):
    Path("my_env.py").write_text(NOISY)
    shell("run a3c --out run --set env.id=my_env:Noisy-v0 --set run.steps=500")
    done = shell("eval run --json --episodes 3 --checkpoint latest")
    score = json.loads(done.stdout)
    assert score["return_mean"] == pytest.approx(sum(score["returns"]) / 3)
    assert "from C" in done.stderr


@pytest.mark.parametrize(
    ("line", "code", "expected"),
    [
        ("--help", 0, "Score a saved agent"),
        ("plugins", 0, "hogwild"),
        ("recipes", 0, "atari/a3c-pong"),
        ("describe A3C", 0, "gamma = 0.99"),
        ("describe run", 0, "target_return"),
        ("describe a4c", 2, "Did you mean"),
        ("run a3c --set algorithm.gama=1", 2, "--set: algorithm.gama: unknown key"),
        ("run a3c --set run.steps", 2, "expected KEY=VALUE"),
        ("run a3d.toml", 2, "Did you mean 'a3c'?"),
        ("eval nowhere", 2, "nowhere is not a run"),
    ],
)
def test_light_commands_answer_without_torch(shell, line, code, expected):
    shell.site.mkdir()
    (shell.site / "torch.py").write_text("raise SystemExit('torch was imported')")
    done = shell(line, code=code)
    assert expected in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("number", ["SIGINT", pytest.param("SIGTERM", marks=pytest.mark.slow), "SIGKILL"])
def test_a_signal_saves_the_run_and_leaves_no_worker(shell, number):
    number = signal.Signals[number]
    process = shell.start(
        "run a3c --out run --set run.target_return=none --set run.steps=5e6", start_new_session=True
    )
    assert process.stdout.readline().startswith("Training")
    children = psutil.Process(process.pid).children()
    time.sleep(1)
    (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
    _, errors = process.communicate(timeout=60)  # returns only when the workers have closed the pipes too
    assert children
    if number != signal.SIGKILL:
        assert (process.returncode, "Traceback" in errors) == (128 + number, False)
        summary = json.loads(Path("run/summary.json").read_text())
        assert summary["status"] == "stopped"
        assert torch.load("run/checkpoints/latest.ckpt")["steps"] == summary["steps"]


def test_runners_and_the_processes_of_environments_start_without_torch():
    modules = "rlplug_runners.hogwild, rlplug_gymnasium.processes, rlplug.runs.record"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
