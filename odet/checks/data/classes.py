"""Check that the model, the config, the annotation files and the splits agree on the classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from odet.checks.context import Context
from odet.checks.data.split import CheckedSplit
from odet.config.components import component_class, configured_classes, has_role, is_frameworks
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.splits import lacks_class_file, sources, transforms
from odet.data.names import fold, has_invisible_characters
from odet.data.problems import DataFinding, Example, FaultType
from odet.diagnostics.findings import Finding, Severity, near_names, some_of
from odet.diagnostics.registry import Code, register_check
from odet.framework import RegistryName, framework

_LOOKALIKES = FaultType(
    "similar-classes",
    "warning",
    "Class names that differ only in letter case or spacing, and count as different classes",
    "Spell each class in one way throughout the annotations.",
)
_INVISIBLE = FaultType(
    "invisible-character",
    "warning",
    "Class names with a line break or another invisible character",
    "Rename them in the annotations.",
)
_NOT_IN_FILE = FaultType(
    "unknown-class/in-config",
    "warning",
    "Names in `classes` that the annotations lack",
    "Spell them as the annotations do. Otherwise their boxes are dropped, and labels may shift.",
)
_NOT_EVALUABLE = FaultType(
    "missing-class",
    "error",
    "Classes that the model predicts, and that the file's `categories` lack",
    "Evaluation would crash at the first such detection. List each class in every split's file, "
    "even one without boxes, and spell it there as in `classes`.",
)
_NOT_IN_USE = FaultType(
    "unused-class",
    "note",
    "Classes whose boxes are dropped, since `classes` lacks them",
    "Add them to `classes`, and raise num_classes, if they should be trained on.",
)
_EMPTY = FaultType(
    "empty-class",
    "note",
    "Classes with no box",
    "Nothing needs to change. A class that no file has boxes of can be removed from `classes`.",
)
_UNTRAINED = FaultType(
    "untrained-class",
    "note",
    "Classes that are evaluated, but that have no box to train on",
    "Move some of their images into training. `odet convert --split` balances the classes.",
)


@register_check(
    stage="data",
    codes={
        "class-count": Code(
            "A head's `num_classes` is not the number of classes in the data. It is an error, or a "
            "warning if your own code may map the labels, or if nothing would crash.",
            example="A COCO config with `num_classes=80`, on data with three classes.",
            fix="Set `num_classes` in every head, or correct `classes`.",
        )
    },
)
def check_class_count(context: Context) -> Iterator[Finding]:
    root = context.config
    names, heads = _training_classes(root, context.data.splits), class_heads(root)
    wrong = [head for head in heads if head.get("num_classes") != len(names)]
    if not heads:  # The heads are the user's own, so it is enough that one of them matches.
        others = [part for part in root.walk("model") if part.get("num_classes")]
        wrong = others[:1] if all(part.get("num_classes") != len(names) for part in others) else []
    if not (names and wrong):
        return
    count, places = wrong[0].get("num_classes"), [head.key_of("num_classes") for head in wrong]
    message = f"The model has {count} classes, and the data {len(names)}: {_listing(names)}."
    also = f", and {some_of(places[1:])} too" if places[1:] else ""
    severity: Severity = "error" if heads and _would_crash(root, wrong, len(names)) else "warning"
    remedy = f"Set it to {len(names)}{also}; or correct `{keys().classes}`."
    yield DataFinding("class-count", severity, places[0], message, remedy, count=len(wrong))


def class_heads(root: Section) -> list[Section]:
    """The heads with an output for each class, which excludes those for proposals or stuff."""
    return [
        part
        for part in root.walk("model")
        if part.get("num_classes") and not part.get("class_agnostic")
        if has_role(part.values, "class head") and "rpn_head" not in part.key.split(".")
    ]


def _training_classes(root: Section, splits: Sequence[CheckedSplit]) -> Sequence[Any]:
    """The config's `classes` are known even if the training data is not on this machine."""
    source = next(iter(sources(root, "train")), None)
    if source is None or not has_role(source.values, "annotated dataset"):
        return ()
    cls: Any = component_class(source.values, "dataset")
    if things := framework().thing_classes(cls):  # Panoptic data, whose stuff has no boxes.
        return () if source.get(keys().classes) else things
    if first := next((split for split in splits if split.is_for_training), None):
        return first.settings.classes or _label_names(first)
    return () if lacks_class_file(source) else configured_classes(cls, source)


