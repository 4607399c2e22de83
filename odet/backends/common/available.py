"""Ask the MMDetection in use what it has. Old releases lack much, and forks remove more."""

import sys
from types import ModuleType
from typing import Any

from odet.diagnostics.user_code import is_user_function


def find(path: str) -> Any:
    """What has this dotted path below `mmdet`, or None. It imports nothing."""
    parent, _, name = f"mmdet.{path}".rpartition(".")
    return getattr(sys.modules.get(parent), name, None)


def class_or_empty(path: str) -> Any:
    """An absent class becomes an empty one, of which nothing is an instance."""
    return find(path) or type(path.rpartition(".")[2], (), {})


def module_or_empty(path: str) -> Any:
    """An absent module becomes an empty one, so that patching it has no effect."""
    return sys.modules.get(f"mmdet.{path}") or ModuleType(path)


def is_stock(owner: type, *methods: str) -> bool:
    """Whether a class has these methods as some release has them."""
    return all(
        hasattr(owner, name) and not is_user_function(getattr(owner, name)) for name in methods
    )


def replace_stock(owner: type, **methods: Any) -> None:
    """Replace methods that belong together, unless a fork has changed one: its code must run."""
    if is_stock(owner, *methods):
        for name, method in methods.items():
            setattr(owner, name, method)
