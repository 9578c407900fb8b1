from pathlib import Path

import pytest
import torch
from gymnasium import spaces

import rlplug
from rlplug.contracts.learner import OptimizerState
from rlplug.gradient.optimizers import RULES
from rlplug_compilers import has_cpp_compiler, inductor

IMAGES = {"observation_space": spaces.Box(0, 255, (40, 40, 3), "uint8"), "action_space": spaces.Discrete(3)}


def weights_after(learner, steps=200):
    learner.advance(0, steps)
    return learner.updates[0].weights.clone()


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm__lr_schedule": "linear", "env__max_episode_steps": 7},
        {"network__lstm": 8, "network__normalize": True},
        {"env__id": "Pendulum-v1", "algorithm__variance": "softplus", "algorithm__optimizer": "nesterov"},
        {"network__name": "a3c-cnn", "network__normalize": True, "algorithm__optimizer": "centered-rmsprop"},
    ],
)
def test_tracing_changes_no_result(make_learner, register, changes):
    if "network__name" in changes:
        changes = changes | {"env__id": register(**IMAGES, target=1)}
    plain = weights_after(make_learner(run__compile="off", **changes))
    torch.testing.assert_close(weights_after(make_learner(run__compile="trace", **changes)), plain)


@pytest.mark.skipif(not has_cpp_compiler(), reason="needs a C++ compiler")
@pytest.mark.slow
def test_a_native_graph_follows_its_parameters_writes_in_place_and_is_built_once(derive, monkeypatch):
    weight, total = torch.ones(3), torch.zeros(3)

    def accumulate(inputs):
        return [inputs[1].add_(inputs[0] * weight).sum(), torch.rand(2) + torch.empty(2).exponential_()]

    assert derive(accumulate, "native", "inductor")([torch.arange(3.0), total])[0] == 3
    monkeypatch.setattr(inductor, "_build", None)
    weight.mul_(2)
    assert derive(accumulate, "native", "inductor")([torch.arange(3.0), total])[0] == 9
    assert total.tolist() == [0, 3, 6]
    assert len(list(Path("cache").glob("*.pt2"))) == 1


def test_recording_has_the_effects_of_one_plain_call(derive):
    counter, expected = (
        torch.zeros(1),
        torch.manual_seed(0) and [torch.rand(1) + count for count in (1, 2, 3)],
    )
    function = torch.manual_seed(0) and derive(lambda inputs: [counter.add_(1) + torch.rand(1) * inputs[0]])
    assert [function([torch.ones(1)])[0].item() for _ in range(3)] == expected


def test_learners_that_share_follow_each_others_weights_and_statistics(make_learner):
    first, second = (make_learner(rlplug.Team(index, 2), network__normalize=True) for index in range(2))
    second.share(first.share(None))
    before = second.updates[0].weights.clone()
    first.advance(0, 80)
    second.advance(80, 40)
    assert not torch.equal(second.updates[0].weights, before)
    torch.testing.assert_close(
        first.state_dict()["algorithm"], second.state_dict()["algorithm"], rtol=0, atol=0
    )
    assert first.updates[0].state.filled[0] == pytest.approx(1 - 0.9**3)


def test_two_half_batches_averaged_equal_one_whole(make_learner):
    whole = make_learner()
    batch = whole.collector.collect()
    gradients = []
    team = rlplug.Team(0, 2, average=lambda tensor: gradients.append(tensor.clone()))
    make_learner(team).update(batch[4:])
    other = gradients[-1]
    half = make_learner(team)
    half.updates[0].team = rlplug.Team(0, 2, average=lambda tensor: tensor.add_(other).div_(2))
    half.update(batch[:4])
    whole.update(batch)
    torch.testing.assert_close(half.updates[0].state.mean, whole.updates[0].state.mean)


