"""What torchrun and SLURM say about the job that this process belongs to. Nothing here needs torch."""

import os

from rlplug.system.errors import UserError


def _number(name: str, default: int = 0) -> int:
    return int(os.environ.get(name) or default)


def _srun_tasks() -> int:
    """A batch script or `salloc` has only its allocation's variables, and has started no tasks."""
    if "SLURM_PTY_PORT" in os.environ:
        import psutil

        if psutil.Process().terminal():  # the shell of `srun --pty`, whose other tasks run no rlplug
            return 0
    return _number("SLURM_STEP_NUM_TASKS")


def launcher(ranks: int) -> str | None:
    """The program that has started all `ranks` of this job, if it was not rlplug itself."""
    if ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    return "srun" if ranks > 1 and _srun_tasks() == ranks else None


def is_first_rank(ranks: int) -> bool:
    variable = {"torchrun": "RANK", "srun": "SLURM_PROCID", None: "NODE_RANK"}[launcher(ranks)]
    return ranks == 1 or _number(variable) == 0


def local_rank(ranks: int) -> int:
    name = launcher(ranks)
    return _number("SLURM_LOCALID" if name == "srun" else "LOCAL_RANK") if name else 0


def reserved_cores(ranks: int) -> int | None:
    """The cores that SLURM has set aside for each rank."""
    return _number("SLURM_CPUS_PER_TASK") or None if launcher(ranks) == "srun" else None


def launched_layout() -> dict[str, int]:
    """`devices` and `num_nodes`, where torchrun or srun has started several processes."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks, nodes = _number("WORLD_SIZE"), _number("GROUP_WORLD_SIZE", 1)
    else:
        ranks, nodes = _srun_tasks(), _number("SLURM_STEP_NUM_NODES", 1)
    return {"devices": ranks // nodes, "num_nodes": nodes} if ranks > 1 else {}


def require_layout(ranks: int, nodes: int) -> None:
    """Refuses a job that would wait for ranks that nobody starts.

    Under srun a job of one rank is left alone: each task is then a run of its own.
    """
    layout, is_torchrun = launched_layout(), "TORCHELASTIC_RUN_ID" in os.environ
    each = ranks // nodes
    line = f"srun -N {nodes} --ntasks-per-node={each}"
    if is_torchrun or "SLURM_JOB_ID" not in os.environ:
        line = f"torchrun --nnodes {nodes} --nproc-per-node {each}"
    if not layout:
        if nodes > 1 and not {"MASTER_ADDR", "NODE_RANK"} <= os.environ.keys():
            raise UserError(f"nothing has started the job on its {nodes} nodes. Start it with `{line}`.")
    elif is_torchrun or ranks > 1:
        # Such as "2(x3),1", for three nodes with two tasks and one with one.
        if not is_torchrun and "," in (spread := os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
            raise UserError(f"srun has spread its tasks unevenly, as {spread}. Start it with `{line}`.")
        if (layout["devices"], layout["num_nodes"]) != (each, nodes):
            started = layout["devices"] * layout["num_nodes"]
            raise UserError(
                f"the launcher has started {started} processes, and this job has {ranks} ranks. Start it "
                f"with `{line}`, or leave out trainer.devices and trainer.num_nodes."
            )
