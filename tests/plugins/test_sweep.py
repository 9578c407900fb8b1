"""Sweeps, through the command."""

import signal
import time
import tomllib
from pathlib import Path

import pytest

import rlplug
from rlplug import Plan, RunRecord
from rlplug.runs.checkpoints import read_checkpoint
from rlplug.system import machine
from rlplug.testing.trial import are_equal
from rlplug_sweep.command import sweep
from rlplug_sweep.pool import Job, Pool

RECIPE = """
[algorithm]
name = "dqn"
learning_starts = 100
[env]
id = "CartPole-v1"
[evaluation]
episodes = 2
[run]
steps = 300
"""
DYING = """
import os, gymnasium
class Dying(gymnasium.envs.classic_control.CartPoleEnv):
    count = 0
    def step(self, action):
        self.count += 1
        return os._exit(9) if self.count > 50 else super().step(action)
"""


def weights(folder):
    return read_checkpoint(Path(folder, "checkpoints/latest.ckpt"))["agent"]


@pytest.mark.slow
def test_a_grid_survives_failures_equals_single_runs_and_is_not_run_twice(shell):
    Path("dying.py").write_text("import gymnasium.envs.classic_control" + DYING)
    variants = '[sweep.variants]\nfine = {}\nbad = { algorithm.gamma = 2 }\ndies = { env.id = "dying:Dying" }'
    Path("mine.toml").write_text(f"{RECIPE}[sweep.grid]\nalgorithm.lr = [1e-3, 1e-2]\n{variants}")
    line = "sweep mine.toml --seeds 3-4 --out all --drop-buffers --grid network.hidden=[8],[4,4]"
    done = shell(line, code=1)
    assert "16 of 24 runs failed" in done.stderr and done.stdout.count("ended with code 9") == 8
    assert "algorithm.gamma: should be less than or equal to 1" in done.stdout
    folders = sorted(Path("all").glob("fine*/seed-*"))
    recipes = [RunRecord(folder).recipe for folder in folders]
    assert (
        len({(it["algorithm"]["lr"], str(it["network"]["hidden"]), it["run"]["seed"]) for it in recipes}) == 8
    )
    assert not list(Path("all").glob("fine*/*/checkpoints/parts")) and Path("all/report.html").exists()
    assert are_equal(weights(folders[-1]), weights(rlplug.run(folders[-1] / "recipe.toml", quiet=True).path))

    stamps = [(folder / "summary.json").stat().st_mtime_ns for folder in folders]
    Path("mine.toml").write_text(f"{RECIPE}[sweep.grid]\nalgorithm.lr = [1e-3, 1e-2]\n[sweep.variants.fine]")
    assert "[8/8]" in shell(line).stdout
    assert stamps == [(folder / "summary.json").stat().st_mtime_ns for folder in folders]
    assert "another run.steps" in shell(f"{line} --set run.steps=600", code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_goes_on_where_each_run_was(shell, number):
    Path("mine.toml").write_text(RECIPE.replace("300", "12_000"))
    process = shell.start(line := "sweep mine.toml --seeds 3 --jobs 2 --out all")
    while len(RunRecord("all/seed-0").metrics) < 5:
        time.sleep(0.05)
    process.send_signal(number)
    process.communicate(timeout=60)
    while not RunRecord("all/seed-0").summary:
        time.sleep(0.05)
    assert RunRecord("all/seed-0").summary["status"] == "stopped"
    time.sleep(1)
    shell(line)
    assert ", from step" in Path("all/seed-0/output.log").read_text()
    assert are_equal(weights("all/seed-0"), weights(rlplug.run("mine.toml", quiet=True).path))


@pytest.mark.slow
def test_a_search_finds_the_good_setting_prunes_and_goes_on(shell):
    """Every step costs 1 here, so the shorter an evaluation, the better."""
    Path("mine.toml").write_text(
        RECIPE.replace("CartPole-v1", "MountainCar-v0") + "[sweep]\nstartup_trials=2"
    )
    changes = (
        "--set evaluation.period=100 --set run.steps=300 --jobs 1 --seeds 2 --search algorithm.lr=1e-4,1e-3"
    )
    line = f"sweep mine.toml --out all {changes} --search evaluation.max_steps=5:60"
    first, second = shell(f"{line} --trials 6").stdout, shell(f"{line} --trials 7").stdout
    assert "trial-6:" in second and "trial-5:" not in second
    tried = [RunRecord(f"all/trial-{number}/seed-0") for number in range(7)]
    # Whether a first seed is stopped or has just ended is a race. That its second never starts is not.
    skipped = [it for it in tried if not it.path.with_name("seed-1").exists()]
    assert skipped and all(f"{it.path.parent.name}/seed-1 pruned" in first + second for it in skipped)
    least = min(it.recipe["evaluation"]["max_steps"] for it in tried)
    assert tomllib.loads(Path("all/best.toml").read_text())["evaluation"]["max_steps"] == least


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": ["algorithm.lr"]}, "expected KEY=A,B"),
        ({"grid": ["run.seed=1,2"]}, "through `seeds`"),
        ({"seeds": "5-1"}, "should rise"),
        ({"seeds": "9000", "grid": ["algorithm.lr=1,2"]}, "18,000 runs"),
        ({"search": ["algorithm.lr=0:1:log"]}, "above 0"),
        ({"search": ["algorithm.lr=0:1"], "grid": ["algorithm.gamma=1"]}, "not both"),
        ({"assignments": ["sweep.seed=3"]}, "Did you mean 'seeds'"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(options, cause):
    with pytest.raises(rlplug.UserError, match=cause):
        sweep("dqn", **options)
    assert not Path("runs").exists()


def started(pool, count, processes=1, memory=1, accelerator="cpu"):
    recipe = {"trainer": {"accelerator": accelerator, "devices": 1}}
    jobs = [Job("", {}, Path(f"job{index}"), Plan(recipe, processes, memory)) for index in range(count)]
    return [pool.start(job) or (job.cores, job.gpus) for job in jobs if pool.fits(job, count)]


def test_jobs_stay_within_the_cores_gpus_and_memory():
    def pool(most=None):
        made = Pool(most, [])
        made.cores, made.gpus, made.memory, made._start = 4, ["5", "7"], 10, lambda *_: None
        return made

    assert started(pool(), 9) == [(1, [])] * 4 == started(pool(100), 9)
    assert started(pool(2), 9) == [(2, [])] * 2 == started(pool(), 9, processes=2) == started(pool(), 2)
    assert started(pool(), 9, processes=16) == [(4, [])]
    assert len(started(pool(), 9, memory=4)) == 2
    assert started(pool(), 9, accelerator="cuda") == [(2, ["5"]), (2, ["7"])]
    assert [gpus for _, gpus in started(pool(4), 9, accelerator="cuda")] == [["5"], ["7"]] * 2


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/cpu.max": "250000 100000",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/b/memory.max": "4096",
        },
        {
            "proc/self/cgroup": "2:memory:/a\n1:cpu,cpuacct:/",
            "sys/fs/cgroup/memory/a/memory.limit_in_bytes": "4096",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_containers_limits_are_read(files, tmp_path):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert machine._quotas(tmp_path) == (2.5, 4096)


def test_a_misspelt_metric_is_refused_before_any_run(shell):
    refusal = shell("sweep sweeps/td-lambda --out all --set sweep.metric=value_eror", code=2).stderr
    assert "Did you mean 'value_error'?" in refusal and not Path("all").exists()
