"""Give every head of a config's model a number of classes."""

from collections.abc import Iterator

from odet.config.components import component_class, parameter_names
from odet.config.sections import Section

# In these parts, `num_classes` is not the number of the dataset's classes.
_CLASSLESS = ("backbone", "neck", "rpn_head", "semantic_head")
_COUNTS = ("num_classes", "num_things_classes")


def _parts_with_classes(root: Section) -> Iterator[Section]:
    for part in root.walk("model"):
        if not any(name.endswith(_CLASSLESS) for name in part.key.split(".")):
            yield part


def set_class_count(root: Section, count: int) -> None:
    for part in _parts_with_classes(root):
        cls = component_class(part.values, "model")
        names = [name for name in _COUNTS if name in part.values]
        if not names and cls and "num_classes" in parameter_names(cls):  # It relies on a default.
            names = ["num_classes"]
        for name in names:
            if (before := part.get(name)) and before != count:
                _resize_class_weights(part, before, count)
            part.set(name, count)


def _resize_class_weights(head: Section, before: int, count: int) -> None:
    """Reset the weights of the classes, which were for other ones, and keep the background's."""
    for loss in head.walk():
        weights = loss.get("class_weight")
        if isinstance(weights, list | tuple) and len(weights) in (before, before + 1):
            loss.set("class_weight", [1.0] * count + list(weights[before:]))
