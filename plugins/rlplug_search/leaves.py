"""The leaves that wait for a network, and the cache of its earlier answers."""

from math import exp, inf
from typing import NamedTuple

import numpy as np

from rlplug import Array
from rlplug.kit import kernel, scramble, uniform
from rlplug_search.tree import Forest, back_up

VIRTUAL_LOSS = 1.0


class Leaves(NamedTuple):
    planes: Array
    """[batch, features]: what the network sees, each row under a symmetry of its own."""
    places: Array
    """[batch, 4]: the tree, the node, the symmetry and the key in the cache."""
    plain: Array
    """[features]: a leaf's planes before the symmetry."""
    plane_sources: Array
    """[symmetries, features]: where in `plain` each feature comes from."""
    move_images: Array
    """[symmetries, moves]: what each move becomes."""
    keys: Array
    """[entries], with 0 in an empty one."""
    answers: Array
    """[entries, 1 + moves]: the value, and the prior of each edge."""


@kernel
def recall_or_queue(
    nodes: Array, edges: Array, tree: int, node: int, leaves: Leaves, slot: int, gamma: float, random: Array
) -> bool:
    """Backs a new node up from the cache or, and then it is true, puts it into the batch."""
    first, count, key = nodes[node]["first"], nodes[node]["count"], 0
    for index in range(len(leaves.plain)):
        if leaves.plain[index]:
            key += scramble((index << 32) + np.float32(leaves.plain[index]).view(np.int32))
    for index in range(first, first + count):
        key = scramble(key + edges[index]["move"])
    key |= 1
    entry = (key >> 1) % max(len(leaves.keys), 1)
    if len(leaves.keys) and leaves.keys[entry] == key:
        for index in range(count):
            edges[first + index]["prior"] = leaves.answers[entry, 1 + index]
        _settle(nodes, edges, node, leaves.answers[entry, 0], gamma)
        return False
    symmetry = int(uniform(random) * len(leaves.plane_sources))
    for index in range(len(leaves.plain)):
        leaves.planes[slot, index] = leaves.plain[leaves.plane_sources[symmetry, index]]
    place = leaves.places[slot]
    place[0], place[1], place[2], place[3] = tree, node, symmetry, key
    nodes[node]["is_waiting"] = 1
    return True


@kernel
def answer(forest: Forest, leaves: Leaves, logits: Array, values: Array, gamma: float) -> None:
    """Takes the network's results for the batch. The priors are a softmax over the legal moves alone."""
    for slot in range(len(values)):
        place = leaves.places[slot]
        nodes, edges, node, key = forest.nodes[place[0]], forest.edges[place[0]], place[1], place[3]
        first, count, images = nodes[node]["first"], nodes[node]["count"], leaves.move_images[place[2]]
        highest, total = -inf, 0.0
        for index in range(first, first + count):
            highest = max(highest, logits[slot, images[edges[index]["move"]]])
        for index in range(first, first + count):
            edges[index]["prior"] = exp(logits[slot, images[edges[index]["move"]]] - highest)
            total += edges[index]["prior"]
        for index in range(first, first + count):
            edges[index]["prior"] /= total
        if len(leaves.keys):
            entry = (key >> 1) % len(leaves.keys)
            leaves.keys[entry], leaves.answers[entry, 0] = key, values[slot]
            for index in range(count):
                leaves.answers[entry, 1 + index] = edges[first + index]["prior"]
        _settle(nodes, edges, node, values[slot], gamma)


@kernel
def _settle(nodes: Array, edges: Array, node: int, value: float, gamma: float) -> None:
    """`value` is that of the player to move."""
    nodes[node]["is_waiting"], nodes[node]["total"] = 0, value
    back_up(nodes, edges, node, np.float64(nodes[node]["sign"] * value), gamma, VIRTUAL_LOSS)
