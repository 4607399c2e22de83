"""Fill a run folder's local twin with what earlier attempts left on the bucket."""

import re
from functools import partial
from pathlib import Path

from odet.cluster import mount
from odet.cluster.ranks import is_main
from odet.cluster.stage import Stage, mark_fetched
from odet.config.outputs import CheckpointFiles
from odet.config.settings import DEBUG_FOLDER, REPLACED_PREFIX

_LARGEST_COPIED = 64 * 2**20


def fetch_earlier_files(folder: Path, checkpoints: CheckpointFiles, stage: Stage) -> None:
    """Copy them, so that a hook that appends loses nothing. Link those that are large."""
    stage.local(folder).mkdir(parents=True)
    listing = partial(mount.retried, partial(_earlier_files, folder, checkpoints), folder)
    files = listing()
    if is_main() and [file for file in files if mount.finish_replacing(file)]:
        files = listing()
    for file in files:
        mount.retried(partial(_fetch, file, checkpoints.names, stage), file)


def _earlier_files(folder: Path, checkpoints: CheckpointFiles) -> set[Path]:
    files = {
        file
        for holder in checkpoints.folders
        for file in _entries(holder)
        if checkpoints.names.search(file.name)  # Their spares too.
    }
    for entry in _entries(folder):
        if entry.name != DEBUG_FOLDER and not entry.name.startswith(REPLACED_PREFIX):
            files.update(entry.rglob("*") if entry.is_dir() else [entry])
    return {file for file in files if file.is_file()}


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _fetch(file: Path, checkpoint_names: re.Pattern[str], stage: Stage) -> None:
    twin = stage.local(file.parent) / file.name
    twin.parent.mkdir(parents=True, exist_ok=True)
    # Rank 0 may be at work already, and two names may lead to one folder.
    if not file.exists() or twin.is_symlink():
        return
    is_checkpoint = checkpoint_names.fullmatch(file.name) or file.suffix == ".pth"
    if is_checkpoint or file.stat().st_size > _LARGEST_COPIED:
        twin.symlink_to(stage.remote(twin))
    else:
        mount.copy(file, twin)
        mark_fetched(twin)
