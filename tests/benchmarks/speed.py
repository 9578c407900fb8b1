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
from importlib.metadata import version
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
    "dqn-cartpole": ["SB3", "SBX"],
    "dqn-pong": ["SB3"],
}


def timed(*arguments):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - began


def ours(recipe, mode, steps):
    with tempfile.TemporaryDirectory() as out:
        changes = ["--set", f"run.compile={mode}", "--set", f"run.steps={steps}"]
        _, seconds = timed("-m", "rlplug", "run", recipe, "--out", out, *changes)
        with Path(out, "metrics.csv").open() as file:
            marks = [(float(row["steps"]), float(row["seconds"])) for row in csv.DictReader(file)]
    first, began = next(mark for mark in marks if mark[0] >= WARM_UP * steps)
    last, ended = marks[-1]
    return (last - first) / (ended - began), seconds


def theirs(peer, resolved, threads, steps):
    output, seconds = timed(HERE / "peers.py", peer, resolved, threads, steps)
    return json.loads(output.splitlines()[-1]), seconds


def measure(row, repeats, folder):
    """For each side, a list of (steady steps a second, seconds of the whole command)."""
    recipe, resolved = HERE / "recipes" / f"{row}.toml", folder / f"{row}.toml"
    resolved.write_text(timed("-m", "rlplug", "check", recipe, "--show")[0])
    settings = tomllib.loads(resolved.read_text())
    steps = settings["run"]["steps"]
    ours(recipe, "native", steps // 4)  # fills the cache
    sides = {f"rlplug, {mode}": lambda mode=mode: ours(recipe, mode, steps) for mode in ("trace", "native")}
    for peer in PEERS[row]:
        # With a process on every core more threads cannot help, and JAX picks its own.
        counts = [1] if "workers" in settings["runner"] or peer == "SBX" else sorted({1, usable_cores()})
        best = counts[0]
        if len(counts) > 1:
            best = max(counts, key=lambda threads: theirs(peer, resolved, threads, steps // 4)[0])
        sides[f"{peer}, threads: {best}"] = lambda peer=peer, best=best: theirs(peer, resolved, best, steps)
    # The sides take turns, so that a drift in the machine's speed touches them all.
    rounds = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    return {name: [results[name] for results in rounds] for name in sides}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {' '.join(PEERS)} buffers")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.rows) - {*PEERS, "buffers"}:
        parser.error(f"unknown rows: {', '.join(unknown)}")
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "stable-baselines3", "sbx-rl", "pfrl")
    )
    print(f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}, {packages}\n")
    print("| Row | Trainer | Steps/s (range) | Ratio | Whole command | Ratio |\n|---|---|---|---|---|---|")
    for row in [row for row in PEERS if row in options.rows or not options.rows]:
        with tempfile.TemporaryDirectory() as folder:
            results = measure(row, options.repeats, Path(folder))
        medians = {name: list(map(median, zip(*runs, strict=True))) for name, runs in results.items()}
        peers = [figures for name, figures in medians.items() if not name.startswith("rlplug")]
        peer_rate, peer_seconds = max(rate for rate, _ in peers), min(seconds for _, seconds in peers)
        for name, (rate, seconds) in medians.items():
            rates = [rate for rate, _ in results[name]]
            speed = f"{rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) | {rate / peer_rate:.2f}"
            print(
                f"| {row} | {name} | {speed} | {seconds:.1f} s | {peer_seconds / seconds:.2f} |", flush=True
            )
    if "buffers" in options.rows or not options.rows:
        print(f"\n{timed(HERE / 'buffers.py')[0]}")


if __name__ == "__main__":
    main()
