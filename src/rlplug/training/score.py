"""The result of an evaluation."""

from dataclasses import dataclass, field
from statistics import fmean, pstdev, stdev
from typing import Any


@dataclass(frozen=True)
class Score:
    returns: list[float]
    lengths: list[int]
    cut: int
    """How many episodes ran into `evaluation.max_steps`."""
    views: dict[str, float]
    """What the environment makes of the mean, such as a normalised score, and its mean `info` values."""
    baselines: dict[str, "Score"] = field(default_factory=dict)
    """Those of "random" and "rule" that have played on the same seeds."""

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    def to_json(self) -> dict[str, Any]:
        others: dict[str, Any] = {}
        for name, other in self.baselines.items():
            others[f"{name}_return_mean"], others[f"{name}_returns"] = other.mean, other.returns
            others[f"{name}_lead_interval"] = interval(self._leads(other))
        return {
            "return_mean": self.mean,
            "return_std": pstdev(self.returns),
            "return_interval": interval(self.returns),
            **self.views,
            "length_mean": fmean(self.lengths),
            "episodes_cut": self.cut,
            "returns": self.returns,
            "lengths": self.lengths,
            **others,
        }

    def __str__(self) -> str:
        parts = [
            f"{_number(self.mean)} +/- {_number(pstdev(self.returns))} over {len(self.returns)} episodes"
        ]
        parts += [f"{self.cut} cut at evaluation.max_steps"] * bool(self.cut)
        views = [
            f"{name.replace('_', ' ')} {value:,.{0 if isinstance(value, int) else 2}f}"
            for name, value in self.views.items()
        ]
        lines = [("\n  " if len(views) > 3 else ", ").join([", ".join(parts), *views])]
        if bounds := interval(self.returns):
            lines.append(f"The mean's 95% interval is {_range(bounds)}.")
        for name, other in self.baselines.items():
            who = "The rule" if name == "rule" else "A random policy"
            lead = f"the agent leads by {_number(self.mean - other.mean)}"
            lead += f" ({_range(bounds)})" if (bounds := interval(self._leads(other))) else ""
            lines.append(f"{who} scores {_number(other.mean)} on the same seeds: {lead}.")
        return "\n  ".join(lines)

    def _leads(self, other: "Score") -> list[float]:
        return [own - theirs for own, theirs in zip(self.returns, other.returns, strict=True)]


def interval(values: list[float]) -> list[float] | None:
    """Student's 95% interval for their mean."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    radius = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
    return [fmean(values) - radius, fmean(values) + radius]


def _number(value: float) -> str:
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:,.2f}"


def _range(bounds: list[float]) -> str:
    return " to ".join(map(_number, bounds))
