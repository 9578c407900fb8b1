from copy import deepcopy

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

import rlplug
from rlplug_atari import AtariSettings
from rlplug_atari.environment import AtariSource


def play(game, steps=None, training=True, **settings):
    """Random play for some steps, or else for one whole game."""
    env = AtariSource(AtariSettings(id=f"ALE/{game}-v5", **settings)).make(1, cores=1, training=training)
    env.restart(0)
    random, history, episodes = np.random.default_rng(0), [], []
    while len(history) < steps if steps else not episodes:
        history.append(deepcopy(env.step_arrays(random.integers(env.spaces.action_counts[0], size=1))))
        episodes += env.take_episodes()
    return history, episodes


@pytest.mark.parametrize(("training", "terminations"), [(True, 5), (False, 1)])
def test_all_five_lives_are_played_for_one_score(training, terminations):
    history, (episode,) = play("Breakout", training=training)
    assert sum(step.terminated[0] for step in history) == terminations
    assert [bool(step.final) for step in history] == [step.terminated[0] for step in history]
    assert episode.length == len(history)


def test_learning_sees_clipped_rewards_and_users_see_the_raw_score():
    clipped, (episode,) = play("SpaceInvaders")
    raw, _ = play("SpaceInvaders", clip_rewards=False)
    assert {step.reward[0] for step in clipped} == {0, 1}
    assert episode.score == sum(step.reward[0] for step in raw) >= 5 * sum(step.reward[0] for step in clipped)


def test_a_game_that_is_cut_is_truncated_and_keeps_its_last_screens():
    history, _ = play("Pong", max_frames=200)
    last, before = history[-1], history[-2]
    assert (last.truncated[0], last.terminated[0]) == (True, False)
    np.testing.assert_array_equal(last.final[0]["pixels"][..., :3], before.observation["pixels"][0, ..., 1:])


@pytest.mark.parametrize(
    "change",
    [
        {"frame_skip": 1},
        {"max_pool": False},
        {"frame_stack": 2},
        {"screen_size": 42},
        {"noop_max": 0},
        {"sticky_actions": 0},
        {"fire_on_reset": True},
        {"full_action_space": True},
    ],
    ids=str,
)
def test_each_preprocessing_setting_changes_the_screens(change):
    def screens(**settings):
        return [step.observation["pixels"].tobytes() for step in play("Breakout", 40, **settings)[0]]

    assert screens(**change) != screens()


@pytest.mark.parametrize(
    ("game", "size"), [("Pong", 84), ("Seaquest", 42), ("Carnival", 67), ("Adventure", 160)]
)
def test_screens_equal_ale_pys_own_up_to_rounding(game, size):
    settings = AtariSettings(id=f"ALE/{game}-v5", screen_size=size, max_frames=300, sticky_actions=0)
    ours = AtariSource(settings).make(2, cores=1, training=False)
    options = {
        "img_height": size,
        "img_width": size,
        "max_num_frames_per_episode": 300,
        "use_fire_reset": False,
    }
    theirs = AtariVectorEnv(game.lower(), 2, autoreset_mode="SameStep", **options)

    def assert_alike(pixels, stacks):
        np.testing.assert_allclose(
            pixels.astype(int), ours.spaces.encode(list(stacks))["pixels"], atol=1, rtol=0
        )

    assert_alike(ours.restart(3)["pixels"], theirs.reset(seed=3)[0])
    for actions in np.random.default_rng(0).integers(6, size=(100, 2)):
        step, (stacks, *_, info) = ours.step_arrays(actions), theirs.step(actions)
        assert_alike(step.observation["pixels"], stacks)
        for index, final in step.final.items():
            assert_alike(final["pixels"][None], info["final_obs"][index, None])
    assert len(ours.take_episodes()) == 2


def test_the_id_decides_sticky_actions():
    assert [AtariSettings(id=name).sticky_actions for name in ("ALE/Pong-v5", "PongNoFrameskip-v4")] == [
        0.25,
        0,
    ]


def test_scores_of_whole_games_are_normalised_between_random_and_human_play(train):
    run = train(env={"id": "ale/pong-v5", "num_envs": 1}, run__steps=10, evaluation__episodes=1)
    assert run.summary["plugins"]["network"]["name"] == "nature-cnn"
    percent = 100 * (run.summary["eval_return_mean"] + 20.7) / 35.3
    assert run.summary["eval_human_normalized_percent"] == pytest.approx(percent)
    for cut in ({"evaluation.max_steps": 10}, {"env.max_frames": 40}):
        score = rlplug.evaluate(run.path, overrides=cut)
        assert score["return_mean"] == 0 and "human_normalized_percent" not in score


def test_screens_are_the_same_when_threads_shrink_them():
    source, actions = AtariSource(AtariSettings(id="ALE/Breakout-v5", max_frames=100)), np.arange(9) % 4
    plain, threaded = (source.make(9, cores=cores, training=True) for cores in (1, 4))
    np.testing.assert_equal(threaded.restart(0), plain.restart(0))
    for _ in range(40):
        threaded.send(actions)
        np.testing.assert_equal(plain.step_arrays(actions), threaded.receive())
    assert threaded.take_episodes() == plain.take_episodes() != []
    threaded.close()
