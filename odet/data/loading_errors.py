"""Find the picture that a pipeline was working on when it raised."""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

PICTURE_NOTE = "While loading the picture "
_NOTED = re.compile(rf"^{PICTURE_NOTE}(.+)$", re.MULTILINE)


@contextmanager
def naming_the_picture() -> Iterator[None]:
    """Note it on any error. Frames do not leave a loader worker, but a note does."""
    try:
        yield
    except Exception as error:
        if picture := _in_frames(error):
            error.add_note(f"{PICTURE_NOTE}{picture}")
        raise


def picture_in(error: BaseException) -> str | None:
    """The file of the picture that was being loaded, here or in a worker, if one was."""
    noted = _NOTED.search("\n".join((*getattr(error, "__notes__", ()), str(error))))
    return noted[1] if noted else _in_frames(error)


def _in_frames(error: BaseException) -> str | None:
    # The innermost: further out is the picture that was redrawn, or that a mosaic began with.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(filter(None, map(_in_frame, reversed(frames))), None)


def _in_frame(frame: FrameType) -> str | None:
    names = frame.f_locals
    # Transforms call a sample what they like. Of several, the last is the one being mixed in.
    samples = [value for value in names.values() if type(value) is dict and "img_info" in value]
    if samples:
        return _file(samples[-1].get("img_prefix"), samples[-1]["img_info"])
    if frame.f_code.co_name == "prepare_train_img":  # It reads annotations before it has a sample.
        return _file(getattr(names.get("self"), "img_prefix", None), names.get("img_info"))
    return None


def _file(prefix: Any, info: Any) -> str | None:
    if not isinstance(info, dict) or "filename" not in info:
        return None
    return os.path.join(str(prefix or ""), str(info["filename"]))  # noqa: PTH118 - may be a URL