def _would_crash(root: Section, heads: list[Section], classes: int) -> bool:
    if any(has_role(hook.values, "class count hook") for hook in root.sections("custom_hooks")):
        return True
    parts: dict[RegistryName, list[Section]] = {
        "model": [*root.sections("model"), *heads],
        "transform": transforms(root, "train"),
        "dataset": sources(root, "val"),
    }
    found = (component_class(part.values, name) for name in parts for part in parts[name])
    if any(cls and not is_frameworks(cls) for cls in found):
        return False  # The user's own code may map labels to other numbers.
    return not root.get("no_validate") or any(head.get("num_classes") < classes for head in heads)


@register_check(
    stage="data",
    codes={
        "similar-classes": Code(
            "Class names differ only in letter case or spacing, and count as different classes. "
            "It is a warning.",
            example="`traffic light` and `Traffic_Light`",
            fix="Spell each class in one way, or list both in `classes` if both are meant.",
        )
    },
)
def check_similar_names(context: Context) -> Iterator[Finding]:
    splits = _readable_splits(context)
    counts: Counter[str] = Counter()
    for split in splits:
        counts.update(split.class_counts)
    by_key = defaultdict(list)
    for name in +counts:
        by_key[re.sub(r"[\s_-]+", "", fold(name))].append(name)
    listed = {name for split in splits for name in split.settings.classes or ()}

    def is_suspect(names: list[str]) -> bool:
        """A config that lists all spellings means them, and `a` and `A` may be two letters."""
        return 0 < len(listed & {*names}) < len(names) if listed else len(names[0]) > 1

    if groups := [names for names in by_key.values() if len(names) > 1 and is_suspect(names)]:
        where = next(split.where for split in splits if split.class_counts.get(groups[0][-1]))
        texts = (" and ".join(f"{name!r} ({counts[name]:,})" for name in one) for one in groups)
        yield from _LOOKALIKES.findings(where, map(Example, texts))


@register_check(
    stage="data",
    codes={
        "invisible-character": Code(
            "A class name has a line break or another character that cannot be seen. It is a "
            "warning. Lists of classes and drawings show a control character as its code.",
            example="`cat\\nblack`, from a spreadsheet's cell with two lines.",
            fix="Rename the class in the annotations.",
        )
    },
)
def check_names_are_visible(context: Context) -> Iterator[Finding]:
    first_seen: dict[str, str] = {}
    for split in context.data.splits:
        for name in (*split.annotations.classes, *(split.settings.classes or ())):
            first_seen.setdefault(name, split.where)
    if names := list(filter(has_invisible_characters, first_seen)):
        yield from _INVISIBLE.findings(first_seen[names[0]], (Example(repr(one)) for one in names))


@register_check(
    stage="data",
    codes={
        "unknown-class/in-config": Code(
            "`classes` has a name that the annotations lack, so labels may shift. It is a warning.",
            example="`classes=('Cat', 'dog')`, where the annotations have `cat`.",
            fix="Spell the name as the annotations do.",
        ),
        "missing-class": Code(
            "A validation or test file lacks a category that the model predicts. It is an error, "
            "or a warning where evaluation would not crash.",
            example="An export that lists only the categories with boxes in that split.",
            fix="List every class in each file's `categories`, even one without boxes.",
        ),
        "unused-class": Code(
            "`classes` leaves out a class that has boxes, so they are dropped. It is a note.",
            example="`classes=('cat', 'dog')`, where the annotations also have `owl`.",
            fix="If it should be trained on, add it to `classes` and raise `num_classes`.",
        ),
    },
)
def check_configured_names(context: Context) -> Iterator[Finding]:
    for split in _readable_splits(context):
        if not (configured := split.settings.classes):
            continue
        counts = split.class_counts
        others = [name for name in counts if name not in configured]
        lacking = [name for name in configured if name not in counts]
        hints = {name: near_names(name, others, 0.75)[:1] for name in lacking[:100]}
        fault = _NOT_IN_FILE
        if split.format == "VOC":  # VOC has no class list, so a class may simply have no boxes.
            lacking = [
                name for name in lacking if hints.get(name) or not split.has_used_class.any()
            ]
        elif not split.is_for_training:
            fault = _NOT_EVALUABLE.at(
                "error" if split.settings.evaluates_every_class else "warning"
            )
        misspelt = [
            repr(name) + "".join(f": did you mean {near!r}?" for near in hints.get(name, ()))
            for name in sorted(lacking, key=lambda name: not hints.get(name))
        ]
        meant = {near for name in lacking for near in hints.get(name, ())}
        dropped = [name for name in others if counts[name] and name not in meant]
        unused = [f"{name!r}: {counts[name]:,} boxes" for name in dropped]
        where = f"{split.where} ({split.settings.key}.{keys().classes})"
        yield from fault.findings(where, map(Example, misspelt))
        yield from _NOT_IN_USE.findings(where, map(Example, unused))


