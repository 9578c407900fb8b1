"""The tape against torch: each operation on awkward layouts and values, and whole algorithms."""

from contextlib import closing

import pytest
import torch
from torch.nn import functional

import rlplug
from rlplug.recipe.validation import read_draft
from rlplug.training.job import prepare
from rlplug_compilers.tape.operations import arithmetic, movements
from rlplug_compilers.tape.writer import Writer


@pytest.fixture
def on_tape(derive):
    return lambda function: derive(function, compiler="tape")


def gradient(function):
    def of(x, y):
        with torch.enable_grad():
            result = function(x := x.detach().requires_grad_(), y)
            return torch.autograd.grad((result * result.detach().tanh()).sum(), x)[0]

    return of


def places(y, dim):
    return y.argmax(dim, keepdim=True)


SMOOTH = {
    "arithmetic": lambda x, y: (2 - x * y / 3 + x.sub(y, alpha=2)) / (y.abs() + 1) - x,
    "broadcasts": lambda x, y: x[:, :1] * y[0] + x[1, 2, 3] + x.transpose(0, 2).flatten()[:7],
    "fused": lambda x, y: x.addcmul(y, x, value=0.5).addcdiv(x, y.abs() + 1, value=-2).lerp(y, 0.3),
    "powers": lambda x, y: x**2 + (x.abs() + 1).rsqrt() + (x.abs() + 1) ** 1.5 + (x.square() + 1).sqrt(),
    "exponentials": lambda x, y: x.exp() + x.expm1() + x.square().log1p() + (x.abs() + 1).log(),
    "activations": lambda x, y: x.tanh() + x.sigmoid() + x.relu() + functional.softplus(10 * x),
    "clamps": lambda x, y: x.clamp(-0.5, 0.5) + x.clamp(min=y[0, 0, 0]) + torch.where(x > y, x, 0.5),
    "sums": lambda x, y: x.sum((0, 2), keepdim=True) + x.mean(-1, keepdim=True) + x.sum(0) + x.mean(),
    "extremes": lambda x, y: x.max(1).values + x.min(1)[0],
    "softmaxes": lambda x, y: x.log_softmax(1) + x.softmax(-1),
    "gathers": lambda x, y: x.gather(1, places(y, 1)) + x.gather(2, places(y, 2)),
    "products": lambda x, y: (
        functional.linear(x.flatten(0, 1), y.flatten(0, 1), y.flatten()[:15]) @ x.flatten(0, 1)
    ),
    "wide products": lambda x, y: x.view(5, 21).T @ y.view(5, 21) @ x.view(21, 5)[:, :2],
    "few rows": lambda x, y: (
        functional.linear(x.view(1, 105), torch.stack([y.flatten()] * 50), y.flatten()[:50]) / 9
    ),
    "repacked products": lambda x, y: (
        torch.cat([x.view(1, 105)] * 33) @ torch.cat([x.view(105, 1), y.view(105, 1)] * 72, 1) / 99
    ),
    "batched products": lambda x, y: x.bmm(y.mT),
    "joins": lambda x, y: torch.stack([torch.cat([x[:1], y, x[2:]]), torch.cat([y[1:], x])], 1).roll(-1, 0),
    "decomposed activations": lambda x, y: (
        functional.gelu(x)
        + functional.gelu(y * x, approximate="tanh")
        + functional.silu(x)
        + functional.elu(x)
    ),
    "leaky": lambda x, y: functional.leaky_relu(x, 0.1) + functional.hardtanh(x) + functional.mish(x),
    "layer norm": lambda x, y: (
        functional.layer_norm(x, [7], y[0, 0], y[0, 1]) + functional.layer_norm(x, [5, 7])
    ),
    "tiny chances": lambda x, y: (
        (x[..., :2] * 0.1 + torch.tensor([0, -90.0])).softmax(-1).log().detach() * x[..., :2] / 90
    ),
    "losses": lambda x, y: (
        functional.mse_loss(x, y, reduction="none") + functional.smooth_l1_loss(x, y, reduction="none")
    ),
}
OTHERS = {
    "spreads": lambda x, y: (
        x.std() + x.var(1, correction=0) + x.amax((0, 1)) + x.amin() + x.flatten().dot(y.flatten())
    ),
    "truths": lambda x, y: ((x >= 0) & ~(y < 0) | (x == y)) != (x <= 1).logical_and(y).logical_not(),
    "integers": lambda x, y: torch.where(x[:, 0] > 0, y.argmax(1), torch.full((7,), 2**40 + 1)),
    "signs": lambda x, y: (
        x.copysign(y).maximum(y).minimum(x).masked_fill(y > 1, -9) + 0.5**x + x[0].mv(y[0, 0])[0]
    ),
    "in place": lambda x, y: x[:, 1:].copy_(x[:, :-1].clone()).mul_(y[:, 1:]).clamp_(max=1).add_(1),
    "steps": lambda x, y: x.lerp_(y, 0.1).addcdiv_(y, x.abs() + 1, value=-1).mT.addcmul_(y.mT, y.mT),
    "draws": lambda x, y: (
        torch.randn(7) + x.new_empty(7).exponential_() + torch.rand_like(x) * torch.rand(())
    ),
}
CASES = SMOOTH | OTHERS | {f"gradient of {name}": gradient(function) for name, function in SMOOTH.items()}


