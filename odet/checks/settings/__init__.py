"""Checks of a config as it was written, a module a subject. A finding's place is a config key."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from odet.checks.settings.arguments import check_arguments
from odet.checks.settings.colours import check_colours
from odet.checks.settings.geometry import check_geometry
from odet.checks.settings.intervals import check_intervals
from odet.checks.settings.rate import check_rate
from odet.checks.settings.schedule import check_rate_schedule
from odet.checks.settings.scoring import check_scored_pipelines
from odet.checks.settings.stale import check_stale_variables
from odet.checks.settings.timeline import check_timeline
from odet.checks.settings.values import check_values
from odet.checks.settings.variables import check_variables
from odet.checks.settings.vocabulary import check_vocabulary
from odet.config.load import Loaded
from odet.config.sections import Section, is_within
from odet.findings import Finding

Check = Callable[[], Iterable[Finding]]

_OF_TIME = (check_timeline, check_rate_schedule, check_intervals)
_OF_PIPELINES = (check_scored_pipelines, check_colours, check_geometry)
_OF_UNREAD = (check_variables, check_vocabulary, check_arguments)


def check_settings(loaded: Loaded, world_size: int | None) -> list[Finding]:
    """All that the config alone shows. `world_size` is None where nobody has stated it."""
    root, origins = Section.of(loaded.cfg), loaded.origins
    stale = _run([partial(check_stale_variables, root, origins)])
    unread = _run(partial(check, root, origins) for check in _OF_UNREAD)
    return [
        *stale,
        *_not_yet_reported(unread, [*loaded.findings, *stale]),
        *_run(partial(check, root, None) for check in _OF_TIME),
        *_run([partial(check_values, root)]),
        *_run([partial(check_rate, root, origins.zoo_values, world_size)]),
        *_run(partial(check, root) for check in _OF_PIPELINES),
    ]


def check_schedule(root: Section, steps_per_epoch: int) -> list[Finding]:
    """What shows only once the length of an epoch is known."""
    known, found = (
        _run(partial(check, root, steps) for check in _OF_TIME) for steps in (None, steps_per_epoch)
    )
    reported = {(finding.code, finding.where) for finding in known}
    return [finding for finding in found if (finding.code, finding.where) not in reported]


def _run(checks: Iterable[Check]) -> list[Finding]:
    findings: list[Finding] = []
    for check in checks:
        # A value of a shape that a check cannot read is for the builders to accept or refuse.
        with suppress(Exception):
            findings.extend(check())
    return findings


def _not_yet_reported(findings: list[Finding], earlier: list[Finding]) -> list[Finding]:
    """One finding a key."""
    keys = [finding.where.removeprefix("override ") for finding in earlier]
    fresh = []
    for finding in findings:
        if not any(is_within(key, finding.where) for key in keys):
            keys.append(finding.where)
            fresh.append(finding)
    return fresh
