"""Several ranks under Lightning's DDP strategy. As a program, this module is one of the later ranks."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy

from rlplug.machine import main_module
from rlplug.recipe.model import Recipe

HANDOVER = "RLPLUG_RANK_JOB"


class OwnReductionDDP(DDPStrategy):
    """Launches ranks and sets up their process group. The update step averages gradients itself."""

    def __init__(self) -> None:
        super().__init__()
        self._launching = ExitStack()

    @contextmanager
    def launching(self, recipe: Recipe) -> Iterator[None]:
        """Surrounds a fit, and leaves the process as it was, so that it can run another job."""
        environment = dict(os.environ)
        os.environ[HANDOVER] = json.dumps({"recipe": recipe.tables(), "path": sys.path})
        try:
            with self._launching:
                self._launching.enter_context(main_module(__name__))
                yield
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
            os.environ.clear()
            os.environ.update(environment)

    def setup_environment(self) -> None:
        self._launching.close()  # the other ranks have been started
        super().setup_environment()

    def configure_ddp(self) -> None:
        """The module has no parameters of its own for `DistributedDataParallel` to wrap."""


def main() -> None:
    from rlplug.api import run_draft
    from rlplug.errors import Stopped
    from rlplug.recipe.validation import read_draft

    handover: dict[str, Any] = json.loads(os.environ[HANDOVER])
    sys.path[:] = handover["path"]
    with suppress(Stopped):  # rank 0 reports it, and Lightning would kill rank 0 if this one failed
        run_draft(read_draft(handover["recipe"]), None, quiet=True)


if __name__ == "__main__":
    main()
