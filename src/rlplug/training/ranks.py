"""Several ranks under Lightning's DDP strategy. As a program, this module is one of the later ranks."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from rlplug.system.console import quiet_libraries
from rlplug.system.errors import Stopped
from rlplug.system.launchers import launcher
from rlplug.system.processes import main_module
from rlplug.system.watchdog import Watchdog
from rlplug.training.job import Job

HANDOVER = "RLPLUG_RANK_JOB"


def cluster(ranks: int) -> ClusterEnvironment:
    """Lightning's own search would also start MPI, wherever mpi4py is installed."""
    if launcher(ranks) == "torchrun":
        return TorchElasticEnvironment()
    if launcher(ranks) == "srun":
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


class OwnReductionDDP(DDPStrategy):
    """Launches ranks and sets up their process group. The update step averages gradients itself."""

    def __init__(self) -> None:
        super().__init__(timeout=timedelta(days=7))  # the watchdog knows better what has hung
        self._launching = ExitStack()

    @contextmanager
    def launching(self, job: Job) -> Iterator[None]:
        """Surrounds a fit, and leaves the process as it was, so that it can run another job."""
        environment = dict(os.environ)
        try:
            with TemporaryDirectory() as folder, self._launching:
                # The job itself and not its recipe, so that what a script or a notebook defined arrives too.
                pickled = cloudpickle.dumps(replace(job, agent=None, registry=None))
                Path(folder, "job").write_bytes(pickle.dumps((sys.path, pickled)))
                os.environ[HANDOVER] = folder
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
    from rlplug.training.trainer import train

    sys.path[:], pickled = pickle.loads(Path(os.environ[HANDOVER], "job").read_bytes())
    job: Job = pickle.loads(pickled)
    choice = job.setup.recipe.runner
    # Rank 0 reports a stop, and Lightning would kill rank 0 if this one failed.
    with suppress(Stopped), quiet_libraries(), closing(choice.load()(choice.settings)) as runner:
        train(job, runner, Watchdog(job.setup.recipe.run.hang_minutes), None, quiet=True)


if __name__ == "__main__":
    main()
