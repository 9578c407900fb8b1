"""Base classes for the tables of a recipe. A field's docstring is its line of help."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rlplug.system.errors import suggest
from rlplug.system.named import as_table
from rlplug.system.secrets import variables_in

if TYPE_CHECKING:
    from rlplug.contracts.spaces import Spaces

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Widths = Annotated[list[Annotated[int, Field(gt=0, le=65_536)]], Field(max_length=256)]


def _has_a_name(named: Any) -> Any:
    if isinstance(named, dict) and not isinstance(named.get("name"), str):
        raise ValueError('each table needs a name beside the arguments, as in { name = "Class", size = 3 }')
    return named


Named = Annotated[str | dict[str, Any], AfterValidator(_has_a_name)]
"""A class by its name, or a table with that `name` and the arguments."""
UpdateRule = Literal["adam", "adagrad", "rmsprop", "centered-rmsprop", "sgd", "nesterov"]


class Task(NamedTuple):
    """All that defaults may follow. An environment's name is left out on purpose."""

    spaces: "Spaces"
    steps: int | None
    """The budget, if it is in steps."""
    given: Mapping[str, Any]
    """What the recipe sets, by dotted key."""
    is_cloned: bool = False
    """Whether `run.init_from` names a policy that was learned from data, and that no critic here knows."""

    @property
    def num_envs(self) -> int:
        """The parallel environments that the recipe asks for, or 1."""
        return int(self.given.get("env.num_envs") or 1)

    @property
    def is_wide(self) -> bool:
        """Whether it has so many that the usual batches would be too small, or too few."""
        return self.num_envs >= 64

    @property
    def is_continuous(self) -> bool:
        return self.spaces.action_kind == "continuous"

    @property
    def is_large(self) -> bool:
        """Whether it has many numbers to observe, or to choose, beside a textbook task."""
        vector = self.spaces.observations.get("observation")
        return (vector is not None and vector.shape[0] > 64) or sum(self.spaces.action.shape) > 8

    def defaults(self, *, raw_with: Collection[str] = (), **algorithm: Any) -> dict[str, Any]:
        """These keys of `[algorithm]`, with both normalisers on, so that units do not matter.

        Rewards stay raw if the recipe sets a key in `raw_with`, whose value is in their units.
        """
        algorithm["normalize_rewards"] = not any(f"algorithm.{key}" in self.given for key in raw_with)
        own = {f"algorithm.{key}": value for key, value in algorithm.items()}
        if "run.target_return" in self.given and not self.spaces.has_images:
            own["evaluation.episodes"] = 20  # so that a lucky evaluation seldom ends the run
        has_vector = "observation" in self.spaces.observations
        return own | {"network.normalize": not self.spaces.has_images or (has_vector and "vectors")}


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

    agent_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that decide an agent's shape or its units, which `run.init_from` takes from its source."""

    has_critic: ClassVar[bool] = False
    """For an algorithm: whether it has a critic beside its policy, which `[critic]` can describe."""

    uses_data: ClassVar[str] = "never"
    """For an algorithm: "first" if `[data]` may come before its own play, "only" if it has nothing else."""

    @classmethod
    def suited_defaults(cls, task: "Task") -> dict[str, Any]:
        """For an algorithm or buffer: defaults for a task, by dotted key. Its docstring is their help."""
        return {}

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
    """The simulator can be opened only once. There is then one copy, or one batch, which evaluation
    borrows."""
    transforms: list[Named] = Field(default_factory=list)
    """TorchRL transforms, innermost first: a name in `torchrl.envs`, a "my_module:MyTransform", or a table
    with such a `name` and the arguments. They become part of the saved agent."""
    largest_set: Annotated[int, Field(gt=0, le=65_536)] | None = None
    """The most elements that a `Sequence` in an observation has in training. Default: 32, or twice as
    many as a short random play shows."""

    def may_change(self, key: str) -> bool:
        return False

    def bytes_per_copy(self) -> int:
        """The least memory that a copy takes."""
        return 10_000

    def preprocessing(self) -> list[str]:
        """What stands between the bare environment and the agent, in order, for those who deploy it."""
        return []

    def named_transforms(self) -> list[str]:
        """TorchRL's own need trust too, since some write files or fetch models."""
        return [str(as_table(it)) for it in self.transforms]


class DataSettings(Settings):
    """What every `[data]` table has."""

    path: str
    """A Minari data set's folder or id, or a CSV or Parquet log. For self-play, recorded games."""

    def may_change(self, key: str) -> bool:
        return key == "path"


NO_ENVIRONMENT = "no environment"
"""The `env.id` of a run that has only its data."""
STATE = "state"
"""The part of a group's observation that shows the whole environment, and is only for critics."""


class AgentGroup(Settings):
    agents: list[str] | None = None
    policy: str | None = None
    algorithm: dict[str, Any] | None = None
    network: dict[str, Any] | None = None
    critic: dict[str, Any] | None = None
    buffer: dict[str, Any] | None = None


