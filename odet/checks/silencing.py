"""The config's `ignore_findings`: codes of findings that the user has seen, and accepts."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from odet.config.sections import Section
from odet.findings import Finding, OdetError, near_names

SETTING = "ignore_findings"
_CODE = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def split_silenced(
    root: Section, findings: Iterable[Finding]
) -> tuple[list[Finding], list[Finding]]:
    """Those that are kept, and those that the config silences."""
    codes = [code for code in _entries(root) if isinstance(code, str)]
    kept: list[Finding] = []
    silenced: list[Finding] = []
    for finding in findings:
        if finding.code in codes:
            silenced.append(finding)
        elif near := near_names(finding.code, codes, 0.9):
            hint = f"{SETTING} has {near[0]!r}, which is not this code."
            kept.append(replace(finding, remedy=f"{finding.remedy} {hint}"))
        else:
            kept.append(finding)
    return kept, silenced


def silenced_text(silenced: Iterable[Finding]) -> str:
    counts = Counter(finding.code for finding in silenced)
    return f"Silenced by {SETTING}: " + ", ".join(f"{code} ({n})" for code, n in counts.items())


def require_codes(root: Section) -> None:
    for entry in _entries(root):
        if not (isinstance(entry, str) and _CODE.fullmatch(entry)):
            raise OdetError(
                f"{entry!r} is not the code of a finding.",
                code="bad-config",
                where=SETTING,
                remedy='List codes as they are shown in brackets: ["rate-for-batch", "leak"].',
            )


def _entries(root: Section) -> list[Any]:
    value = root.get(SETTING, [])
    return list(value) if isinstance(value, list | tuple | set) else [value]
