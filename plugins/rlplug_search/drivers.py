"""The loops that call the rules between the tree's kernels. With compiled rules they are compiled too.

Rules are a module of kernels, or a class, whose functions all work on one mutable state, `work`:

    load(work, roots, tree) -> player       makes it the root of a tree
    play(work, move) -> reward, player, outcome
    moves(work, out) -> count               lists the legal moves
    pick(work, random) -> move              the base policy
    planes(work, out)                       what a network sees

A reward is the first player's. The player is 0 or 1, and negative once it is over. `outcome` tells apart the
states that chance can make of one move.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rlplug import Array
from rlplug.kit import kernel
from rlplug_search.leaves import VIRTUAL_LOSS, Leaves, recall_or_queue
from rlplug_search.tree import Forest, back_up, expand, follow, retreat, select_puct, select_uct


class Playouts(NamedTuple):
    exploration: float
    is_scaled: bool
    gamma: float
    tree_depth: int
    horizon: int


class Puct(NamedTuple):
    c_puct: float
    trusts_parent: bool
    gamma: float
    noise_share: float
    parallel_leaves: int


class Drivers(NamedTuple):
    simulate: Callable[..., None]
    gather: Callable[..., int]


@cache
def drivers(rules: Any) -> Drivers:
    # numba's cache watches this file only, and the values that a function closes over.
    edition = max(path.stat().st_mtime_ns for path in Path(__file__).parent.rglob("*.py"))

    def simulate(
        forest: Forest, roots: Any, work: Any, moves: Array, random: Array, count: int, how: Playouts
    ) -> None:
        """The four phases of UCT, `count` times, in the first tree."""
        nodes, edges, used, _ = forest.nodes[0], forest.edges[0], forest.used[0], edition
        for _ in range(count):
            player, node, depth, is_new = rules.load(work, roots, 0), 0, 0, False
            while player >= 0 and depth < how.tree_depth and not is_new:
                if nodes[node]["count"] == 0:
                    legal = rules.moves(work, moves)
                    if not expand(nodes, edges, used, node, player, moves, legal):
                        break
                edge, move = select_uct(nodes, edges, node, how.exploration, how.is_scaled, random)
                reward, player, outcome = rules.play(work, move)
                node, is_new = follow(nodes, edges, used, node, edge, outcome, reward, 0.0)
                depth += 1
            value, discount = 0.0, 1.0
            while player >= 0 and depth < how.horizon:
                reward, player, outcome = rules.play(work, rules.pick(work, random))
                value, discount, depth = value + discount * reward, discount * how.gamma, depth + 1
            back_up(nodes, edges, node, value, how.gamma, 0.0)

    def gather(
        forest: Forest,
        roots: Any,
        work: Any,
        moves: Array,
        random: Array,
        budgets: Array,
        noise: Array,
        leaves: Leaves,
        how: Puct,
    ) -> int:
        """Spends the trees' `budgets` of simulations, in turns, until the batch is full. Gives its size."""
        slot, _ = 0, edition
        for turn in range(how.parallel_leaves * len(budgets)):
            tree = turn % len(budgets)
            if slot == len(leaves.planes):
                break
            nodes, edges, used = forest.nodes[tree], forest.edges[tree], forest.used[tree]
            while budgets[tree] > 0:
                player, node = rules.load(work, roots, tree), 0
                while player >= 0 and nodes[node]["count"] and not nodes[node]["is_waiting"]:
                    share = 0.0 if node else how.noise_share
                    edge, move = select_puct(
                        nodes, edges, node, how.c_puct, how.trusts_parent, noise[tree], share
                    )
                    reward, player, outcome = rules.play(work, move)
                    node = follow(nodes, edges, used, node, edge, outcome, reward, VIRTUAL_LOSS)[0]
                if nodes[node]["is_waiting"]:
                    retreat(nodes, edges, node, VIRTUAL_LOSS)
                    break
                budgets[tree] -= node > 0  # evaluating the root visits no edge
                if player < 0:
                    back_up(nodes, edges, node, 0.0, how.gamma, VIRTUAL_LOSS)
                elif expand(nodes, edges, used, node, player, moves, rules.moves(work, moves)):
                    rules.planes(work, leaves.plain)
                    if recall_or_queue(nodes, edges, tree, node, leaves, slot, how.gamma, random):
                        slot += 1
                        break
                else:
                    retreat(nodes, edges, node, VIRTUAL_LOSS)
        return slot

    is_compiled = isinstance(rules, ModuleType)
    return Drivers(kernel(simulate), kernel(gather)) if is_compiled else Drivers(simulate, gather)
