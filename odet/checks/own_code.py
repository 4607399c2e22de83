"""Tell the user's own components from the libraries'."""

import inspect
from functools import cache
from typing import Any

from odet.checks.tracebacks import is_users_file


def users_classes(component: Any) -> list[type]:
    """Those of its class and bases that the user wrote."""
    return [base for base in type(component).__mro__ if _is_users(base)]


def is_users(component: Any) -> bool:
    return bool(users_classes(component))


def place_of(component: Any) -> str:
    """The file and line of the user's class."""
    cls = users_classes(component)[0]
    try:
        return f"{inspect.getfile(cls)}:{inspect.getsourcelines(cls)[1]}"
    except (OSError, TypeError):
        return cls.__name__


@cache
def _is_users(cls: type) -> bool:
    # By its functions: a class that a config defines has no module any more.
    functions = [value for value in vars(cls).values() if inspect.isfunction(value)]
    return any(is_users_file(inspect.unwrap(one).__code__.co_filename) for one in functions)
