"""Cut a large image into overlapping tiles, and merge the tiles' detections.

Two detections are one object if they are of one class and agree inside the strip that both tiles
show. That covers an object which both see whole, and one which either or both have cut.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from odet.data.detections import Detections, overlaps

OVERLAP = 0.25
"""The least share of a tile's side that its neighbour shows too."""

_SAME_OBJECT_IOU = 0.5
_EDGE_SHARE = 0.01
"""A box that ends within this share of a tile's side from its edge counts as cut by it."""

Region = tuple[int, int, int, int]
"""Left, top, right, bottom."""


def tile_regions(image_size: tuple[int, int], tile_size: tuple[int, int]) -> list[Region]:
    """Evenly spaced tiles of one size that cover the image. Sizes are width and height."""
    columns, rows = map(_spans, image_size, tile_size)
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    side = min(side, length)
    count = math.ceil((length - side) / (side * (1 - OVERLAP))) + 1
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    return [(start, start + side) for start in starts]


@dataclass(frozen=True)
class PlacedMask:
    """A mask of a whole image that stores only the object's own rectangle.

    NumPy turns it into the full array on use, so only one of those exists at a time.
    """

    pixels: np.ndarray
    region: Region
    shape: tuple[int, int]

    @classmethod
    def of(cls, mask: np.ndarray, tile: Region, shape: tuple[int, int]) -> Self:
        (top, bottom), (left, right) = _extent(mask.any(1)), _extent(mask.any(0))
        region = tile[0] + left, tile[1] + top, tile[0] + right, tile[1] + bottom
        return cls(mask[top:bottom, left:right].astype(bool), region, shape)

    @classmethod
    def union(cls, masks: Sequence["PlacedMask"]) -> Self:
        left, top, right, bottom = _enclosing(np.array([mask.region for mask in masks])).tolist()
        pixels = np.zeros((bottom - top, right - left), bool)
        for mask in masks:
            mask.paste(pixels, left, top)
        return cls(pixels, (left, top, right, bottom), masks[0].shape)

    def paste(self, canvas: np.ndarray, x: int = 0, y: int = 0) -> None:
        """Add the mask to a canvas whose top left corner is at (x, y) in the image."""
        left, top, right, bottom = self.region
        canvas[top - y : bottom - y, left - x : right - x] |= self.pixels

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.paste(whole := np.zeros(self.shape, bool))
        return whole.astype(dtype or bool, copy=False)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self)[index]


def _extent(is_set: Any) -> tuple[int, int]:
    places = np.flatnonzero(is_set)
    return (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)


def merge_tiles(
    regions: Sequence[Region], detections: Iterable[Detections], image_size: tuple[int, int]
) -> Detections:
    """The image's detections, given each tile's in its own pixels. Masks become `PlacedMask`s."""
    tiles = np.array(regions, np.float32)
    parts = [_placed(*pair, image_size) for pair in zip(detections, regions, strict=True)]
    boxes, scores, labels = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("boxes", "scores", "labels")
    )
    masks = [mask for part in parts for mask in part.masks or ()]
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    interiors = _interiors(tiles, image_size)
    is_whole = _is_inside(boxes, interiors[owners])

    kept, kept_masks = [], []
    for group in _groups(_matches(parts, tiles), owners):
        best = max(group, key=scores.__getitem__)
        whole = sorted((row for row in group if is_whole[row]), key=scores.__getitem__)
        used = whole[-1:] or group  # The best view of the whole object, or else all its pieces.
        boxes[best] = _enclosing(boxes[used])
        # Another tile has seen all around these pieces, and found no such object.
        if not whole and np.delete(_is_inside(boxes[best], interiors), owners[group]).any():
            continue
        kept.append(best)
        kept_masks += [PlacedMask.union([masks[row] for row in used])] if masks else []
    has_masks = parts[0].masks is not None
    merged = Detections(boxes[kept], scores[kept], labels[kept], kept_masks if has_masks else None)
    return merged.chosen(np.argsort(-merged.scores, kind="stable"))


def _placed(found: Detections, tile: Region, image_size: tuple[int, int]) -> Detections:
    """A tile's detections in the pixels of the image."""
    boxes = _clipped(found.boxes + np.array(tile[:2] * 2, np.float32), np.array(tile, np.float32))
    if found.masks is None:
        return replace(found, boxes=boxes)
    masks = [PlacedMask.of(np.asarray(mask), tile, image_size[::-1]) for mask in found.masks]
    if not found.boxes.any():  # A model such as SOLO predicts only masks.
        boxes = np.array([mask.region for mask in masks], np.float32).reshape(-1, 4)
    return replace(found, boxes=boxes, masks=masks)


def _interiors(tiles: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Each tile without a margin at those edges that can cut an object."""
    margins = _EDGE_SHARE * (tiles[:, 2:] - tiles[:, :2])
    is_inner = tiles != (0, 0, *image_size)
    return tiles + is_inner * np.hstack([margins, -margins])


def _matches(parts: Sequence[Detections], tiles: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """The pairs of detections that may be one object, each after the strength of its match."""
    first_rows = np.cumsum([0, *map(len, parts)]).tolist()
    for one, tile in enumerate(tiles):
        for other in np.flatnonzero(overlaps(tile[None], tiles[:one])[0]).tolist():
            a, b, strip = parts[one], parts[other], _clipped(tiles[other], tile)
            ious = overlaps(_clipped(a.boxes, strip), _clipped(b.boxes, strip))
            is_match = (ious >= _SAME_OBJECT_IOU) & (a.labels[:, None] == b.labels)
            for row, column in np.argwhere(is_match).tolist():
                strength = ious[row, column] * min(a.scores[row], b.scores[column])
                yield strength, first_rows[one] + row, first_rows[other] + column


def _groups(matches: Iterable[tuple[float, int, int]], owners: np.ndarray) -> list[list[int]]:
    """Join matches, strongest first. Two detections of one tile are never one object."""
    group_of = [[row] for row in range(len(owners))]
    for _, one, other in sorted(matches, reverse=True):
        if set(owners[group_of[one]]).isdisjoint(owners[group_of[other]]):
            joined = group_of[one] + group_of[other]
            for row in joined:
                group_of[row] = joined
    return [group for row, group in enumerate(group_of) if group[0] == row]


def _clipped(boxes: np.ndarray, region: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))


def _is_inside(boxes: np.ndarray, regions: np.ndarray) -> Any:
    return ((boxes[..., :2] >= regions[..., :2]) & (boxes[..., 2:] <= regions[..., 2:])).all(-1)


def _enclosing(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
