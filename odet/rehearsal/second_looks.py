"""A crash may be the rehearsal's own doing. Before the user is blamed, it is tried less shrunk."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from mmcv import ConfigDict

from odet.checks.tracebacks import describe, first_cause, frames_of
from odet.config.sections import Section, plain
from odet.findings import Finding, OdetError
from odet.rehearsal.faults import Faults, Identity
from odet.rehearsal.shrink import Scale

# What a shape, a count or an empty tensor can cause. A wrong name or type fails at any size.
_OF_SIZE = (RuntimeError, ValueError, AssertionError, IndexError, ArithmeticError)
_OF_SIZE_CODES = ("non-finite-loss", "empty-split")
# The model's passes, and the making of a batch.
_SHRUNK_WORK = {"train_step", "val_step", "forward_test", "__getitem__", "collate"}
_LARGER_SIDE, _LARGER_BATCH = 384, 8


class _Fruitless(BaseException):
    """Every doubted crash has come again, or memory is short: this look can clear nothing."""


@dataclass(frozen=True)
class _Doubt:
    finding: Finding
    sizes: str | None
    """torch's own message, if it has numbers. A written one may be the same at any size."""


class SecondLooks:
    def __init__(self, root: Section, faults: Faults) -> None:
        self._root, self._faults = root, faults
        self._doubts: dict[Identity, _Doubt] = {}
        """Of the last look that ran to its end."""
        self._met: dict[Identity, _Doubt] = {}
        self._acquitted: list[_Doubt] = []

    def perform(self, look: Callable[[Scale], None], long_side: int) -> None:
        """Each further look gives way in one respect, and later ones keep what has helped."""
        self._faults.on_crash, self._look, self._scale = self._meet, look, Scale(long_side)
        self._rewind = self._bookmark()
        self._try()
        larger = max(long_side * 2, _LARGER_SIDE)
        is_larger = self._try(long_side=larger)
        size_matters = is_larger or self._may_be_of_size()
        self._try(has_few_boxes=False, batch_size=_LARGER_BATCH)
        if size_matters:
            self._try(long_side=larger * 2)
            self._try(long_side=None)

    def _try(self, **changes: Any) -> bool:
        """Returns whether this look's report stands."""
        if changes and not self._doubts:
            return False
        scale, undo, self._met = replace(self._scale, **changes), self._bookmark(), {}
        self._rewind()
        try:
            self._look(scale)
        except _Fruitless:
            undo()
            return False
        gone = [doubt for key, doubt in self._doubts.items() if key not in self._met]
        self._acquitted += gone
        self._faults.note(_acquittal(doubt.finding, scale) for doubt in self._acquitted)
        self._scale, self._doubts = scale, self._met
        return True

    def _bookmark(self) -> Callable[[], None]:
        """Returns what puts the config and the report back as they are now."""
        root, restore_report = self._root, self._faults.bookmark()
        values, changes = plain(root.values), list(root.changes)

        def restore() -> None:
            root.values.clear()
            root.values.update(ConfigDict(plain(values)))
            root.changes[:] = changes
            restore_report()

        return restore

    @property
    def has_doubts(self) -> bool:
        return bool(self._met)

    def _meet(self, error: Exception, finding: Finding) -> None:
        if self._doubts and isinstance(first_cause(error), MemoryError | torch.OutOfMemoryError):
            raise _Fruitless
        if _may_come_from_shrinking(error):
            self._met[self._faults.identify(error)] = _Doubt(finding, _told_sizes(error))
            if self._doubts and self._doubts.keys() <= self._met.keys():
                raise _Fruitless

    def _may_be_of_size(self) -> bool:
        return not all(
            doubt.sizes and key in self._met and self._met[key].sizes == doubt.sizes
            for key, doubt in self._doubts.items()
        )


def _told_sizes(error: Exception) -> str | None:
    cause, line = first_cause(error), frames_of(error)[-1].line or ""
    is_torchs = isinstance(cause, RuntimeError) and "raise " not in line
    return describe(cause) if is_torchs and re.search(r"\d", describe(cause)) else None


def _may_come_from_shrinking(error: Exception) -> bool:
    if isinstance(cause := first_cause(error), OdetError):
        return cause.finding.code in _OF_SIZE_CODES
    return isinstance(cause, _OF_SIZE) and any(one.name in _SHRUNK_WORK for one in frames_of(error))


def _acquittal(crash: Finding, scale: Scale) -> Finding:
    side = scale.long_side or "the real longest side"
    flags = "" if scale.has_few_boxes else ", with LESS_BBOXES=0 SMALLER_BATCH_SIZE=0"
    return Finding(
        "shrunk-too-far",
        "note",
        crash.where,
        f"Shrunk, it failed, so the rehearsal started again with {scale}.\n{crash.message}",
        f"To save the first try, set debug_config.picture_side to {side}{flags}.",
    )
