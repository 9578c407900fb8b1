"""Real CPU ranks, started by rlplug, by torchrun and as SLURM would."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import rlplug

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
CPU = "--set trainer.accelerator=cpu --set run.threads=1"


def learners(folder="run"):
    return [it["state"] for it in torch.load(Path(folder, "checkpoints/latest.ckpt"))["learners"]]


def assert_equal_weights_from_different_data(first, second):
    torch.testing.assert_close(first["optimizers"], second["optimizers"], rtol=0, atol=0)
    # Each rank keeps states of its own to probe, for a metric.
    tensors = (
        {key: it for key, it in own["algorithm"].items() if torch.is_tensor(it) and "probe" not in key}
        for own in (first, second)
    )
    torch.testing.assert_close(*tensors, rtol=0, atol=0)
    seen = (own["collector"]["groups"][0]["inputs"]["observation"] for own in (first, second))
    assert not torch.equal(*seen)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def srun_tasks(shell):
    """What `srun -n 2` sets, inside a larger `salloc`."""
    step = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "STEP_TASKS_PER_NODE": 2, "NODEID": 0}
    step |= {"STEP_NODELIST": "127.0.0.1", "STEP_ID": 0, "JOB_ID": 1, "JOB_NAME": "interactive", "NNODES": 3}
    common = shell.environment | {f"SLURM_{key}": str(it) for key, it in step.items()}
    common["MASTER_PORT"] = str(free_port())
    return [common | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]


def finish(*processes):
    outputs = [process.communicate(timeout=240) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs


@pytest.mark.slow
def test_two_torchrun_nodes_solve_the_task_in_one_folder(shell):
    nodes = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    job = f"-m rlplug run ppo --out run {CPU} --set network.normalize=true --set algorithm.epochs=8"
    options = {"env": shell.environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    lines = (f"{nodes} --node-rank {rank} {job}".split() for rank in range(2))
    finish(*[subprocess.Popen([sys.executable, *line], **options) for line in lines])
    assert json.loads(Path("run/summary.json").read_text())["eval_return_mean"] >= 450
    assert_equal_weights_from_different_data(*learners())


EVERY_ALGORITHM = """
import os, sys, rlplug
for index, (name, changes) in enumerate({cases}):
    os.environ["MASTER_PORT"] = str({ports}[index])
    try:
        rlplug.run(name, changes, out=name, quiet=True)
    except SystemExit:  # on the second rank
        pass
