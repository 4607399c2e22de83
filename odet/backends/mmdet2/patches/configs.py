"""Teach MMCV's `Config` the `mmdet::` prefix, and to say where a file went wrong."""

import tempfile
from functools import partial
from types import SimpleNamespace

from mmcv import Config
from mmcv.utils import config

from odet.backends.common.configs import read_file
from odet.config.files import (
    check_syntax,
)


def install() -> None:
    Config._file2dict = staticmethod(partial(read_file, Config._file2dict))
    # The stock check rejects a BOM and drops the line number.
    Config._validate_py_syntax = staticmethod(check_syntax)
    # After an error, MMCV's temporary file outlives its folder, and deleting it prints a traceback.
    config.tempfile = SimpleNamespace(
        TemporaryDirectory=tempfile.TemporaryDirectory,
        NamedTemporaryFile=partial(tempfile.NamedTemporaryFile, delete=False),
    )
