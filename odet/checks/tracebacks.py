"""Find the first cause of a crash, and the user's own code in it."""

import re
import site
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from odet.data.loading_errors import PICTURE_NOTE

_LIBRARY_FOLDERS = tuple(
    Path(folder).resolve()
    for folder in (
        str(Path(__file__).parents[1]),
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
# A loader worker's traceback reaches the main process as text in the error's message.
_WORKER_TRACEBACK = "\nOriginal Traceback (most recent call last):\n"
_FRAME_TEXT = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)


def is_users_file(file: str) -> bool:
    path = Path(file).resolve()
    return path.is_file() and not any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def place(file: str, line: int | None) -> str:
    """From the working directory, if the file is under it."""
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else file}:{line}"


def first_cause(error: BaseException) -> BaseException:
    return _links(error)[-1]


def _links(error: BaseException) -> list[BaseException]:
    """An error and what it stands for: MMCV re-raises one for each component it was inside."""
    frames = _frames(error)
    if error.__context__ is not None and frames and frames[-1].name == "build_from_cfg":
        return [error, *_links(error.__context__)]
    return [error]


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def describe(error: BaseException) -> str:
    """The error's type and message, without any traceback."""
    text = str(error)
    if _WORKER_TRACEBACK in text:
        lines = text.rpartition(_WORKER_TRACEBACK)[2].splitlines()
        return "\n".join(
            line for line in lines if line and not line.startswith((" ", PICTURE_NOTE))
        )
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def frames_of(error: BaseException) -> list[traceback.FrameSummary]:
    """Every frame that the error passed, outermost first, a loader worker's included."""
    passed = (frame for link in _links(error) for frame in _frames(link))
    frames = [frame for frame in passed if frame.name != "__torch_function__"]  # Only a relay.
    cause = first_cause(error)
    if isinstance(cause, SyntaxError) and cause.filename:
        frames.append(traceback.FrameSummary(cause.filename, cause.lineno, "<module>"))
    worker_text = str(cause).partition(_WORKER_TRACEBACK)[2]
    for file, line, name in _FRAME_TEXT.findall(worker_text):
        frames.append(traceback.FrameSummary(file, int(line), name))
    return frames


def up_to_users_frame(error: BaseException) -> TracebackType | None:
    """The traceback cut off at the user's innermost frame, which is where a debugger opens."""
    entries = [entry for link in _links(error) for entry in _entries(link.__traceback__)]
    files = [entry.tb_frame.f_code.co_filename for entry in entries]
    last = max((i for i, file in enumerate(files) if is_users_file(file)), default=len(files) - 1)
    shortened = None
    for entry in reversed(entries[: last + 1]):
        shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return shortened


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next
