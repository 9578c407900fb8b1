"""Environments as people write them."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import GymEnv, PendulumEnv, SerialEnv

import rlplug
import tiny_envs

VECTOR = spaces.Box(-1, 1, (2,))
EARLY = {"learning_starts": 8, "batch_size": 4}
BRIEFLY = {
    "a2c": {},
    "ppo": {"segment_steps": 8, "epochs": 1},
    "reinforce": {"segment_steps": 4},
    "acer": {"learning_starts": 8, "segment_steps": 4, "replay_ratio": 1},
    "dqn": EARLY,
    "rainbow": EARLY,
    "sac": EARLY,
    "td3": EARLY,
}
CONTINUOUS_ONLY, DISCRETE_ONLY = {"sac", "td3"}, {"dqn", "rainbow"}


def run(env, **changes):
    tables = {"algorithm": {"name": "a2c"}, "run": {"steps": 400}, "evaluation": {"episodes": 2}}
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    return rlplug.run(tables | {"trainer": {"accelerator": "cpu"}}, dotted, env=env, quiet=True)


@pytest.mark.parametrize("name", BRIEFLY)
def test_every_algorithm_takes_every_space_that_makes_sense(make_learner, register, agent_of, name):
    image, grid = spaces.Box(0, 255, (3, 36, 40), np.uint8), spaces.Box(-5, 5, (2, 3), np.int16)
    cases = [
        (
            spaces.Dict(a=image, b=spaces.Tuple([spaces.Discrete(3, start=-1), grid])),
            spaces.MultiBinary([1, 2]),
        ),
        (spaces.Box(0, 1, (), np.float64), spaces.MultiDiscrete([2, 3], start=[4, -1])),
        (
            spaces.Box(0, 255, (36, 36, 3), np.uint8),
            spaces.Box(np.array([[1, -9]]), np.array([[2, 0]]), dtype=float),
        ),
        (spaces.Discrete(3), spaces.Box(3, 7, ())),
    ]
    for observation_space, action_space in cases:
        if name in (DISCRETE_ONLY if isinstance(action_space, spaces.Box) else CONTINUOUS_ONLY):
            continue
        learner = make_learner(
            env={"id": register(observation_space=observation_space, action_space=action_space, target=1)},
            env__num_envs=2,
            algorithm={"name": name, **BRIEFLY[name]},
            network={"hidden": [8], "normalize": True},
            run__compile="off",
        )
        learner.advance(0, 16)
        report, agent = learner.report(), agent_of(learner)
        assert report.updates
        assert np.isfinite([*report.metrics.values()]).all()
        assert action_space.contains(agent.act(observation_space.sample(), deterministic=False))
        assert np.isfinite(agent.value(observation_space.sample()))


class Forbidding(gymnasium.Env):
    """Allows few actions, at random, and none at the end. It fails on any other."""

    def __init__(self, way="info", counts=(5,)):
        self.way, self.counts = way, counts
        self.action_space = spaces.Discrete(*counts) if len(counts) == 1 else spaces.MultiDiscrete(counts)
        mask_space = spaces.MultiBinary(sum(counts))
        self.observation_space = spaces.Dict(x=VECTOR, action_mask=mask_space) if way == "key" else VECTOR
        if way == "method":
            self.action_masks = lambda: np.concatenate(self.masks).tolist()

    def look(self):
        self.masks = tuple(((self.np_random.permutation(n) < 2) & (self.time < 3)) for n in self.counts)
        vector = np.zeros(2, np.float32)
        if self.way == "key":
            return {"x": vector, "action_mask": np.concatenate(self.masks).astype(np.int8)}, {}
        return vector, {
            "action_mask": self.masks if self.counts[1:] else self.masks[0]
        } if self.way == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert all(mask[part] for mask, part in zip(self.masks, np.atleast_1d(action), strict=True))
        self.time += 1
        observation, info = self.look()
        return observation, 1.0, self.time == 3, False, info


@pytest.mark.parametrize(
    ("name", "way", "counts"),
    [
        ("a2c", "info", (3, 5)),
        ("ppo", "method", (5,)),
        ("reinforce", "key", (5,)),
        ("acer", "key", (3, 5)),
        ("dqn", "method", (3, 5)),
        ("rainbow", "info", (5,)),
    ],
)
def test_masks_bind_exploration_entropy_and_evaluation(name, way, counts):
    algorithm = {"name": name, **BRIEFLY[name]}
    done = run(lambda: Forbidding(way, counts), algorithm=algorithm, evaluation__deterministic=False)
    assert done.summary["eval_return_mean"] == 3
    if name not in DISCRETE_ONLY:
        first = next(row["entropy"] for row in done.metrics if "entropy" in row)
        assert first == pytest.approx(len(counts) * np.log(2), abs=0.02)
    if way == "key":
        env = Forbidding(way, counts)
        assert all(env.step(done.agent.act(env.reset(seed=seed)[0]))[1] for seed in range(10))


def test_masks_bind_the_next_states_targets(make_learner, register):
    learner = make_learner(env__id=register(Forbidding), algorithm={"name": "dqn", "target_period": 0})
    head = learner.algorithm.loss.value_network[-1].advantage[-1]
    with torch.no_grad():
        head.weight.zero_()
        head.bias.copy_(torch.arange(5.0))
    learner.advance(0, 60)
    sample = learner.buffer.sample(50)
    best = (sample["next", "action_mask"] * torch.arange(5)).amax(1) * ~sample["next", "terminated"][:, 0]
    assert best.unique().tolist() == [0, 1, 2, 3, 4]
    torch.testing.assert_close(learner.update(sample)["target"], 1 + 0.99 * best)


SEEN = np.zeros(2, np.float32)


def hurried(**members):
    usual = {
        "observation_space": VECTOR,
        "action_space": spaces.Discrete(2),
        "reset": lambda self, seed=None, options=None: (SEEN, {}),
        "step": lambda self, action: (SEEN, 1, True, False, {}),
    }
    return type("Hurried", (gymnasium.Env,), usual | members)


def stepping(*result):
    return {"step": lambda self, action: result}


def starting(observation, space=VECTOR, **info):
    return {"reset": lambda self, **_: (observation, info), "observation_space": space}


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (stepping(SEEN, 1, True, {}), r"step should return \(observation, .*not 4 values"),
        (stepping(SEEN, None, True, False, {}), "the reward should be one number, not None"),
        (stepping(SEEN, SEEN, True, False, {}), "the reward should be one number"),
        (stepping(SEEN, 1, SEEN, False, {}), "terminated should be True or False"),
        (stepping(SEEN, 1, True, False, None), "info that step returns should be a dict"),
        (stepping(None, 1, True, False, {}), "should be numbers from Box"),
        (stepping(SEEN, 1, False, False, {"action_mask": [1, 0]}), "in step but not in reset"),
        ({"reset": lambda self, **_: SEEN}, r"reset should return \(observation, info"),
        ({"reset": lambda self: (SEEN, {})}, r"should define `reset\(self, \*, seed"),
        ({"action_space": 2}, "action_space should be from `gymnasium.spaces`"),
        (starting(np.zeros(3)), r"has the shape \(3,\), and its space is Box"),
        (starting(-1, spaces.Discrete(3)), "is -1, which is not in its space"),
        (starting({"y": SEEN}, spaces.Dict(x=VECTOR)), r"should be a dict with \['x'\]"),
        (starting(np.full((40, 40), 0.5), spaces.Box(0, 255, (40, 40), np.uint8)), "has fractions"),
        (starting(SEEN, action_mask=[0, 0]), "at least one true"),
        (starting(SEEN, action_mask=[1, 1, 1]), "needs 2 entries"),
    ],
)
def test_a_break_of_the_api_is_explained_before_training(make_setup, register, members, expected):
    with pytest.raises(rlplug.UserError, match=expected):
        make_setup(env__id=register(hurried(**members)))


def test_loose_types_are_accepted():
    loose = hurried(**stepping([[0, 1]], np.array([7], np.float16), np.bool_(True), 0, {"is_success": True}))
    assert run(loose).summary["eval_return_mean"] == 7


def test_wrappers_change_what_is_learned_and_not_the_score(make_learner):
    wrappers = ["timeawareobservation", {"name": "ClipReward", "min_reward": 0, "max_reward": 1}]
    chain = {"id": "tiny_envs:Chain", "kwargs": {"rewards": [7.0] * 9}, "max_episode_steps": 3}
    learner = make_learner(env=chain | {"wrappers": wrappers})
    batch = learner.collector.collect()
    assert batch["observation"][0, :, -1].tolist() == [0, 1, 2, 0, 1]
    assert (batch["next", "reward"] == 1).all()
    assert {episode.score for episode in learner.report().episodes} == {21}


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        ("ClipRewrd", "Did you mean 'ClipReward'"),
        ("NormalizeObservation", "network.normalize"),
        ("ClipReward", "raised"),
    ],
)
def test_a_bad_wrapper_is_explained(make_setup, wrapper, expected):
    with pytest.raises(rlplug.UserError, match=f"env.wrappers: .*{expected}"):
        make_setup(env__wrappers=[wrapper])


def test_info_values_are_logged_and_evaluated():
    env = hurried(**stepping(SEEN, 1, True, False, {"is_success": np.True_, "fuel": 2.5}))
    with pytest.warns(UserWarning, match="no number in info.'fule'"):
        done = run(env, env__log_info=["is_success", "fuel", "fule"])
    assert (done.metrics[-1]["info_is_success"], done.summary["eval_info_fuel"]) == (1, 2.5)


def test_subprocesses_in_groups_give_the_same_steps_and_are_closed(make_learner):
    def batch(**env):
        learner = make_learner(env={"num_envs": 2, "max_episode_steps": 4} | env, algorithm__segment_steps=9)
        with torch.no_grad():  # always left, so that no random number matters
            learner.algorithm.policy[1][0].linear.bias[0] = 100
        collected, children = learner.collector.collect(), psutil.Process().children()
        learner.close()
        return collected, {child for child in children if not child.is_running()}

    (plain, _), (apart, ended) = batch(), batch(subprocess=True, groups=2)
    torch.testing.assert_close(apart.to_dict(), plain.to_dict())
    assert len(ended) == 2


@pytest.mark.parametrize(
    ("failure", "expected"), [("raise", "(?s)failed.*caught fire"), ("exit", "exit code 7")]
)
def test_a_failure_in_a_subprocess_is_reported(make_learner, failure, expected):
    env = {"id": "tiny_envs:Counter", "num_envs": 1, "kwargs": {"fail_at": 3, "failure": failure}}
    with pytest.raises(rlplug.TrainingError, match=expected):
        make_learner(env=env | {"subprocess": True}).advance(0, 5)


def test_a_simulator_that_opens_only_once_is_trained_and_evaluated(monkeypatch):
    events = []

    class Licensed(tiny_envs.Counter):
        def __init__(self):
            if events:
                raise OSError("the licence is in use")
            events.append("opened")
            super().__init__()

        def close(self):
            events.append("closed")

    from rlplug_buffers.storage import TransitionStorage

    samples, get = [], TransitionStorage.get
    monkeypatch.setattr(
        TransitionStorage, "get", lambda *args: samples.append(get(*args).clone()) or get(*args)
    )
    changes = {"env__max_episode_steps": 7, "evaluation__period": 40, "run__steps": 200}
    done = run(
        Licensed, env__single_instance=True, algorithm={"name": "dqn", "n_step": 3, **EARLY}, **changes
    )
    assert (done.summary["eval_return_mean"], events) == (7, ["opened", "closed"])
    seen = torch.cat(samples)
    assert torch.equal(seen["next", "observation"] - seen["observation"], seen["steps_to_next_obs"])


def test_a_second_copy_that_fails_names_the_setting():
    lock = Path("lock")
    locking = hurried(__init__=lambda self: lock.touch(exist_ok=False), close=lambda self: lock.unlink())
    with pytest.raises(rlplug.UserError, match=r"second copy.*FileExistsError.*env\.single_instance"):
        run(locking)
    assert not lock.exists()
    assert not Path("runs").exists()


def test_a_function_is_evaluated_again_by_its_name_or_by_passing_it():
    assert rlplug.evaluate(run(tiny_envs.Chain).path, episodes=3)["returns"] == [1, 1, 1]
    path = run(lambda: tiny_envs.Chain([2.0])).path
    with pytest.raises(rlplug.UserError, match="Pass it as `env=`"):
        rlplug.evaluate(path)
    assert rlplug.evaluate(path, env=lambda: tiny_envs.Chain([5.0]))["return_mean"] == 5
    with pytest.raises(rlplug.UserError, match="the agent was trained on: its observation is"):
        rlplug.evaluate(path, env=tiny_envs.Counter)
    with pytest.raises(rlplug.UserError, match="lambda: MyEnv"):
        run(tiny_envs.Chain())


def test_a_torchrl_environment_gives_the_steps_of_the_gymnasium_one_inside(make_setup):
    from rlplug_gymnasium.environment import GymnasiumSource

    settings = make_setup(env__max_episode_steps=5).recipe.env.settings
    functions = None, lambda: GymEnv("CartPole-v1")
    plain, native = (GymnasiumSource(settings, it).make(2, cores=1, training=True) for it in functions)
    assert native.spaces.action_space == spaces.Discrete(2)
    plain.restart(3)  # TorchRL seeds by resetting
    np.testing.assert_equal(plain.restart(None), native.restart(3))
    for actions in np.array([[0, 1]] * 12):
        np.testing.assert_equal(plain.step_arrays(actions), native.step_arrays(actions))


def test_native_and_batched_torchrl_environments_train():
    done = run(lambda: SerialEnv(3, PendulumEnv), env__max_episode_steps=6, env__num_envs=4, run__steps=96)
    assert (done.summary["steps"], done.summary["eval_lengths"]) == (96, [6, 6])
    assert -2 <= done.agent.act({"th": 0, "thdot": 0, "params": PendulumEnv.gen_params()["params"]}) <= 2


def test_normalized_rewards_make_their_scale_irrelevant_and_values_stay_raw(make_learner, agent_of):
    def value(reward):
        settings = {"name": "ppo", "normalize_rewards": True, "segment_steps": 4, "lr": 0.01, "gamma": 0.5}
        learner = make_learner(env__id="Chain-v0", env__kwargs__rewards=[0.0, reward], algorithm=settings)
        learner.advance(0, 320)
        return agent_of(learner).value([1, 0, 0])

    assert value(2048.0) == pytest.approx(1024, rel=0.05)
    assert value(2048.0) == pytest.approx(value(2.0) * 1024, rel=1e-4)


CELLS = [
    Path(tiny_envs.__file__).read_text().partition("for environment in")[0],
    """
