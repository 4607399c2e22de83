"""The words of the code that may read a setting. A name that is not among them cannot be read."""

import re
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType

from odet.checks.tracebacks import is_users_file
from odet.compat.stack import package_folder
from odet.config.sections import Section

_WORD = re.compile(rb"[A-Za-z_]\w*")
# As an attribute or as a key, which is how a model reads its train_cfg and test_cfg.
_READ_NAME = re.compile(rb"""[.'"]([A-Za-z_]\w*)""")
_READ_OPTION = re.compile(rb"""cfg(?:\.get\(\s*['"]|\[['"]|\.)(\w+)""")
_FRAMEWORKS = ("mmdet", "mmcv")
_is_users = cache(is_users_file)


@cache
def framework_words() -> frozenset[str]:
    return _found(_WORD, [file for name in _FRAMEWORKS for file in _files_of(name)])


@cache
def sure_options() -> frozenset[str]:
    """Those that are read straight from something called a `cfg`."""
    return _found(_READ_OPTION, _files_of("mmdet"))


@cache
def possible_options() -> frozenset[str]:
    return _found(_READ_NAME, [file for name in _FRAMEWORKS for file in _files_of(name)])


def users_words(root: Section) -> frozenset[str]:
    """Of the code that the config may reach: its `custom_imports`, and the user's components."""
    imports = root.get("custom_imports", {}).get("imports") or []
    names = [imports] if isinstance(imports, str) else imports
    packages = {name.partition(".")[0] for name in names}
    files = {
        name: str(file)
        for name, module in list(sys.modules.items())
        if str(file := getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
        and (name.partition(".")[0] in packages or _is_users(file))
    }
    reached = [
        name for name in files if name.partition(".")[0] in packages or _has_components(name)
    ]
    for name in reached:  # It grows, by what those modules import.
        reached += (_imports_of(name) & files.keys()) - {*reached}
    return _found(_WORD, [Path(files[name]) for name in reached if Path(files[name]).is_file()])


def _has_components(module: str) -> bool:
    classes = (value for value in vars(sys.modules[module]).values() if isinstance(value, type))
    bases = (base for cls in classes if cls.__module__ == module for base in cls.__mro__)
    return any(base.__module__.partition(".")[0] in (*_FRAMEWORKS, "torch") for base in bases)


def _imports_of(module: str) -> set[str]:
    values = list(vars(sys.modules[module]).values())
    return {value.__name__ for value in values if isinstance(value, ModuleType)} | {
        value.__module__ for value in values if isinstance(value, type | FunctionType)
    }


def _files_of(package: str) -> list[Path]:
    folder = package_folder(package) or Path(package)
    # The zoo's configs set names; they read none.
    return [file for file in folder.rglob("*.py") if ".mim" not in file.relative_to(folder).parts]


def _found(pattern: re.Pattern[bytes], files: list[Path]) -> frozenset[str]:
    words = {word for file in files for word in pattern.findall(file.read_bytes())}
    return frozenset(word.decode() for word in words)
