"""Recording changes speed and rounding, never the result: plugins against their own plain runs."""

import random
from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.nn import functional
from torchrl import objectives
from torchrl.modules import TanhNormal

import rlplug
from conftest import BASE, dotted
from rlplug import (
    AlgorithmPlugin,
    CompilerPlugin,
    Network,
    NetworkPlugin,
    NetworkSettings,
    Objective,
    Schedule,
    Trunk,
    testing,
)
from rlplug.gradient.recording.function import checking_often
from rlplug.kit import EpsilonGreedy, Follower
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare
from rlplug_actor_critic import ActorCriticSettings
from rlplug_actor_critic.algorithm import ActorCritic, ActorCriticLoss
from rlplug_buffers import ReplaySettings
from rlplug_buffers.replay import ReplayAlgorithm
from rlplug_dqn import DqnSettings
from rlplug_dqn.algorithm import Dqn

EARLY = {"algorithm__learning_starts": 16, "algorithm__batch_size": 8}
OFF_POLICY = {
    "dqn": EARLY | {"algorithm__target_period": 40, "algorithm__double": True},
    "sac": EARLY | {"env__id": "Pendulum-v1", "algorithm__steps_per_update": 8},
    "td3": EARLY | {"env__id": "Pendulum-v1", "algorithm__steps_per_update": 8},
}


def as_plugin(kind, settings=ActorCriticSettings, actions=("discrete",)):
    if issubclass(kind, Network):
        return NetworkPlugin(name="mine", summary="", settings=NetworkSettings, implementation=kind)
    defaults = {"network": {}, "runner": {"name": "sync"}, "env": {"num_envs": 8}}
    defaults |= {"buffer": {"name": "uniform"}} if issubclass(kind, ReplayAlgorithm) else {}
    settings = DqnSettings if issubclass(kind, Dqn) else settings
    trial = {"algorithm.lr": 0.01, "algorithm.segment_steps": 8, "network.hidden": [16]}
    return AlgorithmPlugin(
        name="mine",
        summary="",
        settings=settings,
        implementation=kind,
        actions=actions,
        defaults=defaults,
        trial=trial,
    )


def changes_for(plugin, **changes):
    return dotted(
        {f"{plugin.kind}__name": "mine", "algorithm__optimizer": "sgd", "algorithm__lr": 0.02} | changes
    )


def learner_of(plugin, team=None, **changes):
    setup = prepare(read_draft(BASE, changes_for(plugin, **changes), plugins=[plugin])).setup
    return closing(setup.make_learner(team or rlplug.Team()))


