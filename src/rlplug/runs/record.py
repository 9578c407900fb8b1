"""What a run folder says about its run, read without torch and at any time."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlplug.system.errors import UserError

if TYPE_CHECKING:
    from rlplug.contracts.agent import Agent

import json
import tomllib
from functools import cached_property

from rlplug.plugins.registry import Registry, installed
from rlplug.runs.checkpoints import FORMAT_VERSION
from rlplug.runs.metrics_file import read_metrics


class RunRecord:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @cached_property
    def recipe(self) -> dict[str, dict[str, Any]]:
        """Every setting, by table."""
        return self._read("recipe.toml", tomllib.loads)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Empty while the run trains, and after it was killed."""
        summary = self._read("summary.json", lambda text: dict(json.loads(text or "{}")))
        if summary.get("format_version", 1) > FORMAT_VERSION:
            raise UserError(f"{self.path} has a later format than this rlplug reads. Upgrade it.")
        return summary

    @property
    def has_ended(self) -> bool:
        """By a limit of its own, with a final evaluation."""
        return self.summary.get("status") in ("finished", "unconverged")

    @property
    def score_column(self) -> str:
        """The column of the metrics by which the best agent is chosen."""
        return f"eval_{self.recipe.get('evaluation', {}).get('metric', 'return')}"

    @property
    def score(self) -> Any:
        """That number in the final evaluation, or None before it."""
        return self.summary.get(self.score_column.replace("eval_return", "eval_return_mean"))

    @cached_property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.csv, without their empty cells, and without one that is being written."""
        return self.metrics_table[1]

    @cached_property
    def metrics_table(self) -> tuple[list[str], list[dict[str, float]]]:
        is_growing = self.summary.get("status") in (None, "failed")
        return read_metrics(self.path / "metrics.csv", is_growing)

    def findings(self, registry: Registry | None = None) -> list[str]:
        """What the advisors make of its metrics."""
        findings = []
        for entry in (registry or installed()).of_kind("advisor"):
            try:
                findings += entry.plugin.load()(self)
            except UserError:
                raise
            except Exception as error:  # advice is not worth a run's result
                findings.append(f"The advisor {entry.plugin.name!r} failed: {type(error).__name__}: {error}")
        return findings

    def _read(self, name: str, parse: Any) -> Any:
        path = self.path / name
        try:
            return parse(path.read_text(encoding="utf-8-sig") if path.exists() else "")
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise UserError(f"{path} cannot be read: {type(error).__name__}: {error}") from None


class Run(RunRecord):
    """A finished run."""

    def __init__(self, path: Path, agent: "Agent") -> None:
        super().__init__(path)
        self.agent = agent
        """The agent that `load(path)` gives."""
        self.summary  # noqa: B018 - as it is now, whatever a later resume makes of it

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.csv as it is now, without their empty cells."""
        return RunRecord(self.path).metrics
