"""Watches a long run's memory and speed: python soak.py FOLDER RECIPE [options of rlplug run]

Speed is in steps for each second of CPU time, so that other work on the machine does not show in it.
"""

import csv
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PERIOD_SECONDS = 300


def main(folder, *options):
    command = [sys.executable, "-m", "rlplug", "run", *options, "--out", folder]
    run, began, before = psutil.Popen(command, stdout=subprocess.DEVNULL), time.monotonic(), (0, 0)
    print("| Minutes | Steps | Steps a CPU second | Private memory of all processes |\n|---|---|---|---|")
    while run.poll() is None:
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            sys.exit(run.wait(PERIOD_SECONDS))
        with Path(folder, "metrics.csv").open() as file:
            steps = int(list(csv.DictReader(file))[-1]["steps"])
        family = [run, *run.children(recursive=True)]
        seconds = sum(sum(process.cpu_times()[:2]) for process in family)
        memory = sum(process.memory_full_info().uss for process in family)
        speed, before = (steps - before[0]) / (seconds - before[1]), (steps, seconds)
        minutes = (time.monotonic() - began) / 60
        print(f"| {minutes:.0f} | {steps:,} | {speed:,.0f} | {memory / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
