"""Times the shortest whole run against importing the libraries that it needs."""

import tempfile
from statistics import median

from speed import timed

ROUNDS = 5
# With the collector as the command sets it, which spares the imports a second or more.
IMPORTS = "import gc; gc.set_threshold(50_000); import torch, torchrl.objectives, lightning; gc.freeze()"
BRIEFLY = ["--set=run.steps=256", "--set=evaluation.episodes=1", "--set=evaluation.max_steps=1"]


def run():
    with tempfile.TemporaryDirectory() as out:
        return timed("-m", "rlplug", "run", "ppo", "--out", out, *BRIEFLY)[1]


COMMANDS = {
    "Importing torch, TorchRL and Lightning": lambda: timed("-c", IMPORTS)[1],
    "`rlplug run ppo`, for one segment": run,
    "`rlplug recipes`": lambda: timed("-m", "rlplug", "recipes")[1],
}
run()  # fills the caches
rounds = [[command() for command in COMMANDS.values()] for _ in range(ROUNDS)]
print("| Command | Seconds (range) |\n|---|---|")
for name, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
    print(f"| {name} | {median(times):.2f} ({min(times):.2f} to {max(times):.2f}) |")
