"""What torchrun and SLURM say about the job that this process belongs to. Nothing here needs torch."""

import os

from rlplug.system.errors import UserError


def _number(name: str, default: int = 0) -> int:
    return int(os.environ.get(name) or default)


def launcher(ranks: int) -> str | None:
    """The program that has started all `ranks` of this job, if it was not rlplug itself."""
    if ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    is_batch = os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    return "srun" if ranks > 1 and is_batch and _number("SLURM_NTASKS") == ranks else None


def is_first_rank(ranks: int) -> bool:
    variable = {"torchrun": "RANK", "srun": "SLURM_PROCID", None: "NODE_RANK"}[launcher(ranks)]
    return ranks == 1 or _number(variable) == 0


def reserved_cores(ranks: int) -> int | None:
    """The cores that SLURM has set aside for each rank."""
    return _number("SLURM_CPUS_PER_TASK") or None if launcher(ranks) == "srun" else None


def launched_layout() -> dict[str, int]:
    """`devices` and `num_nodes`, where torchrun or srun has started several processes."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks, nodes = _number("WORLD_SIZE"), _number("GROUP_WORLD_SIZE", 1)
    else:
        ranks, nodes = _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_STEP_NUM_NODES", 1)
    return {"devices": ranks // nodes, "num_nodes": nodes} if ranks > 1 else {}


def require_layout(ranks: int) -> None:
    """Under srun a job of one rank is left alone: each task is then a run of its own."""
    layout = launched_layout()
    started = layout["devices"] * layout["num_nodes"] if layout else ranks
    if started != ranks and (ranks > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        raise UserError(f"the launcher has started {started} processes, and this job has {ranks} ranks")
