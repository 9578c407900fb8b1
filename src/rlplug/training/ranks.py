"""Several ranks under Lightning's DDP strategy. As a program, this module is one of the later ranks."""

import os
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import cloudpickle
import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from rlplug.system.console import quiet_libraries
from rlplug.system.errors import Stopped, UserError
from rlplug.system.launchers import launcher
from rlplug.system.processes import main_module
from rlplug.system.watchdog import Watchdog
from rlplug.training.rank_failures import FailureBoard

if TYPE_CHECKING:
    from rlplug.training.job import Job

HANDOVER = "RLPLUG_RANK_JOB"


class SrunStep(SLURMEnvironment):
    """Goes by the step that srun has started. Lightning's goes by the allocation, which may be larger."""

    def __init__(self) -> None:
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1
        os.environ.setdefault(
            "MASTER_ADDR", self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        )
        # One allocation may run several steps at once.
        number = 101 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
        os.environ.setdefault("MASTER_PORT", str(15_000 + number % 10_000))

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`require_layout` has."""


def cluster(ranks: int) -> ClusterEnvironment:
    """Lightning's own search would also start MPI, wherever mpi4py is installed."""
    if launcher(ranks) == "torchrun":
        return TorchElasticEnvironment()
    if launcher(ranks) == "srun":
        return SrunStep()
    environment = LightningEnvironment()
    if ranks == 1:
        environment.set_global_rank(0)  # or Lightning's loggers would go by SLURM_PROCID, and write nothing
    return environment


class OwnReductionDDP(DDPStrategy):
    """Launches ranks and sets up their process group. The update step averages gradients itself."""

    def __init__(self, job: "Job", watchdog: Watchdog) -> None:
        super().__init__(timeout=timedelta(days=7))  # the watchdog knows better what has hung
        self._job, self._watchdog, self._launching = job, watchdog, ExitStack()
        self._failures: FailureBoard | None = None

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Surrounds a fit, and leaves the process as it was, so that it can run another job."""
        environment, has_failed = dict(os.environ), True
        try:
            with TemporaryDirectory() as folder, self._launching:
                # The job itself and not its recipe, so that what a script or a notebook defined arrives too.
                pickled = cloudpickle.dumps(replace(self._job, agent=None, registry=None))
                Path(folder, "job").write_bytes(pickle.dumps((sys.path, pickled)))
                os.environ[HANDOVER] = folder
                self._launching.enter_context(main_module(__name__))
                yield
            has_failed = False
        except BaseException as error:
            if self._failures is not None and (first := self._failures.post(error)) is not error:
                raise first from None
            raise
        finally:
            if self._failures is not None:
                self._failures.close()
            _leave_group(has_failed)
            os.environ.clear()
            os.environ.update(environment)

    def setup_environment(self) -> None:
        self._launching.close()  # the other ranks have been started
        super().setup_environment()
        self._failures = FailureBoard(self.global_rank, self._watchdog)
        own = self._job.setup.recipe.by_dotted_key()
        first = self.broadcast(own)
        if different := [key for key in own if own[key] != first.get(key) and key != "run.threads"]:
            raise UserError(
                f"the launcher's processes are the ranks of one job, and they differ in {different[0]}. "
                "To make each a run of its own, set this to 1.",
                "trainer.devices",
            )

    def configure_ddp(self) -> None:
        """The update step needs no `DistributedDataParallel` around the module."""


def _leave_group(has_failed: bool) -> None:
    distributed = torch.distributed
    if not distributed.is_initialized():
        return
    if has_failed and distributed.get_backend() == "nccl":
        # Destroying it would wait for the other ranks, which are waiting for this one in a collective.
        distributed.distributed_c10d._abort_process_group()
    else:
        distributed.destroy_process_group()


@quiet_libraries()  # also while TorchRL is imported
def main() -> None:
    from rlplug.training.trainer import train

    sys.path[:], pickled = pickle.loads(Path(os.environ[HANDOVER], "job").read_bytes())
    job: Job = pickle.loads(pickled)
    choice = job.setup.recipe.runner
    with closing(choice.load()(choice.settings)) as runner:
        try:
            train(job, runner, Watchdog(job.setup.recipe.run.hang_minutes), None, quiet=True)
        except (Stopped, Exception) as error:
            # Rank 0 reports these, and Lightning would kill it if this rank exited with an error.
            if not isinstance(error, Stopped) and not FailureBoard.is_known_to_all:
                raise


if __name__ == "__main__":
    main()
