"""The folder on local disk in which a run on a bucket works."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stage:
    """The local folder of a run. Below `files`, each file has the full path of its bucket twin."""

    folder: Path

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def outbox(self) -> Path:
        return self.folder / "outbox"

    @property
    def failure(self) -> Path:
        return self.folder / "failure.json"

    def local(self, folder: Path) -> Path:
        folder = Path(os.path.realpath(folder))
        return (
            folder if folder.is_relative_to(self.files) else self.files.joinpath(*folder.parts[1:])
        )

    def remote(self, local: Path) -> Path:
        return Path(self.files.anchor) / local.relative_to(self.files)


def signature(file: Path) -> tuple[int, int, int]:
    """Changes whenever the file does."""
    status = file.lstat()
    return status.st_mtime_ns, status.st_size, status.st_ino


def mark_fetched(file: Path) -> None:
    """Mark a local file as being what the bucket has, until it is changed or renamed."""
    os.utime(file, ns=(0, _fetched_time(file)))


def is_as_fetched(file: Path) -> bool:
    return file.lstat().st_mtime_ns == _fetched_time(file)


def _fetched_time(file: Path) -> int:
    return zlib.crc32(os.fsencode(file)) % 2**28 * 10**9  # A whole second of the 1970s.
