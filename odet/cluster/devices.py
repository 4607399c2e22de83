"""Choose the device, and join the other ranks."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from odet.cluster.launchers import cluster_sign, rank, world_size
from odet.findings import OdetError, UsageError
from odet.flags import Debug

T = TypeVar("T")


def choose_device(name: str | None) -> torch.device:
    """The named device; without a name, this rank's GPU if there is one, else the CPU."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, colon, number = (name or "cuda").partition(":")
    count = torch.cuda.device_count()
    if kind != "cuda" or (colon and not number.isdecimal()) or int(number or 0) >= count:
        choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
        raise UsageError(
            "This machine has no such device.",
            where=f"--device {name}",
            remedy=f"It has: {choices}.",
        )
    refuse_cpu_flag()
    index = int(number) if colon else int(os.environ.get("LOCAL_RANK") or rank()) % count
    return torch.device("cuda", index)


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


@contextmanager
def ranks_joined(device: torch.device, dist_params: Mapping[str, Any]) -> Iterator[None]:
    """In a job of several ranks, hold their process group."""
    if world_size() == 1 or distributed.is_initialized():
        yield
        return
    settings = dict(dist_params)
    os.environ.setdefault("MASTER_PORT", str(settings.pop("port", 29500)))
    settings["backend"] = settings.get("backend", "nccl") if device.type == "cuda" else "gloo"
    # The other ranks wait while rank 0 scores, which can outlast NCCL's ten minutes.
    settings["timeout"] = timedelta(seconds=settings.get("timeout", 3600))
    distributed.init_process_group(**settings)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def from_all_ranks(value: T) -> list[T]:
    """Every rank's value, in rank order. Returns only once all ranks have called it."""
    if not distributed.is_initialized():
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
