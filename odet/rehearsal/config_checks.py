"""The `config` stage: all that the debug flags would hide, on the config as written."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from odet.checks.config import check_savable, require_trainable
from odet.checks.datasets import require_class_lists
from odet.checks.settings import check_settings
from odet.checks.source import check_source
from odet.checks.space import check_writable
from odet.cluster.devices import choose_device
from odet.cluster.odps import check_on_bucket
from odet.cluster.ranks import is_main
from odet.config.load import Loaded
from odet.config.sections import Section
from odet.config.settings import scale_learning_rate
from odet.engine.build import build_evaluation, build_optimizer_hook
from odet.engine.datasets import used_splits
from odet.findings import Finding, OdetError, UsageError
from odet.rehearsal.faults import Faults
from odet.runs.folder import RunFolder
from odet.runs.options import Options
from odet.runs.start import require_room

_NO_CHECKPOINTS = Finding(
    "no-checkpoints",
    "warning",
    "checkpoint_config",
    "The real run would save no weights.",
    "Set checkpoint_config = dict(interval=1).",
)


def check_config(
    loaded: Loaded, root: Section, run_folder: Path, options: Options, faults: Faults
) -> None:
    """`root` records what changes. Raises if nothing further can be built."""
    cfg = loaded.cfg
    faults.note([*loaded.findings, *check_settings(loaded, options.world_size)])
    faults.note(check_source(root, options.world_size))
    require_trainable(root, used_splits(cfg))
    require_class_lists(root, used_splits(cfg))
    scale_learning_rate(root, options.world_size or 1)
    with faults.tolerated():
        build_optimizer_hook(cfg, choose_device(options.device))
    if not cfg.get("no_validate"):
        with faults.tolerated():
            build_evaluation(cfg, DataLoader(TensorDataset(torch.empty(0))))
    faults.note(check_on_bucket(run_folder) + check_savable(cfg))
    if is_main():
        faults.note(check_writable(run_folder, root) + _check_room(run_folder, root, options))
    if not (root.sections("checkpoint_config") or root.get("evaluation", {}).get("save_best")):
        faults.note([_NO_CHECKPOINTS])


def _check_room(run_folder: Path, root: Section, options: Options) -> list[Finding]:
    try:
        require_room(RunFolder(run_folder, root), root, overwrite=options.overwrite)
    except UsageError:
        raise
    except OdetError as refusal:
        return [replace(refusal.finding, severity="note")]
    return []
