"""Whether a config's data sets can be built, and suit a checkpoint."""

from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

from mmdet.datasets import DATASETS

from odet.config.components import component_class
from odet.config.sections import Section, is_within
from odet.config.splits import missing_paths, sources
from odet.engine.datasets import Datasets, label_names
from odet.findings import Finding, OdetError, path_remedy, some_of


def list_paths(missing: dict[str, Path]) -> str:
    return ", ".join(dict.fromkeys(map(str, missing.values())))


def absent_data(root: Section, splits: Sequence[str]) -> list[Finding]:
    missing = {key: path for split in splits for key, path in missing_paths(root, split).items()}
    if not missing:
        return []
    message = f"Not on this machine: {list_paths(missing)}."
    remedy = path_remedy()
    return [Finding("missing-data", "error", next(iter(missing)), message, remedy)]


def require_data(root: Section, splits: Sequence[str]) -> None:
    for finding in absent_data(root, splits):
        raise OdetError.of(finding)
    require_class_lists(root, splits)


def require_class_lists(root: Section, splits: Sequence[str]) -> None:
    """MMDetection takes any text for the name of a file, and ('cat') is text."""
    for source in (source for split in splits for source in sources(root, split)):
        cls, classes = component_class(source.values, DATASETS), source.get("classes")
        if classes is None and isinstance(own := getattr(cls, "CLASSES", None), str):
            where, text, message = f"{source.get('type')}.CLASSES", own, "It is text, not a tuple."
        elif lacks_class_file(source):
            absent = (key for split in splits for key in missing_paths(root, split))
            if not any(is_within(key, source.key) for key in absent):
                message, remedy = f"There is no file {classes}.", "Put it there, or list the names."
                raise OdetError(
                    message, code="missing-data", where=source.key_of("classes"), remedy=remedy
                )
            continue  # It is away with the rest of the data.
        elif isinstance(classes, str) and "://" not in classes and not Path(classes).is_file():
            where, text = source.key_of("classes"), classes
            message = f"It is the text {classes!r}, and no file of class names has that path."
        else:
            continue
        remedy = f"For one class, write ({text!r},) with the comma."
        raise OdetError(message, code="bad-config", where=where, remedy=remedy)


def lacks_class_file(source: Section) -> bool:
    """Whether `classes` is plainly a path, and nothing is there."""
    text = source.get("classes")
    is_a_path = isinstance(text, str) and "://" not in text and bool(Path(text).suffix)
    return is_a_path and not Path(text).is_file()


def require_pictures(dataset: Sized | None, split: str) -> None:
    if dataset is not None and len(dataset) == 0:
        raise OdetError(
            "The data set has no usable picture.",
            code="empty-split",
            where=f"data.{split}",
            remedy="Check that `classes` has the annotation file's names, in their letter case: "
            "training drops a picture that has no box of those classes.",
        )


def require_usable(data: Datasets) -> None:
    require_pictures(data.train, "train")
    require_pictures(data.val, "val")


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


def _listing(names: Sequence[str]) -> str:
    return some_of(names, 6)
