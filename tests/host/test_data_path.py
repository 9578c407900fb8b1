"""Parts of observations, and the stock parts of TorchRL and torch at each stage."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.replay_buffers.samplers import SumSegmentTreeFp32
from torchrl.envs import RewardScaling

import rlplug
import tiny_envs
from rlplug.plugins.registry import installed

EARLY = {"learning_starts": 40, "batch_size": 16}
SHOP = spaces.Dict(
    price=spaces.Box(0, 1e9, (2, 2), np.float64),
    stock=spaces.Box(0, 2**40, (3,), np.int64),
    shelf=spaces.Dict(day=spaces.Discrete(7, start=1), camera=spaces.Box(0, 255, (3, 40, 40), np.uint8)),
)


class Shop(gymnasium.Env):
    observation_space, action_space = SHOP, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.show(0), {}

    def step(self, action):
        self.time += 1
        return self.show(self.time), float(action), False, self.time == 3, {}

    @staticmethod
    def show(time):
        camera = np.arange(4800).reshape(3, 40, 40).astype(np.uint8) + time
        shelf = {"day": 1 + time, "camera": camera}
        return {"price": np.full((2, 2), 0.1 + time), "stock": np.full(3, 2**39 + time), "shelf": shelf}


def weights(path):
    return torch.load(path / "checkpoints/latest.ckpt")["agent"]


def require_exact_resume(train, plugins=(), **changes):
    changes |= {"run__horizon": 400}
    half = train(run__steps=200, **changes).path
    rlplug.resume(half, {"run.steps": 400}, quiet=True, plugins=plugins)
    torch.testing.assert_close(weights(half), weights(train(**changes).path), rtol=0, atol=0)


def test_parts_keep_their_names_shapes_and_types_in_segments_and_samples(make_learner, register):
    learner = make_learner(env__id=register(Shop), algorithm={"name": "dqn", **EARLY}, network__hidden=[4])
    learner.advance(0, 60)
    for batch in (learner.collector.collect().reshape(-1), learner.buffer.sample(20)):
        for step in (*batch, *batch["next"]):
            shown = Shop.show(int(step["observation_shelf_day"]) - 1)
            parts = rlplug.split_parts(learner.setup.spaces, step[None])
            expected = {(key,): shown[key] for key in ("price", "stock")}
            expected |= {("shelf", key): it for key, it in shown["shelf"].items()}
            torch.testing.assert_close(parts, {key: torch.tensor(it)[None] for key, it in expected.items()})
            assert step["observation_stock"].equal(torch.tensor(shown["stock"]))
        assert (batch["next", "observation_shelf_day"] == batch["observation_shelf_day"] + 1).all()


class ByName(rlplug.Network):
    reads_parts, size = True, 4

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.days = nn.Embedding(8, 4)

    def forward(self, parts):
        assert (parts["price"].shape[1:], parts["shelf.camera"].shape[1:]) == ((2, 2), (3, 40, 40))
        return self.days(parts["shelf.day"]) + parts.get("action", torch.zeros(()))


@pytest.mark.parametrize("name", ["a2c", "dqn"])
@pytest.mark.slow
def test_a_network_may_ask_for_the_parts(register, name):
    plugin = rlplug.NetworkPlugin(
        name="by-name", summary="", implementation=ByName, settings=rlplug.NetworkSettings
    )
    recipe = {"algorithm": {"name": name, "lr": 0.03}, "network": {"name": "by-name"}, "run": {"steps": 1500}}
    run = rlplug.run(recipe, {"trainer.accelerator": "cpu"}, env=Shop, plugins=[plugin], quiet=True)
    assert [run.agent.act(Shop.show(time)) for time in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    "changes",
    [
        {"collector__name": "torchrl", "network__lstm": 4},
        {
            "algorithm": {"name": "dqn", "n_step": 3, "segment_steps": 1, **EARLY},
            "buffer": {"name": "torchrl", "capacity": 150},
        },
        {"algorithm": {"name": "acer", "learning_starts": 40, "segment_steps": 5}, "buffer__name": "torchrl"},
        {
            "algorithm": {"name": "sac", "steps_per_update": 8, **EARLY},
            "env__id": "Pendulum-v1",
            "network__hidden": [8],
            "buffer": {
                "name": "torchrl",
                "storage": "LazyMemmapStorage",
                "sampler": "SamplerWithoutReplacement",
            },
        },
        {"algorithm": {"name": "dqn", **EARLY}, "buffer": {"name": "torchrl", "storage": "ListStorage"}},
        pytest.param(
            {
                "algorithm": {"name": "dqn", **EARLY},
                "buffer": {
                    "name": "torchrl",
                    "sampler": {"name": "PrioritizedSampler", "alpha": 0.6, "beta": 0.4},
                },
            },
            marks=pytest.mark.skipif(
                not SumSegmentTreeFp32, reason="needs the torch that TorchRL was built for"
            ),
        ),
        {
            "algorithm__optimizer": {"name": "torch.optim:AdamW", "weight_decay": 0.1},
            "algorithm__lr_schedule": "linear",
        },
        {"env__transforms": ["CatFrames", "VecNormV2", "RewardSum"]},
    ],
)
def test_a_run_with_stock_parts_resumes_exactly(train, changes):
    require_exact_resume(train, env__num_envs=4, **changes)


@pytest.mark.slow
def test_all_stock_parts_work_together_on_hogwild():
    changes = {
        "algorithm": {"name": "dqn", "optimizer": "torch.optim:AdamW", "lr": 0.01, "gamma": 0.5, **EARLY},
        "env": {"transforms": ["CatFrames"], "num_envs": 4},
        "collector": {"name": "torchrl"},
        "buffer": {"name": "torchrl"},
        "runner": {"name": "hogwild", "workers": 2},
        "run": {"steps": 1500},
    }
    assert rlplug.run(changes, env=tiny_envs.Paying, quiet=True).summary["eval_return_mean"] == 1


def test_the_uniform_buffer_samples_what_torchrls_does(make_learner):
    def samples(name):
        buffer = {"name": name, "capacity": 70}
        learner = make_learner(
            algorithm__name="dqn", env__num_envs=3, env__max_episode_steps=9, buffer=buffer
        )
        for _ in range(40):
            learner.buffer.extend(learner.collector.collect())
        return learner.buffer.sample(200)

    ours, theirs = samples("uniform"), samples("torchrl")
    torch.testing.assert_close(ours.to_dict(), theirs.select(*ours.keys(True, True)).to_dict())


class Stock(TensorDictReplayBuffer):
    def __init__(self, settings, setup):
        super().__init__(storage=LazyTensorStorage(500))


class Flattening(Stock):
    def extend(self, segment):
        rows = segment.reshape(-1).clone()
        return super().extend(
            rows.update(
                {"steps_to_next_obs": torch.ones(len(rows), 1), "priority_weight": torch.ones(len(rows))}
            )
        )


@pytest.mark.parametrize("kind", [Stock, Flattening])
def test_a_plugin_that_is_only_a_torchrl_buffer_trains_and_resumes(kind, monkeypatch, train):
    plugin = rlplug.BufferPlugin(name="plain", summary="", implementation=kind)
    monkeypatch.setattr(installed(), "entries", installed().including([plugin]).entries)
    require_exact_resume(train, algorithm={"name": "dqn", **EARLY}, buffer__name="plain")


@pytest.mark.parametrize("name", ["uniform", "prioritized", "torchrl"])
def test_every_buffer_applies_its_transforms(make_learner, name):
    learner = make_learner(algorithm__name="dqn", buffer__name=name)
    learner.buffer.append_transform(RewardScaling(1, 2, in_keys=[("next", "reward")]))
    learner.buffer.extend(learner.collector.collect())
    assert [learner.buffer.sample(3)["next", "reward"].tolist() for _ in range(2)] == [[[3]] * 3] * 2


@pytest.mark.parametrize(
    ("built_in", "named"),
    [
        ({"optimizer": "adam"}, {"name": "torch.optim:Adam"}),
        ({"optimizer": "adagrad"}, {"name": "torch.optim:Adagrad", "eps": 1e-8}),
        ({"optimizer": "sgd", "momentum": 0}, {"name": "torch.optim:SGD"}),
    ],
)
def test_a_built_in_rule_takes_the_steps_of_torchs_optimiser(make_learner, built_in, named):
    def trained(**settings):
        usual = {"name": "a2c", "lr_schedule": "linear", "square_decay": 0.999, "optimizer_eps": 1e-8}
        learner = make_learner(algorithm=usual | settings)
        first = learner.flat.private.clone()
        learner.advance(0, 300)
        return learner.flat.private - first

    ours, theirs = trained(**built_in), trained(optimizer=named)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


class SignDescent(torch.optim.Optimizer):
    """As older third-party optimisers do, it assigns to `data`."""

    def __init__(self, parameters, lr, size=1):
        super().__init__(parameters, {"lr": lr, "size": size})

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data = parameter.data - group["lr"] * group["size"] * parameter.grad.sign()


def by_rank(parameters, lr):
    groups = [
        {"params": [it for it in parameters if it.ndim > 1]},
        {"params": [it for it in parameters if it.ndim < 2], "lr": 0},
    ]
    return torch.optim.Adam(groups, lr=lr)


@pytest.mark.parametrize(
    "named",
    [{"name": "here:SignDescent", "size": 2}, {"name": "torch.optim:LBFGS", "max_iter": 2}, "here:by_rank"],
)
def test_any_optimiser_trains_the_agent_that_is_saved(here, named):
    recipe = {"algorithm": {"name": "a2c", "optimizer": named, "lr": 0.01}, "run": {"steps": 2500}}
    run = rlplug.run(recipe, {"trainer.accelerator": "cpu"}, env=tiny_envs.Paying, quiet=True)
    assert run.summary["eval_return_mean"] == 1
    biases = [it for key, it in weights(run.path).items() if key.endswith("bias")]
    assert any(it.any() for it in biases) == (named != "here:by_rank")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"algorithm__optimizer": "adamw"}, "no built-in rule.*torch.optim:AdamW"),
        ({"algorithm__optimizer": "torch.optim:Adamw"}, "algorithm.optimizer: torch.optim:Adamw"),
        ({"algorithm__optimizer": "pathlib:Path"}, "is no Optimizer"),
        (
            {"algorithm__optimizer": {"name": "torch.optim:AdamW", "decay": 1}},
            "unexpected keyword argument 'decay'",
        ),
        ({"algorithm__optimizer": {"name": "torch.optim:AdamW", "lr": 1}}, "from the key lr beside it"),
        ({"algorithm__optimizer": "torch.optim:Muon"}, "Muon raised ValueError"),
        ({"collector__name": "torch"}, "Did you mean 'torchrl'"),
        ({"algorithm__name": "q-learning", "collector__name": "torchrl"}, "uses no collector"),
        (
            {"algorithm__name": "dqn", "buffer": {"name": "torchrl", "sampler": "Random"}},
            "Did you mean 'RandomSampler'",
        ),
        (
            {"algorithm__name": "dqn", "buffer": {"name": "torchrl", "sampler": "SliceSampler"}},
            "consecutive rows",
        ),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_the_run(make_setup, changes, cause):
    with pytest.raises(rlplug.UserError, match=cause):
        make_setup(**changes)
