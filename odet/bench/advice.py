"""Name what limits a run, and the settings that would help."""

import os
import sys
from collections.abc import Iterator

import torch

from odet.bench.preparing import Subject
from odet.bench.results import Results
from odet.engine.speed.precision import cpu_has_bf16

_WAITING_SHARE = 0.2
"""Of a step. Above it, the loader is worth a look before the model is."""


def advise(results: Results, subject: Subject) -> tuple[str | None, list[str]]:
    """Without data, there is nothing to compare the model with."""
    if (estimate := results.estimate) is None:
        return None, list(_for_the_model(results, subject))
    both = results.timings["both"]
    if estimate["evaluation"] > estimate["training"]:
        return "evaluation", list(_for_evaluation(subject))
    if both.reader_cost > _WAITING_SHARE * both.batch_cost:
        return "loader", list(_for_the_loader(results, subject))
    return "model", list(_for_the_model(results, subject))


def _for_evaluation(subject: Subject) -> Iterator[str]:
    yield "Score less often: -o evaluation.interval=N."
    if subject.device.type != "cpu":
        yield "Score in larger batches: -o data.val_dataloader.samples_per_gpu=N."


def _for_the_loader(results: Results, subject: Subject) -> Iterator[str]:
    slowest = max(results.transforms, key=results.transforms.__getitem__)
    share = results.transforms[slowest] / sum(results.transforms.values())
    yield f"{share:.0%} of its time goes to {slowest}."
    if subject.can_load_faster:
        yield "--fast-loader can take this pipeline."
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    busy = torch.get_num_threads() if subject.device.type == "cpu" else 1
    needed = sum(results.transforms.values()) * results.timings["model"].ips
    workers = min(int(needed) + 1, cores - busy)
    if workers > subject.loader.num_workers:
        yield f"There are cores for more workers: -o data.workers_per_gpu={workers}."
    elif not subject.can_load_faster:
        yield "Store the pictures smaller, or ask for more cores."


def _for_the_model(results: Results, subject: Subject) -> Iterator[str]:
    on_cpu, extras = subject.device.type == "cpu", subject.extras
    if subject.is_in_fp32 and (not on_cpu or cpu_has_bf16()):
        yield "Try --amp, which computes in half precision."
    if not (on_cpu or subject.is_in_fp32 or extras.channels_last):
        yield "Try -o odet_config.channels_last=True, which suits half precision."
    if not (on_cpu or extras.compile):
        yield "Try --compile, which fuses small kernels."
    if (results.largest_batch or 0) >= 2 * results.batch_size:
        yield "There is room for a larger batch: -o data.samples_per_gpu=N, with --auto-scale-lr."
    if not extras.multigrid and subject.runner.by_epoch:
        yield "Try --multigrid, which takes fewer steps and may cost some accuracy."
