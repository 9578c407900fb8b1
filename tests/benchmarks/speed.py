"""Times rlplug beside its peers, and prints the ratios. Run it with `make benchmark`, on a quiet machine."""

import argparse
import csv
import json
import platform
import subprocess
import sys
import tempfile
import time
import tomllib
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from peers import WARM_UP

from rlplug import usable_cores

HERE = Path(__file__).parent
PEERS = {
    "a3c-cartpole": ["PFRL"],
    "a3c-pong": ["PFRL"],
    "a2c-cartpole": ["SB3"],
    "a2c-pong": ["SB3"],
    "ppo-cartpole": ["SB3", "SBX"],
    "ppo-pong": ["SB3"],
    "dqn-cartpole": ["SB3", "SBX"],
    "dqn-pong": ["SB3"],
    "sac-pendulum": ["SB3", "SBX"],
    "q-learning": ["bettermdptools"],
    "uct-connect-four": ["OpenSpiel"],
    "uct-go-9x9": ["OpenSpiel"],
}
SCRIPTS = (
    "buffers",
    "saving",
    "scaling",
    "planning",
    "planners",
    "workloads",
    "gradients",
    "solving",
    "starting",
)
GPU_STEPS = {"a2c-pong": 40_000, "ppo-pong": 40_960, "dqn-pong": 8000, "sac-pendulum": 6000}


def timed(*arguments, timeout=None):
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - began


def ours(recipe, changes, mode, steps):
    with tempfile.TemporaryDirectory() as out:
        changes = [*changes, "--set", f"run.compile={mode}", "--set", f"run.steps={steps}"]
        _, seconds = timed("-m", "rlplug", "run", recipe, "--out", out, *changes)
        with Path(out, "metrics.csv").open() as file:
            marks = [(float(row["steps"]), float(row["seconds"])) for row in csv.DictReader(file)]
    first, began = next(mark for mark in marks if mark[0] >= WARM_UP * steps)
    last, ended = marks[-1]
    return (last - first) / (ended - began), seconds


def theirs(peer, resolved, threads, steps):
    output, seconds = timed(HERE / "peers.py", peer, resolved, threads, steps)
    return json.loads(output.splitlines()[-1]), seconds


def measure(row, repeats, device, folder):
    """For each side, a list of (steady steps a second, seconds of the whole command)."""
    recipe, resolved = HERE / "recipes" / f"{row}.toml", folder / f"{row}.toml"
    changes = ["--set", f"trainer.accelerator={device}"]
    resolved.write_text(timed("-m", "rlplug", "check", recipe, "--show", *changes)[0])
    settings = tomllib.loads(resolved.read_text())
    steps = settings["run"]["steps"] if device == "cpu" else GPU_STEPS[row]
    if row == "q-learning":  # whose sides differ too much in speed to take the same number of steps
        stepping = [*changes, "--set", "algorithm.use_model=false", "--set", "run.log_period=10000"]
        ours(recipe, changes, "auto", steps // 4), ours(recipe, stepping, "auto", 20_000)  # fills the cache
        sides = {"rlplug, on the table": partial(ours, recipe, changes, "auto", steps)}
        sides["rlplug, stepping"] = partial(ours, recipe, stepping, "auto", 100_000)
        return repeat(sides | {PEERS[row][0]: partial(theirs, PEERS[row][0], resolved, 1, 100_000)}, repeats)
    if row.startswith("uct"):
        ours(recipe, changes, "auto", steps // 4)  # fills the cache
        sides = {"rlplug": partial(ours, recipe, changes, "auto", steps)}
        return repeat(sides | {"OpenSpiel": partial(theirs, "OpenSpiel", resolved, 1, steps)}, repeats)
    # A small network is never compiled by default.
    modes = ["trace"] if device == "cpu" and "cartpole" in row else ["trace", "native"]
    if device == "cpu":
        ours(recipe, changes, modes[-1], steps // 4)  # fills the cache
    has_peers = find_spec("stable_baselines3") is not None
    sides = {f"rlplug, {mode}": partial(ours, recipe, changes, mode, steps) for mode in modes}
    if not has_peers:
        return repeat(sides | {"uncompiled": partial(ours, recipe, changes, "off", steps // 4)}, repeats)
    if device == "cuda":
        return repeat(sides | {"SB3": partial(theirs, "SB3", resolved, 1, steps // 4)}, repeats)
    for peer in PEERS[row]:
        # With a process on every core more threads cannot help, and JAX picks its own.
        counts = [1] if "workers" in settings["runner"] or peer == "SBX" else sorted({1, usable_cores()})
        best = counts[0]
        if len(counts) > 1:
            best = max(counts, key=lambda threads: theirs(peer, resolved, threads, steps // 3)[0])
        sides[f"{peer}, threads: {best}"] = partial(theirs, peer, resolved, best, steps)
    return repeat(sides, repeats)


def repeat(sides, repeats):
    # The sides take turns, so that a drift in the machine's speed touches them all.
    rounds = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    return {name: [results[name] for results in rounds] for name in sides}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"default: {' '.join([*PEERS, *SCRIPTS])}",
    )
    parser.add_argument("--repeats", type=int, help="default: 3, or 1 with cuda")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    known = [*PEERS, *SCRIPTS] if options.device == "cpu" else [*GPU_STEPS]
    if unknown := set(options.rows) - set(known):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    rows, repeats = options.rows or known, options.repeats or (3 if options.device == "cpu" else 1)
    names = ("torch", "stable_baselines3", "sbx-rl", "pfrl")
    packages = ", ".join(f"{name} {it.version}" for name in names for it in distributions(name=name))
    print(f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}, {packages}\n")
    print("| Row | Trainer | Steps/s (range) | Ratio | Whole command | Ratio |\n|---|---|---|---|---|---|")
    for row in [row for row in PEERS if row in rows]:
        with tempfile.TemporaryDirectory() as folder:
            results = measure(row, repeats, options.device, Path(folder))
        medians = {name: list(map(median, zip(*runs, strict=True))) for name, runs in results.items()}
        peers = [figures for name, figures in medians.items() if not name.startswith("rlplug")]
        peer_rate, peer_seconds = max(rate for rate, _ in peers), min(seconds for _, seconds in peers)
        for name, (rate, seconds) in medians.items():
            rates = [rate for rate, _ in results[name]]
            speed = f"{rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) | {rate / peer_rate:.2f}"
            print(
                f"| {row} | {name} | {speed} | {seconds:.1f} s | {peer_seconds / seconds:.2f} |", flush=True
            )
    for script in [name for name in SCRIPTS if name in rows]:
        print(f"\n{timed(HERE / f'{script}.py')[0]}")


if __name__ == "__main__":
    main()
