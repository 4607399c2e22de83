"""Where a rehearsal writes, and what it leaves there."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from odet.cluster.ranks import is_main
from odet.config.outputs import CheckpointFiles
from odet.config.sections import Section
from odet.config.settings import DEBUG_FOLDER
from odet.runs.folder import workspace_for
from odet.runs.workspace import Workspace

LOG_FILE = "rehearsal.log"
_APART = "rehearsal"


@contextmanager
def debug_workspace(run_folder: Path, root: Section) -> Iterator[tuple[Workspace, Path]]:
    """With the folder that this rank writes in. On a bucket, it works as the real run will."""
    if not is_main():
        with tempfile.TemporaryDirectory(prefix="odet-") as scratch:
            yield Workspace(), Path(scratch)
        return
    folder = run_folder / DEBUG_FOLDER
    places = frozenset((folder, folder / _APART))
    checkpoints = replace(CheckpointFiles.of(folder, root), folders=places)
    with workspace_for(folder, checkpoints) as workspace:
        yield workspace, workspace.local(folder)


@contextmanager
def without_leftovers(folder: Path, saved: set[Path]) -> Iterator[Path]:
    """The runner's work folder. In the end its new checkpoints go, such as those in `saved`."""
    if any(folder.glob("*.pth")):  # They are a run's with debug flags, and must stay.
        folder /= _APART
    earlier = set(folder.rglob("*.pth"))
    (folder / f"{LOG_FILE}.json").unlink(missing_ok=True)
    try:
        yield folder
    finally:
        inside = {file for file in saved if file.is_relative_to(folder.absolute())}
        for file in (set(folder.rglob("*.pth")) - earlier) | inside:
            file.unlink(missing_ok=True)
