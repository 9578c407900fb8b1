"""Saves and resumes full buffers of Atari frames beside SB3, and prints the time and the peak memory."""

import resource
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from speed import timed

import rlplug
from rlplug.recipe.validation import read_draft
from rlplug.runs import learner_state
from rlplug.training.job import prepare

SEGMENT = 1000


@contextmanager
def measured(trainer, capacity, what):
    began = time.perf_counter()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"| {trainer} | {capacity:,} | {what} | {time.perf_counter() - began:.1f} | {peak:.2f} |")


def learner_with(capacity):
    tables = {"algorithm": {"name": "dqn", "segment_steps": SEGMENT}, "env": {"id": "ALE/Breakout-v5"}}
    tables |= {"buffer": {"capacity": capacity}, "trainer": {"accelerator": "cpu"}, "run": {"steps": 1}}
    return closing(prepare(read_draft(tables)).setup.make_learner(rlplug.Team()))


def save(capacity, folder):
    with learner_with(capacity) as learner:
        segment = learner.collector.collect()  # random play, repeated until the buffer is full
        for steps, what in ((capacity, "save"), (capacity // 20, "save again, with a twentieth new")):
            for _ in range(steps // SEGMENT):
                learner.buffer.extend(segment)
            with measured("rlplug", capacity, what):
                (folder / "state").write_bytes(learner_state.save(learner, folder, 0))


def resume(capacity, folder):
    with learner_with(capacity) as learner, measured("rlplug", capacity, "resume"):
        learner_state.restore(learner, learner_state.unpack((folder / "state").read_bytes()), folder, True)
    assert len(learner.buffer) == capacity


def sb3(capacity, folder):
    """In its leanest form, which keeps each stack of frames once."""
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer
    from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

    stacks, lean = Box(0, 255, (4, 84, 84), "uint8"), {"optimize_memory_usage": True}
    buffer = ReplayBuffer(capacity, stacks, Discrete(4), "cpu", handle_timeout_termination=False, **lean)
    buffer.observations[:] = torch.randint(256, stacks.shape).numpy()
    with measured("SB3", capacity, "save"):
        save_to_pkl(folder / "buffer.pkl", buffer)
    del buffer
    with measured("SB3", capacity, "resume"):
        load_from_pkl(folder / "buffer.pkl")


if sys.argv[1:]:
    {it.__name__: it for it in (save, resume, sb3)}[sys.argv[1]](int(sys.argv[2]), Path(sys.argv[3]))
else:
    print("| Trainer | Frames | Step | Seconds | Peak GB |\n|---|---|---|---|---|")
    for capacity, steps in ((100_000, ("save", "resume", "sb3")), (1_000_000, ("save", "resume"))):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for step in steps:  # each in a process of its own, for its peak
                print(timed(__file__, step, capacity, folder)[0], end="", flush=True)
