"""Lay out an image and its boxes on a tile of fixed shape. `figure.html` draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle
from typing import Literal, NamedTuple

import msgspec

from odet.data.annotations import Box, Instance, extent

_MAX_BOXES, _MAX_POINTS = 100, 800  # Per image.
_LABEL_WIDTH, _LABEL_HEIGHT = 22, 7  # Roughly, in percent of the tile.
_TILE_ASPECT = 4 / 3  # As in figure.css.
_REACH = 0.6  # How far outside its image a box is still drawn, as a share of the longer side.
_MARGIN = 0.08  # Room to highlight a faulty box at the edge.

_Role = Literal["plain", "mistake", "faulty", "context"]
"""A box's CSS class. A `mistake` is a missed object or a wrong detection. A `faulty` box is what a
finding is about, and the other boxes of its image are `context`: faint, with no label or outline.
"""


class Area(NamedTuple):
    """In percent of the tile."""

    left: float
    top: float
    width: float
    height: float


@dataclass
class TileBox:
    """One box on a tile."""

    class_name: str
    role: _Role
    area: Area
    is_inverted: bool
    """Whether its width or height is negative."""
    outline: str
    """Its polygon mask as an SVG path, in percent of the tile."""
    is_crowd: bool
    score: float | None
    is_labelled: bool = False
    """Whether its label has room. The others show theirs when pointed at."""


@dataclass(frozen=True)
class Drawing:
    frame: Area
    """Where the image goes."""
    marks: list[TileBox]
    """In drawing order, with the largest first so that it covers no small box."""
    omissions: list[str]
    """Sentences for the caption, on what is not drawn."""
    masks: list[tuple[str, str]] = field(default_factory=list)
    """For each bitmap mask, its class name and an SVG path in percent of the image."""


@dataclass(frozen=True)
class Figure:
    name: str
    size: tuple[int, int]
    drawing: Drawing
    thumbnail: str | None
    absence: str
    """Why there is no thumbnail. It is shown only if there is none."""
    reason: str = ""
    """Why this image is shown."""


def draw(
    size: tuple[int, int],
    instances: Sequence[Instance],
    faulty: Instance | None,
    *,
    mistakes: Sequence[Instance] = (),
    scores: Sequence[float] = (),
) -> Drawing:
    """`size` is the image's, in the same pixels as the instances. `scores` are in their order."""
    if not all(size):
        return Drawing(Area(0, 0, 100, 100), [], ["No box is drawn: the size is unknown."])
    others = [instance for instance in instances[:_MAX_BOXES] if instance is not faulty]
    others = sorted(filter(_has_position, others), key=lambda other: -abs(math.prod(other.box[2:])))
    featured = others if faulty is None else [faulty] * _has_position(faulty)
    tile = _Tile(size, list(map(_upright, featured)), 0 if faulty is None else _MARGIN)
    if faulty is None:
        # By identity, since a wrong detection may have the same box as a right one.
        wrong, score_of = (
            set(map(id, mistakes)),
            dict(zip(map(id, instances), scores, strict=False)),
        )
        marks = [
            tile.mark(
                other,
                "mistake" if id(other) in wrong else "plain",
                _MAX_POINTS // len(others),
                score_of.get(id(other)),
            )
            for other in others
        ]
    else:
        marks = [tile.mark(other, "context", 0) for other in others[: _MAX_BOXES - 1]]
        marks += [tile.mark(instance, "faulty", _MAX_POINTS) for instance in featured]
    _label(marks)
    omissions = []
    if len(marks) < len(instances):
        omissions.append(f"{len(marks):,} of {len(instances):,} boxes drawn.")
    if faulty is not None and not featured:
        omissions.append("The faulty box has no position, so it is not drawn.")
    if not all(tile.shows_all_of(_upright(instance)) for instance in featured):
        omissions.append("A box extends beyond the area shown.")
    return Drawing(tile.area((0, 0, *size)), marks, omissions)


class _Tile:
    """Centres an image, with as much room around it as the given boxes need."""

    def __init__(self, size: tuple[int, int], boxes: list[Box], margin: float) -> None:
        reach = _REACH * max(size)
        self._min, self._max_x, self._max_y = -reach, size[0] + reach, size[1] + reach
        points = self._clipped([0, 0, *size, *chain.from_iterable(boxes)])
        left, top, right, bottom = extent([points])
        self._width = max(right - left, (bottom - top) * _TILE_ASPECT) * (1 + 2 * margin)
        self._height = self._width / _TILE_ASPECT
        self._left, self._top = (left + right - self._width) / 2, (top + bottom - self._height) / 2

    def mark(
        self, instance: Instance, role: _Role, max_points: int, score: float | None = None
    ) -> TileBox:
        polygons = map(self._in_percent, _polygons(instance, max_points) if max_points else ())
        path = "".join(f"M{' '.join(map('{:.1f}'.format, points))}Z" for points in polygons)
        area, is_inverted = self.area(_upright(instance)), min(instance.box[2:]) < 0
        return TileBox(instance.class_name, role, area, is_inverted, path, instance.crowd, score)

    def area(self, corners: Box) -> Area:
        left, top, right, bottom = self._in_percent(corners)
        return Area(left, top, right - left, bottom - top)

    def shows_all_of(self, corners: Box) -> bool:
        return self._clipped(corners) == list(corners)

    def _in_percent(self, points: Sequence[float]) -> list[float]:
        shares = self._clipped(points)
        shares[0::2] = [100 * (x - self._left) / self._width for x in shares[0::2]]
        shares[1::2] = [100 * (y - self._top) / self._height for y in shares[1::2]]
        return shares

    def _clipped(self, points: Sequence[float]) -> list[float]:
        """Clip points, which are given as x, y, x, y and so on."""
        limits = zip(points, cycle((self._max_x, self._max_y)))
        return [min(max(number, self._min), limit) for number, limit in limits]


def _has_position(instance: Instance) -> bool:
    left, top, width, height = instance.box
    return not (math.isnan(left + width) or math.isnan(top + height))


def _upright(instance: Instance) -> Box:
    left, top, right, bottom = instance.corners
    return min(left, right), min(top, bottom), max(left, right), max(top, bottom)


def _label(marks: list[TileBox]) -> None:
    """Label mistakes, crowds and detections, and one other box of each class, where there is room.

    More labels would hide the image.
    """
    labelled: list[TileBox] = []
    by_need = sorted(marks, key=lambda m: (not m.is_crowd, m.role != "mistake", -(m.score or 0)))
    for mark in by_need:
        says_more = mark.is_crowd or mark.role == "mistake" or mark.score is not None
        is_named = any(other.class_name == mark.class_name for other in labelled)
        if mark.role == "context" or (is_named and not says_more):
            continue
        left, top, _, _ = mark.area
        if all(
            abs(left - other.area.left) > _LABEL_WIDTH or abs(top - other.area.top) > _LABEL_HEIGHT
            for other in labelled
        ):
            mark.is_labelled = True
            labelled.append(mark)


def _polygons(instance: Instance, max_points: int) -> list[list[float]]:
    """Its polygons, thinned to about `max_points`. An RLE or malformed mask has none."""
    try:
        polygons = msgspec.convert(instance.mask or [], list[list[float]])
    except (ValueError, RecursionError):
        return []
    step = 2 * max(math.ceil(sum(map(len, polygons)) / 2 / max_points), 1)
    thinned = (
        [number for at in range(0, len(polygon) - 1, step) for number in polygon[at : at + 2]]
        for polygon in polygons
    )
    return [polygon for polygon in thinned if len(polygon) >= 6 and math.isfinite(sum(polygon))]
