"""Check that each image exists, can be decoded, and has the size that its annotations declare."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from odet.checks.context import Context
from odet.checks.data.split import CheckedSplit
from odet.data.annotations import ImageRecord
from odet.data.images import ImageFacts
from odet.data.problems import Example, FaultType
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check

_MISSING = FaultType(
    "missing-data/image",
    "error",
    "Images that are not there",
    "Restore them, or take them out of the annotations.",
)
_DECODING_FAULTS = {
    "unreadable": FaultType(
        "damaged-picture/undecodable",
        "error",
        "Images that cannot be decoded",
        "Copy them again or save them as JPEG or PNG, or take them out of the annotations.",
    ),
    "damaged": FaultType(
        "damaged-picture/corrupt",
        "warning",
        "Images that load with parts lost",
        "Copy them again, or take them out of the annotations.",
    ),
    "wide-pixels": FaultType(
        "pixel-type",
        "error",
        "Sound images with 32 or 64 bits a value, which the pipeline's loader cannot decode",
        "Set color_type='unchanged' in each LoadImageFromFile, or save them with 8 bits.",
    ),
    "too-large": FaultType(
        "huge-picture",
        "error",
        "Images above the size limit, which were not decoded",
        "Scale them down, or cut them into tiles.",
    ),
}
_SWAPPED = FaultType(
    "wrong-size/swapped",
    "warning",
    "Images whose declared width and height are swapped",
    "Correct the annotations: boxes are filtered, and masks drawn, by the declared size.",
)
_RESIZED = FaultType(
    "wrong-size/different",
    "warning",
    "Images of another size than is declared",
    "If they were resized after labelling, scale the boxes too. Then correct the declared size.",
)
_LABELLED_AS_STORED = FaultType(
    "exif-orientation/mismatch",
    "warning",
    "Images that were labelled as stored, but that training rotates by their EXIF orientation",
    "Their boxes would be misplaced. Remove the tag from them, or set "
    "color_type='color_ignore_orientation' in each LoadImageFromFile.",
)
_LABELLED_ROTATED = replace(
    _LABELLED_AS_STORED,
    title="Images that were labelled after their EXIF rotation, but that load without it",
    remedy="Their boxes would be misplaced. Set color_type='color' in each LoadImageFromFile.",
)
_UNCERTAIN_ROTATION = replace(
    _LABELLED_AS_STORED,
    code="exif-orientation/uncertain",
    title="Images with an EXIF orientation, whose size cannot tell how they were labelled",
    remedy="Look at them on the page of `odet check`. If the boxes are misplaced, remove the tag.",
)


_Case = tuple[FaultType, int, str]
"""A fault, the index of the image that has it, and the text of its example."""


@register_check(
    stage="data",
    codes={
        "missing-data/image": Code(
            "An image that the annotations name does not exist. It is an error, or a note if "
            "training drops that image anyway.",
            example="`img_prefix` names the folder above the one with the images.",
            fix="Correct `img_prefix`, restore the image, or take it out of the annotations.",
            is_fatal=True,
        )
    },
)
def check_images_exist(context: Context) -> Iterator[Finding]:
    for split in _splits_with_images(context):
        missing = {index: image for index, image in enumerate(split.images) if image.file is None}
        fault = _MISSING
        if len(missing) == len(split.images):
            setting = f"{split.settings.key}.img_prefix" if split.has_config else "--images"
            setting = "a recipe's image_dir" if split.settings.is_folder else setting
            fault = replace(fault, remedy=f"Say where they are with {setting}.")
        cases = [
            (fault, index, f"{image.name}, for {image.source}" if image.source else image.name)
            for index, image in missing.items()
        ]
        yield from _grouped(split, cases)


@register_check(
    stage="data",
    codes={
        "damaged-picture/undecodable": Code(
            "An image cannot be decoded. It is an error, or a note if training drops it anyway.",
            example="An empty file, or an HTML error page that was saved as `0042.jpg`.",
            fix="Copy the image again, or take it out of the annotations.",
            is_fatal=True,
        ),
        "damaged-picture/corrupt": Code(
            "An image loads, but parts of it are lost. It is a warning.",
            example='A JPEG for which the decoder prints "Corrupt JPEG data".',
            fix="Copy the image again, or take it out of the annotations.",
        ),
        "pixel-type": Code(
            "An image is sound, but has 32 or 64 bits a value, which loads only unchanged. It is "
            "an error, or a warning for a folder that has no config.",
            example="A thermal camera's TIFF of floats.",
            fix="Set `color_type='unchanged'` in each `LoadImageFromFile`, or save it with 8 bits.",
        ),
        "huge-picture": Code(
            "An image has more than 150 million pixels or 1 GB, and was not decoded.",
            example="A whole satellite scene in one file.",
            fix="Scale it down, or cut it into tiles.",
        ),
    },
)
def check_images_decode(context: Context) -> Iterator[Finding]:
    for split in _splits_with_images(context):
        faults = dict(_DECODING_FAULTS)
        if split.settings.loads_unchanged:
            del faults["wide-pixels"]
        elif not split.has_config:
            faults["wide-pixels"] = faults["wide-pixels"].at("warning")
        cases = [
            (faults[facts.fault], index, f"{image.file}: {facts.detail}")
            for index, image, facts in _opened_images(split, context)
            if facts.fault and facts.fault in faults
        ]
        yield from _grouped(split, cases)


@register_check(
    stage="data",
    codes={
        "wrong-size/swapped": Code(
            "An image's declared width and height are swapped. It is a warning.",
            example="A script wrote `width, height = image.shape[:2]`.",
            fix="Correct the annotations, since the declared size filters boxes and sizes masks.",
        ),
        "wrong-size/different": Code(
            "An image's real size is not the declared one. It is a warning.",
            example="The images were scaled down after they were labelled.",
            fix="Scale the boxes too, and correct the declared size.",
        ),
        "exif-orientation/mismatch": Code(
            "The labelling tool and the pipeline treat an image's EXIF orientation differently, "
            "which misplaces its boxes. It is a warning.",
            example="A phone photo was labelled lying on its side, and loads upright.",
            fix="Remove the tag, or change `color_type` in each `LoadImageFromFile`.",
        ),
        "exif-orientation/uncertain": Code(
            "An image has an EXIF orientation, and its size does not show whether the labelling "
            "tool applied it. It is a warning, or a note where no size is declared.",
            example="A square photo, or one that is tagged as upside down.",
            fix="Look at it on the page of `odet check`. If its boxes are off, remove the tag.",
        ),
    },
)
def check_image_sizes(context: Context) -> Iterator[Finding]:
    for split in _splits_with_images(context):
        cases, tool_rotates = [], False
        for index, image, facts in _opened_images(split, context):
            declared, stored = (image.width, image.height), (facts.width, facts.height)
            tool_rotates |= not image.is_measured and declared == facts.shown_size != stored
            fault = _size_fault(image, facts, rotates=split.settings.applies_orientation)
            if fault and facts.digest:
                sizes = "" if image.is_measured else f"declared {image.width}x{image.height}, "
                tag = "" if facts.orientation == 1 else f", orientation {facts.orientation}"
                text = f"{image.file}: {sizes}stored {facts.width}x{facts.height}{tag}"
                cases.append((fault, index, text))
        # If one image shows that the labelling tool applied the tag, the tool did so for all.
        if tool_rotates and not any(
            fault in (_LABELLED_AS_STORED, _LABELLED_ROTATED) for fault, _, _ in cases
        ):
            cases = [case for case in cases if case[0] != _UNCERTAIN_ROTATION]
        yield from _grouped(split, cases)


def _size_fault(image: ImageRecord, facts: ImageFacts, *, rotates: bool) -> FaultType | None:
    declared, stored = (image.width, image.height), (facts.width, facts.height)
    loaded, other = (facts.shown_size, stored) if rotates else (stored, facts.shown_size)
    if declared != loaded:
        if declared == other:
            return _LABELLED_AS_STORED if rotates else _LABELLED_ROTATED
        return _SWAPPED if declared == loaded[::-1] else _RESIZED
    if facts.orientation == 1 or not rotates:
        return None
    if image.is_measured:  # As in YOLO, whose tools all apply the tag.
        return _UNCERTAIN_ROTATION.at("note")
    return _UNCERTAIN_ROTATION if loaded == other else None


def _splits_with_images(context: Context) -> list[CheckedSplit]:
    return [split for split in context.data.splits if split.settings.opens_images]


def _opened_images(
    split: CheckedSplit, context: Context
) -> Iterator[tuple[int, ImageRecord, ImageFacts]]:
    for index, image in enumerate(split.images):
        if facts := context.data.facts.get(image.file or ""):
            yield index, image, facts


def _grouped(split: CheckedSplit, cases: list[_Case]) -> Iterator[Finding]:
    """One finding for each type of fault. A run never opens an image that its filters drop."""
    by_fault = defaultdict(list)
    for fault, index, text in cases:
        by_fault[fault].append((index, text))
    # Masks are drawn by the declared size, so one wrong size may then crash the run.
    among = None if split.settings.masks else len(split.images)
    for fault, every in by_fault.items():
        kept = [(index, text) for index, text in every if split.is_image_kept[index]]
        severity = "note" if split.has_config and not kept else fault.severity
        listed = (kept or every) if split.has_config else every
        examples = (Example(text, split.images[index]) for index, text in listed)
        yield from fault.at(severity).findings(split.where, examples, among)