class SeveralAgentsSettings(EnvironmentSettings):
    """For environments that may have several agents. Their spaces then have `groups`."""

    coordinator: ClassVar[str]
    """The "module:attribute" of an `Algorithm` that drives the learners of the groups."""

    agent_groups: dict[Annotated[str, Field(pattern=r"^\w+$")], AgentGroup] | None = None
    """With several agents: tables by name, each with the `agents` that share a policy. It may have its own
    `algorithm`, `network`, `critic` and `buffer`, or a fixed `policy`. Default: by spaces and role."""
    state: bool | None = None
    """With several agents: offer critics the part "state". Default: true if one `reads` it."""

    def rows(self, name: str) -> int:
        """How many agents of a group learn in all copies together."""
        return self.num_envs * len((self.agent_groups or {})[name].agents or ())


class NetworkSettings(Settings):
    """What every `[network]` table has."""

    reads: Annotated[list[str], Field(min_length=1)] | None = None
    """The parts of a `Dict` or `Tuple` observation that it sees, such as ["camera", "arm.joints"].
    Default: all."""
    memory: Named | None = None
    """A recurrent layer after the last one: "gru", "lstm", a plugin's name, or a table with such a `name`
    and its settings, such as `size`."""
    lstm: Annotated[int, Field(ge=0, le=65_536)] = 0
    """Short for an "lstm" memory of this size; 0 for none."""
    normalize: bool | Literal["vectors"] = False
    """Standardise observations with running statistics, which are saved with the agent. "vectors" leaves
    images out."""

    def may_change(self, key: str) -> bool:
        return False

    @field_validator("reads", mode="before")
    @classmethod
    def _lists_parts(cls, reads: Any) -> Any:
        return reads and [str(it) for it in (reads if isinstance(reads, list | tuple) else [reads])]

    @model_validator(mode="after")
    def _has_one_memory(self) -> Self:
        if self.memory and self.lstm:
            raise ValueError("has both lstm and memory. Keep one")
        return self


class MemorySettings(Settings):
    """What the table of every memory has."""

    size: Annotated[int, Field(gt=0, le=65_536)] = 64
    """Features that it gives at each step."""


class OptimizerSettings(Settings):
    """How an `Objective` is minimised."""

    lr: PositiveFloat = 1e-3
    """Learning rate."""
    lr_schedule: Literal["constant", "linear", "inverse-root"] = "constant"
    """With "linear" the learning rate falls to 0 at `run.horizon`. With "inverse-root" it is divided by
    the root of 1 + steps / `lr_steps`, which needs no horizon."""
    lr_steps: PositiveInt = 20_000
    """See `lr_schedule`."""
    optimizer: UpdateRule | Named = "adam"
    """A built-in rule (adam, adagrad, rmsprop, centered-rmsprop, sgd or nesterov), which the next three
    keys tune. Or any torch optimiser, as "torch.optim:AdamW" or a table with such a `name` and its
    arguments."""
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

    def named_code(self) -> list[str]:
        table = as_table(self.optimizer)
        is_known = self.has_built_in_optimizer or re.fullmatch(r"torch\.optim:[A-Z]\w+", table["name"])
        return [table["name"]] * (not is_known) + [f"${name}" for name in variables_in(table)]

    @property
    def has_built_in_optimizer(self) -> bool:
        return self.optimizer in get_args(UpdateRule)

    @field_validator("optimizer")
    @classmethod
    def _is_an_optimizer(cls, optimizer: Any) -> Any:
        table, rules = as_table(optimizer), get_args(UpdateRule)
        if optimizer not in rules and ":" not in table["name"]:
            advice = suggest(table["name"], rules) if isinstance(optimizer, str) else ""
            raise ValueError(
                f"{optimizer!r} is no built-in rule. {advice} "
                'Name any other with its module, as in "torch.optim:AdamW".'
            )
        if "lr" in table:
            raise ValueError("takes its learning rate from the key lr beside it, and not from its own table")
        return optimizer


class GradientSettings(OptimizerSettings):
    """What the `[algorithm]` table of every gradient algorithm has."""

    agent_keys: ClassVar[tuple[str, ...]] = ("normalize_rewards",)

    gamma: Fraction = 0.99
    """Discount per step."""
    normalize_rewards: bool = False
    """Learn from rewards divided by the running size of the return. Scores and values stay raw."""
    segment_steps: PositiveInt = 5
    """Steps that each environment takes between two rounds of learning."""
    addons: Annotated[list[Named], Field(max_length=32)] = Field(default_factory=list)
    """Add-ons, such as "rnd": each a plugin's name, or a table with that `name` and its settings."""

    def may_change(self, key: str) -> bool:
        return super().may_change(key) and key not in ("normalize_rewards", "addons")

    @field_validator("addons", mode="before")
    @classmethod
    def _lists_addons(cls, addons: Any) -> Any:
        return [addons] if isinstance(addons, str | dict) else addons


ActionKind = Literal["discrete", "multi-discrete", "continuous", "mixed"]
