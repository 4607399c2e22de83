"""Fit a model's heads to a recipe's classes."""

from collections.abc import Iterator

from mmdet.models.builder import MODELS

from odet.config import splits
from odet.config.components import component_class, parameter_names
from odet.config.sections import Section

# What these count is not the data's classes.
_CLASSLESS = ("backbone", "neck", "rpn_head", "semantic_head")
_COUNTS = ("num_classes", "num_things_classes")


def _parts_with_classes(root: Section) -> Iterator[Section]:
    for part in root.walk("model"):
        if not any(name.endswith(_CLASSLESS) for name in part.key.split(".")):
            yield part


def set_class_count(root: Section, count: int) -> None:
    for part in _parts_with_classes(root):
        cls = component_class(part.values, MODELS)
        names = [name for name in _COUNTS if name in part.values]
        if not names and cls and "num_classes" in parameter_names(cls):  # It relies on a default.
            names = ["num_classes"]
        for name in names:
            if (before := part.get(name)) and before != count:
                _resize_class_weights(part, before, count)
            part.set(name, count)


def _resize_class_weights(head: Section, before: int, count: int) -> None:
    """Weights of other classes mean nothing for these, but a last one for the background does."""
    for loss in head.walk():
        weights = loss.get("class_weight")
        if isinstance(weights, list | tuple) and len(weights) in (before, before + 1):
            loss.set("class_weight", [1.0] * count + list(weights[before:]))


def drop_semantic_branch(root: Section) -> bool:
    """Returns whether the model had one."""
    owners = [part for part in root.walk("model") if part.get("semantic_head")]
    for owner in owners:
        owner.drop("semantic_head")
        owner.drop("semantic_roi_extractor")
    for dataset in splits.datasets(root, "train") if owners else ():
        for step in dataset.walk("pipeline"):
            step.drop("with_seg")
            if keys := step.get("keys"):
                step.set("keys", [key for key in keys if key != "gt_semantic_seg"])
    return bool(owners)
