"""Times offline updates beside d3rlpy's, and the loading of large logs.

d3rlpy's pins conflict with ours, so --peer names the Python of an environment that has it.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

OBSERVED, CHOSEN, EPISODE, BATCH, UPDATES = 11, 3, 1000, 256, 800


def columns(steps):
    random = np.random.default_rng(0)
    return (
        random.normal(size=(steps, OBSERVED)).astype("f4"),
        random.uniform(-1, 1, (steps, CHOSEN)).astype("f4"),
        random.normal(size=steps).astype("f4"),
        np.arange(steps) % EPISODE == EPISODE - 1,
    )


def write_log(path, steps):
    import pyarrow.csv
    import pyarrow.parquet

    seen, actions, rewards, ends = columns(steps)
    named = {f"obs_{index}": it for index, it in enumerate(seen.T)}
    named |= {f"action_{index}": it for index, it in enumerate(actions.T)}
    table = pyarrow.table(named | {"reward": rewards, "terminated": ends})
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)


def ours(name, width, threads):
    import rlplug

    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "log.parquet"), 50_000)
        changes = {"data.path": str(log), "network.hidden": [width, width], "algorithm.held_out": 0}
        changes |= {"run": {"steps": UPDATES, "log_period": UPDATES // 4, "threads": threads}}
        first, *_, last = rlplug.run(name, changes, out=Path(folder, "run"), quiet=True).metrics
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def theirs(name, width, threads):
    import d3rlpy
    import torch

    torch.set_num_threads(threads)
    config, parts = {
        "bc": (d3rlpy.algos.BCConfig, [""]),
        "iql": (d3rlpy.algos.IQLConfig, ["actor_", "critic_", "value_"]),
        "td3-bc": (d3rlpy.algos.TD3PlusBCConfig, ["actor_", "critic_"]),
    }[name]
    layers = d3rlpy.models.VectorEncoderFactory([width, width])
    learner = config(batch_size=BATCH, **{f"{it}encoder_factory": layers for it in parts}).create()
    data, silent = d3rlpy.dataset.MDPDataset(*columns(50_000)), d3rlpy.logging.NoopAdapterFactory()
    epochs = learner.fitter(data, UPDATES // 2, UPDATES // 8, logger_adapter=silent, show_progress=False)
    first, *_, last = (time.perf_counter() for _ in epochs)
    return 3 * (UPDATES // 8) / (last - first)


def load(path):
    import rlplug

    rlplug.preload()
    began = time.perf_counter()
    rlplug.check("iql", {"data.path": path})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{time.perf_counter() - began:.1f} s | {peak / 1e6:.1f} GB"


def in_a_process(python, call):
    code = f"from offline_speed import *; print({call})"
    done = subprocess.run([python, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout.splitlines()[-1] if done.returncode == 0 else sys.exit(done.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="without it, loading is timed")
    if peer := parser.parse_args().peer:
        for python, side in ((sys.executable, "ours"), (peer, "theirs")):
            calls = f"[(it, width, round(max({side}(it, width, n) for n in (1, 2))))"
            print(
                side,
                in_a_process(python, f"{calls} for it in ('bc', 'iql', 'td3-bc') for width in (128, 256)]"),
            )
    else:
        for suffix in (".csv", ".parquet"):
            for steps in (10**6, 10**7):
                with tempfile.TemporaryDirectory() as folder:
                    in_a_process(
                        sys.executable, f"write_log(Path({(log := f'{folder}/log{suffix}')!r}), {steps})"
                    )
                    print(
                        f"| {suffix} | {steps:,} | {in_a_process(sys.executable, f'load({log!r})')} |",
                        flush=True,
                    )
