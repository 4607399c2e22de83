"""What every kind of run does on the way in and on the way out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from mmcv import Config

from odet.checks.crashes import diagnose
from odet.cluster.devices import choose_device, made_current
from odet.cluster.launchers import world_size
from odet.cluster.ranks import end_job, from_main, if_stuck, ranks_joined
from odet.cluster.signals import Preempted
from odet.compat.checkpoints import loading_policy
from odet.compat.norms import norms_restored
from odet.config.sections import Section
from odet.config.settings import load_in_main_process
from odet.engine.seeding import backend_settings
from odet.engine.speed.allocator import memory_kept
from odet.flags import flags_on, set_default
from odet.reporting.terminal import say, show_finding
from odet.runs.options import Options


@contextmanager
def real_session(cfg: Config, options: Options, *, download: bool = True) -> Iterator[torch.device]:
    """Set the process up for a real run on the yielded device, and put it back afterwards."""
    device = choose_device(options.device)
    users_flags = flags_on()
    reminder = (
        f"Debug flags are on, so this is not the config as written: {', '.join(users_flags)}."
    )
    if device.type == "cpu":
        set_default("CPU", True)
    if options.pdb:  # A debugger cannot stop in a worker.
        load_in_main_process(Section.of(cfg))
    with (
        process_settings(cfg, device, options, download=download),
        memory_kept() if device.type == "cpu" else nullcontext(),
        as_one_job(cfg, device),
    ):
        if users_flags:
            say(reminder, "bold yellow")
        yield device
        if users_flags:
            say(reminder, "bold yellow")


@contextmanager
def as_one_job(cfg: Config, device: torch.device) -> Iterator[None]:
    """Join the other ranks, if there are any. What ends one of them ends all."""
    with (
        ranks_joined(device, cfg.get("dist_params", {})),
        if_stuck(lambda error: show_finding(diagnose(error))),
        ending_together(cfg),
    ):
        yield


@contextmanager
def ending_together(cfg: Config) -> Iterator[None]:
    """Tell the other ranks of an error at once. One that their failure caused gives way to it."""
    try:
        yield
    except BaseException as error:
        is_stop = isinstance(error, Preempted | KeyboardInterrupt)
        if world_size() > 1 and (first := end_job(None if is_stop else diagnose(error, cfg))):
            raise first from None
        raise


@contextmanager
def process_settings(
    cfg: Config, device: torch.device, options: Options, *, download: bool
) -> Iterator[None]:
    """The process-wide state that real runs and rehearsals alike set, and put back."""
    with (
        norms_restored(),
        loading_policy(trust=options.trust_checkpoint, download=download),
        backend_settings(cfg),
        made_current(device),
    ):
        yield


def timestamp() -> str:
    """Now, as MMDetection writes it in file names. The same on all ranks."""
    return from_main(lambda: time.strftime("%Y%m%d_%H%M%S"))
