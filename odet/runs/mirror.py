"""Work on local disk for a run folder on a bucket, and have the results published."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from odet.cluster import mount, publisher
from odet.cluster.launchers import rank
from odet.cluster.outbox import Outbox
from odet.cluster.publisher import POLL_SECONDS
from odet.cluster.signals import children_shielded
from odet.cluster.spawn import child_environment
from odet.cluster.stage import Stage, is_as_fetched, signature
from odet.config.outputs import CheckpointFiles
from odet.engine.checkpoints import Checkpoint
from odet.findings import Finding, OdetError
from odet.runs.fetching import fetch_earlier_files
from odet.runs.files import claimed
from odet.runs.result_file import RESULT_FILE
from odet.runs.workspace import Workspace

BACKLOG = 4
"""The most checkpoints that wait on local disk for the bucket."""


class Mirror(Workspace):
    """A run folder on a bucket, with a twin on local disk that the run treats as its own.

    A checkpoint that is safe on the bucket is only a link in the twin, so that hooks still find it.
    """

    def __init__(self, folder: Path, checkpoints: CheckpointFiles, stage: Stage) -> None:
        self._folder, self._stage, self._outbox = folder, stage, Outbox(stage.outbox)
        self.twin = cache(stage.local)  # It asks the mount, which may be away later.
        self._result = self.local(folder) / RESULT_FILE
        self._checkpoints = checkpoints
        self._twins = replace(checkpoints, folders=frozenset(map(self.local, checkpoints.folders)))
        self._posted: dict[Path, tuple[int, int, int]] = {}
        self._noted: set[Path] = set()

    @contextmanager
    def publishing(self) -> Iterator[None]:
        fetch_earlier_files(self._folder, self._checkpoints, self._stage)
        folders = "|".join(re.escape(str(folder)) for folder in self._twins.folders)
        in_parcels = f"({folders})/({self._twins.names.pattern})|{re.escape(str(self._result))}"
        arguments = (os.getpid(), self._stage.folder, self._folder.absolute(), in_parcels)
        with children_shielded():
            self._publisher = subprocess.Popen(
                [sys.executable, "-P", "-m", publisher.__name__, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                env=os.environ | child_environment(),
            )
        try:
            yield
        finally:
            self._publisher.kill()
            self._publisher.wait()

    def open_checkpoint(self, name: str | Path) -> Checkpoint:
        file = Path(name).expanduser()
        if "://" in str(name) or not mount.retried(file.is_file, file):
            return Checkpoint.read(name)
        copy = self._stage.folder / f"fetched{file.suffix}"
        try:
            mount.retried(lambda: mount.copy(file, copy), file)
            return replace(Checkpoint.read(copy, verify=True), name=str(name))
        except OdetError as error:
            raise OdetError.of(replace(error.finding, where=str(name))) from error.__cause__
        finally:
            copy.unlink(missing_ok=True)  # Its tensors stay mapped for as long as they are needed.

    def copy(self, source: Path, target: Path) -> None:
        mount.put(source, target)

    def move(self, source: Path, target: Path) -> None:
        self.copy(source, target)
        self.remove(source)

    def remove(self, file: Path) -> None:
        mount.remove(file)
        (self.local(file.parent) / file.name).unlink(missing_ok=True)

    def note_checkpoints(self) -> None:
        self._noted |= self._twins.found()

    def wait_for_room(self) -> None:
        while self._outbox.checkpoints_waiting() + len(self._unposted()) >= BACKLOG:
            if self._outbox.is_empty():
                break
            self._wait_a_moment()
        self._evict_published()

    def publish(self, *, wait: bool = False) -> None:
        self._raise_if_failed()
        records = [self._result] if self._result.is_file() and self._is_new(self._result) else []
        if not (records or wait or self._noted):
            return
        # Only what a save has deleted goes from the bucket, never what a cleaner of /tmp has.
        superseded = self._noted - self._twins.found()
        checkpoints = self._unposted()
        self._outbox.post(
            {self._stage.remote(file): file for file in checkpoints},
            {self._stage.remote(file): file for file in records},
            [self._stage.remote(file) for file in superseded],
            wants_all_files=wait,
        )
        self._posted |= {file: signature(file) for file in checkpoints + records}
        self._noted = set()
        while wait and not self._outbox.is_empty():
            self._wait_a_moment()
        self._evict_published()

    def _unposted(self) -> list[Path]:
        """In the order of saving: a checkpoint may name the best one before it."""
        files = (file for file in self._twins.found() if not file.is_symlink())
        return sorted(filter(self._is_new, files), key=signature)

    def _is_new(self, file: Path) -> bool:
        return signature(file) != self._posted.get(file) and not is_as_fetched(file)

    def _evict_published(self) -> None:
        for file in self._twins.found() & self._posted.keys():
            # The outbox's hard link to it goes once it is safe.
            if signature(file) == self._posted[file] and file.stat().st_nlink == 1:
                file.unlink()
                file.symlink_to(self._stage.remote(file))

    def _wait_a_moment(self) -> None:
        self._raise_if_failed()
        time.sleep(POLL_SECONDS)

    def _raise_if_failed(self) -> None:
        if (status := self._publisher.poll()) is None:
            return
        if self._stage.failure.is_file():
            raise OdetError.of(Finding(**json.loads(self._stage.failure.read_text())))
        raise OdetError(
            f"The process that writes to the bucket has ended, with status {status}.",
            code="storage-failed",
            where=str(self._folder),
            remedy="Start the job again.",
        )


@contextmanager
def mirrored(folder: Path, checkpoints: CheckpointFiles) -> Iterator[Mirror]:
    """Leaving the block publishes all that is left, or raises."""
    with _stage_for(folder) as stage, (mirror := Mirror(folder, checkpoints, stage)).publishing():
        try:
            yield mirror
        finally:
            _publish_the_rest(mirror, folder, stage)


def _publish_the_rest(mirror: Mirror, folder: Path, stage: Stage) -> None:
    try:
        mirror.publish(wait=True)
    except OdetError as error:
        kept = Path(tempfile.mkdtemp(prefix="odet-unpublished-"))
        stage.files.rename(kept / stage.files.name)
        message = f"{error.finding.message}\nThis worker's copy is in {Stage(kept).local(folder)}."
        raise OdetError.of(replace(error.finding, message=message)) from None


@contextmanager
def _stage_for(folder: Path) -> Iterator[Stage]:
    """A new local folder. Mounts have no locks, so the claim is made beside it."""
    owner = repr((os.path.expanduser("~"), folder.resolve(), rank()))  # noqa: PTH111 - never raises
    lock = Path(tempfile.gettempdir(), f"odet-{hashlib.sha256(owner.encode()).hexdigest()[:12]}")
    mount.make_writable_folder(lock)
    with ExitStack() as undo:
        undo.enter_context(claimed(lock, shown_as=folder))
        undo.callback(shutil.rmtree, lock, ignore_errors=True)
        for left_by_a_kill in lock.parent.glob(f"{lock.name}-*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        stage = tempfile.TemporaryDirectory(prefix=f"{lock.name}-", ignore_cleanup_errors=True)
        yield Stage(Path(undo.enter_context(stage)).resolve())
