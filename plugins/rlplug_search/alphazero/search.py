"""PUCT in many trees at once, so that the network sees whole batches."""

import pickle
import random
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlplug import TrainingError, still_working
from rlplug.kit import generator
from rlplug_search.agent import Thought
from rlplug_search.alphazero.inference import Inference
from rlplug_search.alphazero.network import PolicyAndValue
from rlplug_search.drivers import Puct
from rlplug_search.games.game import Game, Position
from rlplug_search.leaves import Leaves, answer
from rlplug_search.settings import AlphaZeroSettings
from rlplug_search.tree import Forest, clear, keep_subtree

KEPT_SEARCHES = 2  # a reused subtree is cut to the nodes of this many searches


class Search:
    """A tree is searched while its budget is above 0. Only self-play adds noise and keeps subtrees."""

    def __init__(self, game: Game, settings: AlphaZeroSettings, trees: int, is_self_play: bool) -> None:
        self.game, self.settings, self.world = game, settings, game.world()
        width, batch = game.move_count, max(trees, settings.parallel_leaves)
        self._kept = KEPT_SEARCHES * settings.simulations * (is_self_play and settings.reuse_tree)
        self.forest = Forest.make(trees, self._kept + settings.simulations + 1, width)
        self._spare = Forest.make(1, self._kept + 1, width).tree(0)[:2]
        self.budgets, self._noise = np.zeros(trees, np.int64), np.zeros((trees, width))
        self._roots, self._moves = self.world.make_roots(trees), np.zeros(width + 1, np.int64)
        self._rng = generator(random.getrandbits(64))
        self._how = Puct(
            float(settings.c_puct),
            settings.unvisited == "parent",
            float(settings.gamma),
            float(settings.root_noise * is_self_play),
            settings.parallel_leaves,
        )
        planes, moves = game.permutations(settings.symmetries)
        entries = settings.cache_megabytes * 2**20 // (12 + 4 * width)
        self.leaves = Leaves(
            np.zeros((batch, planes.shape[1]), np.float32),
            np.zeros((batch, 4), np.int64),
            np.zeros(planes.shape[1], np.float32),
            planes,
            moves.argsort(),
            np.zeros(entries, np.int64),
            np.zeros((entries, 1 + width), np.float32),
        )
        self._inference: Inference | None = None
        self.evaluations, self.batches, self.network_seconds = 0, 0, 0.0

    def use(self, network: PolicyAndValue) -> None:
        if self._inference is None:
            self._inference = Inference(network, *self.leaves.planes.shape)
            self.leaves = self.leaves._replace(planes=self._inference.planes)
        self._inference.use(network)
        self.leaves.keys.fill(0)

    def begin(self, tree: int, position: Position, edge: int | None = None) -> None:
        """`edge` is that of the tree's root which has led to this position, if one has."""
        if edge is not None and self._kept:
            outcome = self.game.outcome(position.state)
            keep_subtree(*self.forest.tree(tree), edge, outcome, self._kept, self._spare)
        else:
            clear(*self.forest.tree(tree))
        self._roots[tree], self.budgets[tree] = self.world.root(position), self.settings.simulations
        if self._how.noise_share:
            count = len(position.moves)
            alpha = self.settings.dirichlet_alpha or 10 / count
            drawn = np.random.gamma(alpha, size=count) + 1e-300
            self._noise[tree, :count] = drawn / drawn.sum()

    def run_batch(self) -> None:
        world, leaves = self.world, self.leaves
        arguments = self.forest, self._roots, world.work, self._moves, self._rng, self.budgets, self._noise
        if count := world.drivers.gather(*arguments, leaves, self._how):
            began = time.perf_counter()
            assert self._inference is not None
            logits, values = self._inference(count)
            self.network_seconds += time.perf_counter() - began
            self.evaluations, self.batches = self.evaluations + count, self.batches + 1
            if not np.isfinite(logits.sum() + values.sum()):
                raise TrainingError(
                    "The network's output is not finite. Look at the observations, or lower algorithm.lr."
                )
            answer(self.forest, leaves, logits, values, self._how.gamma)

    def think(self, positions: Sequence[Position]) -> list[Thought]:
        """Whole searches from scratch, for at most as many positions as there are trees."""
        self._rng[:] = generator(random.getrandbits(64))
        self.leaves.keys.fill(0)  # so that a search does not depend on those before it
        self.budgets.fill(0)
        for tree, position in enumerate(positions):
            self.begin(tree, position)
        while self.budgets.any():
            still_working()
            self.run_batch()
        return [Thought.from_edges(self.forest.root_edges(tree)) for tree in range(len(positions))]

    def state_dict(self) -> dict[str, Any]:
        forest, filled = self.forest, np.flatnonzero(self.leaves.keys)
        arrays = {
            "nodes": np.concatenate(
                [row[:used] for row, used in zip(forest.nodes, forest.used[:, 0], strict=True)]
            ),
            "edges": np.concatenate(
                [row[:used] for row, used in zip(forest.edges, forest.used[:, 1], strict=True)]
            ),
            "used": forest.used,
            "budgets": self.budgets,
            "noise": self._noise,
            "luck": self._rng,
            "filled": filled,
            "keys": self.leaves.keys[filled],
            "answers": self.leaves.answers[filled],
        }
        # Compiled code follows these indices unchecked, so they are kept where only the user's own is read.
        return {"pickle": pickle.dumps((self._layout, arrays))}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """After `begin`. False if the searches under way cannot go on, and are left at their beginning."""
        if state["pickle"] is None:
            return False
        layout, arrays = pickle.loads(state["pickle"])
        if layout != self._layout:
            return False
        forest = self.forest
        forest.used[:], self.budgets[:] = arrays["used"], arrays["budgets"]
        self._noise[:], self._rng[:] = arrays["noise"], arrays["luck"]
        for rows, name, used in zip(forest, ("nodes", "edges"), forest.used.T, strict=False):
            for row, saved in zip(rows, np.split(arrays[name], used.cumsum()[:-1]), strict=True):
                row[: len(saved)] = saved
        self.leaves.keys[arrays["filled"]] = arrays["keys"]
        self.leaves.answers[arrays["filled"]] = arrays["answers"]
        return True

    @property
    def _layout(self) -> tuple[Any, ...]:
        forest = self.forest
        return (
            forest.nodes.shape,
            forest.edges.shape,
            forest.nodes.dtype,
            forest.edges.dtype,
            len(self.leaves.keys),
        )
