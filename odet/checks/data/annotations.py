"""Report what the readers in `odet.data` met: broken files, bad records, ids and class lists.

Only a reader sees these faults, since it leaves the faulty record out of what it returns.
"""

from collections.abc import Iterator
from dataclasses import replace

from odet.checks.context import Context
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check

_FILES = {
    "broken-annotations/file": Code(
        "An annotation file of a split cannot be parsed, or is past the limits on size and depth.",
        example="A COCO file that a failed download cut short.",
        fix="Correct the file at the place that is named, or export it again.",
        is_fatal=True,
    ),
    "missing-annotations/listed-file": Code(
        "A split's list names an annotation file that does not exist.",
        example="`0042` is in `train.txt`, and there is no `Annotations/0042.xml`.",
        fix="Restore the file, or take the name off the list.",
        is_fatal=True,
    ),
    "missing-annotations/none-found": Code(
        "A folder holds no annotations in a format that odet knows.",
        example="`odet check photos`, where the labels are in another folder.",
        fix="Give the folder that holds the annotations, or export them as COCO.",
    ),
    "missing-annotations/other-format": Code(
        "A folder's annotations are in a format that odet knows and does not read.",
        example="DOTA's `labelTxt`, or KITTI's `label_2`.",
        fix="Export them in the format that the finding names.",
    ),
    "frames-from-one": Code(
        "A video's images are numbered from 1 and CVAT's frames from 0, so each box is on the "
        "frame before its own.",
        example="Frames that were extracted with ffmpeg's defaults.",
        fix="Export with the images, or extract them with `-start_number 0`.",
    ),
    "guessed-classes": Code(
        "The file does not name the class of a box outright, so odet inferred it.",
        example="A CSV file with class numbers, beside a `classes.txt`.",
        fix="Look at the boxes on the page of `odet check`, or label each with its class's name.",
    ),
    "guessed-columns": Code(
        "A CSV file's titles leave open what a column means, and the finding says how it was read. "
        "It is a note, or a warning if another reading is as likely.",
        example="The columns `x`, `y`, `w` and `h`, which may give a corner or the centre.",
        fix="Name the columns `filename`, `class`, `xmin`, `ymin`, `xmax` and `ymax`.",
    ),
    "several-annotations": Code(
        "A Label Studio task was labelled several times, and only one is read. It is a note.",
        example="Two people labelled each image.",
        fix="Mark the one to use as the ground truth. Otherwise it is the newest.",
    ),
    "missing-data/yaml-entry": Code(
        "A `data.yaml` names a folder or a list that has no labelled images. It is a warning.",
        example="`train: [images/day1, images/day2]`, with no labels for `day2`.",
        fix="Correct the path, restore the labels, or remove the entry.",
    ),
    "unread-file": Code(
        "A file in the folder may hold annotations, and is not read. It is a note.",
        example="`captions_train2017.json`, or a CSV file beside the COCO file that was made of "
        "it.",
        fix="If it holds the annotations that you want, name the file itself, or export them as "
        "COCO.",
    ),
    "unlabelled-picture": Code(
        "A folder has images that no annotation names, so they are left out. It is a note.",
        example="Photos that were added to `train/` after the export.",
        fix="Label them, if they are meant to be used.",
    ),
    "unlisted-picture": Code(
        "A labelled image is on no split's list. It is a note.",
        example="`Annotations/0042.xml` exists, and neither `train.txt` nor `val.txt` has `0042`.",
        fix="Add it to a list, if it is meant to be used.",
    ),
    "name-mismatch": Code(
        "A VOC or LabelMe file names another image than the one that shares its name, which is "
        "the one that odet uses. It is a note.",
        example="`a.xml` has `<filename>b.jpg</filename>`, and both `a.jpg` and `b.jpg` exist.",
        fix="If the labels belong to the other image, rename the annotation file.",
    ),
}
_RECORDS = {
    "bad-record/unreadable": Code(
        "An annotation or an image record lacks a field, or a coordinate is not a number.",
        example='`"bbox": [10, 20, 30]`, or a VOC object with no `<bndbox>`.',
        fix="Complete or correct the record, or delete it.",
        is_fatal=True,
    ),
    "box-convention/pixels": Code(
        "A YOLO label is in pixels, and the format needs fractions of the image.",
        example="`0 320 240 50 80`",
        fix="Divide x and width by the image's width, and y and height by its height.",
        is_fatal=True,
    ),
    "wrong-area": Code(
        "A COCO `area` is a fraction, or far above its box's, which distorts the metrics for small "
        "and large objects. It is a warning, or a note while it is rare.",
        example='`"area": 0.12` for a box of 200 by 150 pixels.',
        fix="Give the area in square pixels, or leave it out.",
    ),
    "unsupported-shape/point-or-line": Code(
        "A point, a line or a skeleton encloses no area, and is left out. It is a warning.",
        example='`"shape_type": "linestrip"`',
        fix="Draw the object as a rectangle, a polygon or a circle.",
    ),
    "unsupported-shape/brush": Code(
        "A region was painted with Label Studio's brush, and is left out. It is a warning.",
        example='`"type": "brushlabels"`',
        fix="Draw the object as a polygon or a rectangle.",
    ),
    "unsupported-shape/rotated": Code(
        "A box in a COCO, VOC or CSV file has an angle, and is read without it. It is a warning.",
        example='`"attributes": {"rotation": 30}`',
        fix="Export such boxes as polygons, or draw them upright.",
    ),
    "unsupported-shape/extra-values": Code(
        "A YOLO label has a score or keypoints, and only its box is read. It is a note.",
        example="`0 0.5 0.5 0.2 0.3 0.97`",
        fix="Nothing needs to change for detection.",
    ),
}
_IDS = {
    "duplicate-id/annotation": Code(
        "Two annotations in a COCO file have the same id, which MMDetection refuses.",
        example="Two files were joined, and each numbered its annotations from 1.",
        fix="Give each annotation its own id. `odet convert` does that.",
        is_fatal=True,
    ),
    "duplicate-id/image": Code(
        "Two images in a COCO file have the same id, so the last gets the boxes of both. "
        "It is a warning.",
        example="Two files were joined, and each numbered its images from 1.",
        fix="Give each image its own id, and update `image_id` in its annotations.",
    ),
    "duplicate-id/category": Code(
        "Two categories with different names have the same id.",
        example='`{"id": 1, "name": "cat"}` and `{"id": 1, "name": "dog"}`',
        fix="Give each category its own id.",
    ),
    "unknown-id/image": Code(
        "An annotation's `image_id` is not in `images`, so it is dropped. It is a warning.",
        example="Images were removed from a COCO file, and their annotations were not.",
        fix="Add the image, correct the id, or delete the annotation.",
    ),
    "unknown-id/category": Code(
        "An annotation's `category_id` is not in `categories`, so it is dropped. It is a warning.",
        example="The annotations count categories from 0, and `categories` counts from 1.",
        fix="Add the category, or correct the id.",
    ),
    "unknown-id/yolo-class": Code(
        "A YOLO label's class number is past the end of the class list.",
        example="Class `3`, with three names in `classes.txt`.",
        fix="Add the name to the list, or correct the number. Numbers count from 0.",
        is_fatal=True,
    ),
}
_CLASS_LISTS = {
    "bad-record/unnamed-category": Code(
        "A COCO category has an empty name. It is a warning.",
        example='`{"id": 0, "name": ""}`',
        fix="Name the category.",
    ),
    "duplicate-class": Code(
        "Several categories share a name, and are read as one class. It is a note.",
        example="Roboflow's empty parent category has the name of one of the classes.",
        fix="Rename them if they are different classes.",
    ),
    "missing-class-list": Code(
        "YOLO labels have no list of class names, so each class is named by its number. "
        "It is a warning.",
        example="A folder with only `images/` and `labels/`.",
        fix="Add `classes.txt`, with one name on each line, or a `data.yaml` with `names`.",
    ),
    "unknown-class/not-in-list": Code(
        "The annotations use a class name that the folder's class list lacks, so it gets the last "
        "label. It is a warning.",
        example="`<name>Dog</name>`, where `labels.txt` has `dog`.",
        fix="Add the name to the list, or correct its spelling.",
    ),
    "class-order/class-lists": Code(
        "A class list disagrees with the `data.yaml`, which is the one that odet uses. "
        "It is a warning.",
        example="`classes.txt` has dog, cat, and the `data.yaml` has `names: [cat, dog]`.",
        fix="Give the `data.yaml` the order that the labels were made with, and delete the list.",
    ),
}
_OF_ONE_BOX = {*_RECORDS, "unknown-id/image", "unknown-id/category"}


@register_check(stage="data", codes=_FILES | _RECORDS | _IDS | _CLASS_LISTS)
def check_annotations_are_readable(context: Context) -> Iterator[Finding]:
    yield from context.data.problems
    for split in context.data.splits:
        for problem in split.problems:
            is_of_boxes = problem.cause in _OF_ONE_BOX
            yield replace(problem, among=len(split.instances)) if is_of_boxes else problem
