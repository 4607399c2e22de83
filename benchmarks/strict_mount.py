"""A real bucket mount on this machine: rclone with its cache off, over a local folder."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def why_no_mount() -> str | None:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "there is no FUSE: /dev/fuse cannot be opened"
    missing = [program for program in ("fusermount3", "rclone") if not shutil.which(program)]
    return f"a FUSE mount needs {' and '.join(missing)}" if missing else None


@contextmanager
def strict_mount(backing: Path, point: Path, *options: str) -> Iterator[Path]:
    """It refuses to append, to seek and write, and to link. Raises `OSError` if it cannot mount."""
    if reason := why_no_mount():
        raise OSError(reason)
    for folder in (backing, point):
        folder.mkdir(exist_ok=True)
    log = point.with_name(f"{point.name}.log")
    command = ["rclone", "mount", str(backing), str(point), "--vfs-cache-mode", "off", *options]
    with subprocess.Popen([*command, "--config=", "--log-file", str(log)]) as rclone:
        try:
            while not point.is_mount():
                if rclone.poll() is not None:
                    raise OSError(f"FUSE does not work here: {log.read_text().strip()}")
                time.sleep(0.05)
            yield point
        finally:
            subprocess.run(["fusermount3", "-uz", str(point)], capture_output=True)
            rclone.terminate()
