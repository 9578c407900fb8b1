import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Categorical
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import DistributionalQValueActor
from torchrl.objectives import DistributionalDQNLoss

import rlplug
import tiny_envs
from rlplug_dqn import DqnSettings
from rlplug_dqn.heads import NoisyLinear
from rlplug_dqn.losses import project


@pytest.fixture
def tabular(make_learner):
    """A linear network on two one-hot states, so that its weights are a table [action, state]."""

    def make(online=None, target=None, **settings):
        algorithm = {"name": "dqn", "gamma": 0.5, "optimizer": "sgd", "momentum": 0, "lr": 1} | settings
        learner = make_learner(algorithm=algorithm, env__id="Chain-v0", network__hidden=[])
        loss = learner.algorithm.loss
        for table in (target, online):
            if table is not None:
                loss.copy_to_target()
                layer = loss.value_network[-1].advantage[0]
                layer.weight.data.copy_(torch.tensor(table))
                layer.bias.data.zero_()
        return learner

    return make


def transitions(reward=(1.0,), steps=1, terminated=False, weights=None):
    """Action 0 leads from state 0 to state 1."""
    count = len(reward)
    flag = torch.full((count, 1), terminated)
    after = {"observation": torch.eye(2)[[1] * count], "reward": torch.tensor(reward)[:, None]}
    return TensorDict(
        observation=torch.eye(2)[[0] * count],
        action=torch.zeros(count, dtype=torch.int64),
        steps_to_next_obs=torch.full((count, 1), float(steps)),
        priority_weight=torch.tensor(weights or [1.0] * count),
        next=after | {"terminated": flag, "done": flag},
        batch_size=[count],
    )


ONLINE, TARGET = [[1.0, 6.0], [0.0, 2.0]], [[0.0, 4.0], [0.0, 8.0]]


@pytest.mark.parametrize(
    ("settings", "batch", "target", "loss"),
    [
        ({}, {}, 1 + 0.5 * 8, 3.5),
        ({"loss": "squared"}, {}, 5, 16),
        ({"double": True}, {}, 1 + 0.5 * 4, 1.5),
        ({"target_period": 0}, {}, 1 + 0.5 * 6, 2.5),
        ({}, {"steps": 3}, 1 + 0.125 * 8, 0.5),
        ({}, {"terminated": True, "reward": [0.5]}, 0.5, 0.125),
    ],
)
def test_targets_worked_by_hand(tabular, settings, batch, target, loss):
    results = tabular(ONLINE, TARGET, **settings).algorithm.loss(transitions(**batch))
    assert [results[key].item() for key in ("target", "loss", "priority")] == [target, loss, abs(target - 1)]


def test_without_a_target_network_no_gradient_flows_through_the_target(tabular):
    learner = tabular(ONLINE, target_period=0)
    learner.update(transitions())
    assert learner.algorithm.loss.value_network[-1].advantage[0].weight.tolist() == [[2, 6], [0, 2]]


@pytest.mark.parametrize("atoms", [1, 5])
def test_a_transition_with_no_weight_gives_no_gradient(tabular, atoms):
    def after_update(second_reward, weights):
        learner = tabular(atoms=atoms, loss="squared")
        learner.update(transitions([1.0, second_reward], weights=weights))
        return learner.updates[0].weights.tolist()

    assert after_update(-3.0, [1.0, 0.0]) == after_update(3.0, [1.0, 0.0]) != after_update(3.0, [1.0, 0.5])


@pytest.mark.parametrize("replay", [True, False])
def test_a_window_cut_by_a_time_limit_is_discounted_by_its_own_length(make_learner, monkeypatch, replay):
    algorithm = {
        "name": "dqn",
        "gamma": 0.5,
        "n_step": 5,
        "segment_steps": 7,
        "learning_starts": 0,
        "replay": replay,
    }
    learner = make_learner(
        algorithm=algorithm, env__id="Counter-v0", env__max_episode_steps=3, network__hidden=[]
    )
    loss, seen = learner.algorithm.loss, []
    loss.value_network[-1].advantage[0].weight.data.zero_()
    loss.value_network[-1].advantage[0].bias.data.fill_(2)
    loss.copy_to_target()
    monkeypatch.setattr(learner, "update", lambda batch: seen.append(batch.clone()) or loss(batch))
    learner.advance(0, 7)
    assert set(loss(seen[0])["target"].tolist()) == {2}
    assert set(seen[0]["steps_to_next_obs"].flatten().tolist()) == {1, 2, 3}


