import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

import rlplug
from rlplug_buffers import PrioritizedSettings, UniformSettings, trees
from rlplug_buffers.prioritized import PrioritizedBuffer
from rlplug_buffers.uniform import UniformBuffer

GAMMA = 0.5


def make_buffer(settings, envs=1, n_step=1, stack=1, depth=1, horizon=1000):
    observation = spaces.Dict(
        eye=spaces.Box(0, 255, (36, 36, stack * depth), np.uint8), speed=spaces.Box(0, 1, (2,))
    )
    setup = SimpleNamespace(
        spaces=rlplug.Spaces(observation, spaces.Discrete(1000), stack),
        settings=SimpleNamespace(gamma=GAMMA, n_step=n_step),
        recipe=SimpleNamespace(
            env=SimpleNamespace(settings=SimpleNamespace(num_envs=envs)), run=SimpleNamespace(horizon=horizon)
        ),
        team=rlplug.Team(),
        memory_size=0,
    )
    return (PrioritizedBuffer if isinstance(settings, PrioritizedSettings) else UniformBuffer)(
        settings, setup
    )


def stream(seed, steps, end_chance=0.0, stack=1, depth=1):
    """One environment's transitions, whose episodes end by termination, time limit or a lost life."""
    random = np.random.default_rng(seed)

    def look(before=None):
        pixels = torch.from_numpy(random.integers(256, size=(36, 36, stack * depth), dtype=np.uint8))
        if before is not None:
            pixels[..., :-depth] = before["pixels"][..., depth:]
        return {"pixels": pixels, "observation": torch.from_numpy(random.random(2, np.float32))}

    rows, now, is_init = [], look(), True
    for _ in range(steps):
        end = random.choice(["terminated", "cut", "life"]) if random.random() < end_chance else None
        after = look(now)
        flags = {"done": [end is not None], "terminated": [end in ("terminated", "life")]}
        outcome = after | flags | {"reward": [float(random.integers(-3, 4))]}
        rows.append(
            TensorDict(now | {"action": random.integers(1000), "is_init": [is_init], "next": outcome})
        )
        now, is_init = after if end in (None, "life") else look(), end is not None
    return torch.stack(rows)


def naive(history, env, t, n_step):
    """The n-step transition at one place in a plain record of everything."""
    last = t
    while last - t + 1 < n_step and last + 1 < history.shape[1] and not history[env, last]["next", "done"]:
        last += 1
    expected = history[env, t].exclude("is_init", "next").set("next", history[env, last]["next"].clone())
    expected["next", "reward"] = sum(
        GAMMA**k * history[env, t + k]["next", "reward"] for k in range(last - t + 1)
    )
    return expected.set("steps_to_next_obs", torch.tensor([last - t + 1.0]))


def reloaded(buffer, empty):
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    file.seek(0)
    empty.load_state_dict(torch.load(file, weights_only=True))
    return empty


@given(
    capacity=st.sampled_from([1, 7, 12, 40]),
    envs=st.integers(1, 3),
    segment=st.integers(1, 5),
    n_step=st.integers(1, 5),
    frames=st.sampled_from([{"stack": 1, "depth": 3}, {"stack": 4, "depth": 1}, {"stack": 2, "depth": 3}]),
    end_chance=st.sampled_from([0.05, 0.4, 1.0]),
    kind=st.sampled_from([UniformSettings, PrioritizedSettings]),
    storage=st.sampled_from(["memory", "disk", "device"]),
)
def test_a_buffer_agrees_with_a_naive_one_also_after_reloading(
    capacity, envs, segment, n_step, frames, end_chance, kind, storage
):
    def empty():
        return make_buffer(kind(capacity=capacity, storage=storage), envs, n_step, **frames)

    history = torch.stack([stream(env, 6 * segment, end_chance, **frames) for env in range(envs)])
    buffer = empty()
    for stop in range(segment, 7 * segment, segment):
        buffer.extend(history[:, stop - segment : stop])
        if stop in (segment, 4 * segment):
            buffer = reloaded(buffer, empty())
        assert len(buffer) == min(capacity, stop * envs)
        kept = {number % capacity: number for number in range(stop * envs)}
        sample = buffer.sample(8)
        for row in sample.unbind(0):
            t, env = divmod(kept[int(row["index"])], envs)
            expected = naive(history[:, :stop], env, t, n_step)
            torch.testing.assert_close(row.exclude("index", "priority_weight").to_dict(), expected.to_dict())


def frequencies(buffer, draws=200):
    torch.manual_seed(0)
    slots = torch.cat([buffer.sample(50)["index"].clone() for _ in range(draws)])
    return (slots.bincount(minlength=len(buffer)) / len(slots)).numpy()


def test_uniform_sampling_is_uniform_over_what_is_stored():
    buffer = make_buffer(UniformSettings(capacity=100))
    assert isinstance(buffer, ReplayBuffer)
    buffer.extend(stream(0, 5)[None])
    np.testing.assert_allclose(frequencies(buffer), 0.2, atol=0.015)


