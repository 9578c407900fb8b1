"""Small parts of networks."""

from typing import TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

# Finite, so that a forbidden action adds 0 to an entropy and not NaN.
FORBIDDEN = -1e30


def orthogonal(layer: Layer, gain: float = 2**0.5) -> Layer:
    """The layer with orthogonal weights (Saxe et al., 2014) and no bias to begin with."""
    # On the CPU, since the QR decomposition is missing or very slow on Apple's GPU.
    weights = nn.init.orthogonal_(torch.empty_like(layer.weight, device="cpu"), gain)
    with torch.no_grad():
        layer.weight.copy_(weights)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def mask_scores(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """Logits or values [..., actions], far below all others where `allowed` is false."""
    return scores if allowed is None else torch.where(allowed, scores, FORBIDDEN)
