"""The one search tree: two arrays, and the kernels that select, expand and back up in them.

Node 0 is the root. A node's edges lie side by side. An edge has a list of children, one for each outcome
of chance that it has met. Returns are the first player's; an edge's `total` is its own player's.
"""

from math import inf, log, sqrt
from typing import Any, NamedTuple, Self

import numpy as np

from rlplug import Array, usable_memory
from rlplug.kit import kernel, uniform

NODE = np.dtype(
    [
        *[(name, np.float64) for name in ("reward", "total", "low", "high")],
        ("outcome", np.int64),
        *[(name, np.int32) for name in ("parent", "edge", "sibling", "first", "count", "visits", "sign")],
        ("is_waiting", np.int32),
    ],
    align=True,
)
EDGE = np.dtype(
    [("total", np.float64), ("prior", np.float32), *[(it, np.int32) for it in ("visits", "move", "child")]],
    align=True,
)
MOST_EDGES = 2**26  # 1.6 GB. A tree that is full stops growing, and its search goes on.
# Where outcomes never repeat, looking through them all would make a search quadratic.
REMEMBERED_OUTCOMES = 64


class Forest(NamedTuple):
    """Each array has a row for each tree."""

    nodes: Array
    edges: Array
    used: Array
    """The counts of nodes and of edges."""

    @classmethod
    def make(cls, trees: int, nodes: int, width: int) -> Self:
        """Memory is taken only as the trees grow into it."""
        room = min(MOST_EDGES, usable_memory() // (2 * trees * EDGE.itemsize))
        edges = np.zeros((trees, max(min(nodes * width, room), width)), EDGE)
        forest = cls(np.zeros((trees, nodes), NODE), edges, np.zeros((trees, 2), np.int64))
        for tree in range(trees):
            clear(*forest.tree(tree))
        return forest

    def tree(self, index: int) -> tuple[Array, Array, Array]:
        return self.nodes[index], self.edges[index], self.used[index]

    def root_edges(self, index: int) -> Array:
        return self.edges[index, : self.nodes[index, 0]["count"]]


@kernel
def _start_node(node: Any, parent: int, edge: int, outcome: int) -> None:
    node["parent"], node["edge"], node["outcome"], node["sibling"] = parent, edge, outcome, 0
    node["first"], node["count"], node["visits"], node["is_waiting"] = 0, 0, 0, 0
    node["reward"], node["total"], node["low"], node["high"] = 0.0, 0.0, inf, -inf


@kernel
def clear(nodes: Array, edges: Array, used: Array) -> None:
    used[0], used[1] = 1, 0
    _start_node(nodes[0], 0, 0, 0)


@kernel
def expand(nodes: Array, edges: Array, used: Array, node: int, player: int, moves: Array, count: int) -> bool:
    """Gives a node an edge for each move. False if there is no room."""
    first = used[1]
    if first + count > len(edges):
        return False
    for index in range(count):
        edge = edges[first + index]
        edge["total"], edge["visits"], edge["move"], edge["child"] = 0.0, 0, moves[index], 0
    nodes[node]["first"], nodes[node]["count"], nodes[node]["sign"] = first, count, 1 - 2 * player
    used[1] += count
    return True


@kernel
def select_uct(
    nodes: Array, edges: Array, node: int, exploration: float, is_scaled: bool, random: Array
) -> tuple[int, int]:
    """The edge and its move: an untried one at random, then the highest mean + K sqrt(2 ln N / n).

    With infinite exploration the edges take turns. `is_scaled` measures K against the returns seen.
    """
    here = nodes[node]
    first, count, visits = here["first"], here["count"], here["visits"]
    best = first + visits % count
    if visits < count:
        other = best + int(uniform(random) * (count - visits))
        edges[best]["move"], edges[other]["move"] = edges[other]["move"], edges[best]["move"]
    elif exploration < inf:
        scale = (here["high"] - here["low"]) / 2 if is_scaled and here["high"] > here["low"] else 1.0
        bonus, highest = scale * exploration * sqrt(2 * log(visits)), -inf
        for index in range(first, first + count):
            share = 1 / edges[index]["visits"]
            score = edges[index]["total"] * share + bonus * sqrt(share)
            if score > highest:
                best, highest = index, score
    return best, edges[best]["move"]


@kernel
def select_puct(
    nodes: Array, edges: Array, node: int, c_puct: float, trusts_parent: bool, noise: Array, share: float
) -> tuple[int, int]:
    """The edge with the highest Q + c P sqrt(N) / (1 + n), and its move. `share` of P is `noise`."""
    here = nodes[node]
    unvisited = here["total"] / (1 + here["visits"]) if trusts_parent else 0.0
    bonus, best, highest = c_puct * sqrt(max(here["visits"], 1)), here["first"], -inf
    for index in range(here["count"]):
        edge = edges[here["first"] + index]
        prior = edge["prior"] + share * (noise[index] - edge["prior"])
        mean = edge["total"] / edge["visits"] if edge["visits"] else unvisited
        score = mean + bonus * prior / (1 + edge["visits"])
        if score > highest:
            best, highest = here["first"] + index, score
    return best, edges[best]["move"]


@kernel
def _child(nodes: Array, edges: Array, edge: int, outcome: int) -> int:
    """0 if there is none."""
    child = edges[edge]["child"]
    for _ in range(REMEMBERED_OUTCOMES):
        if child == 0 or nodes[child]["outcome"] == outcome:
            return child
        child = nodes[child]["sibling"]
    return 0


@kernel
def follow(
    nodes: Array, edges: Array, used: Array, node: int, edge: int, outcome: int, reward: float, loss: float
) -> tuple[int, bool]:
    """Counts a visit, with a virtual `loss` until it is backed up. Gives the child, and whether it is new."""
    nodes[node]["visits"] += 1
    edges[edge]["visits"] += 1
    edges[edge]["total"] -= loss
    child = _child(nodes, edges, edge, outcome)
    is_new = child == 0
    if is_new:
        child = used[0]
        used[0] += 1
        _start_node(nodes[child], node, edge, outcome)
        nodes[child]["sibling"], edges[edge]["child"] = edges[edge]["child"], child
    nodes[child]["reward"] = reward
    return child, is_new


@kernel
def back_up(nodes: Array, edges: Array, node: int, value: float, gamma: float, loss: float) -> None:
    """Adds the return from `node` on to each edge above it, and takes back the virtual losses."""
    while node:
        value = nodes[node]["reward"] + gamma * value
        parent = nodes[nodes[node]["parent"]]
        own = parent["sign"] * value
        edges[nodes[node]["edge"]]["total"] += own + loss
        parent["total"] += own
        parent["low"], parent["high"] = min(parent["low"], own), max(parent["high"], own)
        node = nodes[node]["parent"]


@kernel
def retreat(nodes: Array, edges: Array, node: int, loss: float) -> None:
    """Undoes the visits on the way to `node`."""
    while node:
        edges[nodes[node]["edge"]]["visits"] -= 1
        edges[nodes[node]["edge"]]["total"] += loss
        node = nodes[node]["parent"]
        nodes[node]["visits"] -= 1


@kernel
def keep_subtree(
    nodes: Array, edges: Array, used: Array, edge: int, outcome: int, most: int, spare: tuple[Array, Array]
) -> None:
    """Makes a child of the root the new root, with the `most` nodes below it that are nearest."""
    new_nodes, new_edges = spare
    root = _child(nodes, edges, edge, outcome)
    if root == 0:
        clear(nodes, edges, used)
        return
    new_nodes[0], node, node_count, edge_count = nodes[root], 0, 1, 0
    while node < node_count:
        first, new_nodes[node]["first"] = new_nodes[node]["first"], edge_count
        for old in range(first, first + new_nodes[node]["count"]):
            new_edges[edge_count] = edges[old]
            child, new_edges[edge_count]["child"] = edges[old]["child"], 0
            while child and node_count < most:
                new_nodes[node_count] = nodes[child]
                copy = new_nodes[node_count]
                copy["parent"], copy["edge"] = node, edge_count
                copy["sibling"], new_edges[edge_count]["child"] = new_edges[edge_count]["child"], node_count
                child, node_count = nodes[child]["sibling"], node_count + 1
            edge_count += 1
        node += 1
    for index in range(node_count):
        nodes[index] = new_nodes[index]
    for index in range(edge_count):
        edges[index] = new_edges[index]
    used[0], used[1] = node_count, edge_count
