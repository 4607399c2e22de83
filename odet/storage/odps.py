"""Use a storage bucket as a cluster job's disk."""

import logging
import os
import sys
from pathlib import Path

from odet.diagnostics.findings import OdetError
from odet.distributed.launchers import rank
from odet.flags import on_odps
from odet.framework import setup
from odet.storage.mount import retried

_DEFAULT_BUCKET = "/data/oss_bucket_0"
_LINKS = {"data": "", "pretrained": "ckpts", "work_dirs": "work_dirs"}


def odps_init() -> None:
    """Link `data`, `pretrained` and `work_dirs` to the bucket, and switch `ODPS` on.

    A name that exists is left alone. Mounts cannot append, so from here on `TextLoggerHook` writes
    its JSON log only in a run that has a local mirror.
    """
    bucket()  # A missing one is reported before the slow import.
    setup()
    link_bucket()


def link_bucket() -> None:
    """The same, for odet's own commands. Their config decides which framework is imported."""
    root = bucket()
    os.environ["ODPS"] = "1"
    # The project may need a todd that has no such logger.
    logger = getattr(sys.modules.get("todd"), "logger", None) or logging.getLogger("odet")

    # Nothing can be made below a link that points nowhere.
    retried(lambda: (root / "work_dirs").mkdir(exist_ok=True), root, at_start=True)
    for name, inside in _LINKS.items():
        target = root / inside
        try:
            Path(name).symlink_to(target, target_is_directory=True)
        except FileExistsError:
            if rank() == 0 and Path(name).resolve() != target.resolve():
                logger.info("Left %s alone: it exists.", name)
        except OSError as error:
            raise OdetError(
                f"Linking {name} to {target} failed: {error.strerror}.",
                code="unwritable-folder",
                where=str(error.filename2 or error.filename),
                remedy="Run from a writable folder.",
            ) from error
        else:
            logger.info("Linked %s to %s.", name, target)


def bucket() -> Path:
    path = Path(os.environ.get("ODPS_BUCKET") or _DEFAULT_BUCKET).absolute()
    if not os.path.isdir(path):  # noqa: PTH112 - `is_dir` raises on a dead mount
        raise OdetError(
            "The bucket is not mounted here.",
            code="missing-bucket",
            where=str(path),
            remedy="Mount it, or set ODPS_BUCKET to where it is mounted.",
        )
    return path


def on_bucket(work_dir: Path) -> Path:
    """Under ODPS, send `work_dirs/...` to the bucket, even if a real folder has that name."""
    if on_odps() and work_dir.parts[:1] == ("work_dirs",):
        return bucket() / work_dir
    return work_dir