def test_the_normalizer_holds_the_mean_and_variance_of_all_that_was_seen(make_learner):
    learner = make_learner(env__id="Counter-v0", network__normalize=True, algorithm__shared_trunk=True)
    learner.advance(0, 400)
    state = {key.rpartition(".")[2]: value for key, value in learner.agent_state().items()}
    assert state["mean"].item() == pytest.approx(24.5)
    assert state["variance"].item() == pytest.approx((50**2 - 1) / 12)


def test_schedules_count_the_steps_of_the_whole_run(make_learner):
    learner = make_learner(algorithm__lr_schedule="linear", algorithm__lr=0.1)
    for now, expected in ((0, 0.1), (300, 0.025), (999, 0)):
        before = learner.updates[0].weights.clone()
        learner.advance(now, 1)
        assert learner.report().metrics["lr"] == (pytest.approx(expected), 1)
    assert torch.equal(learner.updates[0].weights, before)


def follow(gradients, **settings):
    state = OptimizerState(*torch.zeros(3, len(gradients[0]), dtype=torch.float64), torch.zeros(2).double())
    settings = rlplug.GradientSettings(**settings)
    for gradient in gradients:
        RULES[settings.optimizer](state, torch.as_tensor(gradient).double(), torch.tensor(0.1), settings)
    return state.weights


@pytest.mark.parametrize(
    ("settings", "oracle"),
    [
        ({"optimizer": "adam", "optimizer_eps": 0.01}, lambda p: torch.optim.Adam(p, 0.1, eps=0.01)),
        ({"optimizer": "rmsprop", "optimizer_eps": 1e-30}, lambda p: torch.optim.RMSprop(p, 0.1, 0.999, 0)),
        (
            {"optimizer": "centered-rmsprop", "optimizer_eps": 1e-30},
            lambda p: torch.optim.RMSprop(p, 0.1, 0.999, 0, centered=True),
        ),
        # A moving average of gradients is torch's momentum sum times 1 - beta.
        ({"optimizer": "sgd"}, lambda p: torch.optim.SGD(p, 0.01, 0.9)),
        ({"optimizer": "nesterov"}, lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True)),
    ],
)
def test_optimizers_agree_with_torch(settings, oracle):
    gradients = torch.randn(20, 5, generator=torch.Generator().manual_seed(0)).double()
    expected = torch.zeros(5, dtype=torch.float64)
    optimizer = oracle([expected])
    for expected.grad in gradients:
        optimizer.step()
    torch.testing.assert_close(follow(gradients, **settings), expected, rtol=1e-4, atol=1e-5)


def test_rmsprop_has_epsilon_inside_the_root():
    # The average square is 0.25 * 36 = 9, and sqrt(9 + 16) = 5.
    assert follow([[6.0]], optimizer="rmsprop", square_decay=0.75, optimizer_eps=16).item() == pytest.approx(
        -0.12
    )


def test_gradients_are_clipped_to_the_norm(make_learner):
    learner = make_learner(
        algorithm__optimizer="sgd", algorithm__momentum=0, algorithm__lr=1, algorithm__max_grad_norm=0.01
    )
    before = learner.updates[0].weights.clone()
    assert (weights_after(learner, 1) - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_large_root_is_right_for_zeros_and_subnormal_numbers(derive):
    numbers = torch.cat([torch.logspace(-44, 38, 2**17), torch.tensor([0, torch.inf])])
    traced = derive(lambda inputs: [inputs[0].sqrt(), inputs[0].clone().sqrt_()], compiler="mkl")
    torch.testing.assert_close(list(traced([numbers])), [numbers.sqrt()] * 2, rtol=3e-7, atol=0)


def test_minibatches_of_two_sizes_are_both_recorded(make_learner):
    learner = make_learner(algorithm={"name": "ppo", "segment_steps": 11, "batch_size": 6}, env__num_envs=1)
    learner.advance(0, 22)
    assert [it.compiler for it in learner.updates[0].part.functions] == ["tape", "tape"]
    assert learner.updates[0].part.is_recorded
