"""A check of the data as one self-contained page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from odet.checks.data.report import DataReport
from odet.data.annotations import Instance, Picture
from odet.data.problems import Example, Problem
from odet.findings import SEVERITIES, Finding
from odet.reporting.figures import Figure, draw, hues_of
from odet.reporting.pages import render
from odet.reporting.samples import choose_samples
from odet.reporting.thumbnails import thumbnail

_MOST_EXAMPLES, _MOST_SAMPLES = 60, 36  # Pictures on the whole page.
_MOST_SAMPLES_A_SPLIT = 12
_MOST_CLASSES = 1_500  # Bars of one histogram.
_UNDECODED = {"unreadable": "Cannot be decoded", "too-large": "Too large to decode"}


@dataclass(frozen=True)
class _Illustrated:
    finding: Finding
    figures: list[Figure]
    left_out: int


def check_page(report: DataReport) -> str:
    gallery, content = _Gallery(report), report.to_dict()
    share = min(max(_MOST_SAMPLES // (len(report.subjects) or 1), 1), _MOST_SAMPLES_A_SPLIT)
    for split, subject in zip(content["splits"], report.subjects, strict=True):
        split["samples"] = list(map(gallery.figure, choose_samples(subject, share, gallery.has)))
        split["commonest"] = Counter(subject.class_counts).most_common(_MOST_CLASSES)
    problems = _illustrated(report.problems, gallery)
    return render(
        "check.html",
        report=content,
        strict=report.strict,
        severities=Counter(problem.finding.severity for problem in problems).items(),
        problems=problems,
        hues=_hues(report),
    )


class _Gallery:
    """A report's pictures, as training loads them."""

    def __init__(self, report: DataReport) -> None:
        self._facts = report.facts
        # By identity, since an example does not say which split it is from.
        self._unturned = {
            id(picture)
            for subject in report.subjects
            if not subject.use.turns_pictures
            for picture in subject.pictures
        }
        self._thumbnails: dict[tuple[str, bool], str | None] = {}

    def has(self, picture: Picture) -> bool:
        return not self._absence(picture)

    def figure(self, picture: Picture, faulty: Instance | None = None) -> Figure:
        size, image = (picture.width, picture.height), None
        if picture.file is not None and self.has(picture):
            facts, turned = self._facts[picture.file], id(picture) not in self._unturned
            size = facts.shown_size if turned else (facts.width, facts.height)
            if (key := (picture.file, turned)) not in self._thumbnails:
                self._thumbnails[key] = thumbnail(picture.file, facts, turned=turned)
            image = self._thumbnails[key]
        absence = self._absence(picture) or _UNDECODED["unreadable"]
        return Figure(picture.name, size, draw(size, picture.instances, faulty), image, absence)

    def _absence(self, picture: Picture) -> str:
        if picture.file is None:
            return "Not found"
        if picture.file not in self._facts:
            return "Not opened"
        return _UNDECODED.get(self._facts[picture.file].fault or "", "")


def _illustrated(problems: list[Problem], gallery: _Gallery) -> list[_Illustrated]:
    """The worst first. Each gets one picture before any gets a second."""
    problems = sorted(problems, key=lambda problem: SEVERITIES.index(problem.finding.severity))
    pictured = [_pictured(problem.examples) for problem in problems]
    turns = sorted((turn, n) for n, found in enumerate(pictured) for turn in range(len(found)))
    shares = Counter(n for _, n in turns[:_MOST_EXAMPLES])
    return [
        _Illustrated(
            problem.finding,
            [gallery.figure(*example) for example in found[: shares[n]]],
            len(found) - shares[n],
        )
        for n, (problem, found) in enumerate(zip(problems, pictured, strict=True))
    ]


def _pictured(examples: Sequence[Example]) -> list[tuple[Picture, Instance | None]]:
    return [(example.picture, example.instance) for example in examples if example.picture]


def _hues(report: DataReport) -> dict[str, int]:
    """The same in every split."""
    totals: Counter[str] = Counter()
    for subject in report.subjects:
        totals.update(subject.class_counts)
    return hues_of(totals)
