"""A learner's share of the transforms: around its environments, and in the agent that it saves."""

from copy import deepcopy
from typing import Any

from rlplug.contracts.environment import VectorEnv
from rlplug.gradient.transforms.agent import STATE_KEY
from rlplug.gradient.transforms.environment import TransformedVectorEnv
from rlplug.gradient.transforms.survey import learned_keys, tried_pipeline
from rlplug.recipe.setup import Setup


class LearnerTransforms:
    """With none in the recipe, it does nothing."""

    def __init__(self, setup: Setup, envs: list[VectorEnv]) -> None:
        named, self._raw = setup.recipe.env.settings.transforms, setup.spaces.raw
        self._wrapped = [TransformedVectorEnv(env, setup.spaces, named) for env in envs if named]
        self.envs: list[VectorEnv] = [*self._wrapped] or envs
        self._named, self._keys = named, learned_keys(self._raw, named) if named else []

    def agent_state(self) -> dict[str, Any]:
        if not self._wrapped:
            return {}
        pipeline = self._wrapped[0].pipeline
        if pipeline.latest.is_empty():  # before the first reset, a transform has not made its buffers
            pipeline = tried_pipeline(self._raw, self._named, 1)
        state = pipeline.transform.state_dict()
        return {STATE_KEY: {key: state[key] for key in self._keys}}

    def start_from(self, state: dict[str, Any]) -> dict[str, Any]:
        """Gives the rest of the state."""
        learned = (state := state.copy()).pop(STATE_KEY, {})
        for env in self._wrapped:
            env.pipeline = tried_pipeline(self._raw, self._named, env.num_envs)
            env.pipeline.transform.load_state_dict(deepcopy(learned), strict=False)
        return state
