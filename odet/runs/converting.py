"""Check a folder, then write it anew as COCO."""

import shutil
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odet.checks.data.report import DataReport
from odet.checks.data.suite import check_folder
from odet.data.annotations import Annotations, Picture, Record
from odet.data.balancing import balanced_splits
from odet.data.export import annotation_file, export, picture_folder
from odet.data.formats.coco import SHARED_ANNOTATION_ID
from odet.findings import Finding, OdetError, UsageError
from odet.reporting.bars import counting
from odet.reporting.check_summary import show_splits
from odet.reporting.terminal import say, show_findings
from odet.runs.checking import every_picture

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Conversion:
    shares: Mapping[str, float]
    """Empty to keep the source's splits."""
    seed: int
    links: bool
    skips_errors: bool


def convert(source: Path, pictures: Path | None, out: Path, wishes: Conversion) -> None:
    if out.exists() and not (out.is_dir() and next(out.iterdir(), None) is None):
        raise UsageError("It is in use.", where=str(out), remedy="Name a new or an empty folder.")
    report = check_folder(source, pictures, every_picture(), keep_records=True)
    show_splits(report)
    findings = [finding for finding in report.findings if not _is_mended(finding)]
    show_findings(findings)
    if not wishes.skips_errors and any(finding.severity == "error" for finding in findings):
        raise OdetError(
            "Nothing was written, because of the errors above.",
            code="not-converted",
            where=str(source),
            remedy="Mend them, or pass --skip-errors to convert the rest.",
        )
    splits = _splits(report, wishes)
    total = sum(len(annotations.pictures) for annotations in splits.values())
    with _whole_or_nothing(out), counting("copying", total) as advance:
        export(splits, out, advance, links=wishes.links)
    _show_result(splits, out)


def _is_mended(finding: Finding) -> bool:
    """The result has new ids, and one class list for all splits."""
    return finding.code == "class-order" or finding.message.startswith(SHARED_ANNOTATION_ID.title)


def _splits(report: DataReport, wishes: Conversion) -> dict[str, Annotations]:
    sources = [subject.split for subject in report.subjects]
    classes = list(dict.fromkeys(name for split in sources for name in split.annotations.classes))
    # A picture that is missing and has no declared size cannot have a record.
    parts = {s.name: [p for p in s.annotations.pictures if p.width] for s in sources}
    units = _units([picture for part in parts.values() for picture in part], report, wishes)
    if len(units) < max(len(wishes.shares), 1):
        raise OdetError(
            f"It has only {len(units)} different pictures that can be converted.",
            code="not-converted",
            where=report.source,
            remedy="Ask for fewer splits, or say where the pictures are with --images.",
        )
    if wishes.shares:
        parts = balanced_splits(units, wishes.shares, wishes.seed)
    document = _shared_document([split.annotations.document for split in sources], wishes)
    return {name: Annotations(classes, part, document) for name, part in parts.items()}


def _units(pictures: list[Picture], report: DataReport, wishes: Conversion) -> list[list[Picture]]:
    """Copies of a picture form one unit, so that a new split leaks none."""
    by_content: defaultdict[Hashable, list[Picture]] = defaultdict(list)
    for picture in pictures:
        facts = report.facts.get(picture.file or "")
        unit = by_content[(facts and facts.digest) or picture.file or id(picture)]
        twin = next((other for other in unit if other.file == picture.file), None)
        if twin is None or not wishes.shares:
            unit.append(picture)
        elif _objects(twin) != _objects(picture):
            raise OdetError(
                f"{picture.file} is labelled twice, in different ways.",
                code="not-converted",
                where=report.source,
                remedy="Give just one annotation file, or one folder of them.",
            )
    return list(by_content.values())


def _objects(picture: Picture) -> list[Any]:
    return sorted((instance.class_name, instance.box) for instance in picture.instances)


def _shared_document(documents: list[Record], wishes: Conversion) -> Record:
    """What COCO sources hold besides pictures and objects, such as licences and keypoint names."""
    merged = {key: value for document in reversed(documents) for key, value in document.items()}
    categories = [each for document in documents for each in document.get("categories") or ()]
    info = merged["info"] if isinstance(merged.get("info"), dict) else {}
    drawn = {"split": dict(wishes.shares), "seed": wishes.seed} if wishes.shares else {}
    stamp = {"odet": {"version": FORMAT_VERSION, **drawn}}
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


def _show_result(splits: Mapping[str, Annotations], out: Path) -> None:
    say(f"\nWrote {out}", "bold green")
    instances = []
    for name, annotations in splits.items():
        instances += (own := [i for picture in annotations.pictures for i in picture.instances])
        counts = f"{len(annotations.pictures):,} pictures, {len(own):,} boxes"
        say(f"  {name}: {counts}, in {annotation_file(name)} and {picture_folder(name)}")
    if difficult := sum(instance.difficult for instance in instances):
        say(f"  {difficult:,} boxes are marked `difficult`. As COCO data, they are ordinary boxes.")
