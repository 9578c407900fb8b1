"""Tries rlplug on this machine's GPU, and writes one file for a bug report. `make gpu-check` runs it."""

import argparse
import csv
import os
import platform
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[1]
H100_TARGETS = {"ppo-pong": 14_000, "sac-pendulum": 1500}


def steps(device):
    """Each step's name, its limit in seconds and its arguments to Python. The limits add up to 500."""
    is_gpu = device != "cpu"

    def run(recipe, *changes):
        settings = (it for change in (f"trainer.accelerator={device}", *changes) for it in ("--set", change))
        return ["-m", "rlplug", "run", recipe, "--out", "run", *settings]

    yield "a3c", 60, run(ROOT / "recipes/a3c.toml", "runner.workers=2", "run.minutes=0.4")
    marks, workers = ("gpu", 6) if device == "cuda" else ("not gpu and not slow", 2)
    files = [ROOT / "tests/host" / f"test_{it}.py" for it in ("gpu", "collector")]
    workers = min(workers, psutil.cpu_count())
    yield "tests", 190, ["-m", "pytest", "-q", "--tb=short", "-n", workers, "-m", marks, *files]
    can_share = not is_gpu or torch.cuda.device_count() > 1
    yield "two ranks", 45, can_share and run("ppo", "trainer.devices=2", "run.steps=8192")
    small = [] if is_gpu else ["env.num_envs=8", "trainer.precision=32-true", "algorithm.batch_size=256"]
    short = ["env.id=ALE/Pong-v5", "run.minutes=0.25", "evaluation.episodes=2", "evaluation.max_steps=1000"]
    yield "pong", 65, run("atari/ppo-gpu", *short, *small)
    simulator = ["env.id=batched_envs:Pendulums", f"env.kwargs.device={device}", "run.target_return=none"]
    yield (
        "tensor simulator",
        40,
        run("features/vectorized", *simulator, "env.vectorized=false", "run.steps=1e6"),
    )
    for row, count in (("ppo-pong", 61_440), ("sac-pendulum", 10_000)):
        recipe = ROOT / "tests/benchmarks/recipes" / f"{row}.toml"
        yield row, 50, run(recipe, f"run.steps={count if is_gpu else count // 15}")


def attempt(arguments, seconds, folder):
    """Its outcome and its output."""
    with (log := Path(folder, "log")).open("w") as file:
        shutil.copy(ROOT / "tests/batched_envs.py", folder)
        process = psutil.Popen([sys.executable, *map(str, arguments)], cwd=folder, stdout=file, stderr=file)
        try:
            outcome = "passed" if process.wait(seconds) == 0 else "FAILED"
        except psutil.TimeoutExpired:
            outcome = "FAILED, out of time"
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    return outcome, log.read_text(errors="replace")


def steady_rate(folder):
    with Path(folder, "run/metrics.csv").open() as file:
        marks = [(float(row["steps"]), float(row["seconds"])) for row in csv.DictReader(file)]
    (first, began), (last, ended) = marks[min(len(marks) // 3, len(marks) - 2)], marks[-1]
    return (last - first) / (ended - began) if ended > began else last / ended


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"))
    options = parser.parse_args()
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if not usable[options.device]:
        sys.exit(f"torch {torch.__version__} finds no usable GPU. `make gpu-check DEVICE=cpu` rehearses.")
    cards = [torch.cuda.get_device_name(it) for it in range(torch.cuda.device_count() * usable["cuda"])]
    packages = ", ".join(
        f"{it} {version(it)}" for it in ("rlplug", "torch", "torchrl", "lightning", "ale-py")
    )
    machine = f"{platform.platform()}, {os.cpu_count()} cores, {', '.join(cards) or options.device}"
    summary, logs = [machine, f"Python {platform.python_version()}, {packages}", ""], []
    print(*summary, sep="\n")
    for name, seconds, arguments in steps(options.device):
        with tempfile.TemporaryDirectory() as folder:
            began = time.monotonic()
            outcome, log = attempt(arguments, seconds, folder) if arguments else ("skipped: one GPU", "")
            line = f"{name}: {outcome}, {time.monotonic() - began:.0f} s"
            if outcome == "passed" and name != "tests":
                line += f", {steady_rate(folder):,.0f} steps/s"
                line += f" (the target on an H100 is {H100_TARGETS[name]:,})" if name in H100_TARGETS else ""
        print(line, flush=True)
        summary.append(line)
        logs.append(f"\n== {name} ==\n{log}".replace(str(Path.home()), "~"))
        options.out.write_text("\n".join(summary + logs), encoding="utf-8")
    print(f"\nAttach {options.out} to a bug report.")
    sys.exit(any("FAILED" in line for line in summary))


if __name__ == "__main__":
    main()
