"""Read a crash: its first cause, its frames, and the image that was being loaded."""

import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from odet.diagnostics.statements import Statement
from odet.diagnostics.user_code import is_installed, is_user_file, place

logger = logging.getLogger("odet")
logger.addHandler(logging.NullHandler())

# A loader worker's traceback reaches the main process as text in the error's message.
_WORKER_TRACEBACK = "\nOriginal Traceback (most recent call last):\n"
_FRAME_TEXT = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)

_VIRTUAL_GPU = str(Path(__file__).parents[1] / "virtual_gpu")
_CHECKS = str(Path(__file__).parents[1] / "checks")
_TORCHS_FORWARDERS = (
    *("__torch_function__", "handle_torch_function", "_get_item", "_set_item"),
    *("_call_impl", "_wrapped_call_impl"),
)

IMAGE_NOTE = "While loading the image "
_NOTED = re.compile(rf"^{IMAGE_NOTE}(.+)$", re.MULTILINE)


class ExitError(Exception):
    """Code of the experiment has called `sys.exit`."""


def as_fault(error: Exception | SystemExit) -> Exception:
    """An exit as an ordinary error, raised at the same place."""
    if isinstance(error, Exception):
        return error
    return ExitError(f"sys.exit({error.code!r}) ends the run").with_traceback(error.__traceback__)


def first_cause(error: BaseException) -> BaseException:
    """The error that was raised first, without the framework's wrappers."""
    return _chain(error)[-1]


def _chain(error: BaseException) -> list[BaseException]:
    """An error and its causes. MMCV raises it anew for each component that was being built."""
    frames = _frames(error)
    if error.__context__ is not None and frames and frames[-1].name == "build_from_cfg":
        return [error, *_chain(error.__context__)]
    return [error]


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def describe(error: BaseException) -> str:
    """The error's type and message, without any traceback."""
    text = str(error)
    if _WORKER_TRACEBACK in text:
        lines = text.rpartition(_WORKER_TRACEBACK)[2].splitlines()
        return "\n".join(line for line in lines if line and not line.startswith((" ", IMAGE_NOTE)))
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def frames_of(error: BaseException) -> list[traceback.FrameSummary]:
    """Every frame that the error passed, outermost first, a loader worker's included."""
    passed = (frame for link in _chain(error) for frame in _frames(link))
    frames = [frame for frame in passed if not _only_forwards(frame.filename, frame.name)]
    cause = first_cause(error)
    if isinstance(cause, SyntaxError) and cause.filename:
        frames.append(traceback.FrameSummary(cause.filename, cause.lineno, "<module>"))
    worker_text = str(cause).partition(_WORKER_TRACEBACK)[2]
    for file, line, name in _FRAME_TEXT.findall(worker_text):
        frames.append(traceback.FrameSummary(file, int(line), name))
    return frames


def statements_of(error: BaseException) -> list[Statement]:
    """Where each frame stood, outermost first. A loader worker's frames are gone."""
    passed = (one for link in _chain(error) for one in traceback.walk_tb(link.__traceback__))
    return [
        Statement(frame, line)
        for frame, line in passed
        if not _only_forwards(frame.f_code.co_filename, frame.f_code.co_name)
    ]


def _only_forwards(file: str, function: str) -> bool:
    is_a_probe = file.startswith(_CHECKS) and function == "_observed_call"
    return file.startswith(_VIRTUAL_GPU) or is_a_probe or function in _TORCHS_FORWARDERS


def blamed_frame(error: BaseException) -> traceback.FrameSummary:
    """The innermost frame of the user's code or, if there is none, of any code.

    The project's own files come before installed ones, which may be a library that odet does not
    know.
    """
    frames = frames_of(error)
    users = [frame for frame in frames if is_user_file(frame.filename)]
    return ([frame for frame in users if not is_installed(frame.filename)] or users or frames)[-1]


def place_of_crash(error: BaseException) -> str:
    frame = blamed_frame(error)
    return place(frame.filename, frame.lineno)


def log_traceback(title: str = "Crashed.") -> None:
    """Put the error that is being handled in the log file. The terminal gets a finding instead."""
    logger.critical(title, exc_info=True, extra={"file_only": True})


def up_to_users_frame(error: BaseException) -> TracebackType | None:
    """The traceback cut off at the user's innermost frame, which is where a debugger opens."""
    entries = [entry for link in _chain(error) for entry in _entries(link.__traceback__)]
    files = [entry.tb_frame.f_code.co_filename for entry in entries]
    last = max((i for i, file in enumerate(files) if is_user_file(file)), default=len(files) - 1)
    shortened = None
    for entry in reversed(entries[: last + 1]):
        shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return shortened


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


@contextmanager
def naming_the_image() -> Iterator[None]:
    """Add the image's file to any error as a note, which survives the way out of a worker."""
    try:
        yield
    except Exception as error:
        if image := _in_frames(error):
            error.add_note(f"{IMAGE_NOTE}{image}")
        raise


def image_in(error: BaseException) -> str | None:
    """The file of the image that was being loaded, here or in a worker, if one was."""
    noted = _NOTED.search("\n".join((*getattr(error, "__notes__", ()), str(error))))
    return noted[1] if noted else _in_frames(error)


def _in_frames(error: BaseException) -> str | None:
    # The innermost: further out is the image that was redrawn, or that a mosaic began with.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(filter(None, map(_in_frame, reversed(frames))), None)


def _in_frame(frame: FrameType) -> str | None:
    names = frame.f_locals
    # Transforms call a sample what they like. Of several, the last is the one being mixed in.
    samples = [value for value in names.values() if type(value) is dict and "img_info" in value]
    if samples:
        return _file(samples[-1].get("img_prefix"), samples[-1]["img_info"])
    samples = [value for value in names.values() if type(value) is dict and "img_path" in value]
    if samples and "sample_idx" in samples[-1]:  # As MMDetection 3 has them.
        return samples[-1]["img_path"]
    if frame.f_code.co_name == "prepare_train_img":  # It reads annotations before it has a sample.
        return _file(getattr(names.get("self"), "img_prefix", None), names.get("img_info"))
    return None


def _file(prefix: Any, info: Any) -> str | None:
    if not isinstance(info, dict) or "filename" not in info:
        return None
    return os.path.join(str(prefix or ""), str(info["filename"]))  # noqa: PTH118 - may be a URL
