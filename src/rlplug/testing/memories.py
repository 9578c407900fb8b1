"""Does a memory keep its shapes, keep its rows apart, and remember?"""

from collections.abc import Iterable

import torch

from rlplug.plugins.records import Plugin
from rlplug.plugins.registry import PluginSource
from rlplug.recipe.checking import inner_choice
from rlplug.testing.trial import Overrides, Trial, undisturbed

ROWS, INPUTS = 3, 5


def check_memory(
    plugin: str | Plugin, overrides: Overrides = None, plugins: Iterable[PluginSource] = ()
) -> None:
    trial = Trial("memory", plugin, overrides, plugins)
    named = trial.overrides.get("network.memory", trial.plugin.name)
    choice, _ = inner_choice(trial.draft({}, {}), "network.memory", "memory", named)
    with undisturbed():
        torch.manual_seed(0)
        memory, features = choice.load()(choice.settings, INPUTS).eval(), torch.randn(2, ROWS, INPUTS)
        features.requires_grad_()
        blank = torch.zeros(ROWS, memory.state_size)
        output, state = memory(features[0], blank)
        found, expected = (output.shape, state.shape), ((ROWS, memory.size), blank.shape)
        trial.require(found == expected, f"gives the shapes {found}, and its sizes promise {expected}.")
        trial.require(not blank.any(), "writes into the state that it is given.")
        later = memory(features[1], state)[0]
        trial.require(
            torch.allclose(memory(features[0, :1], blank[:1])[0], output[:1], atol=1e-5),
            "gives one row an output that depends on other rows, on chance, or on state in an attribute.",
        )
        (gradient,) = torch.autograd.grad(later.square().sum(), features)
    trial.require(gradient[0].any(), "forgets at once: no gradient reaches the step before.")
