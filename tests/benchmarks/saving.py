"""Saves a full buffer of a million Atari frames, twice, and prints the time and the peak memory."""

import resource
import tempfile
import time
from contextlib import closing
from pathlib import Path

import rlplug
from rlplug import learner_state
from rlplug.job import prepare
from rlplug.recipe.validation import read_draft

CAPACITY = 1_000_000


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


tables = {"algorithm": {"name": "dqn", "segment_steps": 2000}, "env": {"id": "ALE/Breakout-v5"}}
tables |= {"buffer": {"capacity": CAPACITY}, "trainer": {"accelerator": "cpu"}, "run": {"steps": 1}}
with closing(prepare(read_draft(tables)).setup.make_learner(rlplug.Team())) as learner:
    segment = learner.collector.collect()  # random play, repeated until the buffer is full
    print("| Saved | Seconds | Peak memory before | After |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for steps in (CAPACITY, 50_000):
            for _ in range(steps // segment.numel()):
                learner.buffer.extend(segment)
            before, began = peak(), time.perf_counter()
            learner_state.unpack(learner_state.save(learner, Path(folder), 0))
            figures = f"{time.perf_counter() - began:.1f} | {before:.2f} GB | {peak():.2f} GB"
            print(f"| {steps:,} new transitions | {figures} |", flush=True)
