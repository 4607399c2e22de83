"""Boxes, labels and masks stay on their objects through the transforms that a recipe adds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmdet.core import BitmapMasks, PolygonMasks

from odet.backends.mmdet2.augmentation import ColorJitter, Mosaic, RandomTile, ScaleJitter
from odet.seeding import seed_host

SHADES = np.array([40, 180, 250])
BOXES = np.array([[2, 4, 22, 30], [30, 10, 60, 28], [40, 34, 52, 46]], np.float32)


def sample(size=(64, 48), boxes=BOXES, *, polygons=False):
    """Each object is a rectangle in its label's shade, as are its mask and its part of the map."""
    masks = np.zeros((len(boxes), *size[::-1]), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    shades = np.einsum("n,nhw->hw", SHADES[: len(boxes)], masks).astype(np.uint8)
    outlines = [[box[[0, 1, 2, 1, 2, 3, 0, 3]]] for box in boxes]
    return {
        "img": np.dstack([shades] * 3),
        "img_shape": (*shades.shape, 3),
        "gt_bboxes": boxes.copy(),
        "gt_bboxes_ignore": boxes[:1].copy(),
        "gt_labels": np.arange(len(boxes)),
        "gt_masks": (
            PolygonMasks(outlines, *shades.shape) if polygons else BitmapMasks(masks, *shades.shape)
        ),
        "gt_semantic_seg": shades,
        "bbox_fields": ["gt_bboxes_ignore", "gt_bboxes"],
        "mask_fields": ["gt_masks"],
        "seg_fields": ["gt_semantic_seg"],
    }


def mosaic(first):
    return Mosaic()(
        first | {"mix_results": [sample(), sample((90, 70)), sample((20, 9), BOXES[:0])]}
    )


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (RandomTile(32), (32, 32)),
        (RandomTile(56), (48, 56)),
        (ScaleJitter(0.5), (48, 64)),
        (mosaic, (48, 64)),
    ],
)
@given(seed=st.integers(0, 2**31), polygons=st.booleans())
def test_annotations_follow_the_pixels(transform, shape, seed, polygons):
    seed_host(seed)
    new = transform(sample(polygons=polygons))
    assert new["img"].shape == new["img_shape"] == (*shape, 3)
    assert new["gt_bboxes"].dtype == np.float32
    assert 0 < len(new["gt_bboxes"]) == len(new["gt_labels"]) == len(new["gt_masks"])
    masks = new["gt_masks"].to_ndarray().astype(bool)
    for box, label, mask in zip(new["gt_bboxes"], new["gt_labels"], masks, strict=True):
        rows, columns = mask.nonzero()
        assert box == pytest.approx(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.01
        )
        assert (
            np.median(new["img"][mask]) == np.median(new["gt_semantic_seg"][mask]) == SHADES[label]
        )
    assert np.array_equal(new["gt_bboxes_ignore"], new["gt_bboxes"][new["gt_labels"] == 0])


def test_a_tile_may_be_empty_only_if_that_is_allowed():
    seed_host(0)
    sparse = sample((400, 300), BOXES[2:])
    assert all(RandomTile(32)(sparse)["gt_bboxes"].size for _ in range(20))
    assert not all(RandomTile(32, allow_empty=True)(sparse)["gt_bboxes"].size for _ in range(20))


def test_an_object_that_is_larger_than_a_tile_keeps_its_box():
    large = sample((400, 300), np.array([[10, 10, 390, 290]], np.float32))
    assert RandomTile(32)(large)["gt_bboxes"].tolist() == [[0, 0, 32, 32]]


def test_a_mosaic_is_made_with_its_probability():
    seed_host(0)
    drawn = [len(Mosaic(0.25).get_indexes(range(9))) for _ in range(400)]
    assert (set(drawn), drawn.count(3)) == ({0, 3}, pytest.approx(100, abs=25))
    plain = sample() | {"mix_results": []}
    assert Mosaic()(plain) is plain


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_colours_change_a_little_and_channels_are_never_swapped(dtype):
    seed_host(0)
    red = {"img": np.full((4, 4, 3), [30, 60, 200], dtype)}
    colours = np.array([ColorJitter(0.3)(red)["img"][0, 0] for _ in range(20)])
    assert colours.dtype == dtype
    assert (colours.argmax(axis=1) == 2).all()
    assert 10 < colours[:, 2].std() < 60