@pytest.mark.parametrize("name", CASES)
def test_each_operation_gives_what_torch_does(on_tape, name):
    torch.manual_seed(0)
    taped = on_tape(lambda inputs: [CASES[name](*inputs)])
    for seed in range(3):
        inputs = [torch.randn(3, 5, 7) for _ in range(2)]
        copies = [it.clone() for it in inputs]
        found, expected = (
            torch.manual_seed(seed) and taped(inputs),
            torch.manual_seed(seed) and CASES[name](*copies),
        )
        torch.testing.assert_close([found[0], *inputs], [expected, *copies], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["tanh", "exp", "sigmoid", "relu", "log", "amax", "expm1", "erf"])
def test_functions_are_exact_to_rounding_and_keep_what_is_not_finite(on_tape, name):
    sizes = torch.logspace(-30, 2.1, 9000)
    numbers = torch.cat(
        [sizes, -sizes, torch.tensor([0, 200, -200, 3e38, -3e38, torch.inf, -torch.inf, torch.nan])]
    )
    (found,) = on_tape(lambda inputs: [getattr(inputs[0], name)()])([numbers])
    torch.testing.assert_close(found, getattr(numbers, name)(), rtol=1e-6, atol=1e-44, equal_nan=True)


def test_an_index_out_of_range_is_an_error_and_no_stray_read(on_tape):
    values, index = torch.rand(2, 3), torch.zeros(2, 1, dtype=torch.int64)
    taped = on_tape(lambda inputs: [inputs[0].gather(1, inputs[1])])
    taped([values, index])
    with pytest.raises(IndexError):
        taped([values, index + 3])


@pytest.mark.parametrize(
    "function",
    [
        torch.cos,
        lambda x: x.long() + 1,
        lambda x: x.double() * 2,
        lambda x: x.div(2, rounding_mode="floor"),
        torch.max,
    ],
)
def test_what_it_cannot_do_exactly_is_left_to_another_compiler(on_tape, function):
    with pytest.raises(LookupError, match="not taken by tape"):
        on_tape(lambda inputs: [function(inputs[0])])([torch.rand(3)])


def test_every_name_is_one_of_atens():
    assert [
        it for it in arithmetic(Writer([])) | movements(Writer([])) if not hasattr(torch.ops.aten, it)
    ] == []


@pytest.mark.parametrize("name", ["a2c", "ppo", "dqn", "rainbow", "sac"])
def test_the_small_recipes_run_on_tapes_alone(name):
    with closing(
        prepare(read_draft(name, {"run.steps": 10_000})).setup.make_learner(rlplug.Team())
    ) as learner:
        learner.advance(0, 1100)
        assert learner.report().updates
        assert {it.compiler for part in learner.parts for it in part.functions if it.calls} == {"tape"}
