"""Read this process's place in a job from the environment, in torchrun's terms."""

import os
import subprocess

from odet.findings import UsageError
from odet.flags import on_odps

# Each launcher's names for RANK, WORLD_SIZE and LOCAL_RANK.
_VARIABLES = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}
LAUNCHERS = tuple(_VARIABLES)


def adopt_launcher(launcher: str) -> None:
    """Export a launcher's variables under the names that torch.distributed reads."""
    rank_name, size_name, _ = _VARIABLES[launcher]
    if rank_name not in os.environ or size_name not in os.environ:
        raise UsageError(
            f"{rank_name} and {size_name} are not both set.",
            where=f"--launcher {launcher}",
            remedy="Start the command through that launcher, or leave the flag out.",
        )
    for ours, theirs in zip(_VARIABLES["pytorch"], _VARIABLES[launcher], strict=True):
        if theirs in os.environ:
            os.environ[ours] = os.environ[theirs]
    if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def rank() -> int:
    return int(os.environ.get("RANK") or 0) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


def cluster_sign() -> str | None:
    """What shows that this process is a cluster job, if anything does."""
    if on_odps():
        return "ODPS=1"
    if "SLURM_JOB_ID" in os.environ:
        return "Slurm"
    launched = any(
        rank in os.environ and size in os.environ for rank, size, _ in _VARIABLES.values()
    )
    return "a launcher" if launched else None