@pytest.mark.parametrize(
    ("variant", "priorities"),
    [("proportional", [3, 0.5, 8, 1, 2]), ("rank", [1 / 2, 1 / 5, 1, 1 / 4, 1 / 3])],
)
def test_prioritized_frequencies_and_weights_follow_the_formula(variant, priorities):
    settings = PrioritizedSettings(capacity=7, variant=variant, alpha=0.7, beta=0.4)
    buffer = make_buffer(settings, horizon=10)
    buffer.extend(stream(0, 5)[None])
    buffer.update_priority(torch.arange(5), torch.tensor([3, 0.5, -8, 1, 2]))
    buffer = reloaded(buffer, make_buffer(settings, horizon=10))
    expected = np.array(priorities) ** 0.7 / sum(np.array(priorities) ** 0.7)
    np.testing.assert_allclose(frequencies(buffer), expected, atol=0.005)
    sample = buffer.sample(50)
    weights = (5 * expected) ** -0.7  # halfway from 0.4 to 1
    np.testing.assert_allclose(
        sample["priority_weight"], (weights / weights.max())[sample["index"]], rtol=1e-4
    )


def test_a_new_transition_gets_the_largest_priority_seen():
    buffer, data = make_buffer(PrioritizedSettings(capacity=3, alpha=1)), stream(0, 4)[None]
    buffer.extend(data[:, :3])
    buffer.update_priority(torch.arange(3), torch.tensor([1.0, 7, 2]))
    buffer.update_priority(torch.tensor([1]), torch.tensor([1.0]))
    buffer.extend(data[:, 3:])
    np.testing.assert_allclose(frequencies(buffer), [0.7, 0.1, 0.2], atol=0.005)
    with pytest.raises(rlplug.TrainingError, match="A priority became nan"):
        buffer.update_priority(torch.tensor([1]), torch.tensor([np.nan]))


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 9)), min_size=1, max_size=150))
def test_the_trees_agree_with_sorting_and_summing(changes):
    slots, values = (np.array(column) for column in zip(*changes, strict=True))
    latest = dict(changes)
    nodes, keys, tree = np.zeros((32, 3), np.int32), np.zeros(31, np.float32), np.zeros(60)
    trees.set_keys(nodes, keys, slots, values.astype(float))
    assert trees.find_ranks(nodes, np.arange(len(latest))).tolist() == sorted(
        latest, key=lambda it: (-latest[it], it)
    )
    trees.set_leaves(tree, slots, values.astype(float))
    found = trees.find_leaves(tree, np.arange(tree[1]) + 0.5)
    assert np.bincount(found, minlength=30).tolist() == [latest.get(slot, 0) for slot in range(30)]


def test_the_rank_tree_stays_shallow_when_keys_arrive_in_order():
    nodes, keys = np.zeros((100_002, 3), np.int32), np.zeros(100_001, np.float32)
    trees.set_keys(nodes, keys, np.arange(100_000), np.ones(100_000))
    level, depth = nodes[-1:, trees.LEFT], 0
    while len(level := level[level > 0]):
        level, depth = nodes[level, :2].ravel(), depth + 1
    assert depth < 60


def test_each_atari_frame_is_stored_once_and_comes_back_as_it_was_seen(make_learner):
    changes = {
        "algorithm__name": "dqn",
        "env__id": "ALE/Breakout-v5",
        "env__num_envs": 2,
        "buffer__capacity": 500,
    }
    learner = make_learner(**changes, network={"name": "mlp", "hidden": []})
    history = torch.cat([learner.collector.collect().clone() for _ in range(100)], 1)
    learner.buffer.extend(history)
    stored, expected = (
        learner.buffer.storage.get(np.arange(300, 800) % 500),
        history.transpose(0, 1).reshape(-1)[300:],
    )
    assert torch.equal(stored["pixels"], expected["pixels"])
    assert torch.equal(stored["next", "pixels"], expected["next", "pixels"])
    column = learner.buffer.storage.state_dict()["columns"]["pixels"]
    assert sum(block.numel() for block in column["frames"].values()) == (500 + 4 * 2) * 84 * 84
    assert 0 < len(column["firsts"]) < expected["is_init"].sum() / 2  # a lost life costs nothing


def test_a_buffer_that_cannot_fit_is_refused_with_its_size_and_the_ways_out(make_setup):
    with pytest.raises(
        rlplug.UserError, match=r"buffer.capacity: .* need 7,07\d\.\d GB of memory.*lower it to.*\"disk\""
    ):
        make_setup(algorithm__name="dqn", env__id="ALE/Pong-v5", buffer__capacity=1e9)
    with pytest.raises(rlplug.UserError, match=r"buffer.folder: absent is not a folder"):
        make_setup(algorithm__name="dqn", buffer={"storage": "disk", "folder": "absent"})
