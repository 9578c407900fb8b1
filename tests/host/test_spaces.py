import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rlplug import Spaces, UserError

LEAVES = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 4], start=[1, 0]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
        spaces.Box(np.array([0, -5]), np.array([9, 5]), dtype=np.int32),
        spaces.Box(-1, 3, ()),
    ]
)
NESTED = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, min_size=1, max_size=3).flatmap(
        lambda parts: st.sampled_from(
            [spaces.Tuple(parts), spaces.Dict(list(zip("zya", parts, strict=False)))]
        )
    ),
    max_leaves=5,
)


@given(NESTED, LEAVES)
def test_saved_spaces_flatten_as_gymnasium_does_and_give_valid_actions(observation_space, action_space):
    saved = Spaces.from_data(json.loads(json.dumps(Spaces(observation_space, action_space).to_data())))
    assert (saved.observation_space, saved.action_space) == (observation_space, action_space)
    observation_space.seed(0)
    raw = observation_space.sample()
    expected = spaces.flatten(observation_space, raw).astype(np.float32)
    np.testing.assert_array_equal(saved.encode([raw])["observation"], [expected])
    for level in (-50, 0, 50) if saved.action_kind == "continuous" else (0, 1):
        assert action_space.contains(
            saved.decode(np.full((1, *saved.action.shape), level, saved.action.dtype))[0]
        )


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((40, 50, 3), (40, 50, 3)),
        ((3, 40, 50), (40, 50, 3)),
        ((40, 50), (40, 50, 1)),
        ((4, 40, 50, 3), (40, 50, 12)),
    ],
)
def test_images_become_channels_last(shape, expected):
    space = spaces.Dict(camera=spaces.Box(0, 255, shape, np.uint8), speed=spaces.Box(0, 1, (2,)))
    arrays = Spaces(space, spaces.Discrete(2)).encode([space.sample()])
    assert {key: array.shape[1:] for key, array in arrays.items()} == {
        "pixels": expected,
        "observation": (2,),
    }


def test_continuous_actions_are_scaled_to_their_bounds():
    box = spaces.Box(np.float32([10, -np.inf]), np.float32([20, np.inf]))
    actions = Spaces(box, box).decode(np.float32([[-1, -7], [0.5, 0], [3, 7]]))
    assert np.array(actions).tolist() == [[10, -7], [17.5, 0], [20, 7]]


def test_a_space_with_no_encoding_is_refused():
    with pytest.raises(UserError, match="Graph"):
        Spaces(spaces.Dict(roads=spaces.Graph(spaces.Discrete(2), None)), spaces.Discrete(2))
