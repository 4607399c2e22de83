"""Check that each split has data, and say what MMDetection's filters leave out of training."""

from collections.abc import Iterator

import numpy as np

from odet.checks.context import Context
from odet.checks.data.split import CheckedSplit
from odet.data.problems import DataFinding, Example, Fault
from odet.diagnostics.findings import Finding, Severity, some_of
from odet.diagnostics.registry import Code, register_check


@register_check(
    stage="data",
    codes={
        "empty-split/no-images": Code(
            "A split's annotations list no images.",
            example='A COCO file with `"images": []`.',
            fix="Check that it is the right file, and export it again.",
        ),
        "empty-split/no-boxes": Code(
            "A training or validation split has images but no boxes. It is a warning, or an error "
            "if training drops all those images.",
            example="`image_info_test2017.json` is given as the validation file.",
            fix="Check that it is the right file, and that the export included annotations.",
        ),
        "empty-split/all-dropped": Code(
            "MMDetection's filters leave out every image of a training split.",
            example="`classes=('Cat',)`, where the annotations have `cat`.",
            fix="Spell `classes` as the annotations do.",
        ),
        "dropped-data": Code(
            "MMDetection's filters leave some images or boxes out of training. It is a note, or a "
            "warning if they drop every box, or a tenth of the boxes for their size or position.",
            example="Images without boxes are dropped unless `filter_empty_gt=False`.",
            fix="Check that the counts are what you expect.",
        ),
    },
)
def check_data_is_left(context: Context) -> Iterator[Finding]:
    for split in context.data.splits:
        if any(problem.severity == "error" for problem in split.problems):
            continue  # Only a part of it was read, so its counts would mislead.
        remedy = "Check that it is the right file, and that the export included annotations."
        if not split.images:
            yield Finding(
                "empty-split/no-images", "error", split.where, "It has no images.", remedy
            )
        elif not split.instances and split.role != "test":
            # Images without boxes may be meant as negatives, beside other data.
            severity: Severity = "warning" if split.is_image_kept.any() else "error"
            yield Finding("empty-split/no-boxes", severity, split.where, "It has no boxes.", remedy)
        elif split.has_known_filters and split.drop_counts:
            yield _dropped_data(split)


def _dropped_data(split: CheckedSplit) -> Finding:
    images, boxes, dropped = split.is_image_kept.sum(), split.is_box_kept.sum(), split.drop_counts
    lines = [
        f"Training would use {images:,} of {len(split.images):,} images and "
        f"{boxes:,} of {len(split.instances):,} boxes. MMDetection leaves out:",
        *(f"  {reason.text}: {count:,}" for reason, count in dropped.items()),
    ]
    if not split.has_used_class.any():
        lines.append(f"Its classes are {some_of(split.class_counts, 8)}.")
    message = "\n".join(lines)
    remedy = " ".join(one.remedy for one in dropped if one.remedy) or "Check that this is intended."
    if images == 0:
        return Finding("empty-split/all-dropped", "error", split.where, message, remedy)
    unintended = sum(dropped[reason] for reason in split.dropped_boxes if not reason.is_intended)
    severity: Severity = (
        "warning" if not boxes or unintended > len(split.instances) / 10 else "note"
    )
    count = sum(dropped.values())
    faults = [Fault.of(example, split.where) for example in _dropped_images(split)]
    return DataFinding(
        "dropped-data", severity, split.where, message, remedy, count=count, faults=faults
    )


def _dropped_images(split: CheckedSplit) -> Iterator[Example]:
    """No other finding names these. Dropped boxes are intended, or have a finding of their own."""
    for reason, rows in split.dropped_images.items():
        for index in np.flatnonzero(rows):
            yield Example(f"{split.images[index].name}: {reason.json_key}", split.images[index])