def test_dueling_adds_the_value_to_centred_advantages(tabular):
    algorithm = tabular([[1.0, 0], [5.0, 0]], dueling=True).algorithm
    value = algorithm.loss.value_network[-1].value[0]
    value.weight.data.zero_()
    value.bias.data.fill_(10)
    assert algorithm.policy(transitions())["action_value"].tolist() == [[8, 12]]


def test_the_projection_worked_by_hand():
    settings = DqnSettings(atoms=3, value_min=0, value_max=4)
    projected = project(
        torch.tensor([[0.5, 0.25, 0.25]] * 2), torch.tensor([[-1, 0.5, 9], [2, 3, 4.0]]), settings
    )
    assert projected.tolist() == [[0.6875, 0.0625, 0.25], [0, 0.625, 0.375]]


def test_the_distributional_loss_equals_torchrls(tabular):
    torch.manual_seed(0)
    ours = tabular(
        torch.randn(14, 2).tolist(), torch.randn(14, 2).tolist(), atoms=7, double=True
    ).algorithm.loss
    head = ours.value_network[-1]

    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = head.advantage[0]

        def forward(self, observation):
            return self.layer(observation).unflatten(-1, (2, 7)).mT

    module = TensorDictModule(Logits(), ["observation"], ["action_value"])
    theirs = DistributionalDQNLoss(
        DistributionalQValueActor(module, head.support, spec=Categorical(2)), gamma=0.5
    )
    targets = (loss.target_value_network_params.items(True, True) for loss in (theirs, ours))
    oracle_target, our_target = (
        {key[-1]: value for key, value in items if not isinstance(key, str)} for items in targets
    )
    for name in ("weight", "bias"):
        oracle_target[name].copy_(our_target[name])
    for batch in (transitions([1.0, -20, 3.3], steps=2), transitions([0.7, 12.0], terminated=True)):
        torch.testing.assert_close(ours(batch)["loss"], theirs(batch.clone())["loss"])


def test_a_noisy_layer_has_the_variance_of_factorised_noise_and_none_in_evaluation():
    torch.manual_seed(0)
    layer, inputs = NoisyLinear(4, 3, noise=0.5), torch.ones(1, 4)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        noisy = torch.cat([layer(inputs) for _ in range(8000)])
    noise = noisy - layer(inputs)
    each = (2 / np.pi) ** 0.5  # the mean square of sign(x) sqrt|x|
    assert noise.square().mean().item() == pytest.approx(0.25**2 * each * (4 * each + 1), rel=0.05)


@pytest.mark.parametrize("settings", [{}, {"dueling": True, "stream_hidden": [4], "noise": 0.5}])
def test_pop_art_follows_the_targets_and_changes_no_value(tabular, settings):
    learner = tabular(pop_art_rate=0.5, lr=1e-30, **settings)
    algorithm, batch = learner.algorithm, transitions([6.0], terminated=True)

    def values():
        torch.manual_seed(0)  # the same noise each time
        results = algorithm.policy(transitions())["action_value"], algorithm.loss(transitions())["target"]
        return [algorithm.pop_art(each) for each in results]

    before = values()
    algorithm.learn_from(batch, learner)
    # The mean is 0.5 * 6, and the mean square is 0.5 * 1 + 0.5 * 36.
    assert (algorithm.pop_art.mean.item(), algorithm.pop_art.scale.item()) == pytest.approx(
        (3, (18.5 - 9) ** 0.5)
    )
    torch.testing.assert_close(values(), before)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"name": "dqn"}, 1),
        ({"name": "dqn", "replay": False, "target_period": 0}, 1),
        ({"name": "dqn", "pop_art_rate": 0.01}, 10_000),
        ({"name": "dqn", "reward_clip": 2}, None),
        ({"name": "rainbow", "value_min": -1, "value_max": 3, "noise": 0.1}, 1),
        ({"name": "async-q", "n_step": 1}, 1),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_true_values_are_found(train, settings, scale):
    quick = {"gamma": 0.5, "lr": 0.005, "lr_schedule": "linear", "learning_starts": 100, "target_period": 100}
    rewards = [0.0, 0.0, 2.0 * (scale or 50)]
    steps = 20_000 if settings["name"] == "async-q" else 3000
    agent = train(
        algorithm=quick | settings, env__id="Chain-v0", env__kwargs__rewards=rewards, run__steps=steps
    ).agent
    assert [agent.value(state) / (scale or 1) for state in np.eye(4)[:3]] == pytest.approx(
        [0.5, 1, 2], abs=0.03
    )


