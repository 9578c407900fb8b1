"""Runs a small recorded graph as a tape of instructions, in one call of one numba kernel.

On a small network, torch spends far longer on dispatching and allocating for an operation than on
its arithmetic. The kernel is the same for every graph, so only a machine's first run has to compile it.
"""
