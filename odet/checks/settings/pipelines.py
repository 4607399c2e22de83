"""The pipelines of a config, as the checks compare them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mmdet.datasets import PIPELINES
from mmdet.datasets.pipelines import Albu

from odet.config import splits
from odet.config.components import component_class, is_kind
from odet.config.sections import Section, is_within
from odet.findings import Finding


@dataclass(frozen=True)
class Pipeline:
    """All that the pictures of one data set pass through, its wrappers' steps included."""

    source: Section
    steps: list[Section]

    @property
    def key(self) -> str:
        return self.source.key_of("pipeline")

    def of_kind(self, base: type | tuple[type, ...]) -> list[Section]:
        return [step for step in self.steps if is_kind(step.values, PIPELINES, base)]

    @property
    def own_types(self) -> set[str]:
        """The steps that are not MMDetection's, and so may do anything."""
        return {str(step.get("type")) for step in self.steps if not is_stock(step)}


def is_stock(step: Section) -> bool:
    cls = component_class(step.values, PIPELINES)
    return cls is not None and cls is not Albu and cls.__module__.startswith("mmdet.")


def pipelines(root: Section, split: str) -> list[Pipeline]:
    found = []
    for source in splits.sources(root, split):
        passed = [
            dataset
            for dataset in splits.datasets(root, split)
            if is_within(source.key, dataset.key)
            and dataset.get("type") not in splits.PLAIN_WRAPPERS
        ]
        steps = [step for dataset in passed for step in _steps(dataset.sections("pipeline"))]
        found += [Pipeline(source, steps)] if steps else []
    return found


def _steps(sections: list[Section]) -> Iterator[Section]:
    for step in sections:
        yield step
        if not is_kind(step.values, PIPELINES, Albu):  # Its transforms are another library's.
            yield from _steps(step.sections("transforms") + step.sections("policies"))


def for_scored_splits(
    root: Section, check: Callable[[Pipeline], Iterator[Finding]]
) -> list[Finding]:
    """Training never reads the test split, so a fault that only it has is a note."""
    in_val, in_test = (
        [finding for pipeline in pipelines(root, split) for finding in check(pipeline)]
        for split in ("val", "test")
    )
    if root.get("no_validate"):
        in_val = []
    return in_val or [replace(finding, severity="note") for finding in in_test]


def against_training(
    root: Section, compare: Callable[[Pipeline, Pipeline], Iterator[Finding]]
) -> list[Finding]:
    """A scored pipeline is sound if it agrees with any of the training pipelines."""

    def check(scored: Pipeline) -> Iterator[Finding]:
        outcomes = [list(compare(training, scored)) for training in pipelines(root, "train")]
        yield from min(outcomes, key=len, default=[])

    return for_scored_splits(root, check)


def mismatch(key: str, message: str, remedy: str) -> Finding:
    return Finding("pipeline-mismatch", "warning", key, message, remedy)
