"""Prepare the process for a run, and put it back as it was afterwards."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import cv2
import torch

from odet.checks.crashes import diagnose
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import load_in_main_process
from odet.distributed.devices import choose_device, computing_device, made_current
from odet.distributed.launchers import world_size
from odet.distributed.ranks import end_job, from_main, on_stuck_exit, ranks_joined
from odet.distributed.signals import is_stop
from odet.engine.norms import norms_restored
from odet.engine.speed.cpu_kernels import freed_memory_kept
from odet.flags import flags_on, set_default
from odet.framework import Config
from odet.project.stack import running_stack, stack_text
from odet.reporting.terminal import say, show_finding
from odet.runtime.options import Options
from odet.storage.loading import loading_policy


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
    has_cpu_kernels = device.type == "cpu" and extras_of(Section.of(cfg)).cpu_kernels
    with (
        process_settings(cfg, device, options, download=download),
        freed_memory_kept() if has_cpu_kernels else nullcontext(),
        as_one_job(cfg, device),
    ):
        if users_flags:
            say(reminder, "bold yellow")
        say(stack_text(running_stack()), "dim")
        yield device
        if users_flags:
            say(reminder, "bold yellow")


@contextmanager
def as_one_job(cfg: Config, device: torch.device) -> Iterator[None]:
    """Join the other ranks, if there are any. An error on one of them ends all."""
    with (
        ranks_joined(computing_device(device), Section.of(cfg).get(keys().distributed, {})),
        on_stuck_exit(lambda error: show_finding(diagnose(error))),
        ending_together(cfg),
    ):
        yield


@contextmanager
def ending_together(cfg: Config) -> Iterator[None]:
    """Tell the other ranks of an error at once. If another rank failed first, raise its error."""
    try:
        yield
    except BaseException as error:
        if world_size() > 1 and (
            first := end_job(None if is_stop(error) else diagnose(error, cfg))
        ):
            raise first from None
        raise


@contextmanager
def process_settings(
    cfg: Config, device: torch.device, options: Options, *, download: bool
) -> Iterator[None]:
    """Set the process-wide state that real runs and rehearsals share, and restore it afterwards."""
    with (
        norms_restored(),
        loading_policy(trust=options.trust_checkpoint, download=download),
        _library_settings(cfg),
        made_current(device),
    ):
        yield


def timestamp() -> str:
    """The time as MMDetection writes it in file names. All ranks get the same one."""
    return from_main(lambda: time.strftime("%Y%m%d_%H%M%S"))


@contextmanager
def _library_settings(cfg: Config) -> Iterator[None]:
    """Apply the config's settings for OpenCV, cuDNN and determinism, and undo them afterwards."""
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cv2.setNumThreads(Section.of(cfg).get(keys().opencv_threads, 0))
        if cfg.get("deterministic"):
            cudnn.deterministic, cudnn.benchmark = True, False
            if not torch.are_deterministic_algorithms_enabled():
                undo.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
        elif Section.of(cfg).get(keys().cudnn_benchmark):
            cudnn.benchmark = True
        yield
