"""Base classes for the tables of a recipe. A field's docstring is its line of help."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Widths = Annotated[list[Annotated[int, Field(gt=0, le=65_536)]], Field(max_length=256)]


class Settings(BaseModel):
    """One table of a recipe. Unknown keys are refused; letter case and `1e6` for a count are accepted."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
        validate_default=True,
    )

    as_before: ClassVar[Mapping[str, Any]] = {}
    """For keys that an earlier release lacked: the values with which its stored runs do what they did."""

    def may_change(self, key: str) -> bool:
        """Whether a run that is resumed may have another value for this key."""
        return True

    def named_code(self) -> list[str]:
        """The values that would have code imported or run, which someone else's run needs trust for."""
        return []

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """A field that is declared again, for another default, keeps its line of help."""
        for key, field in cls.model_fields.items():
            inherited = (getattr(base, "model_fields", {}).get(key) for base in cls.__mro__)
            field.description = next((it.description for it in inherited if it and it.description), None)

    @model_validator(mode="before")
    @classmethod
    def _accept_as_typed(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        fields = cls.model_fields
        return {
            key: _tidy(value, fields[key].annotation) if key in fields else value
            for key, value in table.items()
        }


def _leaves(annotation: Any) -> list[Any]:
    """The plain types and literal values inside an annotation."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        arguments = arguments[:1]
    return [leaf for argument in arguments for leaf in _leaves(argument)] or [annotation]


def _tidy(value: Any, annotation: Any) -> Any:
    leaves = _leaves(annotation)
    numeric = int in leaves or float in leaves
    if isinstance(value, list):
        return [_tidy(item, annotation) for item in value]
    if isinstance(value, bool) and numeric and bool not in leaves:
        return str(value).lower()  # so that pydantic refuses it, rather than read 0 or 1
    if isinstance(value, str):
        for leaf in leaves:
            if isinstance(leaf, str) and leaf.lower() == value.lower():
                return leaf
        if numeric and str not in leaves and not value.isdigit():
            with suppress(ValueError):
                return float(value)
    return value


class EnvironmentSettings(Settings):
    """What every `[env]` table has."""

    id: str
    """Which environment to train on."""
    num_envs: PositiveInt = 1
    """Copies stepped together by each worker or rank."""
    groups: PositiveInt | None = None
    """Groups of copies that take turns, so that the agent acts for one while another steps. Default: 2 on
    a GPU, for 16 copies or more that step in threads or subprocesses; otherwise 1."""
    single_instance: bool = False
    """The simulator can be opened only once. There is then one copy, which evaluation borrows."""

    def may_change(self, key: str) -> bool:
        return False

    def bytes_per_copy(self) -> int:
        """The least memory that a copy takes."""
        return 10_000

    def preprocessing(self) -> list[str]:
        """What stands between the bare environment and the agent, in order, for those who deploy it."""
        return []


class NetworkSettings(Settings):
    """What every `[network]` table has."""

    lstm: NonNegativeInt = 0
    """Cells of an LSTM after the last layer; 0 for none."""
    normalize: bool = False
    """Standardise observations with running statistics, which are saved with the agent."""

    def may_change(self, key: str) -> bool:
        return False


class OptimizerSettings(Settings):
    """How an `Objective` is minimised."""

    lr: PositiveFloat = 1e-3
    """Learning rate."""
    lr_schedule: Literal["constant", "linear"] = "constant"
    """With "linear" the learning rate falls to 0 at `run.horizon`."""
    optimizer: Literal["adam", "adagrad", "rmsprop", "centered-rmsprop", "sgd", "nesterov"] = "adam"
    """Update rule. "sgd" and "nesterov" use `momentum`."""
    momentum: Decay = 0.9
    """Decay of the average gradient (Adam's beta 1). RMSProp has none."""
    square_decay: Decay = 0.999
    """Decay of the average squared gradient (Adam's beta 2, RMSProp's alpha)."""
    optimizer_eps: PositiveFloat = 1e-8
    """Added to the denominator: outside the root in Adam, inside it in RMSProp."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 0.5
    """Longer gradients are scaled down to this norm; 0 for no limit."""

    def may_change(self, key: str) -> bool:
        return key != "optimizer"


class GradientSettings(OptimizerSettings):
    """What the `[algorithm]` table of every gradient algorithm has."""

    gamma: Fraction = 0.99
    """Discount per step."""
    normalize_rewards: bool = False
    """Learn from rewards divided by the running size of the return. Scores and values stay raw."""
    segment_steps: PositiveInt = 5
    """Steps that each environment takes between two rounds of learning."""

    def may_change(self, key: str) -> bool:
        return super().may_change(key) and key != "normalize_rewards"
