"""Retry with less shrinking, because a crash may be the rehearsal's own doing.

Each retry is a new attempt, made from the config as it was before any shrinking. It relaxes one
thing, and keeps whatever has helped before.
"""

import re
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, TypeVar

import torch

from odet.config.sections import Section
from odet.diagnostics.findings import Finding, OdetError
from odet.diagnostics.tracebacks import (
    blamed_frame,
    describe,
    first_cause,
    frames_of,
    statements_of,
)
from odet.diagnostics.user_code import is_user_file
from odet.rehearsal.collector import CrashKey, RecordedCrash
from odet.rehearsal.shrink import Scale
from odet.reporting.terminal import say

CrashListener = Callable[[Exception, RecordedCrash], None]
Result = TypeVar("Result")

# What a shape, a count or an empty tensor can cause. A wrong name or type fails at any size.
_SIZE_ERRORS = (RuntimeError, ValueError, AssertionError, IndexError, ArithmeticError)
_SIZE_CODES = ("non-finite-loss", "empty-split")
# The functions that shrinking affects: the model's passes, and the making of a batch.
_SHRUNK_FUNCTIONS = {
    *("train_step", "loss_of", "val_step", "forward_test", "test_step"),
    *("__getitem__", "collate"),
}
_LARGER_SIDE, _LARGER_BATCH = 384, 8


class _RetryCannotHelp(BaseException):
    """Ends a retry early: every earlier crash has come again, or memory has run out."""


@dataclass(frozen=True)
class _Crash:
    recorded: RecordedCrash
    sizes: str | None
    """torch's own message, if it has numbers in it."""


class _SizeCrashes(dict[CrashKey, _Crash]):
    """The crashes of one attempt that shrinking may have caused."""

    def __init__(self, earlier: "_SizeCrashes | None" = None) -> None:
        super().__init__()
        self._earlier = earlier
        self.may_need_weights_names = False
        self.true_faults: set[CrashKey] = earlier.true_faults if earlier else set()
        """Those that are known to come at the real size too."""

    def listen(self, error: Exception, crash: RecordedCrash) -> None:
        self.may_need_weights_names |= getattr(error, "follows_unset_weights", False)
        if self._earlier and isinstance(first_cause(error), MemoryError | torch.OutOfMemoryError):
            raise _RetryCannotHelp
        if crash.key not in self.true_faults and _may_come_from_shrinking(error):
            self[crash.key] = _Crash(crash, _sizes_in_message(error))
            if self._earlier and self._earlier.keys() <= self.keys():
                raise _RetryCannotHelp

    def repeats_sizes_of(self, earlier: "_SizeCrashes") -> bool:
        """If torch refuses the very same sizes on larger images, the images are not the cause."""
        return all(
            crash.sizes and key in self and self[key].sizes == crash.sizes
            for key, crash in earlier.items()
        )


def best_attempt(
    run_attempt: Callable[[Scale, CrashListener], Result],
    long_side: int,
    recurs_at_real_size: Callable[[RecordedCrash, Scale], bool],
) -> tuple[Result, list[Finding]]:
    """The attempt whose findings count, and a note for each crash that shrinking had caused."""
    larger = max(long_side * 2, _LARGER_SIDE)
    relaxations: list[dict[str, Any]] = [
        {"long_side": larger},
        {"has_few_boxes": False, "batch_size": _LARGER_BATCH},
        {"long_side": larger * 2},
        {"long_side": None},
    ]
    scale, crashes, cleared = Scale(long_side), _SizeCrashes(), list[Finding]()
    best = run_attempt(scale, crashes.listen)
    if crashes.may_need_weights_names:
        say("Unsetting the absent weights may have caused a crash. Trying again.", "yellow")
        named, named_crashes = replace(scale, keeps_weights_names=True), _SizeCrashes()
        best, scale, crashes = run_attempt(named, named_crashes.listen), named, named_crashes
    for key, crash in list(crashes.items()):
        if recurs_at_real_size(crash.recorded, scale):
            crashes.true_faults.add(key)
            del crashes[key]
    image_size_matters = True
    for relaxation in relaxations:
        if not crashes or ("long_side" in relaxation and not image_size_matters):
            continue
        next_scale, next_crashes = replace(scale, **relaxation), _SizeCrashes(crashes)
        _announce(next(iter(crashes.values())).recorded.finding, next_scale)
        try:
            best = run_attempt(next_scale, next_crashes.listen)
        except _RetryCannotHelp:
            if relaxation is relaxations[0]:
                image_size_matters = not next_crashes.repeats_sizes_of(crashes)
        else:
            gone = (crash for key, crash in crashes.items() if key not in next_crashes)
            cleared += [crash.recorded.finding for crash in gone]
            scale, crashes = next_scale, next_crashes
    return best, [_shrunk_too_far(finding, scale) for finding in cleared]


@contextmanager
def blaming_unset_weights(root: Section) -> Iterator[None]:
    """Mark a constructor's crash that unsetting `pretrained` or the like may have caused."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, AssertionError) as error:
        unset = (one for one in root.changes if one.before and one.after is None)
        has_unset = any(change.key.startswith("model.") for change in unset)
        is_users = is_user_file(blamed_frame(error).filename)
        vars(error)["follows_unset_weights"] = has_unset and is_users
        raise


def _announce(crash: Finding, scale: Scale) -> None:
    say(f"Shrinking may have caused a crash at {crash.where}. Trying again with {scale}.", "yellow")


def _may_come_from_shrinking(error: Exception) -> bool:
    if isinstance(cause := first_cause(error), OdetError):
        return cause.finding.code in _SIZE_CODES
    functions = {frame.name for frame in frames_of(error)}
    if not isinstance(cause, _SIZE_ERRORS) or functions.isdisjoint(_SHRUNK_FUNCTIONS):
        return False
    innermost = statements_of(error)[-1]
    is_live = innermost.line == frames_of(error)[-1].lineno  # And not a loader worker's.
    if not (is_live and innermost.is_a_requirement) or re.search(r"\d", describe(cause)):
        return True
    # A failed `assert`, or the condition of a `raise`, must read something that can be too small.
    values = (operand.value for operand in innermost.operands())
    return any(isinstance(one, Number | Sized) and not isinstance(one, str) for one in values)


def _sizes_in_message(error: Exception) -> str | None:
    # A message from a `raise` in Python may be the same at any size, so only torch's counts.
    cause, line = first_cause(error), frames_of(error)[-1].line or ""
    is_from_torch = isinstance(cause, RuntimeError) and "raise " not in line
    return describe(cause) if is_from_torch and re.search(r"\d", describe(cause)) else None


def _shrunk_too_far(crash: Finding, scale: Scale) -> Finding:
    side = scale.long_side or "the real longest side"
    flags = "" if scale.has_few_boxes else ", and set LESS_BBOXES=0 SMALLER_BATCH_SIZE=0"
    return Finding(
        "shrunk-too-far",
        "note",
        crash.where,
        f"This failed only because the rehearsal had shrunk it. It works with {scale}.\n"
        + crash.message,
        f"To skip the first attempt, set debug_config.image_side to {side}{flags}.",
    )
