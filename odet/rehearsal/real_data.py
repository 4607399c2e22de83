"""The splits as the real run opens them, which the debug flags would otherwise hide."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from mmcv import Config
from mmcv.parallel import DataContainer, collate

from odet.checks.datasets import require_usable
from odet.checks.samples.hard import Pick, choose_hard
from odet.checks.samples.layers import with_pipelines
from odet.checks.samples.trial import Trial
from odet.checks.samples.view import View
from odet.cluster.ranks import from_main
from odet.compat.subsets import limit_redraws
from odet.config.sections import Section
from odet.config.settings import loader_settings
from odet.debug.effects import limit
from odet.engine.datasets import Datasets, build_datasets, built_sources, label_names
from odet.engine.seeding import seed_host
from odet.findings import Finding, some_of
from odet.rehearsal.augmented import as_augmented
from odet.rehearsal.faults import Faults
from odet.rehearsal.health import Probe
from odet.reporting.augmented import Augmented

_SHOWN = 12
_CLASS_PROBES = 4
_LARGEST_PROBE = 16
_STOCK_PROBE = 3
_PIXEL_RATIO = 8


class RealData:
    """Open it before the config is shrunk."""

    def __init__(self, cfg: Config, faults: Faults) -> None:
        self._root, self._faults = Section.of(cfg), faults
        self._batch_size = loader_settings(self._root, "train")["samples_per_gpu"]
        self.sets = build_datasets(cfg)
        require_usable(self.sets)
        for source in built_sources(self.sets.train):
            limit_redraws(source)
        self._picks: list[Pick] = []
        self._gives_empty_samples = False

    def try_pipelines(self) -> list[Augmented]:
        names, seconds = label_names(self.sets.train), limit(self._root, "pipeline_seconds")
        choice = from_main(lambda: choose_hard(self.sets.train))
        self._picks = choice.picks
        train = self._trial("train", self.sets.train, choice.picks, len(names), seconds)
        self._gives_empty_samples = from_main(lambda: train.gives_empty_samples)
        among = (
            "" if choice.is_complete else f", the hardest of {choice.pictures_seen:,} among them"
        )
        self._faults.untested(f"the training pipeline beyond {train.draws:,} draws{among}")
        if self.sets.val is not None:
            picks = [pick for pick in choose_hard(self.sets.val).picks if pick.is_extreme]
            val = self._trial("val", self.sets.val, picks, 0, seconds / 4)
            self._faults.note(_compare_pixels(train, val))
        shown = (as_augmented(sample, pick.reason, names) for pick, sample in train.samples)
        return [picture for picture in shown if picture is not None]

    def _trial(
        self, split: str, dataset: Any, picks: list[Pick], classes: int, seconds: float
    ) -> Trial:
        trial = Trial(self._root.sections(f"data.{split}"), dataset, classes, self._faults.crashed)
        with self._faults.tolerated():
            trial.run(picks, seconds, kept=_SHOWN)
        self._faults.note(trial.findings)
        return trial

    def probes(self, small: Datasets, *, is_thorough: bool) -> Iterator[Probe]:
        """The hard pictures, through the shrunk pipelines. Thorough, each fills a batch alone."""
        sections = self._root.sections("data.train")
        shrunk = {part.key: built.pipeline for part, built in with_pipelines(sections, small.train)}
        for part, built in with_pipelines(sections, self.sets.train):
            built.pipeline = shrunk.get(part.key, built.pipeline)
        extremes = [pick for pick in self._picks if pick.is_extreme]
        for_classes = [pick for pick in self._picks if not pick.is_extreme]
        size = min(self._batch_size, 2 if is_thorough else _STOCK_PROBE)
        if is_thorough:
            groups = [[pick] * size for pick in extremes] + _chunks(for_classes, size)[
                :_CLASS_PROBES
            ]
            groups += [(self._picks * _LARGEST_PROBE)[: min(self._batch_size, _LARGEST_PROBE)]]
        else:
            groups = _chunks(extremes, size)[:2]
        samples: list[Any] = []
        for group in groups:
            if drawn := self._draw(group):
                samples = drawn
                reasons = some_of(dict.fromkeys(pick.reason for pick in group), separator="; ")
                yield Probe(collate(samples, len(samples)), f"a batch of hard pictures ({reasons})")
        if samples and (is_thorough or self._gives_empty_samples):
            emptied = [_without_boxes(sample) for sample in samples[:size]]
            label = "a batch with no boxes"
            yield Probe(collate(emptied, len(emptied)), label, self._gives_empty_samples)

    def _draw(self, picks: list[Pick]) -> list[Any]:
        samples = []
        for seed, pick in enumerate(picks):
            seed_host(seed)
            try:
                samples.append(self.sets.train[pick.index])
            except Exception:
                return []  # The trial at the real size is the judge of pipelines.
        return samples


def _chunks(picks: list[Pick], size: int) -> list[list[Pick]]:
    """The last is filled up from the start."""
    return [(picks * (size + 1))[at : at + size] for at in range(0, len(picks), size)]


def _without_boxes(sample: dict[str, Any]) -> dict[str, Any]:
    sample = deepcopy(sample)
    for key in ("gt_bboxes", "gt_labels", "gt_masks"):
        if isinstance(held := sample.get(key), DataContainer):
            held._data = held.data[np.zeros(0, np.int64)]
    return sample


def _compare_pixels(train: Trial, val: Trial) -> Iterator[Finding]:
    """It also sees what the user's own transforms do, which the config does not tell."""
    views = ([View.of(sample).thinned for _, sample in trial.samples] for trial in (train, val))
    one, other = (max((float(abs(v).max()) for v in of if v.size), default=0) for of in views)
    if min(one, other) > 0 and max(one / other, other / one) > _PIXEL_RATIO:
        yield Finding(
            "pipeline-mismatch",
            "warning",
            "data.val.pipeline",
            f"Pixels reach {one:.3g} in training, but {other:.3g} in validation.",
            "Scale and normalise them alike in both.",
        )
