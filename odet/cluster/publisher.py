"""The process that carries a run's files from local disk to the bucket.

It is no thread, because a forked loader worker would inherit the file being written, and some
mounts take that worker's exit for the end of the file.
"""

import errno
import json
import os
import re
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path

from odet.cluster import mount
from odet.cluster.outbox import Outbox, Parcel
from odet.cluster.signals import end_with_parent
from odet.cluster.stage import Stage, is_as_fetched, signature
from odet.findings import OdetError

POLL_SECONDS = 0.05

_SWEEP_SECONDS = 5
# A large log is copied whole each time, which must not take more than this share of the time.
_SWEEP_SHARE = 0.1


class Publisher:
    """Publishes parcels as they come, and sweeps up all other files as they change."""

    def __init__(self, stage: Stage, run_folder: Path, in_parcels: re.Pattern[str]) -> None:
        self._stage, self._run_folder, self._in_parcels = stage, run_folder, in_parcels
        self._swept: dict[Path, tuple[int, int, int]] = {}
        self._next_sweep = 0.0

    def serve(self) -> None:
        outbox = Outbox(self._stage.outbox)
        mount.make_folder(self._run_folder)
        while True:
            parcels = outbox.parcels()
            # Files go first: a resumed run will not write again what came before its checkpoint.
            is_asked = any(parcel.checkpoints or parcel.wants_all_files for parcel in parcels)
            if is_asked or time.monotonic() > self._next_sweep:
                self._sweep()
            self._publish(parcels)
            for parcel in parcels:
                parcel.discard()
            time.sleep(POLL_SECONDS)

    def _publish(self, parcels: list[Parcel]) -> None:
        """Bring the bucket to the last parcel's state, in an order that a kill cannot harm."""
        checkpoints: dict[Path, Path] = {}
        records: dict[Path, Path] = {}
        superseded: set[Path] = set()
        for parcel in parcels:
            checkpoints |= parcel.checkpoints
            records |= parcel.records
            superseded = superseded.difference(parcel.checkpoints).union(parcel.superseded)
        for target, file in (checkpoints | records).items():
            # A checkpoint that is sent may name a best one as its own, so none is skipped.
            if target not in superseded or target.name.startswith("best_"):
                self._put(file, target)
            file.unlink()  # At once, since the run may be waiting for this place in the backlog.
        for target in superseded:
            mount.remove(target)

    def _sweep(self) -> None:
        started = time.monotonic()
        snapshot = self._stage.folder / "snapshot"  # The file itself may grow while it is verified.
        for folder, _, names in os.walk(self._stage.files):
            for file in (Path(folder, name) for name in names):
                if file.suffix == ".partial" or self._in_parcels.fullmatch(str(file)):
                    continue
                try:
                    seen = signature(file)
                    if seen == self._swept.get(file) or is_as_fetched(file):
                        continue
                    if file.is_symlink() or not file.is_file():
                        continue
                    mount.copy(file, snapshot)
                except FileNotFoundError:
                    continue
                self._put(snapshot, self._stage.remote(file))
                self._swept[file] = seen
        now = time.monotonic()
        self._next_sweep = now + max(_SWEEP_SECONDS, (now - started) / _SWEEP_SHARE)

    def _put(self, file: Path, target: Path) -> None:
        mount.retried(lambda: self._make_folder_for(target), self._run_folder)
        mount.put(file, target)

    def _make_folder_for(self, target: Path) -> None:
        # Made anew, it would be in the bare mount point, on the worker's own disk.
        if not self._run_folder.is_dir():
            raise OSError(errno.ENOENT, "The run folder is gone; the bucket may be unmounted")
        target.parent.mkdir(parents=True, exist_ok=True)


def main() -> int:
    parent, folder, run_folder, in_parcels = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C, the run still has files to send.
    end_with_parent(int(parent), is_shielded=True)
    stage = Stage(Path(folder))
    try:
        Publisher(stage, Path(run_folder), re.compile(in_parcels)).serve()
    except OdetError as error:
        stage.failure.write_text(json.dumps(asdict(error.finding)))
    return 1


if __name__ == "__main__":
    sys.exit(main())
