"""Claim a folder, and write the small files of a run."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from odet.cluster.mount import delivered
from odet.findings import OdetError
from odet.storage import written_whole


@contextmanager
def claimed(folder: Path, shown_as: Path | None = None) -> Iterator[None]:
    """Keep other runs out of a folder. The claim ends with the process, however that ends."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OdetError(
                "Another run is using the folder right now.",
                code="folder-in-use",
                where=str(shown_as or folder),
                remedy="Wait for it to end, or choose another --work-dir.",
            ) from None
        except OSError:
            pass  # Many network file systems and bucket mounts have no locks.
        yield
    finally:
        with suppress(OSError):  # Closing is not enough while a forked worker lives.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with written_whole(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False, default=str) + "\n")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write one file that belongs at `path`, which may be on a bucket."""
    with delivered(path.parent) as folder:
        yield folder / path.name
