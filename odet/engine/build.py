"""The parts of building a runner that are the same in both generations."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from odet.config.extras import extras_of
from odet.config.load import copy_config
from odet.config.sections import Section
from odet.config.settings import experiment_settings, output_folders, resume_holders
from odet.data.built_datasets import Datasets, label_names
from odet.distributed.devices import hardware_name
from odet.distributed.ranks import joined_ranks
from odet.engine.early_stopping import STOPPING_PRIORITY, EarlyStoppingHook, StopHook
from odet.engine.ema import WeightAverageHook
from odet.engine.model import ModelWrapper
from odet.engine.nan_guard import NanGuardHook
from odet.engine.runner import Runner
from odet.engine.speed.cpu_kernels import active_cpu_kernels
from odet.framework import Config
from odet.version import __version__


@dataclass(frozen=True, kw_only=True)
class Build:
    """What a runner is built with, besides its config, its data and its device."""

    base: type[Runner] = Runner
    """A subclass whose methods go on top of the backend's."""
    mirror_of: Callable[[Path], Path] | None = None
    """On a bucket, it maps each output folder of the config to its local mirror."""
    timestamp: str | None = None
    """What the run's logs are named by."""
    steps_per_epoch: int | None = None
    """A rehearsal gives the real run's number, and its few batches then repeat."""
    stands_for_ranks: bool = False
    """Whether this one process rehearses a run on several devices."""


PLAIN_BUILD = Build()


def working_copy(cfg: Config, build: Build) -> Config:
    """A copy that the framework's builders may consume, and that writes into any local mirror."""
    root = Section.of(cfg := copy_config(cfg))
    if build.mirror_of is not None:
        for section, name in [(root, "work_dir"), *output_folders(root)]:
            section.set(name, str(build.mirror_of(Path(section.get(name)))))
    return cfg


def seed_of_rank(cfg: Config) -> int:
    return cfg.seed + joined_ranks()[0] if cfg.get("diff_seed") else cfg.seed


def register_first_hooks(runner: Runner, cfg: Config, run_folder: Path) -> None:
    if decay := extras_of(Section.of(cfg)).ema_decay:
        WeightAverageHook(decay).register(runner)
    runner.guard = NanGuardHook(runner, run_folder)


def register_stopping(runner: Runner, cfg: Config) -> None:
    """Call it once the runner has its evaluation hook, if it gets one."""
    extras, evaluation, early_stopping = extras_of(Section.of(cfg)), runner.evaluation_hook, None
    if evaluation is not None and extras.early_stopping:
        early_stopping = EarlyStoppingHook(extras.early_stopping, evaluation)
        runner.register_hook(early_stopping, evaluation.priority)
    if extras.max_iters or early_stopping:
        stop = StopHook(extras.max_iters, early_stopping, evaluation)
        runner.register_hook(stop, STOPPING_PRIORITY)


def environment_text(model: ModelWrapper) -> str:
    kernels = ", ".join(active_cpu_kernels(model)) or "none"
    return (
        f"odet {__version__}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"{hardware_name(model.output_device)}, {platform.platform()}, CPU kernels: {kernels}"
    )


def settings_to_compare_on_resume(cfg: Config, data: Datasets) -> dict[str, str]:
    """Checkpoints hold these under the same names, so the names are permanent."""
    return experiment_settings(Section.of(cfg)) | {
        "number of devices": str(joined_ranks()[1]),
        "training pictures": str(len(data.train)),
        **{f"label {label}": repr(name) for label, name in enumerate(label_names(data.train))},
    }


def without_resuming(cfg: Config) -> Config:
    """A copy that resumes nothing, so that the saved config repeats the whole run."""
    root = Section.of(cfg := copy_config(cfg))
    root.drop("auto_resume")
    for section in resume_holders(root):
        section.set("resume_from", None)
    return cfg
