"""The two heads, and the loss."""

from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchrl.objectives import LossModule

from rlplug import Setup, UserError
from rlplug.kit import mask_scores


class PolicyAndValue(nn.Module):
    """From flat planes to a logit for each move, and the value for the player to move."""

    traceable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        settings, choice = setup.settings, setup.recipe.network
        assert choice is not None
        for key in ("lstm", "memory", "normalize", "reads"):
            if getattr(choice.settings, key):
                raise UserError("does not fit self-play, whose network sees one board", f"network.{key}")
        self.trunk = trunk = choice.load()(choice.settings, setup.spaces)
        # A trunk whose features are so many `channels` for each point gets the paper's heads.
        self.channels: int = getattr(trunk, "channels", trunk.size)
        points = trunk.size // self.channels
        self.filters = list(settings.head_filters) if points > 1 else None
        self.squeeze = nn.Sequential()
        if self.filters:
            self.squeeze.append(nn.Conv2d(self.channels, sum(self.filters), 1))
            if getattr(choice.settings, "batch_norm", False):
                self.squeeze.append(nn.BatchNorm2d(sum(self.filters)))
        sizes = [points * count for count in self.filters or [self.channels] * 2]
        self.policy = nn.Linear(sizes[0], setup.spaces.action_counts[0])
        hidden = settings.value_hidden
        self.value = nn.Sequential(nn.Linear(sizes[1], hidden), nn.ReLU(), nn.Linear(hidden, 1), nn.Tanh())
        self.is_mixed = setup.recipe.trainer.precision == "bf16-mixed"
        self.device = setup.team.device
        # Building machine code for each size of batch would take longer than most runs.
        self.compilers = setup.recipe.compilers("off" if setup.recipe.run.compile == "off" else "trace")
        self.to(self.device)

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(planes.device.type, torch.bfloat16, self.is_mixed, cache_enabled=False):
            features = self.trunk({"observation": planes})
        for_policy = for_value = features = features.float()
        if self.filters:
            points = features.view(len(planes), -1, 1, self.channels).movedim(-1, 1)
            for_policy, for_value = self.squeeze(points).relu().split(self.filters, 1)
        return self.policy(for_policy.flatten(1)), self.value(for_value.flatten(1))[:, 0]


def folded(network: PolicyAndValue) -> PolicyAndValue:
    """A copy for acting, with each batch normalisation worked into the convolution before it."""
    network = deepcopy(network).eval().requires_grad_(False)
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index, (conv, norm) in enumerate(pairwise(list(layers))):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                layers[index], layers[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()
    return network


class AlphaZeroLoss(LossModule):
    """(z - v)^2 - pi . log p + c |weights|^2, where p is over the legal moves."""

    traceable = True

    def __init__(self, network: PolicyAndValue, weight_decay: float) -> None:
        super().__init__()
        self.network, self.weight_decay = network, weight_decay

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        logits, values = self.network(batch["planes"].float())
        log_priors = mask_scores(logits, batch["legal"]).log_softmax(-1)
        squares: Any = sum(weights.square().sum() for weights in self.network.parameters())
        losses = {
            "loss_value": (batch["value"] - values).square().mean(),
            "loss_policy": -(batch["policy"] * log_priors).sum(-1).mean(),
            "loss_weights": self.weight_decay * squares,
            "entropy": -(log_priors.exp() * log_priors).sum(-1).mean().detach(),
        }
        return TensorDict(losses)
