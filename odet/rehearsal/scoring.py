"""The two ends of evaluation that an untrained model never shows: no detections, and all."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from odet.checks.model.predictions import check_predictions
from odet.checks.model.scoring import can_imitate, check_perfect_score
from odet.checks.samples.hard import choose_hard
from odet.compat.subsets import keep_pictures
from odet.config.sections import Section
from odet.engine.datasets import built_sources
from odet.engine.evaluation import Evaluation
from odet.engine.inference import predict
from odet.findings import Finding
from odet.rehearsal.faults import Faults
from odet.rehearsal.shrink import SCORE_THRESHOLDS

_LEAST_PICTURES = 8


def score_the_truth(dataset: Any, like: Any, evaluation: Evaluation, faults: Faults) -> None:
    """`dataset` is cut to its hard pictures, which cover its classes."""
    if not can_imitate(like):
        faults.untested("scoring of the ground truth: the model's results have another form")
        return
    with faults.tolerated("With the ground truth as detections."):
        faults.note(_perfect_scores(dataset, like, evaluation))


def _perfect_scores(dataset: Any, like: Any, evaluation: Evaluation) -> Iterator[Finding]:
    for source in built_sources(dataset):
        hard = {pick.index for pick in choose_hard(source).picks}
        keep_pictures(source, sorted(hard.union(range(min(len(source), _LEAST_PICTURES)))))
        yield from check_perfect_score(source, like, evaluation)


def try_own_predictions(runner: Any, evaluation: Evaluation, faults: Faults) -> None:
    """For a model with code of the user's."""
    with faults.tolerated():
        faults.note(check_predictions(runner.model, evaluation.dataloader.batch_at(0)))
    _detect_nothing(runner, evaluation, faults)


def _detect_nothing(runner: Any, evaluation: Evaluation, faults: Faults) -> None:
    """With thresholds that no score reaches, as in the first epochs of many runs."""
    settings = (getattr(module, "test_cfg", None) for module in runner.model.modules())
    with ExitStack() as undo, faults.tolerated("With a picture in which nothing is detected."):
        for part in (part for one in settings if one for part in Section.of(one).walk()):
            for name in part.values.keys() & set(SCORE_THRESHOLDS):
                undo.callback(part.values.__setitem__, name, part.values[name])
                part.values[name] = 2.0
        predict(runner.model, evaluation.dataloader, lambda batch, results: None)
