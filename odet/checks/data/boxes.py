"""Check the geometry of every box: its numbers, its size, its position, and repeats."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from odet.checks.context import Context
from odet.checks.data.split import CheckedSplit, Flags
from odet.data.problems import DataFinding, FaultType
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check

_NOT_FINITE = FaultType(
    "bad-record/not-finite",
    "error",
    "Boxes with a coordinate that is not a finite number",
    "Correct them, or delete them.",
)
_FRACTIONS = FaultType(
    "box-convention/fractions",
    "warning",
    "Boxes that are fractions of the image, not pixels",
    "Multiply x and width by the image's width, and y and height by its height.",
)
_CORNERS = FaultType(
    "box-convention/corners",
    "error",
    "Boxes that leave their image, but would fit as [left, top, right, bottom]",
    "COCO's bbox is [left, top, width, height]. Subtract left and top from the last two.",
)
_CENTRES = FaultType(
    "box-convention/centre",
    "error",
    "Boxes that leave their image, but would fit as [centre x, centre y, width, height]",
    "COCO's bbox is [left, top, width, height]. Subtract half the size from the first two.",
)
_YOLO_CORNERS = replace(
    _CORNERS, remedy="YOLO's numbers are centre x, centre y, width and height. Convert the corners."
)
_YOLO_TOP_LEFT = replace(
    _CENTRES,
    title="Boxes that leave their image, but would fit as [left, top, width, height]",
    remedy="YOLO's first two numbers are the box's centre. Add half the size to them.",
)
_INVERTED = FaultType(
    "inverted-box",
    "warning",
    "Boxes with a negative width or height",
    "Put the top left corner first.",
)
_EMPTY = FaultType(
    "empty-box",
    "warning",
    "Boxes under a pixel wide or high",
    "Delete them, or draw them again.",
)
_EMPTY_IN_TRAINING = replace(
    _EMPTY,
    remedy="They reach the model, and can make a loss infinite. Delete them, or put "
    "dict(type='FilterAnnotations', min_gt_bbox_wh=(1, 1)) after LoadAnnotations.",
)
_EMPTY_IN_VOC_FOLDER = replace(
    _EMPTY,
    remedy=f"{_EMPTY.remedy} A recipe leaves them out, but a config's VOCDataset would not.",
)
_OUTSIDE = FaultType(
    "box-outside/largely",
    "warning",
    "Boxes that lie largely outside their image",
    "Correct them, or the image's declared size. Was it resized or cropped after labelling?",
)
_OVERHANGING = FaultType(
    "box-outside/overhang",
    "note",
    "Boxes that hang over the edge of their image",
    "Nothing needs to change if the objects are cut off there, since training clips the boxes.",
)
_REPEATED = FaultType(
    "duplicate-box",
    "warning",
    "Boxes that repeat another of their class exactly",
    "Delete the repeats: a detector finds an object once, so each counts as a miss.",
)
_EDGE = 2.0  # Pixels. Tools differ by one on where an image ends.
_LEAST_EVIDENCE = 5  # Fewer faulty boxes say nothing about the file as a whole.
_LARGEST = 1e18  # An area must fit in the float32 that training uses.


@register_check(
    stage="data",
    codes={
        "bad-record/not-finite": Code(
            "A box has a coordinate that is NaN, infinite, or too large for training's float32.",
            example='`"bbox": [10, 20, NaN, 40]`',
            fix="Correct the box, or delete it.",
        ),
        "box-convention/fractions": Code(
            "Boxes are fractions of the image, and the format needs pixels. It is a warning, or "
            "an error if most boxes are.",
            example='`"bbox": [0.1, 0.2, 0.3, 0.4]` in a COCO file.',
            fix="Multiply x and width by the image's width, and y and height by its height.",
        ),
        "inverted-box": Code(
            "A box has a negative width or height. It is a warning, or an error if most boxes do.",
            example="A VOC box whose `<xmin>` is larger than its `<xmax>`.",
            fix="Put the top left corner first.",
        ),
        "empty-box": Code(
            "A box is under a pixel wide or high. It is a warning, an error if most boxes are, and "
            "a note if they are rare and do not reach the model.",
            example="A stray click in the labelling tool.",
            fix="Delete the box, or add `FilterAnnotations` to the training pipeline.",
        ),
    },
)
def check_box_sizes(context: Context) -> Iterator[Finding]:
    for split in context.data.splits:
        boxes, valid = split.boxes, _is_valid(split)
        positive = (boxes[:, 2] > 0) & (boxes[:, 3] > 0)
        fractions = valid & split.is_empty & positive & (boxes <= 1).all(axis=1)
        inverted = valid & ((boxes[:, 2] < 0) | (boxes[:, 3] < 0))
        empty = valid & split.is_empty & ~fractions & ~inverted
        is_voc_folder = split.format == "VOC" and split.is_for_training and not split.has_config
        if_empty = _EMPTY_IN_VOC_FOLDER if is_voc_folder else _EMPTY
        if_empty = if_empty.unless_rare(empty.sum(), valid.sum())
        if (empty & split.reaches_model_empty).any():
            if_empty = _EMPTY_IN_TRAINING
        yield from split.box_findings(_NOT_FINITE, split.has_used_class & ~_is_finite(split))
        for fault, rows in ((_FRACTIONS, fractions), (_INVERTED, inverted), (if_empty, empty)):
            is_most = rows.sum() > max(valid.sum() / 2, _LEAST_EVIDENCE)
            yield from split.box_findings(fault.at("error") if is_most else fault, rows)


def _is_finite(split: CheckedSplit) -> Flags:
    return np.asarray(((split.boxes > -_LARGEST) & (split.boxes < _LARGEST)).all(axis=1))


def _is_valid(split: CheckedSplit) -> Flags:
    return split.is_checkable & _is_finite(split)


@register_check(
    stage="data",
    codes={
        "box-convention/corners": Code(
            "Boxes are given as two corners, and the format needs a width and a height.",
            example="A COCO `bbox` that is `[x1, y1, x2, y2]`.",
            fix="Convert the boxes. COCO has the top left corner and the size, and YOLO has the "
            "centre and the size.",
        ),
        "box-convention/centre": Code(
            "Boxes give their centre where the format needs the top left corner, or the reverse.",
            example="YOLO boxes that were scaled to pixels and saved as COCO.",
            fix="Move x and y by half the width and half the height.",
        ),
        "box-outside/largely": Code(
            "A quarter or more of a box lies outside its image. It is a warning, a note while it "
            "is rare, and an error if most boxes lie wholly outside.",
            example="The images were resized or cropped after they were labelled.",
            fix="Correct the boxes, or the image's declared size.",
        ),
        "box-outside/overhang": Code(
            "Less than a quarter of a box lies outside its image. It is a note.",
            example="A box that was drawn past the edge, around an object that is cut off.",
            fix="Nothing needs to change, since training clips the box.",
        ),
    },
)
def check_box_positions(context: Context) -> Iterator[Finding]:
    for split in context.data.splits:
        yield from _misplaced(split, _is_valid(split) & ~split.is_empty)


def _misplaced(split: CheckedSplit, among: Flags) -> list[DataFinding]:
    start, size = split.boxes[:, :2], split.boxes[:, 2:]

    def misfits(first: np.ndarray, last: np.ndarray) -> Flags:
        wrong = (first < -_EDGE) | (last > split.bounds + _EDGE) | (last <= first)
        return among & (wrong[:, 0] | wrong[:, 1])

    with np.errstate(invalid="ignore", over="ignore"):
        leaving = misfits(start, start + size)
        for fault, corners in _other_conventions(split) if leaving.sum() >= _LEAST_EVIDENCE else ():
            if misfits(*corners).sum() * 20 < leaving.sum():  # It explains 95 % of them.
                return split.box_findings(fault, leaving)
    wholly_outside = among & (split.share_inside == 0)
    outside = (leaving & (split.share_inside < 0.75)) | wholly_outside
    fault = _OUTSIDE.unless_rare(outside.sum(), among.sum())
    if wholly_outside.sum() > among.sum() / 2:
        fault = fault.at("error")
    return split.box_findings(fault, outside) + split.box_findings(_OVERHANGING, leaving & ~outside)


def _other_conventions(
    split: CheckedSplit,
) -> list[tuple[FaultType, tuple[np.ndarray, np.ndarray]]]:
    """The corners that the file's numbers would give in another format's convention."""
    start, size = split.boxes[:, :2], split.boxes[:, 2:]
    centre = start + size / 2
    if split.format == "COCO":
        return [(_CORNERS, (start, size)), (_CENTRES, (start - size / 2, centre))]
    if split.format == "YOLO":
        return [(_YOLO_CORNERS, (centre, size)), (_YOLO_TOP_LEFT, (centre, centre + size))]
    return []


@register_check(
    stage="data",
    codes={
        "duplicate-box": Code(
            "Two boxes of one class in an image are exactly the same. It is a warning, or a note "
            "while it is rare.",
            example="The same labels were imported twice.",
            fix="Delete the repeats. A detector finds an object once, so each counts as a miss.",
        )
    },
)
def check_repeated_boxes(context: Context) -> Iterator[Finding]:
    for split in context.data.splits:
        columns, valid = (split.image_index, split.labels, *split.boxes.T), _is_valid(split)
        with np.errstate(all="ignore"):
            # Equal rows get equal keys, and one key sorts far faster than six.
            keys = sum(map(np.multiply, columns, np.sqrt([2, 3, 5, 7, 11, 13])))
            order = np.argsort(keys, kind="stable")
            same = np.logical_and.reduce([np.diff(column[order]) == 0 for column in columns])
        repeats = sorted(order[1:][same & valid[order[1:]]].tolist())
        yield from split.box_findings(_REPEATED.unless_rare(len(repeats), valid.sum()), repeats)
