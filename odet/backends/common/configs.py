"""Read config files with odet's prefixes, record their bases, and say where one went wrong."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from odet.config.files import (
    locate,
    locate_base,
    short_name,
    zoo_folder,
    zoo_substitute,
)
from odet.config.sections import plain
from odet.diagnostics.findings import OdetError
from odet.diagnostics.user_code import place
from odet.framework import ParsedFile
from odet.project.notes import add_note

_being_read: list[Path] = []
_recordings: list[list[ParsedFile]] = []


@contextmanager
def recording() -> Iterator[list[ParsedFile]]:
    """Collects the files that are read inside, each with its own bases."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def read_file(
    stock_read: Callable[..., Any], filename: str, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    """Read one file. The framework calls this again for each of the file's bases."""
    path = _locate_base(filename) if _being_read else locate_config(filename)
    search_path = list(sys.path)
    _being_read.append(path)
    try:
        with recording() as bases:
            values, *more = stock_read(str(path), *args, **kwargs)
    except OdetError:
        raise
    except Exception as error:
        sys.path[:] = search_path  # MMCV leaves its temporary folder there.
        raise OdetError(
            f"{type(error).__name__}: {error}",
            code="bad-config",
            where=f"{path}{_line_suffix(error)}",
            remedy="Correct the config.",
        ) from error
    finally:
        _being_read.pop()
    if _recordings:
        _recordings[-1].append(ParsedFile(path, plain(values), bases))
    return values, *more


def locate_config(filename: str) -> Path:
    return locate(_in_a_checkout(filename))


def _in_a_checkout(filename: str) -> str:
    """The zoo names a teacher's config by its path in MMDetection's repository."""
    path = Path(filename)
    if path.parts[:1] != ("configs",) or path.exists():
        return filename
    in_zoo = zoo_folder().parent / path
    return str(in_zoo) if in_zoo.is_file() else filename


def _locate_base(filename: str) -> Path:
    if in_zoo := zoo_substitute(filename):
        message = f"{os.path.normpath(filename)} is not there, so {short_name(in_zoo)} is used."
        remedy = "To use another release's file, put a checkout of MMDetection at that place."
        add_note("base-from-zoo", f"{place(str(_being_read[-1]))}: _base_", message, remedy)
    return locate_base(filename, _being_read)


def _line_suffix(error: Exception) -> str:
    # The framework runs a copy of the file, whose lines are numbered like the original's.
    frames = traceback.extract_tb(error.__traceback__)
    return next((f":{frame.lineno}" for frame in frames if frame.name == "<module>"), "")