@register_check(
    stage="data",
    codes={
        "class-order/config": Code(
            "`classes` has another order than the COCO file's categories, which set the labels. "
            "It is a warning.",
            example="`classes=('dog', 'cat')`, where the file lists cat first.",
            fix="List the names in the file's order.",
        )
    },
)
def check_configured_order(context: Context) -> Iterator[Finding]:
    for split in _readable_splits(context):
        actual, configured = _label_names(split), split.settings.classes or ()
        expected = [name for name in configured if name in actual]
        if configured and split.is_for_training and actual != expected:
            yield Finding(
                "class-order/config",
                "warning",
                f"{split.settings.key}.{keys().classes}",
                f"Labels follow {split.where} ({_listing(actual)}), not `classes` "
                f"({_listing(configured)}).",
                "List the names in the file's order, since other tools name labels by `classes`.",
            )


@register_check(
    stage="data",
    codes={
        "class-order/splits": Code(
            "The same label means different classes in two splits, so the metrics are wrong. It is "
            "a warning, or a note between files that are not named as splits.",
            example="`train.json` lists cat, dog, and `val.json` lists dog, cat.",
            fix="Give both the same classes in the same order. `odet convert` does that.",
        )
    },
)
def check_splits_share_labels(context: Context) -> Iterator[Finding]:
    ordered = [one for one in _readable_splits(context) if one.has_config or one.format == "COCO"]
    ordered = [split for split in ordered if _label_names(split)]
    for split in ordered[1:]:
        first, actual, expected = ordered[0], _label_names(split), _label_names(ordered[0])
        # A file that lacks only the last classes shifts no label, and has a finding of its own.
        is_prefix = actual[: len(expected)] == expected[: len(actual)]
        same_config = split.settings.classes and split.settings.classes == first.settings.classes
        if actual != expected and not (is_prefix and same_config):
            yield Finding(
                "class-order/splits",
                "warning" if split.role and first.role else "note",
                split.settings.key or split.where,
                f"The labels of {split.where} are {_listing(actual)}, but those of "
                f"{first.where} are {_listing(expected)}. {_difference(actual, expected)}",
                "Give both the same classes in the same order, or the metrics will be wrong.",
            )


def _difference(actual: list[str], expected: list[str]) -> str:
    for label, (one, other) in enumerate(zip(actual, expected, strict=False)):
        if one != other:
            return f"Label {label} is {one!r} in one and {other!r} in the other."
    return f"They have {len(actual)} and {len(expected)} classes."


@register_check(
    stage="data",
    codes={
        "empty-class": Code(
            "A class has no box in any split. It is a note.",
            example="A category that was created in the labelling tool and never used.",
            fix="Nothing needs to change. The class can be removed from `classes`.",
        ),
        "untrained-class": Code(
            "A class is evaluated, but has no box to train on. It is a note, or a warning if it "
            "has a tenth of the evaluated boxes.",
            example="All images of a rare class ended up in the validation split.",
            fix="Move some of them into training. `odet convert --split` balances the classes.",
        ),
    },
)
def check_classes_have_boxes(context: Context) -> Iterator[Finding]:
    splits = _readable_splits(context)
    training: Counter[str] = Counter()
    evaluated: Counter[str] = Counter()
    trained: set[str] = set()  # Those with a box that MMDetection keeps, unlike a crowd.
    for split in splits:
        counts = {name: split.class_counts.get(name, 0) for name in _label_names(split)}
        (training if split.is_for_training else evaluated).update(counts)
        if split.is_for_training:
            labels = np.unique(split.labels[split.is_box_kept])
            trained.update(split.annotations.classes[label] for label in labels)
    if not training.total() + evaluated.total():
        return
    empty = [name for name in {**training, **evaluated} if not training[name] + evaluated[name]]
    yield from _EMPTY.findings(splits[0].where, (Example(repr(name)) for name in empty))
    untrained = [(name, n) for name, n in evaluated.most_common() if n and name not in trained]
    if trained and untrained:
        fault = _UNTRAINED.at("warning" if untrained[0][1] >= evaluated.total() / 10 else "note")
        examples = (Example(f"{name!r}: {count:,} boxes") for name, count in untrained)
        yield from fault.findings(splits[0].where, examples)


def _readable_splits(context: Context) -> list[CheckedSplit]:
    return [split for split in context.data.splits if split.images]


def _label_names(split: CheckedSplit) -> list[str]:
    """The name of each label, as far as the split knows it. A COCO file sets the order."""
    known, configured = split.annotations.classes, split.settings.classes
    if configured and split.format == "VOC":
        return list(configured)
    return [name for name in known if not configured or name in configured]


def _listing(names: Sequence[str]) -> str:
    return some_of(names, 6)
