"""The one form in which a problem reaches the user."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")
Verdict = Literal["pass", "warn", "fail"]
_NOTED_FINDING = re.compile(r"^Finding: (\[.+\])$", re.MULTILINE)


@dataclass(frozen=True)
class Finding:
    """A problem, where it is, and what to do about it.

    A code that has several causes is given with the cause after a slash, as in
    `bad-sample/label-range`. `code` is then the part before the slash, and `cause` the whole name.
    For any other code, the two are the same. Both are permanent.
    """

    code: str
    severity: Severity
    where: str
    message: str
    remedy: str = ""
    cause: str = ""

    def __post_init__(self) -> None:
        code = self.code.partition("/")[0]
        keeps_cause = code == self.code and self.cause.startswith(f"{code}/")
        object.__setattr__(self, "cause", self.cause if keeps_cause else self.code)
        object.__setattr__(self, "code", code)

    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Finding)}

    def __str__(self) -> str:
        return f"{self.where}: {self.message} {self.remedy}"

    def within(self, file: str | None) -> Self:
        """The same finding, with its config key placed in a file."""
        return replace(self, where=f"{file}: {self.where}") if file else self


def verdict_of(findings: Iterable[Finding], *, strict: bool) -> Verdict:
    severities = {finding.severity for finding in findings}
    if "error" in severities or (strict and "warning" in severities):
        return "fail"
    return "warn" if "warning" in severities else "pass"


class OdetError(Exception):
    """The experiment has a fault, which `finding` describes."""

    exit_status = 1

    # MMCV and torch re-raise errors as `type(error)(text)`, so the message alone must do.
    def __init__(
        self, message: str, *, code: str = "crash", where: str = "odet", remedy: str = ""
    ) -> None:
        super().__init__(message)
        noted = _NOTED_FINDING.search(str(message))
        self.finding = Finding(
            *json.loads(noted[1]) if noted else (code, "error", where, message, remedy)
        )

    def keep_finding_in_text(self) -> None:
        """For an error in a loader's worker, which reaches the main process only as text."""
        self.add_note(f"Finding: {json.dumps(astuple(self.finding))}")

    def __str__(self) -> str:
        return str(self.finding)

    @classmethod
    def of(cls, finding: Finding) -> Self:
        return cls(finding.message, code=finding.cause, where=finding.where, remedy=finding.remedy)


class UsageError(OdetError, ValueError):
    """odet was called wrongly; the experiment itself may be sound."""

    exit_status = 2

    def __init__(
        self, message: str, *, code: str = "usage", where: str = "odet", remedy: str = ""
    ) -> None:
        super().__init__(message, code=code, where=where, remedy=remedy)


class RankFailedError(OdetError):
    """The fault is another rank's, and ends this one too."""


def near_names(name: str, choices: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """The choices that `name` may be a misspelling of, nearest first."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    return [
        by_lower_case[near] for near in get_close_matches(name.lower(), by_lower_case, 3, cutoff)
    ]


def did_you_mean(name: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A remedy that offers near names, then `otherwise`."""
    near = " or ".join(map(repr, near_names(name, choices)))
    return f"Did you mean {near}? {otherwise}".strip() if near else otherwise


def some_of(items: Iterable[object], limit: int = 4, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    texts = [str(item) for item in items]
    rest = [f"and {len(texts) - limit} more"] if len(texts) > limit else []
    return separator.join(texts[:limit] + rest)


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def path_remedy() -> str:
    return f"Put it there, or correct the path. A relative one starts at {Path.cwd()}."


def require_metric(name: str, metrics: Collection[str], key: str) -> None:
    if name not in metrics:
        prefixed = [one for one in metrics if one.endswith(f"/{name}")]
        otherwise = did_you_mean(name, metrics, f"It gives {', '.join(metrics)}.")
        raise OdetError(
            f"The evaluation gives no metric named {name!r}.",
            code="unknown-metric",
            where=key,
            remedy=f"Write it with its prefix: {prefixed[0]!r}." if prefixed else otherwise,
        )
