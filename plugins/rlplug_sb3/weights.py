"""Puts a model's weights where rlplug's agent has them."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from rlplug import Agent, Spaces, UserError
from rlplug_sb3.files import Model
from rlplug_sb3.network import channels_first, is_image
from rlplug_sb3.recipe import LAYERS, algorithm_of, layers_of

State = dict[str, Tensor]


def agent_state(model: Model, statistics: dict[str, Any], agent: Agent) -> dict[str, Any]:
    name, spaces, own = algorithm_of(model), agent.spaces, agent.state_dict()
    for key in ("observation_space", "action_space"):
        _require_same(key.replace("_", " "), model[key], getattr(spaces, key))
    converter = _Converter(model, statistics, spaces)
    state = converter.on_policy() if name in ("ppo", "a2c") else converter.off_policy(name)
    if statistics.get("norm_reward"):
        returns = statistics["ret_rms"].state
        state |= {
            "reward_scale.square": torch.tensor(returns["var"]),
            "reward_scale.count": torch.tensor(int(returns["count"])),
        }
    state |= {key: it for key, it in own.items() if key.endswith(("support", "__batch_size", "__device"))}
    for key in sorted(own.keys() | state.keys()):
        shapes = [getattr(it.get(key), "shape", None) for it in (state, own)]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"Its weights cannot be carried over: {key} would be {shapes[0]}, and should be {shapes[1]}."
            )
    return {key: it.to(own[key].dtype) if torch.is_tensor(it) else it for key, it in state.items()}


def _require_same(what: str, saved: Any, space: Any) -> None:
    kind, state = saved.name.partition(":")[2], saved.state
    if kind == "Dict" and isinstance(space, gym.Dict) and list(state["spaces"]) == list(space):
        for key, inner in space.items():
            _require_same(f"{what}[{key!r}]", state["spaces"][key], inner)
        return
    shape = channels_first(space) if is_image(space) else space.shape
    keys = ["n", "nvec"] + ["low", "high"] * (what == "action space")
    is_same = kind == type(space).__name__ != "Dict" and tuple(state["_shape"]) in (shape, space.shape)
    if not is_same or any(not np.array_equal(state[it], getattr(space, it)) for it in keys if it in state):
        details = {
            key: np.asarray(state[key]).tolist() for key in ("_shape", *keys) if state.get(key) is not None
        }
        own = f"a {kind} with {details or list(state['spaces'])}"
        raise UserError(f"The model's {what} is {own}, and the environment's is {space}.")


class _Converter:
    def __init__(self, model: Model, statistics: dict[str, Any], spaces: Spaces) -> None:
        self.model, self.weights, self.spaces = model, model.weights, spaces
        self.fixed = _fixed_statistics(statistics, spaces)

    def on_policy(self) -> State:
        actor, critic = (layers_of(self.model, it) for it in LAYERS["ppo"])
        state = _under("module.0.module.0.network.", self._network("pi_features_extractor.", actor))
        state |= _under("module.0.module.1.network.", self._network("vf_features_extractor.", critic))
        state |= _under("module.2.module.", self._layer("value_net"))
        head, layout = self._layer("action_net"), self.spaces.actions
        if layout.counts:
            return state | _under(
                "module.1.module.0.linear.", {key: self._padded(it) for key, it in head.items()}
            )
        middle, radius = (
            torch.tensor(layout.middle),
            torch.tensor(np.where(layout.radius > 0, layout.radius, 1)),
        )
        scaled = {
            "mean.weight": head["weight"] / radius[:, None],
            "mean.bias": (head["bias"] - middle) / radius,
        }
        return state | _under(
            "module.1.module.0.", scaled | {"log_scale": self.weights["log_std"] - radius.log()}
        )

    def off_policy(self, name: str) -> State:
        layers = layers_of(self.model, LAYERS[name][0])
        if name == "dqn":
            state = _under(
                "module.0.module.0.network.", self._network("q_net.features_extractor.", layers[:-1])
            )
            return state | _under("module.0.module.1.advantage.0.", self._layer(layers[-1]))
        if name == "td3":
            head = _under("0.", self._layer(layers.pop()))
        else:
            head = {
                key: torch.cat([it, self._layer("actor.log_std")[key]])
                for key, it in self._layer("actor.mu").items()
            }
        state = _under("actor.module.0.network.", self._network("actor.features_extractor.", layers))
        critics = []
        for index in range(2):  # a lone critic becomes both
            layers = layers_of(self.model, f"critic.qf{index}.") or layers_of(self.model, "critic.qf0.")
            own = _under("module.0.network.", self._network("critic.features_extractor.", layers[:-1]))
            critics.append(own | _under("module.1.module.", self._layer(layers[-1])))
        stacked = {key: torch.stack([it[key] for it in critics]) for key in critics[0]}
        return state | _under("actor.module.1.module.", head) | _under("critic_parameters.", stacked)

    def _network(self, extractor: str, layers: list[str]) -> State:
        own = {
            key.removeprefix(extractor): it for key, it in self.weights.items() if key.startswith(extractor)
        }
        kind = getattr(self.model.options.get("features_extractor_class"), "name", "stable_baselines3.")
        is_whole = self.spaces.leaves[0][0] == ()
        prefix = (
            "extractors.observation." * is_whole if kind.startswith("stable_baselines3.") else "extractor."
        )
        state = _under(prefix, own) | self.fixed
        for index, layer in enumerate(layers):
            state |= _under(f"layers.{2 * index}.", self._layer(layer))
        return state

    def _layer(self, name: str) -> State:
        return {key: self.weights[f"{name}.{key}"] for key in ("weight", "bias")}

    def _padded(self, logits: Tensor) -> Tensor:
        """Each part gets as many as the longest. A bit's one logit becomes the second of two."""
        counts = self.spaces.action_counts
        padded = logits.new_zeros(len(counts), max(counts), *logits.shape[1:])
        if isinstance(self.spaces.action_space, gym.MultiBinary):
            padded[:, 1] = logits
        else:
            padded[torch.arange(max(counts)) < torch.tensor(counts)[:, None]] = logits
        return padded.flatten(0, 1)


def _fixed_statistics(statistics: dict[str, Any], spaces: Spaces) -> State:
    width = spaces.observations["observation"].shape[0] if spaces.spans else 0
    mean, deviation = torch.zeros(width), torch.ones(width)
    parts = statistics["obs_rms"] if statistics.get("norm_obs") else {}
    for path, moments in (
        {(key,): it for key, it in parts.items()} if isinstance(parts, dict) else {(): parts}
    ).items():
        span, own = spaces.spans.get(path), moments.state
        if span is None or is_image(dict(spaces.leaves)[path]):
            raise UserError("Its VecNormalize standardises an image, or a part that the environment lacks.")
        if np.size(own["mean"]) != span.stop - span.start:
            raise UserError("Its VecNormalize has statistics of another size than the observation.")
        mean[span] = torch.tensor(np.ravel(own["mean"]))
        deviation[span] = torch.tensor(np.ravel(own["var"]) + statistics["epsilon"]).sqrt()
    return {"mean": mean, "deviation": deviation}


def _under(prefix: str, state: State) -> State:
    return {prefix + key: it for key, it in state.items()}
