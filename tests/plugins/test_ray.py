import ipaddress
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import rlplug
from rlplug_ray.shard import Shard

pytest.importorskip("ray")


def test_a_server_applies_fresh_gradients_and_drops_stale_ones():
    shard = Shard(max_staleness=1)
    settings = rlplug.GradientSettings(optimizer="adagrad", optimizer_eps=1e-12)
    shard.load([[np.zeros(2, np.float32)] * 4], [settings], updates=0)
    replies = [shard.push(0, np.array([size, -size], np.float32), 1.0, 0) for size in (3, 4, 100)]
    assert [reply[1:] for reply in replies] == [(1, False), (2, False), (2, True)]
    assert replies[-1][0].tolist() == pytest.approx([-1.8, 1.8])  # 3 / 3 + 4 / 5


def test_the_guard_drops_an_outlier_and_soon_accepts_a_lasting_rise():
    from rlplug_ray.worker import OutlierGuard

    guard = OutlierGuard(deviations=5)
    assert not any(map(guard.rejects, [1.0, -1.2] * 50))
    verdicts = [guard.rejects(9.0) for _ in range(20)]
    assert verdicts[0]
    assert not any(verdicts[5:])


def test_a_target_network_follows_the_servers_count(make_learner):
    learner = make_learner(algorithm={"name": "dqn", "target_period": 40, "steps_per_update": 4})
    served = learner.attach(lambda *_: None)
    copies = []
    for updates in (0, 9, 10, 35):
        served.updates.fill_(updates)
        learner.advance(500, 1)
        copies.append(int(learner.algorithm.target_copies))
    assert copies == [0, 0, 1, 3]


@pytest.mark.slow
def test_its_own_ray_listens_on_loopback_only_conforms_and_trains_a3c_unchanged():
    from rlplug import testing
    from rlplug_ray import RaySettings
    from rlplug_ray.cluster import connected

    before = set(psutil.Process().children(recursive=True))
    with connected(RaySettings()):
        testing.check_runner("ray", {"runner.shards": 1})
        changes = {"runner.name": "ray", "run.target_return": 100, "network.normalize": True}
        assert rlplug.run("a3c", changes, quiet=True).summary["eval_return_mean"] > 60
        family = {psutil.Process(), *psutil.Process().children(recursive=True)} - before
        sockets = [
            it for own in family if own.is_running() for it in own.net_connections() if it.status == "LISTEN"
        ]
    addresses = {ipaddress.ip_address(it.laddr.ip.removeprefix("::ffff:")) for it in sockets}
    assert addresses
    assert all(address.is_loopback for address in addresses)


TWO_NODES = """
import os, pathlib, ray, rlplug
from ray.cluster_utils import Cluster
from gymnasium.envs.classic_control import CartPoleEnv

folder, driver = pathlib.Path.cwd(), os.getpid()

class Killed(CartPoleEnv):
    total = 0

    def step(self, action):
        self.total += 1
        if os.getpid() != driver and self.total == 1:
            (folder / f"node {ray.get_runtime_context().get_node_id()} pid {os.getpid()}").touch()
        if os.getpid() != driver and self.total == 600:
            try:
                (folder / "killed").mkdir()
                os.kill(os.getpid(), 9)
            except FileExistsError:
                pass
        return super().step(action)

node = {"num_cpus": 1, "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
try:
    changes = {"runner.address": cluster.address, "run.steps": 6000, "env.max_episode_steps": 500}
    changes |= {"run.target_return": None, "runner.max_staleness": 1, "evaluation.episodes": 2}
    run = rlplug.run("gorila", changes, env=Killed, out="run", quiet=True)
    print(*(int(sum(row[key] for row in run.metrics)) for key in ("workers_replaced", "gradients_stale")))
finally:
    cluster.shutdown()
"""


@pytest.mark.slow
def test_on_two_nodes_a_killed_worker_is_replaced_and_training_goes_on():
    local = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    done = subprocess.run(
        [sys.executable, "-c", TWO_NODES], env=local, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-2]) == 1
    assert len({path.name.split()[1] for path in Path().glob("node *")}) == 2
    saved = torch.load("run/checkpoints/latest.ckpt")
    first, second = (it["state"] for it in saved["learners"])
    assert saved["steps"] >= 6000
    assert 0.5 * saved["updates"] < first["server_updates"] <= saved["updates"] + 100
    own = ([{**it, "rates": None} for it in state["optimizers"]] for state in (first, second))
    torch.testing.assert_close(*own, rtol=0, atol=0)  # each worker has its own place in the schedule


@pytest.mark.slow
def test_stock_parts_train_on_ray_and_a_torch_optimiser_is_refused():
    tables = {
        "algorithm": {"name": "dqn", "lr": 0.01, "gamma": 0.5, "learning_starts": 40, "batch_size": 16},
        "env": {"id": "tiny_envs:Paying", "transforms": ["CatFrames"], "num_envs": 4},
        "collector": {"name": "torchrl"},
        "buffer": {"name": "torchrl"},
        "runner": {"name": "ray", "workers": 1, "shards": 1},
        "run": {"steps": 1500, "defaults": "plain"},
    }
    assert rlplug.run(tables, quiet=True).summary["eval_return_mean"] == 1
    with pytest.raises(rlplug.UserError, match=r"algorithm.optimizer: parameter servers"):
        rlplug.run(tables, {"algorithm.optimizer": "torch.optim:AdamW"}, quiet=True)
