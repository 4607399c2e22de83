"""Choose the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from odet.cluster.launchers import cluster_sign, local_rank, world_size
from odet.findings import OdetError, UsageError
from odet.flags import Debug


def choose_device(name: str | None) -> torch.device:
    """The named device; without a name, this rank's GPU if there is one, else the CPU."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, colon, numbers = (name or "cuda").partition(":")
    count, indices = torch.cuda.device_count(), numbers.split(",") if colon else ["0"]
    if kind != "cuda" or not all(index.isdecimal() and int(index) < count for index in indices):
        choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
        raise UsageError(
            "This machine has no such device.",
            where=f"--device {name}",
            remedy=f"It has: {choices}.",
        )
    refuse_cpu_flag()
    if len(indices) > 1 and not local_rank() < len(indices) <= world_size():
        raise UsageError(
            f"Each of these GPUs needs a rank of its own, and there are {world_size()}.",
            where=f"--device {name}",
            remedy="Start the run with `odet train`, and no launcher; or name one GPU.",
        )
    own = int(indices[local_rank() % len(indices)]) if colon else local_rank() % count
    return torch.device("cuda", own)


def refuse_cpu_flag() -> None:
    if Debug.CPU:
        raise UsageError(
            "The flag adapts a config to the CPU, but the run would be on the GPU.",
            where="CPU=1",
            remedy="Pass --device cpu to run on the CPU, or unset CPU and ODET_CPU.",
        )


def refuse_job_without_gpu() -> None:
    """A job that lost its GPU must not pass as trained."""
    if (sign := cluster_sign()) and not torch.cuda.is_available():
        raise OdetError(
            f"This is a cluster job ({sign}), and it has no GPU.",
            code="no-gpu",
            where="device",
            remedy="Check the job's GPU request and driver. "
            "Pass --device cpu to train on the CPU, or --debug to rehearse.",
        )


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """So that a plain `.cuda()` in the user's code means this device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
