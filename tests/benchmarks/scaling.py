"""Times one learner against two on each runner, and one parameter server under a stream of gradients."""

import time

import numpy as np
from speed import HERE, ours

import rlplug
from rlplug_ray import RaySettings
from rlplug_ray.cluster import connected
from rlplug_ray.shard import Shard

CASES = [
    ("sync", "ppo-cartpole", "trainer.devices", 131_072),
    ("hogwild", "a3c-cartpole", "runner.workers", 40_000),
    ("ray", "dqn-cartpole", "runner.workers", 8000),
]

print("| Runner | Recipe | One learner, steps/s | Two | Gain |\n|---|---|---|---|---|")
for runner, row, key, steps in CASES:
    changes = ([f"--set=runner.name={runner}", f"--set={key}={count}"] for count in (1, 2))
    one, two = (ours(HERE / "recipes" / f"{row}.toml", own, "trace", steps)[0] for own in changes)
    print(f"| {runner} | {row} | {one:,.0f} | {two:,.0f} | {two / one:.2f} |", flush=True)

print("\n| Weights on a server | Message, each way | Gradients a second |\n|---|---|---|")
with connected(RaySettings()) as ray:
    shard = ray.remote(Shard).remote(10**9)
    for size, count in ((4610, 2000), (1_687_206, 100)):  # a 64 x 64 network, and the Nature network
        gradient = np.ones(size, np.float32)
        state = [gradient, gradient, gradient, np.zeros(2, np.float32)]
        ray.get(shard.load.remote([state], [rlplug.GradientSettings()], 0))
        began = time.perf_counter()
        for _ in range(count // 10):
            ray.get([shard.push.remote(0, gradient, 1e-3, 0) for _ in range(10)])
        print(
            f"| {size:,} | {gradient.nbytes / 1e3:,.0f} kB | {count / (time.perf_counter() - began):,.0f} |"
        )
