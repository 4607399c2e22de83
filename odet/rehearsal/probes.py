"""Batches of the hard pictures, through the shrunk pipelines."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from mmcv.parallel import DataContainer, collate

from odet.checks.samples.hard import Pick
from odet.checks.samples.view import View
from odet.engine.seeding import seed_host
from odet.findings import some_of

_FOR_CLASSES = 4
_LARGEST_BATCH = 16
_STOCK_BATCH = 3


class Odds(Enum):
    """Of the real run meeting something."""

    NONE = 0
    SOME = 1
    SURE = 2


@dataclass(frozen=True)
class Probe:
    batch: Any
    label: str
    odds: Odds = Odds.SURE


@dataclass(frozen=True)
class Probing:
    dataset: Any
    picks: list[Pick]
    batch_size: int
    """The real run's."""
    small_batch: int
    """The rehearsal's."""
    of_no_boxes: Odds
    """For one sample."""
    shapes: set[tuple[int, ...]]
    """Of the pictures that the real pipelines gave."""

    def probes(self, *, is_thorough: bool) -> Iterator[Probe]:
        """Thorough, each extreme has a batch to itself. Stock models have seen them all before."""
        samples: list[Any] = []
        for group in self._groups(is_thorough):
            drawn = self._draw(group)
            if any(len(View.of(sample).corners) for sample in drawn):
                samples = drawn
                reasons = some_of(dict.fromkeys(pick.reason for pick in group), separator="; ")
                yield _probe(drawn, f"a batch of hard pictures ({reasons})")
        if not (samples and is_thorough):
            return
        bare = next((self._draw([p]) for p in self.picks if "no boxes" in p.reason), None)
        empty = bare[0] if bare and not len(View.of(bare[0]).corners) else _emptied(samples[0])
        if self.batch_size > 1:
            yield _probe(
                [empty, *samples[:1] * max(self.small_batch - 1, 1)],
                "a picture with no boxes",
                self.of_no_boxes,
            )
        odds = self.of_no_boxes if self.batch_size <= 2 else Odds.NONE
        yield _probe([empty] * self.small_batch, "a batch with no boxes", odds)

    def _groups(self, is_thorough: bool) -> list[list[Pick]]:
        extremes = [pick for pick in self.picks if pick.is_extreme]
        if not is_thorough:
            return _chunks(extremes, max(self.small_batch, min(self.batch_size, _STOCK_BATCH)))[:2]
        size = self.small_batch
        for_classes = _chunks([pick for pick in self.picks if not pick.is_extreme], size)
        full_size = _chunks(self.picks, min(self.batch_size, _LARGEST_BATCH))
        return [[pick] * size for pick in extremes] + for_classes[:_FOR_CLASSES] + full_size[:1]

    def _draw(self, picks: list[Pick]) -> list[Any]:
        samples = []
        for seed, pick in enumerate(picks):
            seed_host(seed)
            try:
                samples.append(self.dataset[pick.index])
            except Exception:
                return []  # The trial at the real size is the judge of pipelines.
        return samples


def _probe(samples: list[Any], label: str, odds: Odds = Odds.SURE) -> Probe:
    return Probe(collate(samples, len(samples)), label, odds)


def _chunks(picks: list[Pick], size: int) -> list[list[Pick]]:
    """The last is filled up from the start."""
    return [(picks * (size + 1))[at : at + size] for at in range(0, len(picks), size)]


def _emptied(sample: dict[str, Any]) -> dict[str, Any]:
    sample = deepcopy(sample)
    for key in ("gt_bboxes", "gt_labels", "gt_masks"):
        if isinstance(held := sample.get(key), DataContainer):
            held._data = held.data[np.zeros(0, np.int64)]
    return sample
