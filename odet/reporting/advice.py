"""Say what to do about a list of findings, and put those that matter most first.

A verdict follows from the worst severity, so `warn` covers both one stray box and a run that would
learn nothing. The advice tells those apart.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, Self

from odet.data.problems import DataFinding
from odet.diagnostics.findings import Finding, counted, some_of

Action = Literal["fix", "confirm", "queue"]

UNTESTED_CAUSES = frozenset(
    {
        "check-failed",
        "gpu-memory/unknown",
        "missing-checkpoint",
        "missing-data/substituted",
        "skipped-stage",
    }
)
"""As warnings, these show no fault. They say that something could not be tested here."""


class Weight(IntEnum):
    """How much a finding matters, the most first."""

    ERROR = 0
    WASTES_RUN = 1
    UNTESTED = 2
    FEW_RECORDS = 3
    NOTE = 4

    @classmethod
    def of(cls, finding: Finding) -> "Weight":
        if finding.severity != "warning":
            return cls.ERROR if finding.severity == "error" else cls.NOTE
        if finding.cause in UNTESTED_CAUSES:
            return cls.UNTESTED
        is_minor = isinstance(finding, DataFinding) and finding.spoils_few_records
        return cls.FEW_RECORDS if is_minor else cls.WASTES_RUN


def weightiest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=Weight.of)


@dataclass(frozen=True)
class Advice:
    action: Action
    headline: str
    reason: str

    @classmethod
    def on(
        cls, findings: Sequence[Finding], headlines: Mapping[Action, str], *, strict: bool
    ) -> Self:
        """`headlines` says each action in the words of the command."""
        action, reason = _decide(findings, strict)
        return cls(action, headlines[action], reason)


def _decide(findings: Sequence[Finding], strict: bool) -> tuple[Action, str]:
    weight = min(map(Weight.of, findings), default=Weight.NOTE)
    if weight == Weight.NOTE:
        return "queue", "There is no error or warning."
    deciding = [finding for finding in findings if Weight.of(finding) == weight]
    codes = some_of(dict.fromkeys(finding.code for finding in deciding))
    subject = f"{counted(len(deciding), deciding[0].severity)} ({codes})"
    if weight == Weight.ERROR:
        return "fix", f"The run would crash or be worthless: {subject}."
    if weight == Weight.WASTES_RUN:
        return "fix", f"The run may be wasted: {subject}."
    if strict:
        return "fix", f"--strict accepts no warning: {subject}."
    if weight == Weight.UNTESTED:
        return "confirm", f"No fault that matters was found, but a part is untested: {subject}."
    return "queue", f"Only a few boxes or images are faulty: {subject}."
