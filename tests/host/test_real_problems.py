"""Structured observations and actions, users' networks, memories, add-ons, curricula and hindsight."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rlplug
from real_envs import Bribe
from rlplug import Spaces, UserError, testing
from rlplug.contracts.batches import encode_many
from rlplug.testing.trial import are_equal
from rlplug_export.program import Exported

slow = pytest.mark.slow
EARLY = {"algorithm.learning_starts": 100}


def learn(algorithm, env, steps, changes=(), out=None, **kwargs):
    recipe = {
        "algorithm": {"name": algorithm},
        "env": {"id": f"real_envs:{env}", "kwargs": kwargs},
        "run": {"steps": steps, "threads": 1},
        "evaluation": {"episodes": 50, "random_baseline": False, "period": 0},
        "trainer": {"accelerator": "cpu"},
    }
    return rlplug.run(recipe, dict(changes), out=out, quiet=True)


def score(*arguments, **kwargs):
    return learn(*arguments, **kwargs).summary["eval_return_mean"]


def latest(run):
    return rlplug.load(run.path, "latest").state_dict()


@pytest.mark.parametrize(
    ("env", "steps"), [("Orders", 3000), ("Parcels", 12_000), ("Board", 14_000), ("Customers", 5000)]
)
@slow
def test_each_kind_of_part_is_learned_with_no_settings_and_exported(env, steps):
    run = learn("ppo", env, steps)
    assert run.summary["eval_return_mean"] >= 0.9
    assert run.recipe["network"]["name"] == ("mlp" if env == "Orders" else "parts")
    Exported(rlplug.load(run.path))


def test_a_set_is_read_in_any_order_and_at_any_size():
    run = learn("dqn", "Parcels", 300, EARLY)
    agent, parcels = rlplug.load(run.path), np.random.default_rng(0).uniform(0, 1e4, (70, 2))
    few, many = ({"parcels": list(it), "limit": [5e3]} for it in (parcels[:5], parcels))
    alone = agent.action_values(few)
    assert agent.action_values(few | {"parcels": list(parcels[4::-1])}) == pytest.approx(alone, rel=1e-4)
    assert agent.action_values([few, many])[0] == pytest.approx(alone, rel=1e-4)  # with more padding
    assert agent.act(many) in (0, 1) and agent.act(few | {"parcels": ()}) in (0, 1)
    assert len(rlplug.evaluate(run.path, overrides={"env.kwargs.most": 90})["returns"]) == 50


def test_room_for_sets_follows_the_environment_and_a_lack_of_it_is_explained():
    assert learn("a2c", "Parcels", 100, most=40).recipe["env"]["largest_set"] == 80
    with pytest.raises(rlplug.TrainingError, match=r"env\.largest_set = "):
        learn("a2c", "Parcels", 500, {"env.largest_set": 3})
    with pytest.raises(UserError, match=r"network\.name: cannot read the set 'parcels'"):
        learn("a2c", "Parcels", 100, {"network.name": "mlp"})


def test_a_batch_is_encoded_as_gymnasium_flattens_each_row():
    space = spaces.Dict(
        a=spaces.Discrete(4, start=-1),
        b=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.MultiBinary(2)]),
        c=spaces.Box(-1, 1, (2, 2)),
        seed=0,
    )
    rows, own = [space.sample() for _ in range(9)], Spaces(space, spaces.Discrete(2))
    columns = gymnasium.vector.utils.concatenate(
        space, rows, gymnasium.vector.utils.create_empty_array(space, 9)
    )
    for batch in (rows, columns):
        assert (encode_many(own, batch)["observation"] == [spaces.flatten(space, it) for it in rows]).all()
    for bad in (columns | {"a": columns["a"] + 4}, columns | {"c": columns["c"][:, 0]}, {"a": columns["a"]}):
        with pytest.raises(ValueError, match="Expected a batch"):
            encode_many(own, bad)


def test_nested_actions_survive_the_way_there_and_back():
    inner = spaces.Tuple([spaces.Box(2, 6, (2, 1)), spaces.MultiDiscrete([2, 3], start=[5, 0])])
    space = spaces.Dict(a=inner, b=spaces.Discrete(3, start=-1), seed=0)
    own, actions = Spaces(spaces.Discrete(2), space), [space.sample() for _ in range(20)]
    encoded = own.actions.encode(actions)
    assert (own.action_kind, encoded.shape) == ("mixed", (20, 5))
    for before, after in zip(actions, own.decode(encoded), strict=True):
        assert after in space
        assert spaces.flatten(space, after) == pytest.approx(spaces.flatten(space, before), abs=1e-5)
    mask = own.encode_mask({"a": (None, ([1, 0], [0, 1, 1]))})
    assert mask.tolist() == [[True, False, False], [False, True, True], [True] * 3]


@pytest.mark.parametrize(
    "algorithm", ["ppo", pytest.param("a3c", marks=slow), pytest.param("reinforce", marks=slow)]
)
def test_mixed_actions_are_learned_under_a_mask(algorithm):
    run = learn(algorithm, "Dispatch", 6000 if algorithm == "ppo" else 25_000)
    assert run.summary["eval_return_mean"] > 0.75
    masks = [{"gate": [1, 1, 0]}, {"gate": [0, 1, 1]}]
    assert run.agent.act_many([[2, 3], [3, 7]], mask=masks)["gate"].tolist() == [2, 3]
    if algorithm == "a3c":
        assert Exported(run.agent).raw.outputs == ["action_gate", "action_flags", "action_load", "value"]


@pytest.mark.parametrize(
    "algorithm", ["ppo", *(pytest.param(it, marks=slow) for it in ("a3c", "acer", "sac", "td3"))]
)
def test_only_the_critic_needs_what_only_it_reads(algorithm):
    is_continuous = algorithm in ("sac", "td3")
    changes = {
        "network": {"module": "real_envs:SignEncoder", "reads": ["sign", "day"]},
        "critic": {"reads": ["sign", "luck"], "hidden": [32]},
    }
    run = learn(
        algorithm, "Privileged", 1500 if is_continuous else 6000, changes, is_continuous=is_continuous
    )
    agent = rlplug.load(run.path)
    assert [bool(np.ravel(agent.act({"sign": [it], "day": 1}))[0] > 0) for it in (-1, 1)] == [False, True]
    values = [agent.value({"sign": [1], "day": 1, "luck": [it]}) for it in (-3, 3)]
    assert values == pytest.approx([-2, 4], abs=0.6)
    with pytest.raises(ValueError, match="luck"):
        agent.value({"sign": [1], "day": 1})
    deployed = rlplug.evaluate(run.path, overrides={"env.kwargs.has_luck": False})
    assert deployed["returns"] == run.summary["eval_returns"]
    if algorithm in ("a3c", "sac"):
        raw = Exported(agent).raw
        assert (raw.inputs, raw.outputs) == (["observation_day", "observation_sign"], ["action"])


class ByArguments(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.layer = nn.Linear(observation_space["sign"].shape[0], 3)

    def forward(self, sign, day=None, luck=None):
        return self.layer(sign)


def by_vector(in_features):
    return nn.Sequential(nn.Linear(in_features, 7), nn.BatchNorm1d(7))


@pytest.mark.parametrize(("module", "size"), [("ByArguments", 3), ("by_vector", 7), ("torch.nn:Flatten", 5)])
def test_a_module_gets_the_form_that_it_takes(here, make_learner, module, size):
    named = module if ":" in module else f"here:{module}"
    learner = make_learner(env__id="real_envs:Privileged", network__module=named)
    trunk = next(it for it in learner.algorithm.modules() if isinstance(it, rlplug.Trunk))
    assert trunk.size == size and not any(it.any() for key, it in trunk.named_buffers() if "batches" in key)
    assert learner.advance(0, 100) >= 100


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"network.reads": ["sing"]},
            "network.reads: the observation has no part 'sing'. Did you mean 'sign'",
        ),
        ({"critic.reads": "lock"}, "critic.reads: the observation has no part 'lock'"),
        ({"critic.hidden": [8], "algorithm.name": "dqn"}, "dqn has no critic"),
        ({"critic.hidden": [8], "algorithm.shared_trunk": True}, "no network of its own"),
        (
            {"critic.module": {"name": "torch.nn:Linear", "in_features": 9, "out_features": 2}},
            "critic.module: fails on",
        ),
        ({"network.memory": "gur"}, "No memory is named 'gur'"),
        ({"network.memory": "gru", "network.lstm": 4}, "both lstm and memory"),
        (
            {"network.memory": "gru", "algorithm.name": "dqn", "buffer.name": "torchrl"},
            "cannot replay the runs",
        ),
        ({"algorithm.addons": [{"name": "rnd", "wieght": 1}]}, "Did you mean 'weight'"),
        ({"algorithm.addons": "random-shift"}, "needs images"),
        ({"algorithm.name": "dqn", "buffer.name": "hindsight"}, '"achieved_goal"'),
        ({"curriculum.stages": [{"set": {"size": 1}}]}, "has no attribute 'size'"),
        ({"curriculum.stages": [{"set": {}}, {"set": {}}]}, "stage 1 needs an until_step"),
        ({"evaluation.metric": "fill", "run.target_return": 1}, "use evaluation.target"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(make_setup, changes, message):
    with pytest.raises(UserError, match=message):
        make_setup(env__id="real_envs:Privileged", **changes)


@pytest.mark.parametrize(
    ("algorithm", "memory", "steps"),
    [
        *[("ppo", "gru", 12_000), ("a3c", "gru", 40_000), ("acer", "gru", 15_000), ("dqn", "gru", 6000)],
        *[
            ("rainbow", "lstm", 12_000),
            ("async-q", "gru", 60_000),
            ("sac", "gru", 2500),
            ("td3", "lstm", 3000),
        ],
    ],
)
@slow
def test_every_family_learns_to_remember(algorithm, memory, steps):
    changes = {"network.memory": {"name": memory, "size": 16}, "network.hidden": [32]}
    run = learn(algorithm, "Cue", steps, changes, is_continuous=algorithm in ("sac", "td3"))
    assert run.summary["eval_return_mean"] == 1
    Exported(run.agent)


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_replayed_next_observation_meets_the_memory_that_its_episode_gave_it(make_learner, n_step):
    """With frozen weights, each next value equals the one that an agent has when it gets there."""
    changes = {"name": "dqn", "n_step": n_step, "learning_starts": 10**6, "sequence_steps": 7}
    env = {"id": "CartPole-v1", "max_episode_steps": 5, "num_envs": 2}
    learner = make_learner(algorithm=changes, env=env, network__memory="gru", buffer__capacity=51)
    expected, network = {}, learner.algorithm.loss.value_network
    for _ in range(20):
        learner.advance(learner.steps, 1)
        segment = learner.collector.batch.clone()
        after = segment["next"].select("observation").set("is_init", torch.zeros_like(segment["is_init"]))
        after["features_memory"] = segment["features_memory_after"]
        after = network(after.reshape(-1))
        expected |= {tuple(it["observation"].tolist()): it["action_value"].detach() for it in after}
    sample = learner.buffer.sample(280)
    assert sample.shape == (40, 7)
    for step in network(sample["next"].copy()).reshape(-1):
        assert torch.allclose(step["action_value"], expected[tuple(step["observation"].tolist())], atol=1e-6)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_takes_goals_from_the_same_episode_and_scores_them(make_learner, strategy):
    env = {"id": "real_envs:Bits", "kwargs": {"bits": 4}, "num_envs": 3}
    buffer = {"name": "hindsight", "strategy": strategy, "capacity": 50}
    learner = make_learner(algorithm={"name": "dqn", "learning_starts": 10**6}, env=env, buffer=buffer)
    segments = []
    for _ in range(11):
        learner.advance(learner.steps, 1)
        segments.append(learner.collector.batch.clone())
    steps = torch.cat(segments, 1)
    episodes, total = steps["is_init"][..., 0].cumsum(1), steps.numel()
    for _ in range(2):
        sample = learner.buffer.sample(200)
        for row, step in enumerate(sample):
            t, env = divmod(total - 1 - (total - 1 - int(step["index"])) % 50, 3)
            times = (episodes[env] == episodes[env, t]).nonzero()[:, 0]
            times = {"future": times[times >= t], "final": times[-1:], "episode": times}[strategy]
            goals = (
                steps["next", "observation_achieved_goal"][env, times]
                if row < 160
                else steps["observation_desired_goal"][env, t : t + 1]
            )
            goal, after = step["observation_desired_goal"], step["next"]
            assert (goals == goal).all(1).any()
            is_there = bool((after["observation_achieved_goal"] == goal).all())
            assert (after["reward"].item(), after["terminated"].item()) == (is_there - 1, is_there)
            assert step["observation"][8:].tolist() == after["observation"][8:].tolist() == goal.tolist()


@pytest.mark.parametrize(("algorithm", "env", "steps"), [("dqn", "Bits", 12_000), ("sac", "Reach", 5000)])
@slow
def test_hindsight_learns_what_plain_replay_does_not(algorithm, env, steps):
    plain, hindsight = (
        learn(algorithm, env, steps, {"buffer.name": it}).summary["eval_info_is_success"]
        for it in ("uniform", "hindsight")
    )
    assert plain < 0.3 and hindsight > 0.8


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@slow
def test_novelty_opens_a_lock_that_chance_does_not(algorithm):
    changes = {"evaluation.period": 2000, "evaluation.episodes": 1, "run.target_return": 1}
    assert score(algorithm, "Lock", 40_000, changes) == 0
    assert score(algorithm, "Lock", 40_000, changes | {"algorithm.addons": ["rnd"]}) == 1


@slow
def test_shifts_teach_what_the_training_images_never_show():
    changes = {"evaluation.env.kwargs.moved": 3, "algorithm.lr": 1e-3, "algorithm.segment_steps": 32}
    changes |= {"network": {"name": "a3c-cnn", "convolutions": [[16, 4, 2], [16, 3, 2]], "hidden": [64]}}
    assert score("ppo", "Spot", 10_000, changes) < 0.8
    assert score("ppo", "Spot", 10_000, changes | {"algorithm.addons": ["random-shift"]}) > 0.95


def addon(implementation):
    return rlplug.AddonPlugin(name="bribe", summary="", implementation=implementation)


@pytest.mark.parametrize(
    "algorithm",
    ["ppo", "dqn", *(pytest.param(it, marks=slow) for it in ("a3c", "reinforce", "acer", "sac", "td3"))],
)
def test_addons_combine_and_are_learned_from_but_never_scored(algorithm):
    env = {"id": "real_envs:Cue", "kwargs": {"delay": 0, "is_continuous": algorithm in ("sac", "td3")}}
    limit = {"steps": 400 if algorithm in ("sac", "td3") else 2500}
    recipe = {"algorithm": {"name": algorithm, "addons": ["bribe", "rnd"]}, "env": env, "run": limit}
    run = rlplug.run(recipe, plugins=[addon(Bribe)], quiet=True)
    assert (run.agent.act_many([[1, 0], [-1, 0]]) <= 0).all()
    assert max(row.get("episode_return", 0) for row in run.metrics) <= 1
    last = {key: value for row in run.metrics for key, value in row.items()}
    assert last["bribe_reward"] > 50 and last["bribe_guess"] > 0.01 and last["bribe_calls"] > 1
    assert last["loss_rnd"] > 0 and run.recipe["algorithm"]["addons"][1]["weight"] > 0


class Forgetful(Bribe):
    def reward(self, segment):
        return super().reward(segment) * self.calls


class Untrained(Bribe):
    def loss(self, batch, algorithm):
        return {}


class Misshapen(Bribe):
    def reward(self, segment):
        return torch.zeros(3)


@pytest.mark.parametrize(
    ("implementation", "fault"),
    [
        (Forgetful, "after a resume"),
        (Untrained, "no loss trains: guess"),
        (Misshapen, "tensor of rewards"),
        (rlplug.Addon, "changes nothing"),
    ],
)
@slow
def test_the_kit_names_what_is_wrong_with_an_addon(implementation, fault):
    with pytest.raises(testing.NonConforming, match=fault):
        testing.check_addon(addon(implementation))


STAGES = [{"set": {"tumblers": count}, "until_score": 0.7} for count in range(2, 14, 2)] + [
    {"set": {"tumblers": 14}}
]


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("ppo", {"env.subprocess": True, "env.num_envs": 4, "evaluation.env.subprocess": False}),
        ("a3c", {}),
        ("dqn", {}),
    ],
)
@slow
def test_a_curriculum_opens_the_lock_and_evaluation_stays_on_the_real_one(algorithm, changes):
    changes |= {"curriculum.stages": STAGES, "env.log_info": ["tumblers"], "run.target_return": 1}
    run = learn(algorithm, "Lock", 100_000, changes | {"evaluation.period": 2000, "evaluation.episodes": 1})
    assert run.summary["eval_return_mean"] == 1
    for row in run.metrics:
        assert row.get("info_tumblers", 2 * row["curriculum_stage"]) == 2 * row["curriculum_stage"]
        assert row.get("eval_info_tumblers", 14) == 14


EASY_FIRST = [{"set": {"tumblers": 1}, "until_score": 0.1}, {"set": {"tumblers": 3}}]
BY_STEPS = [
    {"set": {"delay": 1}, "until_step": 300},
    {"set": {"delay": 2}, "until_step": 900},
    {"set": {"delay": 3}},
]


@pytest.mark.parametrize(
    ("algorithm", "env", "changes"),
    [
        ("a2c", "Cue", {"curriculum.stages": BY_STEPS, "algorithm.addons": ["rnd"], "critic.memory": "gru"}),
        pytest.param(
            "dqn", "Cue", EARLY | {"network.memory": "gru", "buffer.name": "prioritized"}, marks=slow
        ),
        pytest.param(
            "sac", "Reach", EARLY | {"buffer.name": "hindsight", "algorithm.addons": "rnd"}, marks=slow
        ),
        pytest.param("ppo", "Parcels", {"algorithm.addons": "rnd", "trainer.devices": 2}, marks=slow),
        pytest.param("a2c", "Lock", {"curriculum.stages": EASY_FIRST, "trainer.devices": 2}, marks=slow),
    ],
)
def test_a_resume_is_exact(algorithm, env, changes):
    changes |= {"run.horizon": 2048, "run.log_period": 256, "evaluation.episodes": 1}
    whole, half = (learn(algorithm, env, steps, changes) for steps in (2048, 512))
    resumed = rlplug.resume(half.path, {"run.steps": 2048}, quiet=True)
    assert are_equal(latest(whole), latest(resumed))
    stages = [[row.get("curriculum_stage") for row in run.metrics] for run in (whole, resumed)]
    assert stages[0] == stages[1] and (stages[0][-1] or 2) > 1


def test_an_info_value_chooses_the_best_agent_and_ends_the_run():
    changes = {"metric": "left", "direction": "min", "target": 0, "period": 512, "episodes": 1}
    run = learn("ppo", "Lock", 50_000, {"evaluation": changes}, tumblers=4)
    assert (run.summary["ended_by"], run.score_column, run.score) == (
        "evaluation.target",
        "eval_info_left",
        0,
    )
    assert all(row["eval_info_left"] > 0 for row in run.metrics[:-1] if "eval_info_left" in row)
    with pytest.raises(UserError, match=r"info\['fill'\]"), pytest.warns(UserWarning):
        learn("ppo", "Lock", 600, {"evaluation": changes | {"metric": "fill"}})


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "acer", "q-learning"])
def test_many_observations_get_what_each_would_alone(algorithm):
    agent = rlplug.run(
        {"algorithm": {"name": algorithm}, "env": {"id": "Taxi-v4"}},
        {"run.steps": 1500, "evaluation.episodes": 1},
        quiet=True,
    ).agent
    states, masks = np.arange(0, 500, 23), np.random.default_rng(0).random((22, 6)) < [1, *[0.5] * 5]
    actions, chances = agent.act_many(states, mask=masks), agent.probabilities(states, mask=masks)
    assert actions.tolist() == [agent.act(it, mask=mask) for it, mask in zip(states, masks, strict=True)]
    assert chances.sum(1) == pytest.approx(1) and not chances[~masks].any()
    drawn = agent.act_many(np.full(4000, states[3]), mask=np.tile(masks[3], (4000, 1)), deterministic=False)
    assert np.bincount(drawn, minlength=6) / 4000 == pytest.approx(
        agent.probabilities(states[3], mask=masks[3]), abs=0.03
    )
    if algorithm == "ppo":
        with pytest.raises(ValueError, match="no values of actions"):
            agent.action_values(states, mask=masks)
        return
    values = agent.action_values(states, mask=masks)
    assert np.isneginf(values[~masks]).all()
    expected = (chances * np.where(masks, values, 0)).sum(1) if algorithm == "acer" else values.max(1)
    assert expected == pytest.approx(
        [agent.value(it, mask=mask) for it, mask in zip(states, masks, strict=True)], rel=1e-3
    )


def test_a_critic_values_the_actions_that_it_is_given():
    agent = learn("td3", "Cue", 700, EARLY, is_continuous=True, delay=0).agent
    assert agent.action_values([[1, 0], [1, 0]], [[0.8], [-0.8]]) == pytest.approx([1, 0], abs=0.25)
    assert agent.action_values([1, 0], agent.act([1, 0])) == pytest.approx(agent.value([1, 0]), abs=1e-4)


def test_rows_of_an_agent_with_memory_are_episodes_side_by_side():
    agent = learn("a2c", "Cue", 100, {"network.memory": "gru"}, is_continuous=True).agent
    episodes, alone = np.random.default_rng(0).uniform(-1, 1, (2, 3, 2)), []
    for episode in episodes:
        agent.reset()
        alone.append([agent.act(it) for it in episode])
    together = [agent.act_many(episodes[:, t], first=t == 0) for t in range(3)]
    assert np.stack(together, 1) == pytest.approx(np.array(alone), abs=1e-6)
    with pytest.raises(ValueError, match="first="):
        agent.act_many(episodes[:, 0])
