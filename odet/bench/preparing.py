"""Build the experiment for timing. A step does all its real work, but nothing is saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from odet.checks import run_checks
from odet.checks.context import Context
from odet.checks.pipeline.fast_loader import slow_pipelines
from odet.checks.requirements import require_trainable, require_usable
from odet.config.extras import Extras, extras_of
from odet.config.keys import keys
from odet.config.load import Loaded, copy_config
from odet.config.sections import Section
from odet.config.splits import is_evaluated, list_paths, missing_paths
from odet.data.built_datasets import Datasets
from odet.diagnostics.findings import OdetError
from odet.engine.build import Build
from odet.engine.debug_flags import apply_flags
from odet.engine.loader import Loader
from odet.engine.runner import Runner
from odet.engine.state import all_groups
from odet.framework import framework
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.data import use_synthetic_data
from odet.rehearsal.full_size import GivenBatchesRunner, drop_all_but_training_steps
from odet.rehearsal.omissions import fit_frozen_norms, skip_absent_weights, skip_unfit_hooks
from odet.reporting.terminal import say, show_finding

# A benchmark is not a rehearsal, so it shows only the config findings that bear on its timings: a
# setting that has no effect, and a check that crashed and so may have missed one.
_SHOWN_CODES = ("unread-setting", "check-failed")


@dataclass(frozen=True)
class Workload:
    """The work of the whole run, on one device."""

    steps: int
    evaluated_images: int


@dataclass(frozen=True)
class Experiment:
    runner: GivenBatchesRunner
    val_loader: Loader | None
    extras: Extras
    workload: Workload | None
    """None with synthetic data, because the size of the real dataset is then unknown."""
    could_use_fast_loader: bool
    """Whether the fast loader is off, and supports the training pipeline."""
    is_in_fp32: bool

    @property
    def train_loader(self) -> Loader:
        return self.runner.train_loader

    @property
    def device(self) -> torch.device:
        return self.runner.wrapped_model.output_device


def build_experiment(
    loaded: Loaded, device: torch.device, scratch: Path, *, synthetic_data: bool
) -> Experiment:
    """It changes `loaded.cfg` in place."""
    cfg, root = loaded.cfg, Section.of(loaded.cfg)
    _show_config_findings(loaded)
    validates = is_evaluated(root)
    splits = ["train", "val"] if validates else ["train"]
    require_trainable(root, splits)
    apply_flags(root)
    extras, collector = extras_of(root), FindingCollector(cfg, stops_at_first_crash=True)
    for split in splits:
        if synthetic_data:
            use_synthetic_data(root, split, scratch, collector)
        _require_data(root, split)
    skip_unfit_hooks(root, collector)
    has_weights = skip_absent_weights(root, collector)
    drop_all_but_training_steps(root, scratch)

    require_usable(data := Datasets(framework().build_training_split(cfg), None, None))
    val = framework().build_evaluation_split(cfg, "val") if validates else None
    could_use_fast_loader = not (extras.fast_loader or framework().fast_loader_obstacle(data.train))
    for finding in slow_pipelines(root, zip(splits, (data.train, val), strict=False)):
        show_finding(finding)
    if val and extras.fast_loader:
        framework().speed_up(val, device)
    runner: Any = framework().build_runner(cfg, data, device, Build(base=GivenBatchesRunner))
    _keep_from_diverging(runner, cfg.get("load_from"), has_weights=has_weights)
    return Experiment(
        runner,
        val_loader=framework().build_loader(cfg, "val", val) if val else None,
        extras=extras,
        workload=None if synthetic_data else _workload(root, extras, runner, len(val or ())),
        could_use_fast_loader=could_use_fast_loader,
        is_in_fp32=not (extras.uses_amp or framework().asks_for_fp16(root)),
    )


def _show_config_findings(loaded: Loaded) -> None:
    cfg = copy_config(loaded.cfg)
    context = Context(cfg, loaded.origins, world_size=1, findings=[*loaded.findings])
    checked = [found for found in run_checks("config", context) if found.code in _SHOWN_CODES]
    for finding in (*loaded.findings, *checked):
        show_finding(loaded.origins.place(finding))


def _require_data(root: Section, split: str) -> None:
    if absent := missing_paths(root, split):
        raise OdetError(
            f"Not on this machine: {list_paths(absent)}.",
            code="missing-data",
            where=next(iter(absent)),
            remedy="Put the data there, or time only the model with --generated-inputs.",
        )


def _keep_from_diverging(runner: Runner, weights: str | None, *, has_weights: bool) -> None:
    """Set the learning rate to 0, at which a step costs the same, and load or fit the weights."""
    runner.guard.saves_replay = False
    for group in all_groups(runner.optimizers.values()):
        group["lr"] = 0.0
    runner.drop_schedule()
    if weights:
        runner.load_initial(framework().read_initial_weights(weights))
    if not has_weights:
        say("Weights that are not on this machine stay random.")
        # Frozen norm layers have no statistics yet, so activations would grow with each layer.
        hooks, model = fit_frozen_norms(runner.model), runner.wrapped_model.train()
        with torch.no_grad():
            parts = framework().batch_parts(model.unpack(runner.train_loader.batch_at(0)))
            model.module.extract_feat(parts["img"])
        for hook in hooks:
            hook.remove()


def _workload(root: Section, extras: Extras, runner: Runner, val_images: int) -> Workload:
    evaluation, per_epoch = root.child(keys().evaluation_schedule), len(runner.train_loader)
    steps = min(runner.total_steps, extras.max_iters or runner.total_steps)
    by_epoch = runner.by_epoch and evaluation.get("by_epoch", True)
    interval = evaluation.get(keys().evaluation_interval, 1) * (per_epoch if by_epoch else 1)
    return Workload(steps, steps // interval * val_images)
