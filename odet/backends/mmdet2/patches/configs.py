"""Teach MMCV's `Config` the `mmdet::` prefix, and to say where a file went wrong."""

import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mmcv import Config
from mmcv.utils import config

from odet.config.files import (
    check_syntax,
    locate,
    locate_base,
    short_name,
    zoo_folder,
    zoo_substitute,
)
from odet.diagnostics.findings import OdetError
from odet.diagnostics.user_code import place
from odet.framework import ParsedFile
from odet.project.notes import add_note
from odet.project.sources import script_for_mmdetection_3

_stock_read = Config._file2dict
_being_read: list[Path] = []
_recordings: list[list[ParsedFile]] = []


def install() -> None:
    Config._file2dict = staticmethod(_read)
    # The stock check rejects a BOM and drops the line number.
    Config._validate_py_syntax = staticmethod(check_syntax)
    # After an error, MMCV's temporary file outlives its folder, and deleting it prints a traceback.
    config.tempfile = SimpleNamespace(
        TemporaryDirectory=tempfile.TemporaryDirectory,
        NamedTemporaryFile=partial(tempfile.NamedTemporaryFile, delete=False),
    )


@contextmanager
def recording() -> Iterator[list[ParsedFile]]:
    """Collects the files that are read inside, each with its own bases."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _read(filename: str, use_predefined_variables: bool = True) -> tuple[dict[str, Any], str]:
    """Read one file. MMCV calls this again for each of the file's bases."""
    path = _locate_base(filename) if _being_read else locate(_in_a_checkout(filename))
    search_path = list(sys.path)
    _being_read.append(path)
    try:
        with recording() as bases:
            values, text = _stock_read(str(path), use_predefined_variables)
    except OdetError:
        raise
    except Exception as error:
        sys.path[:] = search_path  # MMCV leaves its temporary folder there.
        raise OdetError(
            f"{type(error).__name__}: {error}",
            code="bad-config",
            where=f"{path}{_line_suffix(error)}",
            remedy=_remedy_for_unreadable(),
        ) from error
    finally:
        _being_read.pop()
    if _recordings:
        _recordings[-1].append(ParsedFile(path, values, bases))
    return values, text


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
    # MMCV runs a temporary copy of the file, whose lines are numbered like the original's.
    frames = traceback.extract_tb(error.__traceback__)
    return next((f":{frame.lineno}" for frame in frames if frame.name == "<module>"), "")


def _remedy_for_unreadable() -> str:
    if script := script_for_mmdetection_3():
        return (
            f"{place(str(script))} uses MMEngine, so this config may be for MMDetection 3. "
            "odet runs those of MMDetection 2."
        )
    return "Correct the config."
