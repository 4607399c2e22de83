"""Tell the user's own components from the libraries'."""

import inspect
from functools import cache
from typing import Any

from odet.checks.tracebacks import is_users_file, place
from odet.config.components import registries
from odet.config.sections import Section


def users_classes(component: Any) -> list[type]:
    """Those of its class and bases that the user wrote."""
    return [base for base in type(component).__mro__ if _is_users(base)]


def users_classes_in(root: Section) -> list[type]:
    """Those that a config names, with their bases."""
    names = {section.get("type") for section in root.walk() if type(section.get("type")) is str}
    named = (cls for one in registries() for name, cls in one.module_dict.items() if name in names)
    bases = (base for cls in named if isinstance(cls, type) for base in cls.__mro__)
    return sorted(set(filter(_is_users, bases)), key=lambda cls: cls.__name__)


def is_users(component: Any) -> bool:
    return bool(users_classes(component))


def users_parts(model: Any) -> list[Any]:
    """Its modules, and what they hold, such as assigners and coders."""
    modules = list(model.modules())
    held = (value for module in modules for value in vars(module).values())
    listed = (item for value in held for item in (value if type(value) is list else [value]))
    return list({id(part): part for part in (*modules, *listed) if is_users(part)}.values())


def has_users_code(model: Any) -> bool:
    return bool(users_parts(model))


def names_used_by(component: Any) -> set[str]:
    """The attributes and globals that the user's methods mention."""
    members = (member for cls in users_classes(component) for member in vars(cls).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return {name for one in functions if inspect.isfunction(one) for name in one.__code__.co_names}


def place_of(component: Any) -> str:
    """The file and line of the user's class."""
    cls = users_classes(component)[0]
    try:
        return place(inspect.getfile(cls), inspect.getsourcelines(cls)[1])
    except (OSError, TypeError):
        return cls.__name__


@cache
def _is_users(cls: type) -> bool:
    # By its functions: a class that a config defines has no module any more.
    functions = [value for value in vars(cls).values() if inspect.isfunction(value)]
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
    return any(code is not None and is_users_file(code.co_filename) for code in codes)
