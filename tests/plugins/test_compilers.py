"""Generated networks and losses, through each compiler and through plain PyTorch."""

import random
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional

from rlplug_compilers import has_cpp_compiler

ON_TAPE = [nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Sigmoid, nn.Softplus, nn.LeakyReLU]
ON_TAPE = [lambda width, kind=kind: kind() for kind in ON_TAPE]
ON_TAPE += [
    nn.LayerNorm,
    nn.RMSNorm,
    lambda width: nn.Dropout(0.2),
    lambda width: nn.Linear(width, width, False),
]
ANYWHERE = [
    *ON_TAPE,
    nn.BatchNorm1d,
    lambda width: nn.GroupNorm(1, width),
    nn.PReLU,
    lambda width: nn.Softsign(),
]
ANYWHERE += [lambda width: nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))]
LOSSES = [
    lambda out, goal, choice: (out - goal).square().mean(),
    lambda out, goal, choice: functional.smooth_l1_loss(out, goal, reduction="none").sum(-1).mean(),
    lambda out, goal, choice: -out.log_softmax(-1).gather(1, choice).mean(),
    lambda out, goal, choice: torch.minimum(out.exp() * goal, out.exp().clamp(0.8, 1.2) * goal).mean(),
    lambda out, goal, choice: (out.max(1).values + torch.randn(len(out))).abs().mean(),
]
ANY_LOSSES = [
    *LOSSES,
    lambda out, goal, choice: functional.cross_entropy(out, choice[:, 0]),
    lambda out, goal, choice: (sum(goal[:, at] > 0 for at in range(3)) * out.cumsum(1).sin()[:, -1]).mean(),
    lambda out, goal, choice: (
        out.sort(1).values[:, 1].logsumexp(0) + out[torch.arange(len(out)), choice[:, 0]].std()
    ),
]
NATIVE = pytest.mark.skipif(not has_cpp_compiler(), reason="needs a C++ compiler")
CASES = [(compiler, seed) for compiler in ("tape", "mkl", "none") for seed in range(25)]
CASES += [pytest.param("inductor", seed, marks=[NATIVE, pytest.mark.slow]) for seed in range(4)]


@pytest.mark.parametrize(("compiler", "seed"), CASES)
def test_values_gradients_and_state_agree_with_plain_pytorch(derive, compiler, seed):
    luck, _ = random.Random(seed), torch.manual_seed(seed)
    layers, losses = (ON_TAPE, LOSSES) if compiler == "tape" else (ANYWHERE, ANY_LOSSES)
    rows, width, loss = luck.choice([5, 32, 70]), luck.choice([6, 16, 33]), luck.choice(losses)
    middle = [make(width) for make in luck.choices(layers, k=4)]
    plain = nn.Sequential(nn.Linear(4, width), *middle, nn.Linear(width, 3))
    networks = plain, deepcopy(plain)

    def learning(network):
        def step(inputs):
            value = loss(network(inputs[0]), *inputs[1:])
            return [value.detach(), *torch.autograd.grad(value, list(network.parameters()))]

        return step

    mode = "native" if compiler == "inductor" else "trace"
    functions = learning(plain), derive(learning(networks[1]), mode, compiler, roots=networks[1:])
    for call in range(3):
        inputs = [torch.randn(rows, 4), torch.randn(rows, 3), torch.randint(3, (rows, 1))]
        results = [list(torch.manual_seed(call) and function(inputs)) for function in functions]
        torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
        for network in networks:
            with torch.no_grad():
                torch._foreach_sub_(list(network.parameters()), results[0][1:], alpha=0.01)
    torch.testing.assert_close(networks[1].state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
