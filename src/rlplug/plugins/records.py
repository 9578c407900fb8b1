"""The hooks that plugins implement, and the light records that the hooks return."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from rlplug.contracts.settings import ActionKind, MemorySettings, Settings

if TYPE_CHECKING:
    from rlplug.contracts.spaces import Spaces


GRADIENT_METRICS = ("lr", "grad_norm", "reward_size", "observation_size", "actions_at_bounds")
"""What the host logs for every gradient algorithm."""


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """A name that recipes can use, its settings, and where its code is."""

    kind: ClassVar[str]
    name: str
    summary: str
    implementation: str | Callable[..., Any]
    """A "module:attribute" that is imported only when it is needed, or the object itself."""
    settings: type[Settings] = Settings
    libraries: tuple[str, ...] = ()
    """Packages, besides its own, whose versions a run that uses it should record."""
    trial: Mapping[str, Any] = field(default_factory=dict)
    """Dotted settings with which the conformance kit tries it, such as a short warm-up."""
    metrics: Iterable[str] | Callable[[Any], Iterable[str]] | None = None
    """All that it may log, or a function of its settings that gives it. A sweep checks its metric by it."""

    def load(self) -> Any:
        """The implementation, imported."""
        if isinstance(self.implementation, str):
            return resolve_name(self.implementation)
        return self.implementation


@dataclass(frozen=True, kw_only=True)
class AlgorithmPlugin(Plugin):
    """Implemented by an `Algorithm`, most often a `GradientAlgorithm`."""

    kind = "algorithm"
    actions: tuple[ActionKind, ...]
    """The kinds of action space that it can learn in."""
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Defaults for other tables. It has a `[network]` or a `[buffer]` only if that table is here."""


@dataclass(frozen=True, kw_only=True)
class EnvironmentPlugin(Plugin):
    """Implemented by an `EnvironmentSource`."""

    kind = "environment"
    suits: Callable[[str], int] = lambda env_id: 0
    """How well it suits an id. The highest score above 0 serves a recipe that names no plugin."""
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Defaults for other tables, which give way to the algorithm's."""


@dataclass(frozen=True, kw_only=True)
class NetworkPlugin(Plugin):
    """Implemented by a `Network`."""

    kind = "network"
    suits: "Callable[[Spaces], int] | None" = None
    """How well it suits the spaces. The highest score above 0 serves a recipe that names no network."""


@dataclass(frozen=True, kw_only=True)
class MemoryPlugin(Plugin):
    """Implemented by a `Memory`."""

    kind = "memory"
    settings: type[Settings] = MemorySettings


@dataclass(frozen=True, kw_only=True)
class AddonPlugin(Plugin):
    """Implemented by an `Addon`."""

    kind = "addon"


@dataclass(frozen=True, kw_only=True)
class BufferPlugin(Plugin):
    """Implemented by a TorchRL `ReplayBuffer` whose constructor takes the settings and a `Setup`."""

    kind = "buffer"


@dataclass(frozen=True, kw_only=True)
class DataPlugin(Plugin):
    """Implemented by a `DataSource`."""

    kind = "dataset"
    suits: Callable[[str], int] = lambda path: 0
    """How well it suits a path. The highest score above 0 serves a recipe that names no plugin."""


@dataclass(frozen=True, kw_only=True)
class CollectorPlugin(Plugin):
    """Implemented by a `Collector`."""

    kind = "collector"


@dataclass(frozen=True, kw_only=True)
class RunnerPlugin(Plugin):
    """Implemented by a `Runner`."""

    kind = "runner"


@dataclass(frozen=True, kw_only=True)
class CommandPlugin(Plugin):
    """Implemented by a function whose parameters Typer turns into the arguments of `rlplug NAME`."""

    kind = "command"


@dataclass(frozen=True, kw_only=True)
class AdvisorPlugin(Plugin):
    """Implemented by a function from a `RunRecord` to sentences on why that run may not be learning."""

    kind = "advisor"


@dataclass(frozen=True, kw_only=True)
class CompilerPlugin(Plugin):
    """Implemented by a function from a `Recording` to a function with the same results, or to None."""

    kind = "compiler"
    modes: tuple[str, ...] = ("trace", "native")
    """The values of `run.compile` under which it is asked."""
    priority: int = 0
    """The highest is asked first."""
    is_available: Callable[[], bool] = lambda: True


RECORDS: tuple[type[Plugin], ...] = (
    AlgorithmPlugin,
    EnvironmentPlugin,
    NetworkPlugin,
    MemoryPlugin,
    AddonPlugin,
    CollectorPlugin,
    BufferPlugin,
    DataPlugin,
    RunnerPlugin,
    CompilerPlugin,
    CommandPlugin,
    AdvisorPlugin,
)