"""


@pytest.mark.slow
def test_algorithms_whose_updates_vary_stay_in_lockstep_under_slurm(shell):
    short = {
        "run.steps": 1200,
        "env.max_episode_steps": 20,
        "run.compile": "off",
        "trainer.accelerator": "cpu",
        "evaluation.episodes": 1,
    }
    early = short | {"algorithm.learning_starts": 1100, "algorithm.normalize_rewards": True}
    cases = {"reinforce": short, "acer": early, "td3": early, "rainbow": early}
    cases["ppo"] = short | {"algorithm.max_kl": 0.002}
    script = EVERY_ALGORITHM.format(cases=list(cases.items()), ports=[free_port() for _ in cases])
    tasks = srun_tasks(shell)
    finish(
        *[subprocess.Popen([sys.executable, "-c", script], env=it, stderr=subprocess.PIPE) for it in tasks]
    )
    for name in cases:
        assert_equal_weights_from_different_data(*learners(name))
        assert json.loads(Path(name, "summary.json").read_text())["updates"]


@pytest.mark.slow
def test_ranks_stop_together_resume_exactly_and_fail_together(shell, capsys):
    job = f"run acer {CPU} --set trainer.devices=2 --set run.target_return=none --set run.steps=8000"

    def second_rank_gets(number):
        process = shell.start(f"{job} --out run --resume")
        assert process.stdout.readline().startswith("Training")
        (rank,) = psutil.Process(process.pid).children()
        rank.send_signal(number)
        process.communicate(timeout=60)
        return process.returncode

    assert second_rank_gets(signal.SIGTERM) == 128 + signal.SIGTERM
    assert second_rank_gets(signal.SIGKILL) not in (0, None)
    whole = rlplug.run("run/recipe.toml", out="whole", quiet=True)
    assert rlplug.resume("run", quiet=True).summary["updates"] == whole.summary["updates"]
    torch.testing.assert_close(
        learners()[1]["optimizers"], learners("whole")[1]["optimizers"], rtol=0, atol=0
    )
    rlplug.resume("run", {"trainer.devices": 1, "run.steps": 8080}, quiet=True)
    assert "had 2 workers or ranks, and now has 1" in capsys.readouterr().err


def test_a_recipe_that_contradicts_the_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "x")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(rlplug.UserError, match="has started 2 processes, and this job has 3 ranks"):
        rlplug.run("ppo", {"trainer.devices": 3})


ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
STEP = ALLOCATION | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("variables", "changes", "line"),
    [
        (ALLOCATION, {"devices": 2, "num_nodes": 2}, "nothing has started.*srun -N 2 --ntasks-per-node=2"),
        ({}, {"num_nodes": 2}, "nothing has started.*torchrun --nnodes 2 --nproc-per-node 1"),
        (STEP | {"SLURM_STEP_TASKS_PER_NODE": "3,1"}, {}, "unevenly.*srun -N 2 --ntasks-per-node=2"),
        (STEP, {"devices": 4}, "started 4 processes.*8 ranks.*srun -N 2 --ntasks-per-node=4"),
        (STEP, {"devices": 4, "num_nodes": 1}, "srun -N 1 --ntasks-per-node=4"),
    ],
)
def test_a_job_that_would_wait_for_ever_is_told_how_to_start(monkeypatch, variables, changes, line):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rlplug.UserError, match=line):
        rlplug.run("ppo", {"trainer": changes})


@pytest.mark.slow
def test_an_independent_task_of_srun_writes_its_own_events(shell):
    shell.environment = srun_tasks(shell)[1] | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}
    shell(f"run a2c {CPU} --set trainer.devices=1 --set run.steps=400 --out run")
    assert sum(it.stat().st_size for it in Path("run/tensorboard").glob("events*")) > 500


STUCK = """
import signal, time
from lightning.pytorch import Callback

class Stuck(Callback):
    "One rank fails, while the other waits where no signal reaches it, as in one of NCCL's collectives."

    def __init__(self, failing):
        self.failing = failing

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and trainer.global_rank == self.failing:
            raise ZeroDivisionError("planted")
        if trainer.global_step == 2:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            time.sleep(1000)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("failing", "is_srun"), [(1, False), (0, False), (1, True)])
def test_one_ranks_error_ends_the_job_with_its_traceback(shell, failing, is_srun):
    Path("stuck.py").write_text(STUCK)
    line = f"run a2c {CPU} --out run --set trainer.devices=2 --set"
    processes = []
    for variables in srun_tasks(shell) if is_srun else [shell.environment]:
        shell.environment = variables
        processes.append(shell.start(line, f'trainer.callbacks={{name="stuck:Stuck",failing={failing}}}'))
    errors = [it.communicate(timeout=120)[1] for it in processes]  # which waits for a child's pipe too
    assert [it.returncode for it in processes] == [1] * len(processes)
    assert 'raise ZeroDivisionError("planted")' in errors[0]
    assert "planted" in json.loads(Path("run/summary.json").read_text())["error"]


@pytest.mark.slow
def test_tasks_with_different_recipes_are_not_joined_into_one_job(shell):
    processes = []
    for seed, variables in enumerate(srun_tasks(shell)):
        shell.environment = variables
        processes.append(shell.start(f"run a2c {CPU} --seed {seed} --out run{seed}"))
    assert all("differ in run.seed" in it.communicate(timeout=120)[1] for it in processes)
    assert not list(Path().glob("run?"))
