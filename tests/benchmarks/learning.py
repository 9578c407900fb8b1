"""Runs recipes on several seeds, one at a time, and prints each run's score and whole-command time."""

import argparse
import json
import tempfile
from pathlib import Path

from speed import timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    print("| Recipe | Seed | Evaluated return | Steps | Whole command |\n|---|---|---|---|---|")
    for recipe in options.recipes:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as out:
                _, seconds = timed("-m", "rlplug", "run", recipe, "--seed", seed, "--out", out)
                summary = json.loads(Path(out, "summary.json").read_text())
            figures = f"{summary['eval_return_mean']:.1f} | {summary['steps']:,} | {seconds:.1f} s"
            print(f"| {recipe} | {seed} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