class Casino(gymnasium.Env):
    """One step leads to a choice of 20 noisy bets that are all worth 0, and so is the start."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside = False
        return 0, {}

    def step(self, action):
        betting, self.inside = self.inside, True
        return 1, self.np_random.normal(0, 3) if betting else 0.0, betting, False, {}


@pytest.mark.slow
def test_double_cuts_overestimation(make_learner, register):
    def mean_start_value(double, seed):
        algorithm = {"name": "dqn", "double": double, "epsilon_end": 1, "lr": 0.05, "loss": "squared"}
        algorithm |= {"replay": False, "segment_steps": 8, "target_period": 4000}
        changes = {"env__id": register(Casino), "env__num_envs": 4, "network__hidden": [], "run__seed": seed}
        learner, values = make_learner(algorithm=algorithm, **changes), []
        for now in range(0, 40_000, 800):
            learner.advance(now, 800)
            start = TensorDict(observation=torch.eye(2)[:1], batch_size=[1])
            values.append(learner.algorithm.policy(start)["action_value"].mean().item())
        return np.mean(values[10:])

    plain, double = (
        np.array([mean_start_value(double, seed) for seed in range(3)]) for double in (False, True)
    )
    assert plain.min() > 0.5
    assert (double < 0.6 * plain).all()


def action_shares(learner, now):
    learner.algorithm.explorer.level.move_to(now)
    actions = torch.cat([learner.collector.collect()["action"].flatten().clone() for _ in range(5)])
    return actions.float().mean().item()


def test_exploration_follows_its_formula_and_its_schedule(tabular):
    table, schedule = [[1.0, 0], [0.0, 0]], {"exploration_steps": 100, "segment_steps": 600}
    greedy = tabular(table, epsilon_end=0.2, **schedule)
    assert [action_shares(greedy, now) for now in (0, 50, 500)] == pytest.approx([0.5, 0.3, 0.1], abs=0.025)
    soft = tabular(table, exploration="boltzmann", temperature_end=0.5, **schedule)
    assert [action_shares(soft, now) for now in (0, 100)] == pytest.approx(
        1 / (1 + np.exp([1, 2])), abs=0.025
    )


def test_a_trained_agent_explores_only_when_asked_and_obeys_a_mask(train):
    agent = train(algorithm={"name": "rainbow", "evaluation_epsilon": 1}, run__steps=4).agent
    assert len({agent.act(np.zeros(4)) for _ in range(30)}) == 1
    assert {agent.act(np.zeros(4), deterministic=False) for _ in range(50)} == {0, 1}
    for greedy in (True, False):
        assert [
            {agent.act(np.zeros(4), mask=mask, deterministic=greedy) for _ in range(20)} for mask in np.eye(2)
        ] == [{0}, {1}]


def test_workers_share_one_target_network_with_its_buffers_and_differ_in_epsilon(make_learner):
    changes = {"algorithm": {"name": "async-q", "target_period": 100}, "network__normalize": True}
    workers = [make_learner(rlplug.Team(index, 3), **changes) for index in range(3)]
    assert [worker.algorithm.explorer.level.end for worker in workers] == [0.1, 0.01, 0.5]
    first, second, _ = workers
    second.share(first.share(None))

    def target(worker):
        return worker.algorithm.loss.target_value_network_params.clone().to_dict()

    initial = target(second)
    first.advance(0, 80)
    torch.testing.assert_close(target(second), initial)
    first.algorithm.loss.copy_to_target()
    torch.testing.assert_close(target(second), first.algorithm.loss.value_network_params.to_dict())
    assert target(second)["module"]["0"]["normalizers"]["observation"]["count"] == 80
    second.advance(80, 40)
    torch.testing.assert_close(
        target(first)["module"]["1"], second.algorithm.loss.value_network_params.to_dict()["module"]["1"]
    )


@pytest.mark.parametrize(("steps_per_update", "updates"), [(4, 200), (0.5, 1600), (48, 16)])
def test_updates_come_at_the_stated_rate_after_the_warm_up(train, steps_per_update, updates):
    algorithm = {
        "name": "dqn",
        "learning_starts": 400,
        "steps_per_update": steps_per_update,
        "probe_period": 600,
    }
    run = train(algorithm=algorithm, run__steps=1200)
    assert run.summary["updates"] == pytest.approx(updates, abs=1)
    assert [row["steps"] for row in run.metrics if "probe_q" in row] == [600, 1200]


EVERYTHING = {
    "name": "rainbow",
    "learning_starts": 8,
    "target_period": 24,
    "epsilon_start": 1,
    "exploration_steps": 50,
}


@pytest.mark.parametrize("settings", [{}, {"atoms": 1, "pop_art_rate": 0.1, "exploration": "boltzmann"}])
def test_tracing_changes_no_result_across_schedules_and_target_copies(make_learner, register, settings):
    env_id = register(
        tiny_envs.Aim,
        observation_space=spaces.Box(0, 255, (36, 36), np.uint8),
        action_space=spaces.Discrete(3),
        target=1,
    )

    def weights(mode):
        network = {"name": "a3c-cnn", "normalize": True}
        learner = make_learner(
            algorithm=EVERYTHING | settings, run__compile=mode, env__id=env_id, network=network
        )
        learner.advance(0, 100)
        return learner.updates[0].weights

    torch.testing.assert_close(weights("trace"), weights("off"))


OTHER_VALUES = {
    "replay": False,
    "batch_size": 5,
    "steps_per_update": 2,
    "learning_starts": 20,
    "target_period": 16,
    "n_step": 2,
    "double": True,
    "loss": "squared",
    "reduction": "sum",
    "reward_clip": 0.5,
    "pop_art_rate": 0.1,
    "dueling": True,
    "stream_hidden": [3],
    "trunk_gradient_scale": 0.5,
    "shared_bias": True,
    "noise": 0.5,
    "atoms": 3,
    "exploration": "boltzmann",
    "exploration_steps": 5,
    "epsilon_start": 0,
    "epsilon_end": 1,
}


def test_every_switch_changes_what_is_learned(make_learner):
    def result(**change):
        algorithm = {"name": "dqn", "learning_starts": 8, "exploration_steps": 40, "lr": 0.02} | change
        learner = make_learner(algorithm=algorithm, run__compile="off")
        learner.advance(0, 60)
        return learner.updates[0].weights.tolist()

    usual = result()
    assert result() == usual
    assert [key for key, value in OTHER_VALUES.items() if result(**{key: value}) == usual] == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"env__id": "Pendulum-v1"}, "dqn cannot take the continuous actions.*These can: a2c, a3c"),
        ({"algorithm__double": True, "algorithm__target_period": 0}, "double needs a target network"),
        ({"algorithm__pop_art_rate": 0.1, "runner__name": "hogwild"}, "asynchronous workers would undo"),
        ({"algorithm__name": "async-q", "algorithm__replay": True}, "has no buffer"),
    ],
)
def test_what_cannot_work_is_refused(make_setup, changes, expected):
    with pytest.raises(rlplug.UserError, match=expected):
        make_setup(**{"algorithm__name": "dqn"} | changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "async-q"])
def test_the_recipes_solve_cartpole(name):
    assert rlplug.run(name, quiet=True).summary["eval_return_mean"] >= 400


def test_the_probe_leaves_out_forbidden_actions_and_loads_without_its_masks(make_learner):
    learner = make_learner(
        algorithm={"name": "dqn", "segment_steps": 1}, env__id="Taxi-v4", network__hidden=[]
    )
    learner.advance(0, 130)
    algorithm, state = learner.algorithm, learner.state_dict()
    layer = algorithm.loss.value_network[-1].advantage[0]
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.eye(6)[5])  # dropping off, which is seldom allowed
    assert algorithm.probe.mean_value(algorithm.policy) < 0.2
    del state["algorithm"]["probe.action_mask"]
    learner.load_state_dict(state)
    assert algorithm.probe.mean_value(algorithm.policy) == 1


def test_target_copies_go_on_when_the_servers_clock_has_been_set_back(make_learner):
    learner = make_learner(algorithm={"name": "dqn", "target_period": 10, "steps_per_update": 1})
    learner.attach(lambda *_: None).updates.fill_(100)
    learner.algorithm.target_copies.fill_(40)
    learner.advance(0, 1)
    assert learner.algorithm.target_copies == 10


def test_a_segment_that_cannot_fit_is_refused_without_replay_too():
    with pytest.raises(rlplug.UserError, match="segment_steps"):
        rlplug.check("async-q", {"algorithm.segment_steps": 10**11})
