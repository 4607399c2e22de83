"""Faults that leave no trace in one process, and so are read from the user's source."""

import ast
import inspect
from collections.abc import Iterator
from textwrap import dedent

from odet.checks.model.losses import on_several_devices
from odet.checks.own_code import users_classes_in
from odet.checks.source.collectives import lone_collectives
from odet.checks.source.lost_results import lost_results
from odet.checks.tracebacks import place
from odet.config.sections import Section
from odet.findings import Finding


def check_source(root: Section, world_size: int | None) -> Iterator[Finding]:
    severity, devices = on_several_devices(world_size)
    for name, file, tree in _parsed(root):
        for call in lone_collectives(tree):
            yield Finding(
                "lone-collective",
                severity,
                place(file, call.lineno),
                f"{name} calls {ast.unparse(call.func)} on some ranks only: they hang. {devices}",
                "Make the call on every rank, and keep only the output to rank 0.",
            )
        for call in lost_results(tree):
            yield Finding(
                "lost-result",
                "warning",
                place(file, call.lineno),
                f"In {name}, {ast.unparse(call)} makes a new array, which is thrown away.",
                "Assign the result, or use the form that works in place, such as mul_().",
            )


def _parsed(root: Section) -> Iterator[tuple[str, str, ast.AST]]:
    for cls in users_classes_in(root):
        try:
            lines, first = inspect.getsourcelines(cls)
            tree = ast.parse(dedent("".join(lines)))
        except (OSError, TypeError, SyntaxError):  # Its text is gone, or cannot stand alone.
            continue
        yield cls.__name__, inspect.getfile(cls), ast.increment_lineno(tree, first - 1)
