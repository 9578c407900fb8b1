"""The scores of groups and matches, which travel in an episode's `info`."""

from collections import defaultdict
from statistics import fmean

from rlplug import Episode
from rlplug_search.games.scores import describe_match


def without_scores(episodes: list[Episode]) -> list[Episode]:
    own = ("return/", "match/")
    return [
        it._replace(info={key: it.info[key] for key in it.info if not key.startswith(own)}) for it in episodes
    ]


def group_returns(episodes: list[Episode]) -> dict[str, list[float]]:
    returns = defaultdict(list)
    for key, value in (item for it in episodes for item in it.info.items()):
        if key.startswith("return/"):
            returns[key.removeprefix("return/")].append(value)
    return returns


def describe_groups(episodes: list[Episode], opponents: list[str]) -> dict[str, float]:
    views = {f"return_of_{name}": fmean(it) for name, it in group_returns(episodes).items()}
    if "match/result" not in episodes[0].info:
        return views
    games = [
        it._replace(score=it.info["match/result"], info={"opponent": it.info["match/opponent"]})
        for it in episodes
    ]
    return views | describe_match(games, opponents)
