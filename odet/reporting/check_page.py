"""The result of `odet check`, as check.json, as a self-contained page, and on the terminal."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.table import Table

from odet.checks.data.report import DataReport
from odet.checks.data.split import CheckedSplit
from odet.data.annotations import ImageRecord, Instance
from odet.data.problems import DataFinding, Example
from odet.diagnostics.findings import Finding, Verdict, verdict_of
from odet.reporting.advice import Action, Advice, weightiest_first
from odet.reporting.colours import class_colours
from odet.reporting.figures import Figure, draw
from odet.reporting.pages import render
from odet.reporting.terminal import console, show_list, show_outcome
from odet.reporting.thumbnails import thumbnail

FORMAT_VERSION = 1
_SIZE_EDGES = (0, 4, 8, 16, 32, 64, 96, 128, 256, 512, 1024)  # With COCO's 32 and 96.

_MOST_EXAMPLES, _MOST_SAMPLES = 60, 36  # Images on the whole page.
_MOST_SAMPLES_PER_SPLIT = 12
_MOST_CLASSES = 1_500  # Bars of one histogram.
_UNDECODED = {"unreadable": "Cannot be decoded", "too-large": "Too large to decode"}
_CANDIDATES = 50  # Images among which each sample is chosen.
_HEADLINES: dict[Action, str] = {
    "fix": "Mend this before you train.",
    "confirm": "The check is incomplete.",
    "queue": "The data is ready to train on.",
}


class CheckResult:
    """The data and its findings, with the most severe first. `to_dict` gives check.json."""

    def __init__(self, data: DataReport, findings: Sequence[Finding], strict: bool = False) -> None:
        self.data, self.strict = data, strict
        self.findings = list(map(DataFinding.of, weightiest_first(findings)))
        self.advice = Advice.on(self.findings, _HEADLINES, strict=strict)
        self.verdict: Verdict = verdict_of(findings, strict=strict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "source": self.data.source,
            "verdict": self.verdict,
            "advice": self.advice.action,
            "pictures_opened": len(self.data.facts),
            "splits": list(map(_split_counts, self.data.splits)),
            "findings": [finding.to_full_dict() for finding in self.findings],
            "untested": self.data.untested,
        }


def _split_counts(split: CheckedSplit) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        sides = np.sqrt(split.boxes[:, 2].clip(0) * split.boxes[:, 3].clip(0))
    histogram, _ = np.histogram(sides[split.bounds[:, 0] > 0], (*_SIZE_EDGES, np.inf))
    return {
        "name": split.name,
        "format": split.format,
        "source": split.where,
        "pictures": len(split.images),
        "pictures_without_boxes": sum(not image.instances for image in split.images),
        "boxes": len(split.instances),
        "classes": split.class_counts,
        "box_sizes": [
            {"from": edge, "boxes": count}
            for edge, count in zip(_SIZE_EDGES, histogram.tolist(), strict=True)
        ],
        "training": _training_counts(split) if split.has_known_filters else None,
    }


def _training_counts(split: CheckedSplit) -> dict[str, Any]:
    counts = split.drop_counts
    return {
        "pictures": int(split.is_image_kept.sum()),
        "boxes": int(split.is_box_kept.sum()),
        "dropped_pictures": {reason.json_key: counts[reason] for reason in split.dropped_images},
        "dropped_boxes": {reason.json_key: counts[reason] for reason in split.dropped_boxes},
    }


def check_page(result: CheckResult) -> str:
    data, gallery = result.data, _Gallery(result.data)
    splits = list(map(_split_counts, data.splits))
    samples = min(max(_MOST_SAMPLES // (len(data.splits) or 1), 1), _MOST_SAMPLES_PER_SPLIT)
    for shown, split in zip(splits, data.splits, strict=True):
        shown["samples"] = list(map(gallery.figure, _choose_samples(split, samples, gallery.has)))
        shown["commonest"] = Counter(split.class_counts).most_common(_MOST_CLASSES)
        shown["dropped"] = split.drop_counts if split.has_known_filters else {}
    return render(
        "check.html",
        result=result,
        splits=splits,
        severities=Counter(finding.severity for finding in result.findings).items(),
        cards=_cards(result.findings, gallery),
        colours=_colours(data),
    )


def _colours(data: DataReport) -> dict[str, str]:
    """The classes in use get the colours that they will have in the run's pages."""
    known = [name for split in data.splits for name in split.class_counts]
    in_use = [name for split in data.splits for name in split.settings.classes or ()]
    return class_colours(known) | class_colours(in_use)


