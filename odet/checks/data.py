"""What can be told from a config's data."""

from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

from odet.config.sections import Section
from odet.config.splits import missing_paths
from odet.engine.datasets import Datasets, built_sources, configured_names, label_names
from odet.findings import Finding, OdetError, some_of


def list_paths(missing: dict[str, Path]) -> str:
    return ", ".join(dict.fromkeys(map(str, missing.values())))


def require_data(root: Section, splits: list[str]) -> None:
    missing = {key: path for split in splits for key, path in missing_paths(root, split).items()}
    if missing:
        raise OdetError(
            f"Not on this machine: {list_paths(missing)}.",
            code="missing-data",
            where=next(iter(missing)),
            remedy=f"Put it there, or correct the path. A relative one starts at {Path.cwd()}.",
        )


def require_pictures(dataset: Sized | None, split: str) -> None:
    if dataset is not None and len(dataset) == 0:
        raise OdetError(
            "The data set has no usable picture.",
            code="empty-split",
            where=f"data.{split}",
            remedy="Check that `classes` has the annotation file's names, in their letter case: "
            "training drops a picture that has no box of those classes.",
        )


def check_datasets(root: Section, data: Datasets) -> list[Finding]:
    require_pictures(data.train, "train")
    require_pictures(data.val, "val")
    labels = label_names(data.train)
    findings = _check_configured_order(data.train) + _check_class_count(root, data.train)
    if data.val is not None:
        findings += check_same_labels(labels, "training", data.val, "val")
    return findings


def check_same_labels(
    labels: Sequence[str], origin: str, dataset: Any, split: str
) -> list[Finding]:
    """Whether a split means by each label what the model learnt it to mean."""
    actual = label_names(dataset)
    if not (labels and actual) or tuple(labels) == actual:
        return []
    message = f"Its labels are {_listing(actual)}, but those of {origin} are {_listing(labels)}."
    remedy = "Give both the same classes in the same order, or the scores mean nothing."
    return [Finding("class-order", "warning", f"data.{split}", message, remedy)]


def _check_configured_order(dataset: Any) -> list[Finding]:
    configured = configured_names(dataset)
    actual = label_names(dataset)
    if not configured or configured == actual:
        return []
    message = (
        f"Labels follow the annotation file ({_listing(actual)}), not `classes` "
        f"({_listing(configured)}). A name that the file lacks goes last."
    )
    remedy = "List the file's names in the file's order: other tools trust `classes`."
    return [Finding("class-order", "warning", "data.train.classes", message, remedy)]


def _check_class_count(root: Section, dataset: Any) -> list[Finding]:
    labels = label_names(dataset)
    things = getattr(next(built_sources(dataset)), "THING_CLASSES", labels)  # Panoptic data.
    counts = {
        part.key_of("num_classes"): part.get("num_classes")
        for part in root.walk("model")
        if part.get("num_classes")
    }
    # One match is enough: a head for proposals or stuff has a count of its own.
    if not (labels and counts) or {len(labels), len(things)} & set(counts.values()):
        return []
    key, count = next(iter(counts.items()))
    message = f"The model has {count} classes, and the data {len(labels)}: {_listing(labels)}."
    return [Finding("class-count", "warning", key, message, f"Set it to {len(labels)}.")]


def _listing(names: Sequence[str]) -> str:
    return some_of(names, 6)
