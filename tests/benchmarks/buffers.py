"""Times rlplug's replay buffers beside TorchRL's and SB3's, on vectors, when they are full."""

import logging
import time
import warnings
from statistics import median

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer as Sb3Buffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, TensorDictReplayBuffer

from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare

SEGMENT, BATCH, CALLS = 4, 64, 400


def segment(steps):
    flag = torch.zeros(1, steps, 1, dtype=torch.bool)
    after = {"observation": torch.rand(1, steps, 4), "reward": flag.float(), "done": flag, "terminated": flag}
    now = {"observation": torch.rand(1, steps, 4), "action": torch.zeros(1, steps).long(), "is_init": flag}
    return TensorDict(now | {"next": after}, [1, steps])


def through_torchrl_interface(buffer, capacity, shape, prioritized):
    indices = buffer.extend(segment(capacity).view(shape))
    buffer.update_priority(indices, torch.rand(capacity))
    new = segment(SEGMENT).view(shape)

    def sample():
        batch = buffer.sample(BATCH)
        if prioritized:
            buffer.update_priority(batch["index"], torch.rand(BATCH))

    return lambda: buffer.extend(new), sample


def make_setup(table):
    tables = {"algorithm": {"name": "dqn"}, "env": {"id": "CartPole-v1"}, "run": {"steps": 10**7}}
    return prepare(read_draft(tables | {"buffer": table})).setup


def ours(capacity, **table):
    setup = make_setup(table | {"capacity": capacity})
    buffer = setup.recipe.buffer.load()(setup.recipe.buffer.settings, setup)
    return through_torchrl_interface(buffer, capacity, (1, -1), table["name"] == "prioritized")


def torchrl(capacity, prioritized=False):
    sampler = PrioritizedSampler(capacity, 0.6, 0.4) if prioritized else None
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)
    return through_torchrl_interface(buffer, capacity, -1, prioritized)


def sb3(capacity):
    spaces = make_setup({}).spaces
    buffer = Sb3Buffer(capacity, spaces.observation_space, spaces.action_space, "cpu")
    buffer.observations[:] = buffer.next_observations[:] = 1
    buffer.full = True
    step = (
        np.ones((1, 4), np.float32),
        np.ones((1, 4), np.float32),
        np.zeros(1),
        np.ones(1),
        np.zeros(1),
        [{}],
    )
    return lambda: [buffer.add(*step) for _ in range(SEGMENT)], lambda: buffer.sample(BATCH)


BUFFERS = {
    "rlplug uniform": lambda capacity: ours(capacity, name="uniform"),
    "SB3 uniform": sb3,
    "TorchRL uniform": torchrl,
    "rlplug proportional": lambda capacity: ours(capacity, name="prioritized"),
    "rlplug rank": lambda capacity: ours(capacity, name="prioritized", variant="rank"),
    "TorchRL proportional": lambda capacity: torchrl(capacity, prioritized=True),
}


def microseconds(call):
    def once():
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - began) / CALLS * 1e6

    return median(once() for _ in range(5))


def main():
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(f"| Buffer | Entries | Add {SEGMENT} steps | Sample {BATCH}, and set any priorities |")
    print("|---|---|---|---|")
    for name, make in BUFFERS.items():
        for capacity in (10_000, 1_000_000):
            try:
                figures = " | ".join(f"{microseconds(call):.0f} us" for call in make(capacity))
            except RuntimeError as error:
                if "SumSegmentTree" not in str(error):
                    raise
                figures = f"its C++ extension does not load on torch {torch.__version__} |"
            print(f"| {name} | {capacity:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
