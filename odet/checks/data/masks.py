"""Every polygon and run-length mask."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import msgspec
import numpy as np

from odet.checks.data.subject import Flags, Subject
from odet.data.masks import Mask, RunLengths
from odet.data.problems import Kind, Problem

_ABSENT = Kind(
    "missing-mask",
    "error",
    "Objects with no mask",
    "Outline them, or delete them. For boxes alone, use a model without a mask head.",
)
_SOME_ABSENT = replace(
    _ABSENT, severity="note", remedy="A model with a mask head needs one for each object."
)
_UNUSABLE = Kind(
    "bad-mask",
    "error",
    "Masks that cannot be drawn",
    "A mask is a list of polygons, each [x1, y1, x2, y2, x3, y3, ...], or run lengths of the "
    "picture's size.",
)
_FLAWED = Kind(
    "bad-mask",
    "warning",
    "Masks with a polygon that is too short, or that lacks a coordinate",
    "Give each polygon three whole points at least, or delete it.",
)
_OFF_BOX = Kind(
    "mask-off-box",
    "warning",
    "Masks that are far from their box",
    "Give both in pixels of the same picture, and the box as [left, top, width, height].",
)
_CHUNK = 2_000  # Polygons as Python numbers take much memory, so only so many exist at a time.
_FURTHEST = 1e6  # Drawing takes memory in proportion to an outline's length.
_LEAST_OVERLAP = 0.25
_decoder = msgspec.json.Decoder(Mask)


def check_masks(subject: Subject) -> list[Problem]:
    if subject.has_config and not subject.use.masks:
        return []
    # Scoring draws every mask, and training only those that it learns from.
    drawn = subject.is_learnt if subject.has_config and subject.is_trained_on else subject.is_wanted
    review = _Review(subject)
    indices = np.flatnonzero(drawn)
    for start in range(0, len(indices), _CHUNK):
        review.take(indices[start : start + _CHUNK].tolist())
    return review.problems(len(indices))


class _Review:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._absent: list[int] = []
        self._unusable: dict[int, str] = {}
        self._flawed: dict[int, str] = {}
        self._corners = np.full((len(subject.instances), 4), np.nan)

    def take(self, indices: list[int]) -> None:
        outlined, outlines = [], []
        for index in indices:
            source = self._subject.instances[index].segmentation
            try:
                is_text = type(source) is msgspec.Raw
                mask = _decoder.decode(source) if is_text else msgspec.convert(source, Mask)
            except (ValueError, RecursionError) as error:
                self._unusable[index] = f"`segmentation` has the wrong shape: {error}"
                continue
            if not mask:
                self._absent.append(index)
            elif isinstance(mask, RunLengths):
                self._take_run_lengths(index, mask)
            elif outline := self._joined(index, mask):
                outlined.append(index)
                outlines.append(outline)
        if outlines:
            self._take_outlines(outlined, outlines)

    def _joined(self, index: int, polygons: list[list[float]]) -> list[float]:
        """The points of all sound polygons."""
        outline: list[float] = []
        for polygon in polygons:
            if len(polygon) >= 6 and len(polygon) % 2 == 0:
                outline = outline + polygon if outline else polygon
                continue
            # pycocotools tells polygons from boxes by the length of the first.
            crashes = len(polygons[0]) <= 4 and self._subject.use.masks != "polygons"
            faults = self._unusable if crashes else self._flawed
            faults.setdefault(index, f"a polygon has {len(polygon)} numbers")
        return outline

    def _take_outlines(self, indices: list[int], outlines: Sequence[list[float]]) -> None:
        points = np.fromiter(chain.from_iterable(outlines), float).reshape(-1, 2)
        starts = np.cumsum([0, *map(len, outlines[:-1])]) // 2
        least, most = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
        self._corners[indices] = corners = np.hstack([least, most])
        for row in np.flatnonzero(~(np.abs(corners) < _FURTHEST).all(axis=1)):
            self._unusable[indices[row]] = "a coordinate is no number, or is beyond a million"
            self._corners[indices[row]] = np.nan

    def _take_run_lengths(self, index: int, mask: RunLengths) -> None:
        (height, width), expected = mask.size, self._subject.bounds[index]
        if expected.any() and (width, height) != tuple(expected):
            picture = "[{1:g}, {0:g}]".format(*expected)
            self._unusable[index] = f"its `size` is [{height}, {width}], and must be {picture}"
        elif isinstance(mask.counts, list) and sum(mask.counts) != width * height:
            self._unusable[index] = f"its runs add up to {sum(mask.counts)}, not {width * height}"
        elif self._subject.use.masks == "polygons":
            self._unusable[index] = "it is run lengths, and poly2mask=False takes polygons only"
        elif mask.counts and width * height:
            self._corners[index] = mask.corners()
        else:
            self._absent.append(index)

    def problems(self, total: int) -> list[Problem]:
        subject, off_box = self._subject, self._is_off_box()
        if subject.has_config:
            absent = subject.found(_ABSENT, self._absent, lambda _: "no `segmentation`")
        elif len(self._absent) < total:
            absent = subject.found(_SOME_ABSENT, self._absent, lambda _: "a box alone")
        else:
            absent = []
        unusable = _UNUSABLE if subject.has_config else _UNUSABLE.at("warning")
        flawed = _FLAWED.unless_rare(len(self._flawed), total)
        return [
            *absent,
            *subject.found(unusable, sorted(self._unusable), self._unusable.__getitem__),
            *subject.found(flawed, list(self._flawed), self._flawed.__getitem__),
            *subject.found(_OFF_BOX.unless_rare(off_box.sum(), total), off_box, self._both_text),
        ]

    def _is_off_box(self) -> Flags:
        """By the overlap of the two extents, each a pixel wider, which forgives tiny objects."""
        subject = self._subject
        box_start, box_size = subject.boxes[:, :2] - 1, subject.boxes[:, 2:] + 2
        start, end = self._corners[:, :2] - 1, self._corners[:, 2:] + 1
        with np.errstate(all="ignore"):
            sides = np.minimum(end, box_start + box_size) - np.maximum(start, box_start)
            shared = sides.clip(0).prod(axis=1)
            overlap = shared / ((end - start).prod(axis=1) + box_size.prod(axis=1) - shared)
            return subject.is_judged & ~subject.is_empty & (overlap < _LEAST_OVERLAP)

    def _both_text(self, index: int) -> str:
        span = "({:g}, {:g}) to ({:g}, {:g})".format
        box = self._subject.instances[index].corners
        return f"the mask spans {span(*self._corners[index])}, the box {span(*box)}"
