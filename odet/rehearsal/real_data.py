"""The splits as the real run opens them, which the debug flags would otherwise hide."""

from typing import Any

from mmcv import Config

from odet.checks.datasets import require_usable
from odet.checks.model.scoring import check_detection_limit
from odet.checks.samples.comparison import compare_pipelines
from odet.checks.samples.hard import Pick, choose_hard
from odet.checks.samples.layers import with_pipelines
from odet.checks.samples.trial import Trial
from odet.cluster.ranks import from_main
from odet.compat.subsets import limit_redraws
from odet.config.sections import Section
from odet.config.settings import loader_settings
from odet.debug.effects import limit
from odet.engine.datasets import Datasets, build_datasets, built_sources, label_names
from odet.rehearsal.augmented import as_augmented
from odet.rehearsal.faults import Faults
from odet.rehearsal.probes import Odds, Probing
from odet.rehearsal.shrink import Scale
from odet.reporting.augmented import Augmented

_SHOWN = 12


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
        self._odds_of_no_boxes = Odds.NONE
        self._shapes: set[tuple[int, ...]] = set()

    def try_pipelines(self) -> list[Augmented]:
        names, seconds = label_names(self.sets.train), limit(self._root, "pipeline_seconds")
        choice = from_main(lambda: choose_hard(self.sets.train))
        self._picks = choice.picks
        train = self._trial("train", self.sets.train, choice.picks, len(names), seconds)
        self._odds_of_no_boxes = from_main(lambda: _odds_of_no_boxes(train))
        seen = len(choice.box_counts)
        among = "" if choice.is_complete else f", the hardest of {seen:,} pictures among them"
        self._faults.untested(f"the training pipeline beyond {train.draws:,} draws{among}")
        if self.sets.val is not None:
            choice = choose_hard(self.sets.val)
            self._faults.note(check_detection_limit(self._root, choice.box_counts))
            picks = [pick for pick in choice.picks if pick.is_extreme]
            val = self._trial("val", self.sets.val, picks, 0, seconds / 4)
            self._faults.note(compare_pipelines(train, val))
        shown = (as_augmented(sample, pick.reason, names) for pick, sample in train.samples)
        return [picture for picture in shown if picture is not None]

    def _trial(
        self, split: str, dataset: Any, picks: list[Pick], classes: int, seconds: float
    ) -> Trial:
        trial = Trial(self._root.sections(f"data.{split}"), dataset, classes, self._faults.crashed)
        with self._faults.tolerated():
            trial.run(picks, seconds, kept=_SHOWN)
        self._faults.note(trial.findings)
        self._shapes |= trial.shapes
        return trial

    def probing(self, small: Datasets, scale: Scale) -> Probing:
        """From now on, the real training split has the shrunk pipelines."""
        sections = self._root.sections("data.train")
        shrunk = {part.key: built.pipeline for part, built in with_pipelines(sections, small.train)}
        for part, built in with_pipelines(sections, self.sets.train):
            built.pipeline = shrunk.get(part.key, built.pipeline)
        odds = self._odds_of_no_boxes
        sizes = self._batch_size, min(self._batch_size, scale.batch_size)
        return Probing(self.sets.train, self._picks, *sizes, odds, self._shapes)


def _odds_of_no_boxes(trial: Trial) -> Odds:
    if trial.gives_empty_samples:
        return Odds.SURE
    return Odds.SOME if trial.may_give_empty_samples else Odds.NONE