import signal, rlplug
before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
changes = {"run.steps": 400, "runner.workers": 2, "trainer.accelerator": "cpu"}
for reward in (3.0, 4.0):
    run = rlplug.run("a3c", changes, env=lambda: Chain([reward]))
    assert {row["episode_return"] for row in run.metrics} == {reward}
assert before == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
""",
    "print('acted', run.agent.act([1, 0]) in (0, 1))",
]


@pytest.mark.slow
def test_a_notebook_trains_its_own_environment_on_workers_again_and_again():
    manager = pytest.importorskip("jupyter_client.manager")
    kernel, client = manager.start_new_kernel(env=os.environ | {"IPYTHONDIR": str(Path.cwd())})
    printed = []
    try:
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=200, output_hook=lambda it: printed.append(it))
            assert reply["content"]["status"] == "ok", reply["content"]["traceback"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    text = "".join(message["content"].get("text", "") for message in printed)
    assert "Evaluated return: 4.00" in text
    assert "acted True" in text


@pytest.mark.parametrize("limit", [50, 300])
def test_a_time_limit_among_the_kwargs_replaces_the_registered_one(train, limit):
    trained = train(env__id="MountainCar-v0", env__kwargs={"max_episode_steps": limit}, run__steps=40)
    assert trained.summary["eval_lengths"] == [limit] * 2
