"""Compare the first step with that of the nearest relative, and report what no change asks for.

A second model takes seconds, so the relative is consulted only about a measure that is unusual in
itself. It then tells whether that is normal for this kind of model, and which change made it so.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from odet.checks.model.measures import Measures
from odet.config.differences import Difference
from odet.diagnostics.bisection import Result
from odet.diagnostics.findings import Finding, Severity
from odet.rehearsal.blame import Search, read_by
from odet.rehearsal.relatives import changes_from_relatives, optional_parts
from odet.rehearsal.shrink import Scale
from odet.rehearsal.trials import Outcome, Step, Trial

_ABOUT_WEIGHTS = re.compile(r"\b(init_cfg|pretrained|load_from|fallback_weights)\b")
_ABOUT_ANCHORS = re.compile(r"model\..*(anchor|prior|assigner|stride)")


@dataclass(frozen=True)
class _Aspect:
    """One thing that is compared."""

    code: str
    subject: str
    read: Callable[[Measures], float | None]
    usual: tuple[float, float]
    """Within this range, the relative is not consulted."""
    large_ratio: float
    remedy: str
    asked_for_by: str | None = None
    """A pattern for the settings whose very purpose is to change it."""
    severity: Severity = "warning"
    needs_real_size: bool = False

    def is_unusual(self, measures: Measures) -> bool:
        value = self.read(measures)
        return value is not None and not self.usual[0] <= abs(value) <= self.usual[1]

    def is_asked_for_by(self, change: Difference) -> bool:
        return bool(self.asked_for_by and re.search(self.asked_for_by, change.key))

    def differs(self, ours: float, theirs: float) -> bool:
        low, high = sorted((abs(ours), abs(theirs)))
        return math.isfinite(theirs) and high > self.large_ratio * low


def _aspects(measures: Measures) -> Iterator[_Aspect]:
    """In the order of the data's way, because one that is wrong spoils the later ones."""
    yield _Aspect(
        "unlike-base/inputs",
        "The scale of the images",
        lambda one: one.input_scale,
        usual=(0.1, 5),
        large_ratio=10,
        remedy="Normalise the images as the pretrained weights expect, and only once.",
    )
    for name in measures.feature_scales:
        yield _Aspect(
            "unlike-base/features",
            f"The scale of the {name}'s output",
            partial(lambda name, one: one.feature_scales.get(name), name),
            usual=(1e-3, 100),
            large_ratio=100,
            remedy="Check its normalisation layers, its initialisation and its weights.",
        )
    yield _Aspect(
        "unlike-base/positives",
        "The share of boxes that get a positive anchor",
        lambda one: one.matched_share,
        usual=(0.5, 1),
        large_ratio=1.8,
        remedy="Fit the anchors and the assigner to the boxes' sizes after resizing. A box without "
        "a positive anchor is learnt as background.",
        needs_real_size=True,
    )
    for name in (name for name, value in measures.losses.items() if value):
        yield _Aspect(
            "unlike-base/loss",
            name,
            partial(lambda name, one: one.losses.get(name) or None, name),
            usual=(1e-3, 20),
            large_ratio=30,
            asked_for_by=r"weight$|loss\w*\.type$",
            remedy="Check how the term is averaged, its targets, and the head's initialisation.",
            # Many a sound term starts near 0, such as one that is ramped up.
            severity="warning" if abs(measures.losses[name]) > 1 else "note",
        )
    for name in measures.trained_shares:
        yield _Aspect(
            "unlike-base/frozen",
            f"The share of the {name}'s weights that is trained",
            partial(lambda name, one: one.trained_shares.get(name), name),
            usual=(0.5, 1),
            large_ratio=2,
            asked_for_by="froz|freez|requires_grad",
            remedy="Nothing need change if those weights are meant to stay as they are.",
            severity="note",
        )


def compare_with_relative(search: Search, ours: Measures, scale: Scale) -> Iterator[Finding]:
    """`ours` is of the first batch of the attempt at `scale`."""
    shared = search.rehearsal
    relatives = changes_from_relatives(shared.root, shared.context.origins)
    nearest = next(filter(None, (read_by(Step.BATCH, one) for one in relatives)), [])
    # The relative's weights are mostly not here, and random ones are no measure of trained ones.
    nearest = [one for one in nearest if not _ABOUT_WEIGHTS.search(one.key)]
    methods = [one for one in optional_parts(shared.root) if one.key.startswith("model")]
    groups = list(filter(None, (nearest, methods)))
    changes_anchors = any(_ABOUT_ANCHORS.match(one.key) for group in groups for one in group)
    for aspect in _aspects(ours) if groups else ():
        at_real_size = aspect.needs_real_size and shared.is_shrunk_at(scale)
        if not (changes_anchors if at_real_size else aspect.is_unusual(ours)):
            continue
        trial = Trial(shared, Step.BATCH, shared.real_size if at_real_size else scale)
        if finding := _compared(aspect, trial, groups, search):
            yield finding
            return


def _compared(
    aspect: _Aspect, trial: Trial, groups: list[list[Difference]], search: Search
) -> Finding | None:
    unchanged = search.run(trial, [])
    if unchanged is None or not aspect.is_unusual(unchanged.measures):
        return None
    ours, unlike = aspect.read(unchanged.measures) or 0.0, list[float]()

    def judge(outcome: Outcome) -> Result:
        if outcome.crashes or (theirs := aspect.read(outcome.measures)) is None:
            return Result.UNCLEAR
        if aspect.is_unusual(outcome.measures) or not aspect.differs(ours, theirs):
            return Result.FAILS
        unlike.append(theirs)
        return Result.WORKS

    suspects = ([one for one in group if not aspect.is_asked_for_by(one)] for group in groups)
    if not (causes := search.causes(trial, suspects, judge)):
        return None
    start = f"{aspect.subject} is {ours:.3g} at the first step. It is {unlike[-1]:.3g}"
    message = search.sentence(causes, start)
    return Finding(aspect.code, aspect.severity, causes[0].key, message, aspect.remedy)