def same_as_plain(plugin, steps=400, **changes):
    """Gives the learner that was allowed to record."""
    results = []
    for mode in ("off", "auto"):
        with learner_of(plugin, run__compile=mode, **changes) as learner:
            learner.advance(0, steps)
            results.append(deepcopy(learner.agent_state()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return learner


def with_loss(weigh, declared, **members):
    loss = type("MyLoss", (ActorCriticLoss,), {"weigh": weigh, "traceable": declared, **members})
    return as_plugin(type("Mine", (ActorCritic,), {"loss_class": loss}))


def with_layers(make, declared, forward=None):
    class MyNetwork(Network):
        traceable = declared

        def __init__(self, settings, spaces):
            super().__init__(settings, spaces)
            if spaces.has_images:
                raise rlplug.UserError("takes vectors")
            self.size, self.calls, inputs = 16, 0, spaces.observations["observation"].shape[0]
            self.layers = nn.Sequential(nn.Linear(inputs, 16), make(), nn.Tanh())
            self.register_buffer("centre", torch.zeros(inputs))

        def forward(self, observations):
            vector = observations["observation"]
            return self.layers(forward(self, vector) if forward else vector)

    return as_plugin(MyNetwork)


def own_generator(self, advantage):
    generator = vars(self).setdefault("generator", torch.Generator().manual_seed(0))
    return advantage + torch.randn(advantage.shape, generator=generator)


OBSTACLES = {
    "reads a tensor's value": lambda self, it: it * float(it.mean() > 2),
    "reads a tensor's values": lambda self, it: torch.from_numpy(np.tanh(it.numpy())),
    "size depends on the data": lambda self, it: it - it[it > 2].sum() / max(len(it[it > 2]), 1),
    "NumPy's generator": lambda self, it: it * np.random.rand(),
    "Python's or": lambda self, it: it * random.random(),
    "generator of its own": own_generator,
    "complex": lambda self, it: (torch.complex(it, it) * torch.complex(it, it).conj()).real,
    "reads a tensor's v": lambda self, it: it * functional.one_hot((it[..., 0] > 2).long())[..., :1],
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_recording_cannot_keep_runs_plainly_and_its_line_is_named(cause, capsys):
    policy, loss = same_as_plain(with_loss(OBSTACLES[cause], True)).parts
    assert policy.is_recorded and not loss.is_recorded
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "The loss is not recorded: test_recording.py, line" in line


def test_a_promise_is_not_inherited(capsys):
    policy, loss = same_as_plain(with_loss(lambda self, it: it.relu(), False)).parts
    assert policy.is_recorded and not loss.is_recorded
    assert "the class MyLoss does not say `traceable = True`" in capsys.readouterr().err


def test_pure_tensor_code_is_recorded_and_right(capsys):
    def weigh(self, advantage):
        return advantage * sum(advantage.abs() < limit for limit in (1, 3, 99)) / torch.tensor(3.0)

    assert all(part.is_recorded for part in same_as_plain(with_loss(weigh, True)).parts)
    assert capsys.readouterr().err == ""


KNOBS = {"scale": 1.0}


class Knobs(ActorCriticLoss):
    traceable = True
    of_class = 1.0

    def __init__(self, *arguments):
        super().__init__(*arguments)
        KNOBS["scale"], Knobs.of_class = 1.0, 1.0
        self.number, self.listed, self.array, self.tensor = 1.0, [1.0], np.ones(1, np.float32), torch.ones(())

    def weigh(self, advantage):
        scale = self.number * self.listed[0] * self.of_class * KNOBS["scale"] * float(self.array[0])
        return scale * self.tensor * advantage


KNOB_TURNS = {
    "attribute": lambda loss, value: setattr(loss, "number", value),
    "list": lambda loss, value: loss.listed.__setitem__(0, value),
    "array": lambda loss, value: loss.array.fill(value),
    "class": lambda loss, value: setattr(Knobs, "of_class", value),
    "global": lambda loss, value: KNOBS.update(scale=value),
    "tensor": lambda loss, value: setattr(loss, "tensor", torch.tensor(value)),
    "hook": lambda loss, value: (
        value == 0.5 and loss.trunks.register_forward_pre_hook(lambda _, it: it[0].apply(torch.zeros_like))
    ),
    "library's": lambda loss, value: setattr(loss, "entropy_coeff", torch.tensor(value)),
}


def turning(turn):
    class Annealing(ActorCritic):
        traceable, loss_class = True, Knobs

        def learn(self, batch, learner):
            turn(self.loss, min(1.0, 3 - learner.steps / 80))
            learner.update(batch)

    return as_plugin(Annealing)


@pytest.mark.parametrize("name", KNOB_TURNS)
def test_a_value_that_changes_late_takes_effect_at_once(name):
    assert not same_as_plain(turning(KNOB_TURNS[name]), 560).parts[1].has_drifted


def test_a_fallback_is_resumed_exactly():
    plugin = turning(KNOB_TURNS["attribute"])
    whole = rlplug.run(BASE, changes_for(plugin), plugins=[plugin], quiet=True)
    half = rlplug.run(BASE, changes_for(plugin, run__steps=240), plugins=[plugin], quiet=True)
    rest = rlplug.resume(half.path, {"run.steps": 400}, plugins=[plugin], quiet=True)
    torch.testing.assert_close(rest.agent.state_dict(), whole.agent.state_dict(), rtol=0, atol=0)


def hidden_counter():
    class Counting(ActorCriticLoss):
        traceable = True

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.counter = iter(range(10**6))

        def weigh(self, advantage):
            return advantage * next(self.counter)

    return as_plugin(type("Mine", (ActorCritic,), {"loss_class": Counting}))


def test_the_check_against_plain_pytorch_acts_before_the_weights_move(capsys):
    assert same_as_plain(hidden_counter()).parts[1].has_drifted
    assert "uses a Python value that has changed" in capsys.readouterr().err
    with pytest.raises(testing.NonConforming, match="stale results"):
        testing.check_algorithm(hidden_counter_that_learns())


def hidden_counter_that_learns():
    def weigh(self, advantage):
        return advantage * (1 + 1 / next(ticks))

    ticks = iter(range(1, 10**9))
    return with_loss(weigh, True)


@pytest.mark.parametrize("wrong_from", [1, 5])
def test_a_compiler_that_gives_a_wrong_result_is_found_out(wrong_from, capsys):
    def miscompile(recording):
        function, calls = recording.in_python(), iter(range(1, 10**6))
        if len(recording.written) or recording.examples[0].ndim < 3:
            return None
        return lambda inputs: [it * (1 + (next(calls) > 2 * wrong_from - 2)) for it in function(inputs)]

    compiler = CompilerPlugin(name="bad", summary="", implementation=miscompile, priority=99)
    with checking_often():
        runs = [
            rlplug.run(BASE, dotted({"run__steps": 160}), plugins=it, quiet=True) for it in ([], [compiler])
        ]
    torch.testing.assert_close(*(run.agent.state_dict() for run in runs), rtol=1e-3, atol=1e-4)
    assert (
        "'bad' is passed over" if wrong_from == 1 else "has given other results"
    ) in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a2c", "ppo", "acer", "reinforce", "rainbow", *OFF_POLICY])
def test_checks_never_fire_on_a_healthy_run_and_change_nothing(make_learner, name, capsys):
    changes = {"algorithm__name": name, "network__hidden": [16], "algorithm__normalize_rewards": True}
    changes |= OFF_POLICY.get(name, EARLY if name == "rainbow" else {})
    seldom = make_learner(**changes)
    seldom.advance(0, 600)
    with checking_often():
        often = make_learner(**changes)
        often.advance(0, 600)
    assert capsys.readouterr().err == ""
    torch.testing.assert_close(often.agent_state(), seldom.agent_state(), rtol=0, atol=0)


def running_centre(self, vector):
    if self.training:
        self.centre = 0.9 * self.centre + 0.1 * vector.mean(0).detach()
    return vector - self.centre


def counting(self, vector):
    self.calls += self.training
    return vector * min(1 + self.calls / 3, 3)


QUIRKS = [running_centre, counting, lambda self, it: torch.from_numpy(np.arcsinh(it.numpy()))]
QUIRKS += [
    lambda self, it: it + self.training * torch.tensor(np.random.normal(size=it.shape), dtype=it.dtype)
]


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("forward", QUIRKS)
def test_a_network_means_what_it_says(forward, declared, capsys):
    plugin = with_layers(nn.Identity, declared, forward)
    assert same_as_plain(plugin).parts[1].is_recorded != declared
    assert "is not recorded" in capsys.readouterr().err
    if declared:
        with pytest.raises(testing.NonConforming, match="cannot be recorded"):
            testing.check_network(plugin)


MODAL = {
    "dropout": lambda: nn.Dropout(0.3),
    "layer norm": lambda: nn.LayerNorm(16),
    "batch norm": lambda: nn.BatchNorm1d(16),
    "cumulative batch norm": lambda: nn.BatchNorm1d(16, momentum=None),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("layer", MODAL)
@pytest.mark.parametrize("name", ["a2c", "dqn", "sac"])
def test_layers_with_modes_give_plain_pytorchs_results(name, layer, declared):
    plugin = with_layers(MODAL[layer], declared)
    learner = same_as_plain(plugin, 80, algorithm__name=name, env__num_envs=1, **OFF_POLICY.get(name, {}))
    assert all(part.is_recorded for part in learner.parts) or "cumulative" in layer


@pytest.mark.parametrize("name", ["a2c", "acer", *OFF_POLICY])
def test_only_learning_is_in_training_mode(name):
    seen = []
    plugin = with_layers(nn.Identity, False, lambda self, it: seen.append((len(it), self.training)) or it)
    with learner_of(plugin, algorithm__name=name, env__num_envs=1, **OFF_POLICY.get(name, {})) as learner:
        learner.advance(0, 5 if name == "a2c" else 20)
        modes = [mode for rows, mode in seen if rows > 1]
        while not modes:
            learner.advance(20, 1)
            modes = [mode for rows, mode in seen if rows > 1]
    assert {mode for rows, mode in seen if rows == 1} == {False}
    targets = {"a2c": 0, "acer": 1, "dqn": 1, "sac": 2, "td3": 3}[name]
    assert modes.count(False) == targets and modes.count(True) > 0


def test_batch_normalisation_counts_only_minibatches_and_is_the_same_on_all_ranks():
    plugin, sent = with_layers(MODAL["batch norm"], True), []
    with learner_of(plugin, rlplug.Team(1, 2, average=lambda it: sent.append(it.clone()))) as learner:
        learner.advance(0, 120)
        state = learner.agent_state()
    assert {int(it) for key, it in state.items() if key.endswith("num_batches_tracked")} == {3}
    assert not any(it.any() for key, it in state.items() if key.endswith("running_var"))  # it takes rank 0's


@pytest.mark.parametrize("layer", ["dropout", "batch norm"])
def test_the_kit_takes_networks_with_modes(layer):
    make = (lambda: nn.Dropout(0.02)) if layer == "dropout" else MODAL[layer]
    for declared in (False, True):
        testing.check_network(with_layers(make, declared))
    network = with_layers(make, True)
    algorithm = as_plugin(ActorCritic)
    algorithm.trial.pop("network.hidden")
    testing.check_algorithm(algorithm, {"network.name": "mine"}, [network])


def test_rainbow_explores_by_its_noise_and_its_agent_does_not(make_learner, agent_of):
    learner = make_learner(
        algorithm__name="rainbow",
        algorithm__segment_steps=200,
        env__id="Counter-v0",
        env__kwargs={"scale": 0},
    )
    assert 0 < learner.collector.collect()["action"].float().mean() < 1
    agent = agent_of(learner)
    assert len({agent.act([0.0], deterministic=False) for _ in range(50)}) == 1


class Meddling(ActorCritic):
    """Beside it, torch's own Adam moves a copy of each parameter by the same gradients."""

    def objectives(self):
        trunk = list(self.policy[0][0].parameters())
        decay = lambda batch: TensorDict(loss=sum(it.square().sum() for it in trunk[::2] + head))  # noqa: E731
        head = list(self.policy[2].parameters())
        return [*super().objectives(), Objective(self.setup, [*head, *trunk[::2]], loss=decay)]


def shrink(algorithm):
    for parameter in algorithm.policy.parameters():
        parameter.data = 0.5 * parameter.data


def replace_head(algorithm):
    algorithm.policy[1][0].linear = nn.Linear(64, 2)


def grow(algorithm):
    layers = algorithm.policy[0][0].network.layers
    layers[0], layers[2] = nn.Linear(4, 80), nn.Linear(80, 64)


def freeze(algorithm):
    first = algorithm.policy[0][0].network.layers[0]
    first.requires_grad_(not first.weight.requires_grad)


@pytest.mark.parametrize("mode", ["off", "auto"])
@pytest.mark.parametrize("surgery", [lambda algorithm: None, shrink, replace_head, grow, freeze])
def test_shared_objectives_and_surgery_step_as_torchs_adam_does(surgery, mode):
    with learner_of(
        as_plugin(Meddling),
        run__compile=mode,
        algorithm__optimizer="adam",
        algorithm__max_grad_norm=0,
        algorithm__lr=1e-3,
    ) as learner:
        batch = learner.collector.collect().clone()
        twin = Meddling(learner.setup)
        twin.load_state_dict(learner.algorithm.state_dict())
        averages = [{}, {}]
        for step in range(7):
            for algorithm in (learner.algorithm, twin) if step in (2, 4) else ():
                torch.manual_seed(step)
                surgery(algorithm)
            for index, objective in enumerate(twin.objectives()):
                learner.update(batch, index)
                twin.zero_grad()
                sum(
                    it for key, it in (objective.loss or twin.loss)(batch).items() if key.startswith("loss")
                ).backward()
                optimizer = torch.optim.Adam(objective.listed, 1e-3)
                optimizer.state.update(averages[index])
                optimizer.step()
                averages[index] = dict(optimizer.state)
        torch.testing.assert_close(learner.algorithm.state_dict(), twin.state_dict(), rtol=1e-3, atol=2e-5)


def operating(surgery, base=ActorCritic):
    class Surgeon(base):
        def learn(self, batch, learner):
            super().learn(batch, learner)
            if learner.own_steps == 120:
                surgery(self)

    return as_plugin(Surgeon)


def replace_q_head(algorithm):
    algorithm.policy[0][1].advantage[0] = nn.Linear(64, 2)


@pytest.mark.parametrize("surgery", [shrink, replace_head, grow, freeze, replace_q_head])
@pytest.mark.slow
def test_after_surgery_the_saved_agent_is_the_trained_one_and_resumes_exactly(surgery):
    plugin = operating(surgery, Dqn if surgery is replace_q_head else ActorCritic)
    changes = changes_for(
        plugin,
        algorithm__optimizer="adam",
        algorithm__segment_steps=5,
        **EARLY if surgery is replace_q_head else {},
    )
    whole = rlplug.run(BASE, changes, plugins=[plugin], quiet=True)
    half = rlplug.run(BASE, changes | {"run.steps": 240}, plugins=[plugin], quiet=True)
    before = deepcopy(half.agent.state_dict())
    rest = rlplug.resume(half.path, {"run.steps": 400}, plugins=[plugin], quiet=True)
    torch.testing.assert_close(rest.agent.state_dict(), whole.agent.state_dict(), rtol=0, atol=0)
    still = [
        key for key, it in rest.agent.state_dict().items() if "weight" in key and torch.equal(it, before[key])
    ]
    assert len(still) == (surgery is freeze)
    same_as_plain(plugin, algorithm__segment_steps=5, **EARLY if surgery is replace_q_head else {})


@pytest.mark.parametrize("surgery", [shrink, lambda it: [p.data.mul_(0.5) for p in it.policy.parameters()]])
def test_what_one_worker_does_to_its_weights_reaches_the_others(surgery):
    plugin, still = operating(surgery), {"algorithm__lr": 1e-12}
    with (
        learner_of(plugin, rlplug.Team(0, 2), **still) as first,
        learner_of(plugin, rlplug.Team(1, 2), **still) as second,
    ):
        second.share(first.share(None))
        before = second.updates[0].weights.clone()
        first.advance(0, 160)
        second.advance(160, 40)
        torch.testing.assert_close(second.updates[0].weights, before / 2)


class Stock(rlplug.GradientAlgorithm):
    keys, next_keys = ("action_log_prob",), ("state_value",)

    def __init__(self, setup):
        super().__init__(setup)
        first, second = Trunk(setup, "a"), Trunk(setup, "c")
        logits = TensorDictModule(nn.Linear(first.size, 2), ["a"], ["logits"])
        choice = ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
            log_prob_key="action_log_prob",
        )
        actor = ProbabilisticTensorDictSequential(first, logits, choice)
        critic = TensorDictSequential(
            second, TensorDictModule(nn.Linear(second.size, 1), ["c"], ["state_value"])
        )
        self.policy, self.loss = TensorDictSequential(actor, critic), self.kind(actor, critic)

    def learn(self, batch, learner):
        advantage = self.segment_advantages(batch, 0.9)
        learner.update(
            batch.update({"advantage": advantage, "value_target": advantage + batch["state_value"]})
        )


class StockDqn(ReplayAlgorithm):
    def __init__(self, setup):
        super().__init__(setup)
        trunk = Trunk(setup)
        head = TensorDictModule(nn.Linear(trunk.size, 2), [trunk.name], ["action_value"])
        self.policy = TensorDictSequential(trunk, head, EpsilonGreedy(Schedule(1, 0.1, 500)))
        self.loss = objectives.DQNLoss(self.policy, action_space="categorical")
        self.loss.set_keys(value="state_value")
        self.loss.make_value_estimator(gamma=self.settings.gamma)
        self.target = Follower(self.loss, "value_network")

    def learn_from(self, sample, learner):
        learner.update(sample)
        self.target.step(0.1)


class StockSac(StockDqn):
    def __init__(self, setup):
        ReplayAlgorithm.__init__(self, setup)
        trunk, other = Trunk(setup), Trunk(setup, "q", reads_action=True)
        head = TensorDictModule(
            nn.Sequential(nn.Linear(trunk.size, 2), NormalParamExtractor()), [trunk.name], ["loc", "scale"]
        )
        choice = ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=TanhNormal)
        self.policy = ProbabilisticTensorDictSequential(trunk, head, choice)
        critic = TensorDictSequential(
            other, TensorDictModule(nn.Linear(other.size, 1), ["q"], ["state_action_value"])
        )
        self.loss = objectives.SACLoss(self.policy, critic, target_entropy=-1.0)
        self.loss.make_value_estimator(gamma=self.settings.gamma)
        self.target = Follower(self.loss, "qvalue_network")


@pytest.mark.parametrize("kind", [objectives.ClipPPOLoss, objectives.A2CLoss])
@pytest.mark.slow
def test_torchrls_policy_gradients_train_from_a_plugin(kind):
    plugin = as_plugin(type("Mine", (Stock,), {"kind": kind}))
    same_as_plain(plugin)
    testing.check_algorithm(plugin)


@pytest.mark.parametrize(("kind", "actions"), [(StockDqn, "discrete"), (StockSac, "continuous")])
@pytest.mark.slow
def test_torchrls_off_policy_losses_train_from_a_plugin_with_or_without_values(kind, actions):
    plugin = as_plugin(kind, ReplaySettings, (actions,))
    same_as_plain(plugin, 160, env__id="CartPole-v1" if kind is StockDqn else "Pendulum-v1", **EARLY)
    testing.check_algorithm(plugin, {"algorithm.learning_starts": 100, "algorithm.steps_per_update": 8})


def test_a_schedule_of_your_own_stays_recorded(make_learner, capsys):
    settings = {"name": "a2c", "policy_starts": 100}  # a plugin's subclass of Schedule
    learner = make_learner(algorithm=settings)
    for _ in range(4):
        learner.advance(learner.steps, 80)
    assert learner.algorithm.loss.gate.value == 1 and "not recorded" not in capsys.readouterr().err
