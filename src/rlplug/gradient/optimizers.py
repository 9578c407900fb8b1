"""Update rules on flat tensors, in place and without Python state, so that they trace and can be shared."""

from torch import Tensor

from rlplug.contracts.learner import OptimizerState
from rlplug.contracts.settings import OptimizerSettings


def adam(state: OptimizerState, gradient: Tensor, lr: Tensor, settings: OptimizerSettings) -> None:
    """Kingma and Ba (2015), with both bias corrections moved onto scalars.

    The square is written before the mean and read after it. So whenever another worker comes between,
    no gradient is in the mean that is not in the divisor, where it could make a huge step.
    """
    _average_square(state, gradient, settings)
    state.mean.lerp_(gradient, 1 - settings.momentum)
    # Kept as averages of 1, because a compiled power would be worked out again for every weight.
    mean_filled = state.filled[0].mul_(settings.momentum).add_(1 - settings.momentum)
    square_filled = state.filled[1].mul_(settings.square_decay).add_(1 - settings.square_decay)
    root_correction = square_filled.sqrt()
    direction = state.mean * (-lr * root_correction / mean_filled)
    state.weights.addcdiv_(direction, state.square.sqrt().add_(settings.optimizer_eps * root_correction))


def rmsprop(state: OptimizerState, gradient: Tensor, lr: Tensor, settings: OptimizerSettings) -> None:
    """Epsilon is inside the root, as in Mnih et al. (2015, 2016) and unlike in `torch.optim.RMSprop`."""
    variance = _average_square(state, gradient, settings)
    if settings.optimizer == "centered-rmsprop":
        state.mean.lerp_(gradient, 1 - settings.square_decay)
        # Rounding, or another worker's write, can leave the difference below 0.
        variance = variance.addcmul(state.mean, state.mean, value=-1).clamp_min_(0)
    state.weights.addcdiv_(gradient, (variance + settings.optimizer_eps).sqrt_().mul_(1 / lr), value=-1)


def sgd(state: OptimizerState, gradient: Tensor, lr: Tensor, settings: OptimizerSettings) -> None:
    """Momentum as a moving average, m = beta m + (1 - beta) g. Nesterov's form looks one step further."""
    direction = state.mean.lerp_(gradient, 1 - settings.momentum)
    if settings.optimizer == "nesterov":
        direction = direction.lerp(gradient, 1 - settings.momentum)
    state.weights.addcmul_(direction, lr, value=-1)


def adagrad(state: OptimizerState, gradient: Tensor, lr: Tensor, settings: OptimizerSettings) -> None:
    """Duchi et al. (2011). Here `square` is a sum."""
    divisor = state.square.addcmul_(gradient, gradient).sqrt().add_(settings.optimizer_eps)
    state.weights.addcdiv_(gradient, divisor.mul_(1 / lr), value=-1)


def _average_square(state: OptimizerState, gradient: Tensor, settings: OptimizerSettings) -> Tensor:
    decay = settings.square_decay
    return state.square.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)


RULES = {
    "adam": adam,
    "adagrad": adagrad,
    "rmsprop": rmsprop,
    "centered-rmsprop": rmsprop,
    "sgd": sgd,
    "nesterov": sgd,
}


def optimizer_step(state: OptimizerState, gradient: Tensor, lr: Tensor, settings: OptimizerSettings) -> None:
    RULES[str(settings.optimizer)](state, gradient, lr, settings)
