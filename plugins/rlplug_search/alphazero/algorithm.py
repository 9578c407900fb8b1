from math import inf, prod

from rlplug import Agent, Algorithm, Learner, Objective, Setup, UserError, usable_memory
from rlplug_search.alphazero.agent import AlphaZeroAgent
from rlplug_search.alphazero.learner import AlphaZeroLearner
from rlplug_search.alphazero.network import PolicyAndValue
from rlplug_search.alphazero.records import read_positions
from rlplug_search.alphazero.search import KEPT_SEARCHES
from rlplug_search.games.game import Game
from rlplug_search.tree import EDGE, NODE


class AlphaZero(Algorithm):
    plans = True
    headline = "loss_policy"

    @classmethod
    def make_learner(cls, setup: Setup) -> Learner:
        return AlphaZeroLearner(setup, _game(setup))

    @classmethod
    def make_agent(cls, setup: Setup) -> Agent:
        _game(setup)
        Objective(setup, ())  # raises now for a bad schedule
        return AlphaZeroAgent(setup, PolicyAndValue(setup).eval())

    @classmethod
    def weight_uses(cls, setup: Setup) -> int:
        return setup.settings.batch_size * prod((setup.spaces.observation_space.shape or ())[1:])

    @classmethod
    def check_resources(cls, setup: Setup) -> int | None:
        recipe, settings, game = setup.recipe, setup.settings, _game(setup)
        if recipe.data:
            read_positions(recipe.data.settings.path, game)
        start, memory = game.new(), usable_memory() / recipe.learners_per_node
        nodes = (
            recipe.env.settings.num_envs * settings.simulations * (1 + KEPT_SEARCHES * settings.reuse_tree)
        )
        positions = min(settings.window, (recipe.run.steps or inf) / recipe.learners)
        position_bytes = start.observation.size * (1 if start.observation.itemsize == 1 else 4)
        needs = (
            ("env.num_envs", "trees", nodes * (NODE.itemsize + EDGE.itemsize * len(start.moves))),
            ("algorithm.window", "positions", positions * (position_bytes + 5 * game.move_count + 4)),
        )
        for key, what, size in needs:
            if size > memory:
                raise UserError(
                    f"each rank's {what} need {size / 1e9:,.0f} GB, and it has {memory / 1e9:,.0f} GB", key
                )
        return int(recipe.learners_per_node * sum(size for *_, size in needs))


def _game(setup: Setup) -> Game:
    if not isinstance(setup.environment, Game):
        raise UserError(
            'self-play needs the rules of a game, such as "connect-four" or "go". `rlplug plugins` lists '
            "more, and `rlplug new game` starts one of your own.",
            "env.id",
        )
    return setup.environment
