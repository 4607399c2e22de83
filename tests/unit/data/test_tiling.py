"""Tiles cover an image, and what each of them shows of an object merges into that object."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from odet.data.detections import Detections
from odet.data.tiling import OVERLAP, merge_tiles, tile_regions

SIZE = (300, 200)
REGIONS = tile_regions(SIZE, (100, 80))


@given(st.tuples(*[st.integers(1, 900)] * 2), st.tuples(*[st.integers(32, 400)] * 2))
def test_tiles_have_one_size_cover_the_image_and_overlap(size, tile):
    regions = np.array(tile_regions(size, tile))
    assert (regions[:, 2:] - regions[:, :2] == np.minimum(size, tile)).all()
    assert (*regions.min(0)[:2], *regions.max(0)[2:]) == (0, 0, *size)
    for axis in (0, 1):
        assert (np.diff(np.unique(regions[:, axis])) <= tile[axis] * (1 - OVERLAP) + 1).all()


def mask_of(box):
    mask = np.zeros(SIZE[::-1], bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def seen_in(region, boxes, labels):
    """What a perfect model finds in a tile."""
    left, top, right, bottom = region
    local = (np.float32(boxes) - (left, top) * 2).clip(0, (right - left, bottom - top) * 2)
    masks = [mask_of(box)[top:bottom, left:right] for box in boxes]
    found = Detections(local, np.linspace(0.9, 0.5, len(boxes)), np.array(labels), masks)
    return found.chosen(np.flatnonzero([mask.any() for mask in masks]))


def merged(boxes, labels):
    return merge_tiles(REGIONS, (seen_in(region, boxes, labels) for region in REGIONS), SIZE)


def span(side):
    return st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True).map(sorted)


BOXES = st.builds(lambda xs, ys: [xs[0], ys[0], xs[1], ys[1]], span(SIZE[0]), span(SIZE[1]))


@given(st.lists(BOXES, min_size=1, max_size=4))
def test_an_object_of_any_size_and_place_comes_back_once_and_whole(boxes):
    found = merged(boxes, range(len(boxes)))
    assert found.boxes.tolist() == boxes
    assert all(
        np.array_equal(one, mask_of(box)) for one, box in zip(found.masks, boxes, strict=True)
    )


def test_objects_of_one_class_that_overlap_on_a_seam_stay_apart():
    boxes = [[60, 10, 120, 50], [70, 14, 130, 54], [80, 20, 90, 30]]
    assert merged(boxes, [0, 0, 0]).boxes.tolist() == boxes


@pytest.mark.parametrize(("box", "count"), [([90, 10, 100, 30], 0), ([80, 10, 90, 30], 1)])
def test_a_cut_piece_is_dropped_if_the_next_tile_sees_nothing_there(box, count):
    first = seen_in(REGIONS[0], [box], [0])
    parts = [first, *[first.above(1)] * (len(REGIONS) - 1)]
    assert len(merge_tiles(REGIONS, parts, SIZE)) == count


def test_a_model_with_masks_alone_gets_boxes_from_them():
    parts = [seen_in(region, [[60, 10, 120, 50]], [0]) for region in REGIONS]
    for part in parts:
        part.boxes[:] = 0
    assert merge_tiles(REGIONS, parts, SIZE).boxes.tolist() == [[60, 10, 120, 50]]
