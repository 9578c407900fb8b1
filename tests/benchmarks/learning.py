"""Runs recipes on several seeds, one at a time, and prints each run's score, time and findings."""

import argparse
import tempfile

from speed import timed

from rlplug import RunRecord


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    print(
        "| Recipe | Seed | Evaluated return | Steps | Whole command | Findings |\n|---|---|---|---|---|---|"
    )
    for recipe in options.recipes:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as out:
                _, seconds = timed("-m", "rlplug", "run", recipe, "--seed", seed, "--out", out)
                run = RunRecord(out)
                summary, findings = run.summary, ", ".join(it.partition(":")[0] for it in run.findings())
            figures = f"{summary['eval_return_mean']:.1f} | {summary['steps']:,} | {seconds:.1f} s"
            print(f"| {recipe} | {seed} | {figures} | {findings} |", flush=True)


if __name__ == "__main__":
    main()
