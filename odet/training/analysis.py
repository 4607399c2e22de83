"""What a model gets right and wrong on validation, kept for `predict` and the run's report."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from odet.data.built_datasets import images_of
from odet.data.detections import NOTHING, Detections, Matched, Ranking, confusions
from odet.data.images import inspect
from odet.engine.hooks import EngineHook, EvaluationResult
from odet.inference.requests import DEFAULT_THRESHOLD
from odet.reporting.run_files import ANALYSIS_FILE, ANALYSIS_VERSION
from odet.reporting.thumbnails import thumbnail
from odet.storage.files import write_json

_IMAGES_SHOWN = 12
_BOXES_KEPT = 100
_LONGEST_SIDE = 960  # Of an image, in pixels. It can be enlarged on the page.


class AnalysisHook(EngineHook):
    """Writes the analysis of the best model, or else of the newest. Register it on rank 0."""

    def __init__(self, folder: Path, *, keeps_best: bool) -> None:
        self._file, self._keeps_best = folder / ANALYSIS_FILE, keeps_best
        self._analysis: Analysis | None = None
        self._has_begun = False

    @property
    def threshold(self) -> float | None:
        """The score threshold that gave the best F1 in the last evaluation."""
        return self._analysis.threshold if self._analysis else None

    def begin(self, runner: Any) -> None:
        """Until this is called, the file is left alone, since it may be another run's."""
        self._has_begun = True
        if runner.resumed_from is None and self._file.exists():
            write_json(self._file, {"version": ANALYSIS_VERSION})
        if not self._keeps_best:
            self._write(runner)

    def before_metrics(self, runner: Any, dataset: Any, results: list[Any]) -> None:
        self._analysis = None
        try:
            self._analysis = Analysis(dataset, results)
        except Exception as error:  # A dataset or a result of the user's may have any form.
            runner.logger.info("The report will lack an analysis of the detections: %r", error)

    def after_evaluation(self, runner: Any, scores: EvaluationResult) -> None:
        if not self._keeps_best:
            self._write(runner)

    def after_save(self, runner: Any, path: Path, with_optimizer: bool, is_best: bool) -> None:
        if is_best:
            self._write(runner)

    def _write(self, runner: Any) -> None:
        if self._analysis is not None and self._has_begun:
            epoch = runner.epoch + 1 if runner.by_epoch else None
            head = {"version": ANALYSIS_VERSION, "epoch": epoch, "iter": runner.progress.iter}
            content = self._analysis.to_dict(runner.meta["CLASSES"])
            write_json(self._file, head | content, indent=None)


class Analysis:
    """One evaluation's detections, matched with the true boxes."""

    def __init__(self, dataset: Any, results: Sequence[Any]) -> None:
        images = list(images_of(dataset))
        self._files = [file for file, _ in images]
        self._matched = [
            Matched.of(Detections.of(result), truth)
            for result, (_, truth) in zip(results, images, strict=True)
        ]
        self._ranking = Ranking(self._matched)
        self.threshold = self._ranking.best_threshold()

    def to_dict(self, classes: Sequence[str]) -> dict[str, Any]:
        threshold = DEFAULT_THRESHOLD if self.threshold is None else self.threshold
        counts = confusions(self._matched, threshold)
        return {
            "threshold": threshold,
            "pictures": len(self._matched),
            "classes": [self._class(label, name, counts) for label, name in enumerate(classes)],
            "confusions": [[*pair, count] for pair, count in sorted(counts.items())],
            "worst": self._worst(threshold),
        }

    def _class(self, label: int, name: str, counts: Counter[tuple[int, int]]) -> dict[str, Any]:
        boxes, right = self._ranking.boxes[label], counts[label, label]
        detections = sum(count for (_, found), count in counts.items() if found == label)
        precisions = self._ranking.precisions(label)
        return {
            "name": name,
            "boxes": boxes,
            "ap50": float(precisions.mean()) if boxes else None,
            "precision": right / detections if detections else None,
            "recall": right / boxes if boxes else None,
            "precisions": precisions.round(3).tolist() if boxes else [],
        }

    def _worst(self, threshold: float) -> list[dict[str, Any]]:
        mistakes = [
            sum(true != found for true, found in image.outcomes(threshold))
            for image in self._matched
        ]
        worst = np.argsort(np.negative(mistakes), kind="stable")[:_IMAGES_SHOWN]
        return [self._image(n, threshold) | {"mistakes": mistakes[n]} for n in worst if mistakes[n]]

    def _image(self, index: int, threshold: float) -> dict[str, Any]:
        image, file = self._matched[index], str(self._files[index])
        found, facts = image.found.above(threshold), inspect(file)
        partners = image.partners[: len(found)]
        is_found = np.isin(np.arange(len(image.truth.labels)), partners)
        shown = (
            None
            if facts.fault
            else thumbnail(file, facts, apply_exif=True, longest_side=_LONGEST_SIDE)
        )
        crowds, crowd_labels = image.truth.crowds, image.truth.crowd_labels
        return {
            "name": Path(file).name,
            "size": facts.shown_size,
            "thumbnail": shown,
            "truth": _rows(image.truth.boxes, image.truth.labels, ~is_found),
            "found": _rows(found.boxes, found.labels, partners == NOTHING),
            "scores": found.scores[:_BOXES_KEPT].astype(float).round(3).tolist(),
            "crowds": _rows(crowds, crowd_labels, np.zeros(len(crowds), bool)),
        }


def _rows(boxes: np.ndarray, labels: np.ndarray, is_wrong: np.ndarray) -> list[list[Any]]:
    rows = zip(
        boxes.astype(float).round(1).tolist(), labels.tolist(), is_wrong.tolist(), strict=True
    )
    return [[*box, label, wrong] for box, label, wrong in rows][:_BOXES_KEPT]
