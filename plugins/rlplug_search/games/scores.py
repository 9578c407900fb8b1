"""What a match shows."""

import re
from math import log10, sqrt

from rlplug import Episode

Z_95 = 1.959964


def elo(points: float, games: int) -> float:
    """The lead in rating that would score so. One imagined draw keeps a clean sweep finite."""
    return 400 * log10((points + 0.5) / (games - points + 0.5))


def wilson(share: float, games: int) -> tuple[float, float]:
    """The 95% interval. A draw counts as half a win, which makes it no narrower than it should be."""
    pull = Z_95**2 / games
    middle, radius = share + pull / 2, sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((middle - radius) / (1 + pull), 0.0), min((middle + radius) / (1 + pull), 1.0)


def describe_match(episodes: list[Episode], opponents: list[str]) -> dict[str, float]:
    results = [episode.score for episode in episodes]
    share = (sum(results) / len(results) + 1) / 2
    low, high = wilson(share, len(results))
    views = {
        "wins": sum(result > 0 for result in results),
        "draws": results.count(0),
        "losses": sum(result < 0 for result in results),
        "score_percent": 100 * share,
        "score_percent_low": 100 * low,
        "score_percent_high": 100 * high,
    }
    for index, opponent in enumerate(opponents):
        if points := [(it.score + 1) / 2 for it in episodes if it.info.get("opponent", 0) == index]:
            program = opponent.split()[0] if opponent.lower().startswith("gtp:") else opponent
            name = re.sub(r"\W+", "_", program.lower()).strip("_")  # a command's arguments may be secret
            name += f"_{index}" * (f"elo_vs_{name}" in views)
            views[f"elo_vs_{name}"] = elo(sum(points), len(points))
    return views
