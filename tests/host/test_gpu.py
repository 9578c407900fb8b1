"""The GPU path. Tests marked `gpu` need a CUDA device; the others check what they can without one."""

import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.envs import ExplorationType, set_exploration_type

import rlplug
from varied_recipes import ALGORITHMS, BOTH, FEATURES

CUDA = rlplug.Team(device="cuda:0")


gpu = pytest.mark.gpu


class OneDevice(TorchDispatchMode):
    """A CUDA graph cannot hold an upload from pageable memory, and would freeze a scalar from the host."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        devices = {it.device.type for it in tree_leaves((args, kwargs, result)) if torch.is_tensor(it)}
        assert len(devices) <= 1, operation
        return result


def record_updates(learner, steps):
    """Advances a learner, and gives the batch and the objective of each update."""
    calls, update = [], learner.update
    learner.update = lambda batch, objective=0: (
        calls.append((batch.clone(), objective)) or update(batch, objective)
    )
    learner.advance(0, steps)
    return calls


@pytest.mark.parametrize("name", [*ALGORITHMS, *FEATURES])
def test_an_update_keeps_to_its_device_and_reads_no_value_back(make_learner, varied, name, monkeypatch):
    """The meta device has no values to read, and refuses to mix with other devices."""
    settings = FEATURES.get(name) or varied(name)
    is_ppo = settings["algorithm"]["name"] == "ppo"
    calls = record_updates(make_learner(**settings, run__compile="off"), 64)
    with monkeypatch.context() as patch:  # TorchRL's constructors test their own arguments
        truth = torch.Tensor.__bool__
        patch.setattr(torch.Tensor, "__bool__", lambda it: is_ppo if it.is_meta else truth(it))
        learner = make_learner(rlplug.Team(device="meta"), **settings, run__compile="off")
    batches = [(batch.to("meta"), objective) for batch, objective in calls[-2:]]
    seen = batches[0][0].reshape(-1).select(*learner.setup.spaces.fields, "is_init", strict=False)
    with OneDevice(), set_exploration_type(ExplorationType.RANDOM):
        for call in batches:
            learner.update(*call)
        assert learner.algorithm.policy(seen)["action"].is_meta
    assert all(update.state.mean.is_meta for update in learner.updates)


def test_mixed_precision_lowers_only_the_trunk(make_learner, varied):
    learner = make_learner(**varied("ppo"), trainer__precision="bf16-mixed", run__compile="off")
    types = []
    layer = learner.algorithm.policy[0][0].network.layers[0]
    layer.register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    with torch.no_grad():
        critic = learner.algorithm.policy[2].module
        critic.weight.zero_(), critic.bias.fill_(99.2)
    assert learner.collector.collect()["state_value"].unique().item() == pytest.approx(99.2)
    assert set(types) == {torch.bfloat16}


@gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_replayed_graphs_learn_what_plain_pytorch_does_without_waiting_for_the_device(
    make_learner, varied, name
):
    settings = varied(name) | {"trainer__accelerator": "cuda", "algorithm__optimizer": "sgd"}
    calls = record_updates(make_learner(CUDA, **settings, run__compile="trace"), 160)
    weights = []
    for mode in ("off", "trace"):
        learner = make_learner(CUDA, **settings, run__compile=mode)
        first = learner.updates[0].weights.clone()
        for number, call in enumerate(calls * 2):
            torch.cuda.set_sync_debug_mode(
                "error" if mode == "trace" and number >= len(calls) + 4 else "default"
            )
            try:
                learner.update(*call)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        weights.append(learner.updates[0].weights - first)
    assert (weights[0] - weights[1]).norm() < 0.02 * weights[0].norm()


@gpu
@pytest.mark.parametrize("batch_device", ["cpu", "cuda"])
def test_groups_on_the_gpu_collect_what_one_does_on_the_cpu(make_setup, collector_of, batch_device):
    def act(pixels):
        total = pixels.sum((1, 2, 3))
        return total % 6, total[:, None].float()

    setup = make_setup(env={"id": "ALE/Pong-v5", "num_envs": 4, "max_frames": 70})
    policy, options = (
        TensorDictModule(act, ["pixels"], ["action", "total"]),
        {"seed": 1, "next_keys": ["total"]},
    )
    plain = collector_of(setup.make_env(), policy, 9, **options)
    groups = [setup.make_env(2), setup.make_env(2)]
    ours = collector_of(groups, policy, 9, mode="trace", device="cuda", batch_device=batch_device, **options)
    for _ in range(5):
        torch.testing.assert_close(ours.collect().cpu().to_dict(), plain.collect().to_dict(), rtol=0, atol=0)
    assert ours.batch["pixels"].dtype == torch.uint8


@gpu
@pytest.mark.parametrize(
    "more",
    [
        {"algorithm__name": "a2c", "trainer__precision": "bf16-mixed", "network__lstm": 8},
        {"algorithm": {"name": "ppo", "segment_steps": 32}, "run__compile": "native"},
        {"algorithm": {"name": "rainbow", "value_min": -3, "value_max": 1}, "buffer__storage": "device"},
        {"algorithm__name": "acer", "buffer__storage": "device", "trainer__strategy": "ddp"},
    ],
)
def test_a_run_on_the_gpu_learns_and_loads_on_the_cpu(train, register, more):
    env_id = register(observation_space=BOTH, action_space=spaces.Discrete(3), target=2)
    run = train(env__id=env_id, trainer__accelerator="auto", run__steps=4000, **more)
    assert 'accelerator = "cuda"' in (run.path / "recipe.toml").read_text()
    assert rlplug.load(run.path).act(BOTH.sample()) == 2


@gpu
def test_a_small_network_stays_on_the_cpu_and_says_so(make_setup, capsys):
    assert make_setup(trainer__accelerator="auto").recipe.trainer.accelerator == "cpu"
    assert "too small to gain from the GPU" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda:0", marks=gpu)])
def test_workers_on_devices_share_weights_statistics_and_targets_through_main_memory(make_learner, device):
    """To rlplug, "cpu:0" is a device like any other that is not "cpu"."""
    changes = {"algorithm": {"name": "async-q", "target_period": 160}, "network__normalize": True}
    first, second = (make_learner(rlplug.Team(index, 2, device), **changes) for index in range(2))
    shared = first.share(None)
    second.share(shared)
    before = shared[0].clone()
    first.advance(0, 40)
    second.advance(40, 120)
    state = first.state_dict()["algorithm"]
    assert all(tensor.is_shared() and tensor.is_cpu for tensor in shared)
    assert not torch.equal(shared[0], before)
    torch.testing.assert_close(state, second.state_dict()["algorithm"], rtol=0, atol=0)
    assert {int(it) for key, it in state.items() if key.startswith("policy") and key.endswith("count")} == {
        160
    }
    weights = [key for key in state if "target_value_network" in key and key.endswith("weight")]
    assert weights
    assert all(torch.equal(state[key], state[key.replace("target_", "")]) for key in weights)


@gpu
def test_an_asynchronous_recipe_runs_its_workers_on_the_gpu():
    changes = {"trainer.accelerator": "cuda", "runner.workers": 2, "run.target_return": 150}
    assert rlplug.run("a3c", changes, quiet=True).summary["eval_return_mean"] > 80


@gpu
def test_a_run_on_the_gpu_resumes_with_its_buffer(train, varied):
    path = train(**varied("rainbow"), trainer__accelerator="cuda", buffer__storage="device").path
    assert rlplug.resume(path, {"run.steps": 800}, quiet=True).summary["steps"] == 800
    assert torch.load(path / "checkpoints/latest.ckpt")["learner"]["buffer"]["_storage"]["total"] == 800


@gpu
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_run_on_the_gpu_repeats(train, varied, name):
    settings = varied(name) | {"trainer__accelerator": "cuda"}
    first, second = (train(**settings).agent.state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@gpu
@pytest.mark.parametrize("name", FEATURES)
def test_each_feature_trains_and_resumes_on_the_gpu(train, name):
    path = train(**FEATURES[name], trainer__accelerator="cuda", evaluation__max_steps=20).path
    assert rlplug.resume(path, {"run.steps": 800}, quiet=True).summary["steps"] >= 800


@gpu
def test_self_play_and_its_agent_run_on_the_gpu():
    changes = {"trainer.accelerator": "cuda", "run.steps": 2000, "evaluation.episodes": 4}
    path = rlplug.run("alphazero", changes, quiet=True).path
    here, there = rlplug.load(path), rlplug.load(path, device="auto")
    assert next(there.network.parameters()).is_cuda
    assert there.value(there.game.new()) == pytest.approx(here.value(here.game.new()), abs=0.3)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_keep_equal_weights(train):
    path = train(trainer__accelerator="cuda", trainer__devices=2).path
    first, second = (it["state"] for it in torch.load(path / "checkpoints/latest.ckpt")["learners"])
    torch.testing.assert_close(first["optimizers"], second["optimizers"], rtol=0, atol=0)
