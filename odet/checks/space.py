"""Whether the checkpoints of a run can be written, and will fit, where they go."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from odet.config.outputs import CheckpointFiles
from odet.config.sections import Section
from odet.config.settings import runner_settings
from odet.findings import Finding


def check_writable(run_folder: Path, root: Section) -> list[Finding]:
    """Writes nothing, so that it can ask after folders that a rehearsal must leave alone."""
    remedy = "Make sure that the real run can write there, or choose another folder."
    return [
        Finding("unwritable-folder", "warning", str(folder), f"{found} cannot be written.", remedy)
        for folder in sorted(CheckpointFiles.of(run_folder, root).folders)
        if not ((found := _nearest_existing(folder)).is_dir() and os.access(found, os.W_OK))
    ]


def most_checkpoints(root: Section, steps_per_epoch: int) -> int:
    """How many the run holds at its peak. An old one goes only after its successor is written."""
    runner = runner_settings(root)
    steps = runner.get("max_iters") or runner["max_epochs"] * steps_per_epoch
    count = 0
    for hook in root.sections("checkpoint_config"):
        by_epoch = runner.get("max_epochs") and hook.get("by_epoch", True)
        length = runner["max_epochs"] if by_epoch else steps
        interval, kept = hook.get("interval", -1), hook.get("max_keep_ckpts", -1)
        saves = -(-length // interval) if interval > 0 else 1
        count += min(saves, kept + 1) if kept > 0 else saves
    keeps_best = root.get("evaluation", {}).get("save_best") and not root.get("no_validate")
    return count + 2 * bool(keeps_best) + bool(root.get("checkpoint_minutes"))


def check_run_space(
    run_folder: Path, root: Section, size: int, steps_per_epoch: int
) -> list[Finding]:
    """For checkpoints of `size` bytes, of which the folder may hold some already."""
    held = len(CheckpointFiles.of(run_folder, root).found())
    most = most_checkpoints(root, steps_per_epoch)
    out_dir = root.get("checkpoint_config", {}).get("out_dir")
    return check_space(
        Path(out_dir or run_folder),
        size,
        max(most - held, min(most, 1)),
        "Free some space, or keep fewer checkpoints: checkpoint_config.max_keep_ckpts.",
    )


def check_space(folder: Path, size: int, count: int, remedy: str) -> list[Finding]:
    """An error if not even one fits, a warning if not all do."""
    free = _free_bytes(folder)
    if free is None or free >= size * count:
        return []
    message = (
        f"{count} checkpoint(s) of {decimal(size)} will need at least {decimal(size * count)}, "
        f"but {decimal(free)} is free."
    )
    return [
        Finding("disk-full", "error" if free < size else "warning", str(folder), message, remedy)
    ]


def _nearest_existing(folder: Path) -> Path:
    return next(filter(os.path.exists, (folder, *folder.absolute().parents)))


def _free_bytes(folder: Path) -> int | None:
    with suppress(OSError):
        usage = shutil.disk_usage(_nearest_existing(folder))
        return usage.free if usage.total else None  # Some mounts report no size at all.
    return None
