"""What can be told from a config's data."""

from collections.abc import Sized
from pathlib import Path

from odet.config.sections import Section
from odet.config.splits import missing_paths
from odet.engine.datasets import Datasets, built_sources, label_names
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


def check_datasets(data: Datasets) -> list[Finding]:
    require_pictures(data.train, "train")
    require_pictures(data.val, "val")
    return check_class_order(data.train)


def check_class_order(dataset: object) -> list[Finding]:
    configured = tuple(getattr(next(built_sources(dataset)), "CLASSES", None) or ())
    actual = label_names(dataset)
    if not configured or configured == actual:
        return []
    return [
        Finding(
            "class-order",
            "warning",
            "data.train.classes",
            f"Labels follow the annotation file ({some_of(actual, 6)}), "
            f"not `classes` ({some_of(configured, 6)}). odet records the true order.",
            "List `classes` with the file's names in the file's order: other tools trust it.",
        )
    ]
