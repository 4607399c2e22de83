"""Parse a file of the project's, and list the statements that importing it would run."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from odet.diagnostics.tracebacks import logger


def parsed(file: Path) -> ast.Module:
    """If it cannot be parsed, it counts as empty: importing it will say why."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError) as error:
        logger.debug("%s cannot be parsed: %r", file, error)
        return ast.Module([], [])


def run_on_import(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        is_main = isinstance(child, ast.If) and "__main__" in ast.unparse(child.test)
        if isinstance(child, ast.If | ast.Try | ast.With | ast.ExceptHandler) and not is_main:
            yield from run_on_import(child)
