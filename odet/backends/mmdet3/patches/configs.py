"""Teach MMEngine's `Config` odet's prefixes, and to say where a file went wrong."""

import os
from functools import partial
from typing import IO, Any

from mmengine.config import Config, config

from odet.backends.common.configs import locate_config, read_file
from odet.config.files import check_syntax, has_prefix, is_in_zoo
from odet.diagnostics.packages import package_folder

_stock_path_of_base = Config._get_cfg_path
_stock_is_pure_python = Config._is_lazy_import


def install() -> None:
    for name in ("_file2dict", "_parse_lazy_import"):
        setattr(Config, name, staticmethod(partial(read_file, getattr(Config, name))))
    Config._is_lazy_import = staticmethod(_is_pure_python)
    Config._get_cfg_path = staticmethod(_path_of_base)
    Config._validate_py_syntax = staticmethod(check_syntax)  # The stock one drops the line number.
    config.open = _open
    # The stock functions need `pkg_resources`, which setuptools no longer has.
    config.is_installed = lambda name: package_folder(name) is not None
    config.get_installed_path = _installed_path


def _is_pure_python(name: str) -> bool:
    """MMEngine asks before it reads the file."""
    return _stock_is_pure_python(str(locate_config(name)))


def _path_of_base(name: str, child: str) -> tuple[str, str | None]:
    """The path that `read_file` resolves, and the scope of the file's types."""
    if not has_prefix(name):
        return _stock_path_of_base(name, child)
    return os.path.join(os.path.dirname(child), name), "mmdet" if is_in_zoo(name) else None  # noqa: PTH118, PTH120 - keeps the prefix


def _open(file: str, mode: str = "r", encoding: str | None = None) -> IO[Any]:
    """MMEngine takes a BOM for a syntax error."""
    return open(file, mode, encoding="utf-8-sig" if mode == "r" else encoding)  # noqa: PTH123


def _installed_path(name: str) -> str:
    if (folder := package_folder(name)) is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return str(folder)
