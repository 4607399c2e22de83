"""Check that the run can save its config and its checkpoints, and that they will last."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from odet.checks.context import Context
from odet.config.dump import has_source
from odet.config.keys import keys
from odet.config.sections import Section, flatten
from odet.config.settings import CheckpointFiles, runner_settings
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.distributed.launchers import rank
from odet.flags import on_odps
from odet.storage.odps import bucket


@register_check(
    stage="config",
    codes={
        "off-bucket/run-folder": Code(
            "Under `ODPS=1`, the run folder is not on the bucket, so it is lost with the worker.",
            example="`--work-dir /tmp/run`",
            fix="Choose a folder under `work_dirs/`, which is linked to the bucket.",
        ),
        "off-bucket/not-mounted": Code(
            "Under `ODPS=1`, the bucket is a plain folder on the local disk. This is a note.",
            example="`ODPS_BUCKET=/tmp/bucket`, to try a job on a laptop.",
            fix="For a trial, nothing. On a worker, mount the bucket there.",
        ),
    },
)
def check_run_folder_is_on_bucket(context: Context) -> Iterator[Finding]:
    if not on_odps():
        return
    if not context.run_folder.resolve().is_relative_to((mount := bucket()).resolve()):
        yield Finding(
            "off-bucket/run-folder",
            "warning",
            str(context.run_folder),
            f"The run folder is not on the bucket, {mount}, so it is lost when the worker ends.",
            "Choose a --work-dir under work_dirs/.",
        )
    elif mount.stat().st_dev == Path(mount.anchor).stat().st_dev:
        yield Finding(
            "off-bucket/not-mounted",
            "note",
            str(mount),
            "Nothing is mounted there: it is a folder on this machine's own disk.",
            "That will do for a trial. On a worker, the results would be lost when it ends.",
        )


@register_check(
    stage="config",
    codes={
        "unsavable-setting": Code(
            "A setting is an object that cannot be written as Python, so the config that the run "
            "saves cannot be trained from. This is a note.",
            example="`rule=lambda boxes: boxes[:, 2] > 4`",
            fix="Use plain values, or a class or function that is defined in a module.",
        )
    },
)
def check_config_can_be_saved(context: Context) -> Iterator[Finding]:
    for key, value in flatten(context.config.values):
        if "." in key and not has_source(value):  # A top-level variable does nothing by itself.
            yield Finding(
                "unsavable-setting",
                "note",
                key,
                f"The saved config can hold this {type(value).__name__} only as text, so you "
                "cannot train from that copy.",
                "Use plain values, or a class or function that is defined in a module.",
            )


@register_check(
    stage="config",
    codes={
        "unwritable-folder/real-run": Code(
            "The real run could not write to its folder, or to the `out_dir` of its checkpoints.",
            example='`checkpoint_config = dict(out_dir="/mnt/store")`, with nothing mounted there.',
            fix="Make sure that the real run can write there, or choose another folder.",
        )
    },
    rehearsal_only=True,
)
def check_folders_are_writable(context: Context) -> Iterator[Finding]:
    """It only asks for the permissions, because a rehearsal must leave these folders alone."""
    if rank() != 0:
        return
    for folder in sorted(CheckpointFiles.of(context.run_folder, context.config).folders):
        existing = _nearest_existing(folder)
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            yield Finding(
                "unwritable-folder/real-run",
                "warning",
                str(folder),
                f"{existing} cannot be written.",
                "Make sure that the real run can write there, or choose another folder.",
            )


@register_check(
    stage="config",
    codes={
        "no-checkpoints/never-saved": Code(
            "The config saves neither regular checkpoints nor the best one.",
            example="`checkpoint_config = None`",
            fix="Set `checkpoint_config = dict(interval=1)`, or `evaluation.save_best`.",
        )
    },
)
def check_weights_are_saved(context: Context) -> Iterator[Finding]:
    root = context.config
    if not (root.sections(keys().checkpoint) or root.child(keys().best).get("save_best")):
        message = "The run would save no weights."
        remedy = f"Set {keys().checkpoint} = dict(interval=1)."
        yield Finding("no-checkpoints/never-saved", "warning", keys().checkpoint, message, remedy)


@register_check(
    stage="checkpoint",
    codes={
        "disk-full/checkpoints": Code(
            "The disk has no room for all the checkpoints that the run will keep. This is an "
            "error if not even one fits.",
            example="300 epochs with a checkpoint of 400 MB each, and 50 GB free.",
            fix="Free some space, or set `checkpoint_config.max_keep_ckpts`.",
            is_fatal=True,
        ),
        "disk-full/local-mirror": Code(
            "The local disk has no room for the checkpoints that wait there to be uploaded to the "
            "bucket. This is an error if not even one fits.",
            example="A worker whose `/tmp` is smaller than a few checkpoints.",
            fix="Set `TMPDIR` to a larger local disk.",
            is_fatal=True,
        ),
    },
)
def check_disk_space(context: Context) -> Iterator[Finding]:
    if rank() != 0:
        return
    root, size = context.config, context.checkpoint_bytes
    peak = _peak_checkpoints(root, len(context.runner.train_loader))
    existing = len(CheckpointFiles.of(context.run_folder, root).found())
    yield from _check_room(
        "disk-full/checkpoints",
        Path(root.child(keys().checkpoint).get("out_dir") or context.run_folder),
        size,
        max(peak - existing, min(peak, 1)),
        f"Free some space, or keep fewer checkpoints: {keys().checkpoint}.max_keep_ckpts.",
    )
    if context.runner.is_mirrored:
        # It imports torch, and this package must not.
        from odet.storage.workspace import MAX_PENDING_UPLOADS

        local = Path(tempfile.gettempdir())
        remedy = "They wait there to be uploaded to the bucket. Set TMPDIR to a larger local disk."
        yield from _check_room(
            "disk-full/local-mirror", local, size, MAX_PENDING_UPLOADS + 1, remedy
        )


def _peak_checkpoints(root: Section, steps_per_epoch: int) -> int:
    """The most that the run holds at once. An old one is deleted after its successor is written."""
    runner = runner_settings(root)
    steps = runner.get("max_iters") or runner["max_epochs"] * steps_per_epoch
    count = 0
    for hook in root.sections(keys().checkpoint):
        by_epoch = runner.get("max_epochs") and hook.get("by_epoch", True)
        length = runner["max_epochs"] if by_epoch else steps
        interval, kept = hook.get("interval", -1), hook.get("max_keep_ckpts", -1)
        saves = -(-length // interval) if interval > 0 else 1
        count += min(saves, kept + 1) if kept > 0 else saves
    keeps_best = root.child(keys().best).get("save_best") and not root.get("no_validate")
    count += 4 * bool(keeps_best)  # The old best and the new, and a `best.pth` of each.
    return count + bool(root.get("checkpoint_minutes"))


def _check_room(code: str, folder: Path, size: int, count: int, remedy: str) -> Iterator[Finding]:
    free = _free_bytes(folder)
    if free is not None and free < size * count:
        message = (
            f"{count} checkpoint(s) of {decimal(size)} will need at least {decimal(size * count)}, "
            f"but {decimal(free)} is free."
        )
        yield Finding(code, "error" if free < size else "warning", str(folder), message, remedy)


def _free_bytes(folder: Path) -> int | None:
    """None if that is not known. Some mounts refuse to say, or report no size at all."""
    try:
        usage = shutil.disk_usage(_nearest_existing(folder))
    except OSError:
        return None
    return usage.free if usage.total else None


def _nearest_existing(folder: Path) -> Path:
    return next(filter(os.path.exists, (folder, *folder.absolute().parents)))
