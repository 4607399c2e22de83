"""Work out which folders a script puts on `sys.path`, without running it."""

import ast
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from odet.project.syntax import parsed, run_on_import


class AddedFolder(NamedTuple):
    path: Path
    comes_first: bool
    """Whether it is inserted before the installed packages."""


def folders_added_by(script: Path, working_dir: Path) -> Iterator[AddedFolder]:
    """Those that exist, if the script is started in `working_dir`."""
    paths = _Paths(script, working_dir)
    for statement in run_on_import(parsed(script)):
        match statement:
            case ast.Assign([ast.Name(name)], value):
                paths.variables[name] = paths.value_of(value)
            case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "insert" as how), [*_, last])):
                path = paths.value_of(last) if ast.unparse(owner).endswith("sys.path") else None
                if path is not None and os.path.isdir(working_dir / path):  # noqa: PTH112 - `is_dir` may raise
                    yield AddedFolder((working_dir / path).resolve(), how == "insert")


class _Paths:
    """Evaluates the expressions that make paths out of strings and `__file__`."""

    def __init__(self, script: Path, working_dir: Path) -> None:
        self.variables: dict[str, str | None] = {"__file__": str(script)}

        def absolute(path: str) -> str:
            return os.path.normpath(working_dir / path)

        self._functions: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("abspath", "realpath", "resolve", "absolute"), absolute),
            **dict.fromkeys(("Path", "join", "joinpath", "str", "normpath"), Path),
            **dict.fromkeys(("getcwd", "cwd"), lambda: working_dir),
            "dirname": os.path.dirname,
        }

    def value_of(self, node: ast.expr) -> str | None:
        """None if only running the script could tell."""
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Name(name):
                return self.variables.get(name)
            case ast.Attribute(_, "pardir"):
                return os.pardir
            case ast.Attribute(path, "parent"):
                return self._call(os.path.dirname, path)
            case ast.Subscript(ast.Attribute(path, "parents"), ast.Constant(int(level))):
                return self._call(lambda start: os.path.normpath(start + "/.." * (level + 1)), path)
            case ast.BinOp(left, ast.Div() | ast.Add() as sign, right):
                return self._call(Path if isinstance(sign, ast.Div) else str.__add__, left, right)
            case ast.Call(ast.Name(name), arguments) if name in self._functions:
                return self._call(self._functions[name], *arguments)
            case ast.Call(ast.Attribute(owner, name), arguments) if name in self._functions:
                is_method = name in ("resolve", "absolute", "joinpath")
                return self._call(self._functions[name], *[owner] * is_method, *arguments)
        return None

    def _call(self, function: Callable[..., Any], *arguments: ast.expr) -> str | None:
        values = list(map(self.value_of, arguments))
        try:
            return None if None in values else str(function(*values))
        except TypeError:  # It is another function of the same name.
            return None
