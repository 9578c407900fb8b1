"""From a trunk's features to action values."""

from itertools import pairwise

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type

from rlplug import is_trained_agent
from rlplug.kit import JointActions, mask_scores
from rlplug_dqn import DqnSettings


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise (Fortunato et al., 2018), drawn anew in each pass that explores.

    TorchRL's layer keeps its noise in buffers, which Hogwild workers and target copies would share.
    """

    traceable = True

    def __init__(self, inputs: int, outputs: int, noise: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_scale = nn.Parameter(torch.full((outputs, inputs), noise / inputs**0.5))
        self.bias_scale = nn.Parameter(torch.full((outputs,), noise / inputs**0.5))

    def forward(self, features: Tensor) -> Tensor:
        plain = super().forward(features)
        if exploration_type() != ExplorationType.RANDOM or is_trained_agent():
            return plain
        normal = torch.randn(self.in_features + self.out_features, device=features.device)
        before, after = normal.abs().sqrt().copysign(normal).split([self.in_features, self.out_features])
        return plain.addcmul(
            nn.functional.linear(features * before, self.weight_scale, self.bias_scale), after
        )


class QHead(TensorDictModuleBase):
    """Writes each action's value, the greedy action and its value; with atoms, "log_probs" of each too."""

    traceable = True
    support: Tensor

    def __init__(self, size: int, joint: JointActions, settings: DqnSettings) -> None:
        super().__init__()
        self.in_keys = ["features"]
        self.out_keys = ["action_value", "action", "state_value"] + ["log_probs"] * (settings.atoms > 1)
        self.settings, self.joint, actions = settings, joint, joint.count
        self.advantage = _stream([size, *settings.stream_hidden, actions * settings.atoms], settings.noise)
        self.value = (
            _stream([size, *settings.stream_hidden, settings.atoms], settings.noise)
            if settings.dueling
            else None
        )
        if settings.shared_bias:
            self.advantage[-1].bias = nn.Parameter(torch.zeros(1))
        self.register_buffer(
            "support", torch.linspace(settings.value_min, settings.value_max, settings.atoms)
        )

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        features, atoms = data["features"], self.settings.atoms
        if self.settings.trunk_gradient_scale != 1 and features.requires_grad:
            features = features.detach().lerp(features, self.settings.trunk_gradient_scale)
        outputs = self.advantage(features).unflatten(-1, (-1, atoms))
        if self.value is not None:
            outputs = outputs - outputs.mean(-2, keepdim=True) + self.value(features).unsqueeze(-2)
        if atoms > 1:
            data["log_probs"] = outputs.log_softmax(-1)
            values = data["log_probs"].exp() @ self.support
        else:
            values = outputs.squeeze(-1)
        data["action_value"] = values = mask_scores(values, self.joint.mask(data.get("action_mask", None)))
        data["state_value"] = values.amax(-1, keepdim=True)
        return data.set("action", values.argmax(-1))


def _stream(sizes: list[int], noise: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [NoisyLinear(inputs, outputs, noise) if noise else nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
