"""`odet configs`: list the zoo, print or compare configs, or write a recipe."""

import argparse
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from odet.cli import shared
from odet.config.dump import config_text, value_text
from odet.config.files import find_config_file, is_recipe_file
from odet.config.keys import keys
from odet.config.load import Loaded, parse_assignments
from odet.config.sections import ABSENT, Section, compare
from odet.config.zoo import Entry, zoo_entries
from odet.diagnostics.findings import UsageError, did_you_mean
from odet.recipes.reference import template
from odet.reporting.terminal import console, show_columns, show_finding
from odet.runtime.loading import load
from odet.storage.mount import make_writable_folder

SUMMARY = "List MMDetection's configs, print a resolved one, compare two, or write a recipe."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task = parser.add_mutually_exclusive_group()
    task.add_argument(
        "pattern", nargs="?", metavar="PATTERN", help="list those whose name has this; * and ? work"
    )
    task.add_argument("--show", metavar="CONFIG", help="print it, with all that it inherits")
    task.add_argument("--diff", nargs=2, metavar="CONFIG", help="print the settings that differ")
    task.add_argument(
        "--recipe",
        nargs="?",
        const="",
        metavar="FILE",
        help="write a recipe with every setting explained; without FILE, print it",
    )
    shared.add_override_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.assignments and not args.show:
        raise UsageError("Overrides change one config.", where="-o", remedy="Use them with --show.")
    if args.show:
        _show(args.show, parse_assignments(args.assignments))
    elif args.diff:
        _show_differences(*args.diff)
    elif args.recipe is not None:
        _write_recipe(args.recipe)
    else:
        _list(args.pattern or "")
    return 0


def _write_recipe(name: str) -> None:
    if not name:
        console.print(template(), end="")
        return
    if not is_recipe_file(name) or (file := shared.path(name)).exists():
        message = "It exists already." if is_recipe_file(name) else "A recipe's name ends in .yaml."
        raise UsageError(message, where=name, remedy="Choose another name.")
    make_writable_folder(file.parent)
    file.write_text(template(), encoding="utf-8")
    console.print(f"Wrote {file}.")


def _list(pattern: str) -> None:
    if not (entries := zoo_entries(pattern)):
        families = {entry.family for entry in zoo_entries()}
        remedy = did_you_mean(pattern, families, "To print a config of your own, use --show.")
        raise UsageError("No config of the zoo has that in its name.", where=pattern, remedy=remedy)
    metrics = list(dict.fromkeys(metric for entry in entries for metric in entry.metrics))
    show_columns(["Config", *metrics, "Memory (GB)"], [_row(entry, metrics) for entry in entries])


def _row(entry: Entry, metrics: list[str]) -> list[str]:
    figures = [*map(entry.metrics.get, metrics), entry.memory]
    return [entry.name, *("-" if figure is None else str(figure) for figure in figures)]


def _show(name: str, overrides: dict[str, Any]) -> None:
    loaded = load(name, overrides, with_modules=False)
    for finding in loaded.findings:
        show_finding(finding)
    console.print(config_text(loaded.cfg), end="")


def _show_differences(*names: str) -> None:
    for name in names:
        find_config_file(name)  # A wrong name should be reported before the slow imports.
    before, after = _settings([load(name, with_modules=False) for name in names])
    changes = list(compare(before, after))
    for change in changes:
        console.print(change.key, style="bold")
        for sign, value, style in (("-", change.before, "red"), ("+", change.after, "green")):
            for line in () if value is ABSENT else value_text(value).splitlines():
                console.print(Text(f"  {sign} {line}", style))
    if not changes:
        console.print("Their settings are the same.")


def _settings(configs: list[Loaded]) -> Iterator[dict[str, Any]]:
    """Leave out variables such as `train_pipeline`, which would show each difference twice."""
    files = (file for loaded in configs for file in loaded.origins.files)
    variables = {name for file in files for name in file.syntax.used} - set(keys().top_level)
    for loaded in configs:
        yield {
            key: value
            for key, value in Section.of(loaded.cfg).values.items()
            if key not in variables
        }
