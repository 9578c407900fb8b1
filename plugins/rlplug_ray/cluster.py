"""Starts or joins Ray."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from rlplug import UserError
from rlplug_ray import RaySettings

# Despite its name, the first keeps Ray on loopback on every system. A token keeps other users out.
LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
LOCAL["RAY_worker_niceness"] = "0"  # at Ray's 15, any other program would starve the run
OBJECT_STORE_BYTES = 2**30  # only gradients and weights in flight; Ray would reserve a third of all memory


@contextmanager
def connected(settings: RaySettings) -> Iterator[Any]:
    """Gives the `ray` module. A Ray that the caller has started is used, and left running."""
    if find_spec("ray") is None:
        raise UserError("needs the ray extra. Run: pip install ray", "runner.name")
    with ExitStack() as stack:
        changes = {"RAY_USAGE_STATS_ENABLED": "0"} | ({} if settings.address else LOCAL)
        for name, value in changes.items():
            if name not in os.environ:
                os.environ[name] = value
                stack.callback(os.environ.pop, name, None)
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _start(ray, settings, stack)
        yield ray


def _start(ray: Any, settings: RaySettings, stack: ExitStack) -> None:
    options: dict[str, Any] = {"address": settings.address, "logging_level": logging.ERROR}
    if settings.address is None:
        constants = ray._private.ray_constants  # read from the environment on import, which may be past
        stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
        constants.ENABLE_RAY_CLUSTER = False
        options |= {"address": "local", "include_dashboard": False, "num_cpus": settings.workers}
        options["object_store_memory"] = OBJECT_STORE_BYTES
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if is_main and hasattr(signal, name)]
    with ExitStack() as handlers:  # Ray sets its own, and its processes inherit what is ignored
        for number in numbers:
            handlers.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN) or signal.SIG_DFL)
        try:
            ray.init(**options)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"Ray cannot be reached: {error}", "runner.address") from error
