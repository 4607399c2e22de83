"""Show the values that a failing statement was working with, as pytest does for an assertion."""

import ast
import inspect
import linecache
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Number
from types import FrameType
from typing import Any

_UNREADABLE: Any = object()
_LONGEST_REPR = 50


@dataclass(frozen=True)
class Operand:
    text: str
    """As the statement spells it, such as `results[key]`."""
    value: Any
    key: str | None = None
    """The key that it was read under, if it comes out of a dictionary."""


@dataclass(frozen=True)
class Statement:
    """The statement at which one frame of a traceback stood."""

    frame: FrameType
    line: int

    @property
    def package(self) -> str:
        return str(self.frame.f_globals.get("__name__")).partition(".")[0]

    @cached_property
    def _enclosing(self) -> list[ast.stmt]:
        source = "".join(linecache.getlines(self.frame.f_code.co_filename))
        return [one for one in _statements(source) if self.line in _lines(one)]

    @cached_property
    def _expressions(self) -> list[ast.AST]:
        """What it computes. For `raise`, that is the condition under which it is raised."""
        if not (around := self._enclosing):
            return []
        if isinstance(innermost := around[-1], ast.Raise):
            tests: list[ast.AST] = [one.test for one in around[-2:] if isinstance(one, ast.If)]
            return tests or list(ast.iter_child_nodes(innermost))
        if isinstance(innermost, ast.Assert):
            return [innermost.test]
        parts = ast.iter_child_nodes(innermost)
        return [part for part in parts if not isinstance(part, ast.stmt | ast.excepthandler)]

    @property
    def words(self) -> set[str]:
        """The names, attributes and strings in it."""
        nodes = [node for expression in self._expressions for node in ast.walk(expression)]
        found = (getattr(node, field, None) for node in nodes for field in ("id", "attr", "value"))
        return {word for word in found if isinstance(word, str)}

    @property
    def is_a_requirement(self) -> bool:
        """Whether it is an `assert` or a `raise`."""
        return bool(self._enclosing) and isinstance(self._enclosing[-1], ast.Assert | ast.Raise)

    def operands(self) -> list[Operand]:
        """The data that it reads. Nothing is called to get at them."""
        names = {**self.frame.f_globals, **self.frame.f_locals}
        found = (one for node in self._expressions for one in _operands(node, names))
        data = (one for one in found if not (callable(one.value) or inspect.ismodule(one.value)))
        return list({one.text: one for one in data if one.text != "self"}.values())


@lru_cache(maxsize=16)
def _statements(source: str) -> list[ast.stmt]:
    """Outermost first."""
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # The file is Cython's, or has been edited since it was imported.
        return []


def _lines(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def _operands(node: ast.AST, names: Mapping[str, Any]) -> Iterator[Operand]:
    """The longest chains of names, attributes and items that can be read."""
    value = _value(node, names)
    if value is not _UNREADABLE and not (isinstance(node, ast.Constant) or callable(value)):
        key = _value(node.slice, names) if isinstance(node, ast.Subscript) else None
        yield Operand(ast.unparse(node), value, key if isinstance(key, str) else None)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _operands(child, names)


def _value(node: ast.AST, names: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names.get(node.id, _UNREADABLE) if isinstance(node.ctx, ast.Load) else _UNREADABLE
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return _UNREADABLE
    if (owner := _value(node.value, names)) is _UNREADABLE or inspect.ismodule(owner):
        return _UNREADABLE
    try:
        if isinstance(node, ast.Attribute):
            return getattr(owner, node.attr)
        is_container = isinstance(owner, dict | list | tuple)
        return owner[_value(node.slice, names)] if is_container else _UNREADABLE
    except Exception:  # Reading it may be the very thing that failed. Its owner is shown instead.
        return _UNREADABLE


def describe_value(value: Any) -> str:
    """A few words on its type and size."""
    if hasattr(value, "dtype") and len(getattr(value, "shape", ())) > 0:
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    if isinstance(value, Number):
        return str(value)
    is_plain = value is None or isinstance(value, str | int | float)
    if isinstance(value, list | tuple):
        is_plain = all(isinstance(item, str | int | float) for item in value)
    if (
        is_plain
        and len(text := repr(value) if isinstance(value, str) else str(value)) <= _LONGEST_REPR
    ):
        return text
    if type(value).__name__.lower().endswith("dtype"):
        return str(value)
    name = type(value).__name__
    length = f" of {len(value)}" if isinstance(value, list | tuple | dict) else ""
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}{length}"
