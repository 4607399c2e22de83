"""`odet explain`"""

import argparse
import textwrap
from pathlib import Path

from odet.checks import import_checks
from odet.checks.explanations import declared_in_project, matching, paragraphs
from odet.config.old_names import new_names_for
from odet.diagnostics.findings import UsageError, did_you_mean
from odet.diagnostics.registry import code_table
from odet.reporting.terminal import console, show_columns, show_finding
from odet.runtime.loading import diagnosed
from odet.runtime.options import Options

SUMMARY = "Say what a finding's code means, with an example and the fix."

_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", nargs="?", metavar="CODE", help="without one, list them all")
    parser.add_argument("--config", help="also know the checks in this config's custom_imports")


def run(args: argparse.Namespace) -> int:
    if args.config:
        with diagnosed(args.config, Options()):
            pass  # Loading the config has imported its checks.
    for failure in import_checks():
        show_finding(failure)
    if args.code is None:
        show_columns(["Code", "Meaning"], [(n, code.summary) for n, code in code_table().items()])
    else:
        _explain(args.code.strip("[] ").lower())  # As it may be copied from a finding.
    return 0


def _explain(name: str) -> None:
    entries = {code: paragraphs(code, entry) for code, entry in matching(name).items()}
    own = [] if entries else list(declared_in_project(Path.cwd()))
    entries |= {f"{code} ({place})": texts for code, place, texts in own if code == name}
    if not entries:
        codes = (*code_table(), *(code for code, _, _ in own))
        known = {part for code in codes for part in (code, code.partition("/")[0])}
        otherwise = "`odet explain` lists the codes. For one of your own, add --config CONFIG."
        remedy = did_you_mean(name, sorted(known), otherwise)
        raise UsageError("No check has this code.", where=name, remedy=remedy)
    for number, (title, texts) in enumerate(entries.items()):
        console.print(f"\n{title}" if number else title, style="bold")
        for text in (*texts, *new_names_for(" ".join(texts))):
            lines = text.splitlines() if "\n" in text else textwrap.wrap(text, _WIDTH - 2)
            console.print(textwrap.indent("\n".join(lines), "  "))
