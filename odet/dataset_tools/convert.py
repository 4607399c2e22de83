"""`odet convert`: check a folder, then write it to a new one as COCO, YOLO or VOC."""

import shutil
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from odet.checks.data.report import DataReport, read_data_folder
from odet.data.annotations import Annotations, ImageRecord, Record
from odet.data.formats.coco import SHARED_ANNOTATION_ID
from odet.data.names import printable
from odet.data.selection import balanced_splits
from odet.dataset_tools.check import every_image, run_data_checks
from odet.dataset_tools.requests import Conversion, ConvertOptions
from odet.dataset_tools.writing import WRITERS, Target, Written
from odet.diagnostics.findings import OdetError, UsageError
from odet.reporting.check_page import show_splits
from odet.reporting.terminal import progress_counter, say, show_findings

FORMAT_VERSION = 1
_NO_OBSTACLE = (
    # The result has new ids, and one class list for all splits.
    *(SHARED_ANNOTATION_ID.code, "class-order/splits", "class-order/class-lists"),
    *("empty-split/all-dropped", "dropped-data"),  # Only training leaves these out.
)


def convert(source: Path, images: Path | None, out: Path, options: ConvertOptions) -> Conversion:
    if out.exists() and not (out.is_dir() and next(out.iterdir(), None) is None):
        raise UsageError(
            "It exists, and is not an empty folder.",
            where=str(out),
            remedy="Name a new or an empty folder.",
        )
    data = read_data_folder(source, images, every_image(), keep_records=True)
    show_splits(data)
    findings = [one for one in run_data_checks(data) if one.cause not in _NO_OBSTACLE]
    show_findings(findings)
    if not options.skips_errors and any(finding.severity == "error" for finding in findings):
        raise OdetError(
            "Nothing was written, because of the errors above.",
            code="not-converted",
            where=str(source),
            remedy="Correct them, or pass --skip-errors to convert the rest.",
        )
    splits = _splits(data, options)
    total = sum(len(annotations.images) for annotations in splits.values())
    with _whole_or_nothing(out), progress_counter("copying", total) as advance:
        written = WRITERS[options.file_format](splits, Target(out, options.links, advance))
    _show_result(written, out)
    counts = {name: len(annotations.images) for name, annotations in splits.items()}
    return Conversion(out, next(iter(splits.values())).classes, counts, findings)


def _splits(data: DataReport, options: ConvertOptions) -> dict[str, Annotations]:
    # The list of classes has one on each line, and must spell them as the annotations do.
    names = (printable(name) for split in data.splits for name in split.annotations.classes)
    for instance in (instance for split in data.splits for instance in split.instances):
        instance.class_name = printable(instance.class_name)
    classes = list(dict.fromkeys(names))
    # An image that is missing and has no declared size cannot have a record.
    parts = {split.name: [one for one in split.images if one.width] for split in data.splits}
    units = _units([image for part in parts.values() for image in part], data, options)
    if len(units) < max(len(options.shares), 1):
        raise OdetError(
            f"It has only {len(units)} different images that can be converted.",
            code="not-converted",
            where=data.source,
            remedy="Ask for fewer splits, or say where the images are with --images.",
        )
    if options.shares:
        parts = balanced_splits(units, options.shares, options.seed or 0)
    document = _shared_document([split.annotations.document for split in data.splits], options)
    return {name: Annotations(classes, part, document) for name, part in parts.items()}


def _units(
    images: list[ImageRecord], data: DataReport, options: ConvertOptions
) -> list[list[ImageRecord]]:
    """Copies of an image form one unit, so that they cannot end up in different splits."""
    by_content: defaultdict[Hashable, list[ImageRecord]] = defaultdict(list)
    for image in images:
        facts = data.facts.get(image.file or "")
        unit = by_content[(facts and facts.digest) or image.file or id(image)]
        same_file = next((other for other in unit if other.file == image.file), None)
        if same_file is None or not options.split:
            unit.append(image)
        elif _objects(same_file) != _objects(image):
            raise OdetError(
                f"{image.file} is labelled twice, in different ways.",
                code="not-converted",
                where=data.source,
                remedy="Give just one annotation file, or one folder of them.",
            )
    return list(by_content.values())


def _objects(image: ImageRecord) -> list[Any]:
    return sorted((instance.class_name, instance.box) for instance in image.instances)


def _shared_document(documents: list[Record], options: ConvertOptions) -> Record:
    """What COCO sources hold besides images and objects, such as licences and keypoint names."""
    merged = {key: value for document in reversed(documents) for key, value in document.items()}
    categories = [each for document in documents for each in document.get("categories") or ()]
    info = merged["info"] if isinstance(merged.get("info"), dict) else {}
    split_options = (
        {"split": dict(options.shares), "seed": options.seed or 0} if options.shares else {}
    )
    stamp = {"odet": {"version": FORMAT_VERSION, **split_options}}
    return merged | {"info": info | stamp, "categories": categories}


@contextmanager
def _whole_or_nothing(out: Path) -> Iterator[None]:
    existed = out.exists()
    try:
        yield
    except BaseException as error:
        shutil.rmtree(out, ignore_errors=True)
        if existed:
            out.mkdir(exist_ok=True)
        if not isinstance(error, OSError):
            raise
        message = f"The copy failed: {error}."
        remedy = "Choose a folder that has room and may be written, or pass --link."
        raise OdetError(message, code="storage-failed", where=str(out), remedy=remedy) from None


def _show_result(written: Written, out: Path) -> None:
    say(f"\nWrote {out}", "bold green")
    for name, annotations in written.splits.items():
        boxes = sum(len(image.instances) for image in annotations.images)
        labels, images = written.places[name]
        counts = f"{len(annotations.images):,} images, {boxes:,} boxes"
        say(f"  {name}: {counts}, in {labels} and {images}")
    for change, count in written.changes.items():
        if count:
            say(f"  {count:,} {change}")
