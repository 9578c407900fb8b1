"""Two trees whose every operation takes time logarithmic in their size."""

import numpy as np
from numba import njit

from rlplug import Array
from rlplug.kit import scramble

compiled = njit(cache=True)


@compiled
def set_leaves(tree: Array, slots: Array, values: Array) -> None:
    """A sum tree: node `i` is the sum of nodes `2i` and `2i + 1`, and the second half holds the leaves."""
    for position in range(len(slots)):
        node = slots[position] + len(tree) // 2
        tree[node] = values[position]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]  # summed afresh, so that no error builds up


@compiled
def find_leaves(tree: Array, masses: Array) -> Array:
    """The slot in which each cumulative mass falls. Rounding never leads to an empty leaf."""
    slots = np.empty(len(masses), np.int64)
    for position in range(len(masses)):
        node, mass = 1, masses[position]
        while node < len(tree) // 2:
            node *= 2
            if mass >= tree[node] and tree[node + 1] > 0:
                mass -= tree[node]
                node += 1
        slots[position] = node - len(tree) // 2
    return slots


# A treap (Aragon and Seidel, 1989) keeps slots in order of falling key. Node `slot + 1` has one row of
# `nodes`; node 0 stands for none, and the last row's left child is the root.
LEFT, RIGHT, SIZE = 0, 1, 2


@compiled
def _height(node: int) -> int:
    """A fixed pseudo-random number for each node, which keeps the tree balanced."""
    return scramble(node)


@compiled
def _side(keys: Array, node: int, of: int) -> int:
    return LEFT if keys[node] > keys[of] or (keys[node] == keys[of] and node < of) else RIGHT


@compiled
def _remove(nodes: Array, keys: Array, node: int) -> None:
    parent, side = len(nodes) - 1, LEFT
    while nodes[parent, side] != node:
        parent = nodes[parent, side]
        nodes[parent, SIZE] -= 1
        side = _side(keys, node, parent)
    left, right = nodes[node, LEFT], nodes[node, RIGHT]
    while left and right:  # zips the two subtrees together
        if _height(left) > _height(right):
            nodes[left, SIZE] += nodes[right, SIZE]
            nodes[parent, side] = left
            parent, side, left = left, RIGHT, nodes[left, RIGHT]
        else:
            nodes[right, SIZE] += nodes[left, SIZE]
            nodes[parent, side] = right
            parent, side, right = right, LEFT, nodes[right, LEFT]
    nodes[parent, side] = left + right


@compiled
def _insert(nodes: Array, keys: Array, node: int) -> None:
    parent, side = len(nodes) - 1, LEFT
    while nodes[parent, side] and _height(nodes[parent, side]) > _height(node):
        parent = nodes[parent, side]
        nodes[parent, SIZE] += 1
        side = _side(keys, node, parent)
    rest, nodes[parent, side] = nodes[parent, side], node
    # Unzips the subtree that was here into the new node's two, whose open ends are in `tails`.
    tails, sides, path = [node, node], [LEFT, RIGHT], [node]
    while rest:
        toward = _side(keys, node, rest)
        half = RIGHT - toward
        nodes[tails[half], sides[half]] = rest
        tails[half], sides[half] = rest, toward
        path.append(rest)
        rest = nodes[rest, toward]
    nodes[tails[LEFT], sides[LEFT]] = nodes[tails[RIGHT], sides[RIGHT]] = 0
    for each in path[::-1]:
        nodes[each, SIZE] = 1 + nodes[nodes[each, LEFT], SIZE] + nodes[nodes[each, RIGHT], SIZE]


@compiled
def set_keys(nodes: Array, keys: Array, slots: Array, values: Array) -> None:
    for position in range(len(slots)):
        node = slots[position] + 1
        if nodes[node, SIZE]:
            _remove(nodes, keys, node)
        keys[node] = values[position]
        _insert(nodes, keys, node)


@compiled
def find_ranks(nodes: Array, ranks: Array) -> Array:
    """The slot at each rank, where rank 0 has the largest key."""
    slots = np.empty(len(ranks), np.int64)
    for position in range(len(ranks)):
        node, rank = nodes[-1, LEFT], ranks[position]
        while rank != nodes[nodes[node, LEFT], SIZE]:
            if rank < nodes[nodes[node, LEFT], SIZE]:
                node = nodes[node, LEFT]
            else:
                rank -= nodes[nodes[node, LEFT], SIZE] + 1
                node = nodes[node, RIGHT]
        slots[position] = node - 1
    return slots
