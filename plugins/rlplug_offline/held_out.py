import numpy as np

from rlplug import Array, Experience, Setup, UserError

MOST_STEPS = 5000


def checked_experience(setup: Setup, needs_rewards: bool) -> Experience:
    experience = setup.experience()
    if needs_rewards and not experience.has_rewards:
        raise UserError(
            f"should name the column of rewards, which {setup.recipe.algorithm.name} needs", "data.reward"
        )
    return experience


def split(setup: Setup, experience: Experience) -> tuple[Array, Array]:
    """The steps to learn from, and some of those that are held out. One long episode gives its end."""
    share, count = setup.settings.held_out, len(experience.lengths)
    share = (0 if setup.recipe.has_environment else 0.1) if share is None else share
    generator = np.random.default_rng(0)  # the same on every rank, and for every seed
    if count > 1:
        is_held = (generator.permutation(count) < min(np.ceil(share * count), count - 1))[experience.episodes]
    else:
        is_held = np.arange(len(experience)) >= np.ceil((1 - share) * len(experience))
    return np.flatnonzero(~is_held), generator.permutation(np.flatnonzero(is_held))[:MOST_STEPS]
