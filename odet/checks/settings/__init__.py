"""Checks of a config as it was written, a module a subject."""

from odet.config.load import Loaded
from odet.config.sections import Section
from odet.findings import Finding


def check_settings(loaded: Loaded, world_size: int | None) -> list[Finding]:
    """All that the config alone shows. `world_size` is None where nobody has stated it."""
    return []


def check_schedule(root: Section, steps_per_epoch: int) -> list[Finding]:
    """What shows only once the length of an epoch is known."""
    return []
