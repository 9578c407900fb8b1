"""The tables of a recipe that belong to the host."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlplug.contracts.settings import Named, Settings
from rlplug.system.named import as_table

CompileMode = Literal["off", "trace", "native"]


def _as_metric(name: str) -> str | None:
    """It may be typed as a column of metrics.csv, or as the bare key of `info`."""
    name = name.removeprefix("eval_")
    return None if name.lower() in ("return", "episode_return") else f"info_{name.removeprefix('info_')}"


Metric = Annotated[str, AfterValidator(_as_metric)]


class RunSettings(Settings):
    """When a run ends, and how it uses the machine. The first limit reached ends it."""

    steps: PositiveInt | None = None
    """Limit on agent steps, summed over all environments, workers and ranks."""
    minutes: PositiveFloat | None = None
    """Limit on training time, periodic evaluation included."""
    target_return: float | None = None
    """Stop once an evaluation's mean return reaches this."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the weights, the exploration and the environments."""
    horizon: PositiveInt | None = None
    """Steps over which schedules run. Default: `steps`."""
    defaults: Literal["suited", "plain"] = "suited"
    """With "suited", what the recipe leaves out follows the spaces and the budget. With "plain", each key
    has its own fixed default."""
    compile: Literal["auto"] | CompileMode = "auto"
    """Run plain PyTorch ("off"), a recorded graph ("trace") or machine code built from it ("native")."""
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Torch threads of each worker or rank. Default: 1 for a small network, else its share of the cores."""
    log_period: PositiveInt | None = None
    """Steps between rows of metrics. Default: `steps` / 200, from 100 up to 10,000 with a network."""
    checkpoint_minutes: PositiveFloat = 5
    """Time between saves of the latest checkpoint."""
    hang_minutes: PositiveFloat = 30
    """The run fails if no environment has taken a step for this long."""
    init_from: str | None = None
    """The folder of another run, or one of its checkpoints, whose agent this one starts from."""

    def may_change(self, key: str) -> bool:
        return key not in ("seed", "horizon", "init_from", "defaults")


class EvaluationSettings(Settings):
    """How the agent is scored, during training and after it."""

    period: NonNegativeInt | None = None
    """Steps between evaluations; 0 for none. Default: `run.steps` / 10, or 10,000 if that is more or
    the run has a target."""
    episodes: Annotated[int, Field(gt=0, le=10_000_000)] = 10
    """Episodes in one evaluation."""
    deterministic: bool = True
    """Take the best action rather than sample one."""
    max_steps: PositiveInt = 30_000
    """An episode is cut, and scored as it stands, after this many steps."""
    random_baseline: bool = True
    """Play the final episodes with random actions too, for comparison."""
    env: dict[str, Any] = Field(default_factory=dict)
    """Keys of `[env]` that differ in evaluation."""
    metric: Metric | None = None
    """What chooses the best checkpoint: "info_KEY" for the mean of `info[KEY]` at the end of an episode.
    Default: the return."""
    direction: Literal["max", "min"] | None = None
    """With "min", a lower `metric` is better. Default: "max"."""
    target: float | None = None
    """Stop once an evaluation's `metric` reaches this."""

    def may_change(self, key: str) -> bool:
        return key not in ("metric", "direction")

    @property
    def sign(self) -> int:
        return -1 if self.direction == "min" else 1


class Stage(Settings):
    set: dict[str, Any]
    until_step: PositiveInt | None = None
    until_score: float | None = None


class CurriculumSettings(Settings):
    """Changes the training environments in stages. Evaluation stays on the task that `[env]` describes."""

    stages: Annotated[list[Stage], Field(min_length=1, max_length=1000)]
    """Tables, each with the values to `set` in the environment. All but the last end at the run's
    `until_step` or at an `until_score`, whichever comes first."""
    metric: Metric | None = None
    """The score: "info_KEY" for `info[KEY]` at the end of an episode. Default: the return."""
    direction: Literal["max", "min"] = "max"
    """With "min", a stage ends once the score is at or below `until_score`."""
    episodes: PositiveInt = 20
    """A score is the mean of at least this many training episodes."""

    def values(self, stage: int) -> dict[str, Any]:
        """What a stage leaves out stays as the stages before it have set it."""
        return {key: value for it in self.stages[: stage + 1] for key, value in it.set.items()}

    def may_change(self, key: str) -> bool:
        return key == "episodes"

    @model_validator(mode="after")
    def _each_stage_ends(self) -> Self:
        for number, stage in enumerate(self.stages, 1):
            has_end = stage.until_step is not None or stage.until_score is not None
            if has_end and number == len(self.stages):
                raise ValueError(
                    "the last stage lasts until the run ends, and takes no until_step or until_score"
                )
            if not has_end and number < len(self.stages):
                raise ValueError(f"stage {number} needs an until_step or an until_score")
        return self


class TrainerSettings(Settings):
    """Passed to Lightning's Trainer."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    """With "auto", a GPU if there is one and the network is large enough to gain from it."""
    devices: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = 1
    """Ranks on each node: a count, or a list of GPU indices. An asynchronous runner spreads its workers
    over them. Under torchrun or srun, the default is what they have started."""
    num_nodes: PositiveInt = 1
    """Machines in the job."""
    strategy: Literal["auto", "ddp"] = "auto"
    """With "auto", "ddp" when there are several ranks."""
    precision: Literal["32-true", "bf16-mixed"] = "32-true"
    """With "bf16-mixed" the network trains in bfloat16; its weights, heads and losses stay float32."""
    benchmark: bool = False
    """Let cuDNN time its convolutions and take the fastest. A run on a GPU then does not repeat."""
    callbacks: Named | list[Named] | None = None
    """Lightning callbacks: each a name in `lightning.pytorch.callbacks`, a "my_module:MyCallback", or a
    table with such a `name` and the arguments."""
    logger: Named | list[Named] | None = None
    """Lightning loggers in the same form, beside metrics.csv and TensorBoard."""

    def extras(self, key: str) -> list[dict[str, Any]]:
        given = {"callbacks": self.callbacks, "logger": self.logger}[key] or []
        return [as_table(it) for it in (given if isinstance(given, list) else [given])]

    def named_code(self) -> list[str]:
        """Lightning's own count too, since they write files and send data where their arguments say."""
        return [str(table) for key in ("callbacks", "logger") for table in self.extras(key)]

    @property
    def ranks_per_node(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    @property
    def device_names(self) -> tuple[str, ...]:
        """Once the accelerator is resolved."""
        indices = range(self.devices) if isinstance(self.devices, int) else self.devices
        return tuple(
            "cpu" if self.accelerator == "cpu" else f"{self.accelerator}:{index}" for index in indices
        )


HOST_TABLES: dict[str, type[Settings]] = {
    "evaluation": EvaluationSettings,
    "trainer": TrainerSettings,
    "run": RunSettings,
    "curriculum": CurriculumSettings,
}