class _Gallery:
    """Makes the figure of an image, as training loads it."""

    def __init__(self, data: DataReport) -> None:
        self._facts = data.facts
        # By identity, since an example does not say which split it is from.
        self._unrotated = {
            id(image)
            for split in data.splits
            if not split.settings.applies_orientation
            for image in split.images
        }
        self._thumbnails: dict[tuple[str, bool], str | None] = {}

    def has(self, image: ImageRecord) -> bool:
        return not self._absence(image)

    def figure(self, image: ImageRecord, faulty: Instance | None = None) -> Figure:
        size, shown = (image.width, image.height), None
        if image.file is not None and self.has(image):
            facts, apply_exif = self._facts[image.file], id(image) not in self._unrotated
            size = facts.shown_size if apply_exif else (facts.width, facts.height)
            if (key := (image.file, apply_exif)) not in self._thumbnails:
                self._thumbnails[key] = thumbnail(image.file, facts, apply_exif=apply_exif)
            shown = self._thumbnails[key]
        absence = self._absence(image) or _UNDECODED["unreadable"]
        return Figure(image.name, size, draw(size, image.instances, faulty), shown, absence)

    def _absence(self, image: ImageRecord) -> str:
        if image.file is None:
            return "Not found"
        if image.file not in self._facts:
            return "Not opened"
        return _UNDECODED.get(self._facts[image.file].fault or "", "")


@dataclass(frozen=True)
class _Card:
    finding: Finding
    figures: list[Figure]
    left_out: int


def _cards(findings: list[DataFinding], gallery: _Gallery) -> list[_Card]:
    """The page has room for few images, so each finding gets one before any gets a second."""
    drawable = [_with_images(finding.examples) for finding in findings]
    turns = sorted((turn, n) for n, drawn in enumerate(drawable) for turn in range(len(drawn)))
    shown = Counter(n for _, n in turns[:_MOST_EXAMPLES])
    return [
        _Card(finding, [gallery.figure(*one) for one in drawn[: shown[n]]], len(drawn) - shown[n])
        for n, (finding, drawn) in enumerate(zip(findings, drawable, strict=True))
    ]


def _with_images(examples: Sequence[Example]) -> list[tuple[ImageRecord, Instance | None]]:
    return [(example.image, example.instance) for example in examples if example.image]


def _choose_samples(
    split: CheckedSplit, count: int, can_show: Callable[[ImageRecord], bool]
) -> list[ImageRecord]:
    """An image of each class, the commonest first, and then random ones. The seed is fixed."""
    images, rng = split.images, random.Random(0)
    chosen: list[int] = []

    def best_first(indices: np.ndarray) -> list[int]:
        places = rng.sample(range(len(indices)), min(len(indices), _CANDIDATES))
        return sorted(indices[places].tolist(), key=lambda index: not can_show(images[index]))

    unseen = np.bincount(split.labels)
    while len(chosen) < count and unseen.any():
        chosen.append(best_first(split.image_index[split.labels == unseen.argmax()])[0])
        unseen[split.labels[split.image_index == chosen[-1]]] = 0
    chosen += [index for index in best_first(np.arange(len(images))) if index not in chosen]
    return [images[index] for index in chosen[:count]]


def show_splits(data: DataReport) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("Split")
    table.add_column("Format")
    for title in ("Images", "Boxes", "Classes"):
        table.add_column(title, justify="right")
    for split in data.splits:
        classes = sum(map(bool, split.class_counts.values()))
        counts = (f"{n:,}" for n in (len(split.images), len(split.instances), classes))
        table.add_row(split.name, split.format, *counts)
    console.print(table)


def show_check(result: CheckResult, page: str) -> None:
    data = result.data
    show_splits(data)
    console.print(f"\nOpened {len(data.facts):,} images.")
    if data.untested:
        show_list("Not tested", data.untested)
    show_outcome(result.findings, result.verdict, page, result.advice)
