"""Q as one scikit-learn regressor for each action."""

from typing import Any

import numpy as np
import torch

from rlplug import Agent, Array, Arrays, Setup, TrainingError, UserError, find_named

try:
    import skops.io
    from sklearn.base import is_regressor
except ModuleNotFoundError:
    raise UserError("fitted-q needs the sklearn extra. Run: pip install scikit-learn skops") from None

KEY = "algorithm.regressor"


class RegressorAgent(Agent):
    """Its inputs are standardised, so that distances do not depend on units."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.spaces, setup.recipe.evaluation.deterministic)
        if setup.spaces.has_images:
            raise UserError("fitted-q cannot read images", "algorithm.name")
        self.settings, size = setup.settings, setup.spaces.observations["observation"].shape
        self.models: list[Any] = [None] * setup.spaces.action_counts[0]
        self.mean, self.deviation = np.zeros(size), np.ones(size)

    def make_model(self, seed: int) -> Any:
        maker = find_named(self.settings.regressor, "sklearn.base:BaseEstimator", KEY)
        model = maker(**{"random_state": seed} if maker.takes("random_state") else {})
        if not is_regressor(model):
            raise UserError(f"{type(model).__name__} is no regressor", KEY)
        return model

    def standardise_by(self, vectors: Array) -> None:
        self.mean, deviation = vectors.mean(0, np.float64), vectors.std(0, np.float64)
        self.deviation = np.where(deviation > 0, deviation, 1)

    def fit(self, vectors: Array, actions: Array, targets: Array, seed: int) -> None:
        """The seed stays the same from fit to fit, so that random trees come to rest."""
        for action in np.unique(actions):
            rows, model = actions == action, self.make_model(seed)
            try:
                self.models[action] = model.fit((vectors[rows] - self.mean) / self.deviation, targets[rows])
                model.predict(vectors[:1])
            except ValueError as error:
                raise TrainingError(
                    f"{model} fails on the {rows.sum()} steps with action {action}: {error}"
                ) from error

    def action_values_batch(self, observations: Arrays, first: Array | None = None) -> Array:
        """An action that was never taken is worth less than any other."""
        inputs = (observations["observation"] - self.mean) / self.deviation
        values = np.stack(
            [np.full(len(inputs), -np.inf) if it is None else it.predict(inputs) for it in self.models], 1
        )
        return np.where(observations.get("action_mask", True), values, -np.inf)

    def act_batch(self, observations: Arrays, first: Array, deterministic: bool) -> Array:
        values = self.action_values_batch(observations)
        return np.where(observations.get("action_mask", True), np.maximum(values, -1e300), -np.inf).argmax(1)

    def value_batch(self, observations: Arrays, first: Array | None = None) -> Array:
        return np.nan_to_num(self.action_values_batch(observations).max(1), neginf=0)

    def state_dict(self) -> dict[str, Any]:
        saved = np.frombuffer(skops.io.dumps(self.models), np.uint8)
        arrays = {"models": saved, "mean": self.mean, "deviation": self.deviation}
        return {key: torch.tensor(it) for key, it in arrays.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """skops builds only the types that it is told to trust, and calls no function that a file names."""
        saved, own = (
            state["models"].numpy().tobytes(),
            [it.replace(":", ".") for it in self.settings.named_code()],
        )
        types = skops.io.get_untrusted_types(data=saved)
        if foreign := [it for it in types if it not in own and not _is_a_library_class(it)]:
            raise ValueError(f"its model holds {foreign[0]}, which is no class of scikit-learn")
        self.models = skops.io.loads(saved, trusted=types)
        self.mean, self.deviation = state["mean"].numpy(), state["deviation"].numpy()


def _is_a_library_class(name: str) -> bool:
    return name.startswith("sklearn.") and name.rpartition(".")[2].lstrip("_")[:1].isupper()
