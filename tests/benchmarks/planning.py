"""Times value iteration on random sparse processes through the command, and measures its peak memory."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

print("| States | Transitions | Sweeps | A sweep, for each transition | Whole command | Peak memory |")
print("|---|---|---|---|---|---|")
for states in (10_000, 100_000, 1_000_000):
    with tempfile.TemporaryDirectory() as out:
        changes = ["env.id=mdp/random", f"env.kwargs.states={states}", "algorithm.gamma=0.9"]
        changes += ["evaluation.episodes=1", "run.log_period=20"]
        command = [sys.executable, "-m", "rlplug", "run", "value-iteration", "--out", out]
        began = time.perf_counter()
        process = subprocess.Popen([*command, *(f"--set={it}" for it in changes)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        with Path(out, "metrics.csv").open() as file:
            first, *_, last = ((int(row["steps"]), float(row["seconds"])) for row in csv.DictReader(file))
    assert status == 0
    each = 1e9 * (last[1] - first[1]) / (last[0] - first[0]) / (8 * states)
    figures = f"{last[0]} | {each:.1f} ns | {seconds:.1f} s | {usage.ru_maxrss * 1024 / 1e6:,.0f} MB"
    print(f"| {states:,} | {8 * states:,} | {figures} |", flush=True)
