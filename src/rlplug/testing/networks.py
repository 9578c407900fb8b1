"""Does a network give features that an algorithm can learn from?"""

from collections.abc import Iterable

import numpy as np
import torch
from gymnasium import spaces as gym

from rlplug.contracts.spaces import Spaces
from rlplug.gradient.recording.eligibility import first_undeclared
from rlplug.gradient.recording.function import Options, Part, checking_often
from rlplug.plugins.records import Plugin
from rlplug.plugins.registry import PluginSource, installed
from rlplug.recipe.validation import validate
from rlplug.system.errors import UserError
from rlplug.testing.trial import Overrides, Trial, undisturbed

VECTOR, IMAGE = gym.Box(-1, 1, (5,)), gym.Box(0, 255, (44, 48, 3), np.uint8)


def check_network(
    plugin: str | Plugin, overrides: Overrides = None, plugins: Iterable[PluginSource] = ()
) -> None:
    """Tries it on a vector, an image and both. It may refuse some of them with `UserError`."""
    trial = Trial("network", plugin, overrides, plugins)
    names = trial.harness("network") | {"network.name": trial.plugin.name, "env.id": "none needed"}
    choice, taken = validate(trial.draft({}, names)).network, 0
    assert choice is not None
    with undisturbed():
        for space in (VECTOR, IMAGE, gym.Dict(image=IMAGE, vector=VECTOR)):
            torch.manual_seed(0)
            try:
                network = choice.load()(choice.settings, spaces := Spaces(space, gym.Discrete(2)))
            except UserError:
                continue
            taken += 1
            _check(trial, network, spaces)
    trial.require(taken, "takes neither vectors nor images.")


def _check(trial: Trial, network: torch.nn.Module, spaces: Spaces) -> None:
    keys, on = list(spaces.observations), f"(On {spaces.observation_space}.)"

    def features(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [network(dict(zip(keys, inputs, strict=True)))]

    def draw() -> list[torch.Tensor]:
        return [torch.rand(3, *field.shape).movedim(-1, 1) for field in spaces.observations.values()]

    network.eval()  # as in acting, where dropout and batch normalisation are functions of one row
    inputs = draw()
    before = [part.clone() for part in inputs]
    (found,), expected = features(inputs), (3, getattr(network, "size", None))
    trial.require(
        found.shape == expected, f"gives features {tuple(found.shape)}, not [batch, size] = {expected}. {on}"
    )
    trial.require(all(map(torch.equal, inputs, before)), f"overwrites its input, which is the batch. {on}")
    trial.require(
        torch.allclose(features([part[:1] for part in inputs])[0], found[:1], atol=1e-4),
        f"gives one observation features that depend on the rest of the batch, or on chance. {on}",
    )
    for index, key in enumerate(keys):
        other = [*inputs[:index], draw()[index], *inputs[index + 1 :]]
        trial.require(not torch.equal(features(other)[0], found), f"ignores {key!r}. {on}")
    if (found := network.train()(dict(zip(keys, inputs, strict=True)))).requires_grad:
        found.sum().backward()
    unused = [name for name, it in network.named_parameters() if it.requires_grad and it.grad is None]
    trial.require(not unused, f"has parameters that no gradient reaches: {', '.join(unused)}. {on}")
    if first_undeclared([network]) is None:
        part = Part("network", [network], Options(installed().compilers("trace"), say=lambda line: None))
        parameters = [it for it in network.parameters() if it.requires_grad]

        def learn(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            (found,) = features(inputs)
            gradients = torch.autograd.grad(found.square().sum(), parameters) if parameters else ()
            return [found.detach(), *gradients]

        with checking_often():
            for function, is_learning in (
                (part.bind(torch.no_grad()(features)), False),
                (part.bind(learn), True),
            ):
                network.train(is_learning)
                for _ in range(4):
                    function(draw())
        trial.require(
            not part.obstacle, f"says `traceable = True`, and cannot be recorded: {part.obstacle}. {on}"
        )
