"""The numbers that a component may compare with the clock."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from odet.checks.own_code import users_classes

_LONGEST = 50


def numbers_in(components: Iterable[Any]) -> set[float]:
    """Those in their settings and, for the user's classes, in their code."""
    values: list[Any] = []
    for component in components:
        values += vars(component).values()
        for cls in users_classes(component):
            for member in vars(cls).values():
                values += _constants(member) if inspect.isfunction(member) else [member]
    return {abs(number) for value in values for number in _numbers(value, depth=3)}


def _constants(function: Any) -> Iterator[Any]:
    function = inspect.unwrap(function)
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from code.co_consts
        yield from (function.__globals__.get(name) for name in code.co_names)


def _numbers(value: Any, depth: int) -> Iterator[float]:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        yield value
    elif depth and isinstance(value, list | tuple | set | frozenset | Mapping):
        items = [*value, *value.values()] if isinstance(value, Mapping) else list(value)
        for item in items[:_LONGEST]:
            yield from _numbers(item, depth - 1)
