"""The conformance kit: one call for each kind of plugin, which raises `NonConforming` with what is wrong.

Each takes the name of an installed plugin or its record, dotted `overrides`, and further `plugins`.
"""

from rlplug.testing.addons import check_addon
from rlplug.testing.algorithms import check_algorithm
from rlplug.testing.buffers import check_buffer
from rlplug.testing.collectors import check_collector
from rlplug.testing.environments import check_environment
from rlplug.testing.memories import check_memory
from rlplug.testing.networks import check_network
from rlplug.testing.runners import check_runner
from rlplug.testing.trial import NonConforming

__all__ = [
    "NonConforming",
    "check_addon",
    "check_algorithm",
    "check_buffer",
    "check_collector",
    "check_environment",
    "check_memory",
    "check_network",
    "check_runner",
]
