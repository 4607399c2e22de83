"""Walk a dataset that the framework has built, through its wrappers to its sources."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any, Literal

from odet.config.sections import Section
from odet.config.splits import wrapped
from odet.data.detections import GroundTruth
from odet.data.names import Role
from odet.framework import framework


@dataclass(frozen=True)
class Datasets:
    train: Any
    val: Any | None
    """What the evaluation hook evaluates on. None with `no_validate`."""
    val_for_loss: Any | None
    """Validation images in the training pipeline, for `val_loss` or a workflow's `val` phase."""

    def by_split(self) -> Iterator[tuple[Role, Any]]:
        """Each dataset in use, with the name of the split whose pipeline it has."""
        yield "train", self.train
        if self.val_for_loss is not None:
            yield "train", self.val_for_loss
        if self.val is not None:
            yield "val", self.val


def built_layers(dataset: Any) -> Iterator[Any]:
    """A dataset and all that it wraps, in the order that a sample passes them."""
    for inner in _wrapped(dataset):
        yield from built_layers(inner)
    yield dataset


def built_sources(dataset: Any) -> Iterator[Any]:
    """The datasets inside any wrappers."""
    return (layer for layer in built_layers(dataset) if not _wrapped(layer))


def built_transforms(dataset: Any) -> Iterator[Any]:
    """The top-level transforms of its pipelines, in running order."""
    for layer in built_layers(dataset):
        pipeline = getattr(layer, "pipeline", None)
        yield from pipeline if isinstance(pipeline, list) else getattr(pipeline, "transforms", ())


def _wrapped(dataset: Any) -> list[Any]:
    return [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [])


def locate(dataset: Any, index: int) -> tuple[Any, int]:
    """The source that an index leads to, and the index there."""
    if sizes := getattr(dataset, "cumulative_sizes", None):
        part = bisect_right(sizes, index)
        return locate(dataset.datasets[part], index - [0, *sizes][part])
    if not hasattr(dataset, "dataset"):
        return dataset, index
    repeats = getattr(dataset, "repeat_indices", None)
    return locate(dataset.dataset, repeats[index] if repeats else index % len(dataset.dataset))


@dataclass(frozen=True)
class ListedImage:
    """An image as its dataset lists it. Its size is None if the annotations lack it."""

    folder: str
    name: str
    width: Any
    height: Any

    @property
    def file(self) -> str:
        return os.path.join(self.folder, self.name)  # noqa: PTH118 - may be a URL


def places_of(dataset: Any) -> Iterator[tuple[Any, int]]:
    """Each image's source and its index there, in the order of the dataset's results."""
    return ((source, index) for source in built_sources(dataset) for index in range(len(source)))


def listed_images(dataset: Any) -> Iterator[ListedImage]:
    return starmap(framework().listed_image, places_of(dataset))


def images_of(dataset: Any) -> Iterator[tuple[Path, GroundTruth]]:
    """Each image's file and ground truth."""
    for place in places_of(dataset):
        yield Path(framework().listed_image(*place).file), framework().ground_truth(*place)


def image_file_at(dataset: Any, index: int) -> str:
    try:
        return framework().listed_image(*locate(dataset, index)).file
    except (AttributeError, LookupError, TypeError):
        return f"sample {index}"


def label_names(dataset: Any) -> tuple[str, ...]:
    """The name of each label. A class that the file lacks still has an output, at the end."""
    known, configured = framework().known_labels(dataset), framework().configured_names(dataset)
    in_file = set(known)
    return known + tuple(name for name in configured if name not in in_file)


def with_pipelines(sections: list[Section], dataset: Any) -> Iterator[tuple[Section, Any]]:
    """Each dataset that has a pipeline, with its part of the config. Inner ones come first."""
    if len(sections) > 1:
        for part, built in zip(sections, getattr(dataset, "datasets", ()), strict=False):
            yield from with_pipelines([part], built)
        return
    for section in sections:
        if hasattr(dataset, "dataset"):
            yield from with_pipelines(section.sections("dataset"), dataset.dataset)
        for number, built in enumerate(getattr(dataset, "datasets", ())):
            # Without `datasets`, it is one source with a list of annotation files.
            parts = wrapped(section)[number : number + 1]
            yield from with_pipelines(parts or [section], built)
        if hasattr(dataset, "pipeline"):
            yield section, dataset


def lend_pipelines(sections: list[Section], lender: Any, dataset: Any) -> None:
    """Give a dataset the pipelines of another that was built from `sections`, with fewer images."""
    lent = {part.key: built.pipeline for part, built in with_pipelines(sections, lender)}
    for part, built in with_pipelines(sections, dataset):
        built.pipeline = lent.get(part.key, built.pipeline)


@dataclass(frozen=True)
class Draws:
    """Names the samples of one batch, so that it can be made again."""

    split: Literal["train", "val"]
    indexes_and_seeds: tuple[tuple[int, int], ...]
