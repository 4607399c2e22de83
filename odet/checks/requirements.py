"""What a config and its data must have before anything can be built from them.

Unlike the registered checks, most of these raise an error, which cannot be silenced.
"""

from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

from odet.checks.silencing import require_codes
from odet.config.components import component_class
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section, is_within
from odet.config.settings import SEEDS, batch_size, runner_settings, saving_hooks
from odet.config.splits import lacks_class_file, list_paths, missing_paths, sources
from odet.data.built_datasets import Datasets, label_names
from odet.diagnostics.findings import Finding, OdetError, did_you_mean, path_remedy, some_of
from odet.diagnostics.user_code import is_user_function

_OTHER_TASKS = {
    "model.tracker": "tracks objects through videos",
    "model.track_head": "tracks objects through videos",
    "model.head.loss_triplet": "identifies people for a tracker",
    "model.language_model": "is grounded in language",
}


def require_trainable(root: Section, splits: Sequence[str]) -> None:
    """Raise unless the config has all that a training run is built from."""
    _require_detector(root)
    require_sections(root, "model", keys().optimizer_builder, *map(keys().dataset, splits))
    runner_settings(root)
    require_codes(root)
    extras_of(root)
    for split in splits:
        batch_size(root, split)
    _require_numbers(root)
    _require_hooks(root)


def _require_detector(root: Section) -> None:
    for setting, kind in _OTHER_TASKS.items():
        if root.get(setting):
            raise OdetError(
                f"{root.get('model.type')} {kind}, which odet does not support.",
                code="unsupported-model",
                where=setting,
                remedy="Train it with MMDetection's own tools/train.py.",
            )


def require_sections(root: Section, *keys: str) -> None:
    for key in keys:
        if not root.sections(key):
            parent, _, name = key.rpartition(".")
            siblings = root.child(parent).values if parent else root.values
            raise OdetError(
                "The config has no such section.",
                code="bad-config",
                where=key,
                remedy=did_you_mean(name, siblings, "Add it, or inherit it through _base_."),
            )


def _require_numbers(root: Section) -> None:
    seed = root.get("seed", 0)
    if type(seed) is not int or seed not in SEEDS:
        raise OdetError(
            f"{seed!r} is not a seed.",
            code="bad-config",
            where="seed",
            remedy=f"Give a whole number from 0 to {SEEDS[-1]}.",
        )
    minutes = root.get("checkpoint_minutes", 1)
    if type(minutes) not in (int, float) or not minutes > 0:
        raise OdetError(
            f"{minutes!r} is not a length of time.",
            code="bad-config",
            where="checkpoint_minutes",
            remedy="Give a number of minutes above 0, or None.",
        )


def _require_hooks(root: Section) -> None:
    for hook in root.sections("custom_hooks") + root.sections(keys().services):
        if not hook.get("type"):
            remedy = "Give it one. A list is replaced whole, so its entries inherit nothing."
            raise OdetError(
                "The hook has no `type`.", code="bad-config", where=hook.key, remedy=remedy
            )
    for hook in saving_hooks(root):
        if "://" in str(hook.get("out_dir")):
            raise OdetError(
                "odet writes checkpoints to folders, not through a storage client.",
                code="bad-config",
                where=hook.key_of("out_dir"),
                remedy="Mount the storage, and give the folder.",
            )


def require_data(root: Section, splits: Sequence[str]) -> None:
    for finding in absent_data(root, splits):
        raise OdetError.of(finding)
    require_class_lists(root, splits)


def absent_data(root: Section, splits: Sequence[str]) -> list[Finding]:
    missing = {key: path for split in splits for key, path in missing_paths(root, split).items()}
    if not missing:
        return []
    message = f"Not on this machine: {list_paths(missing)}."
    return [Finding("missing-data", "error", next(iter(missing)), message, path_remedy())]


def require_class_lists(root: Section, splits: Sequence[str]) -> None:
    """MMDetection takes any string in `classes` for a file name, and `("cat")` is a string."""
    for source in (source for split in splits for source in sources(root, split)):
        cls, classes = component_class(source.values, "dataset"), source.get(keys().classes)
        if classes is not None and is_user_function(getattr(cls, "get_classes", None)):
            continue  # The project may give a string a meaning of its own.
        if classes is None and isinstance(own := getattr(cls, "CLASSES", None), str):
            where, text, message = f"{source.get('type')}.CLASSES", own, "It is text, not a tuple."
        elif lacks_class_file(source):
            absent = (key for split in splits for key in missing_paths(root, split))
            if not any(is_within(key, source.key) for key in absent):
                message, remedy = f"There is no file {classes}.", "Put it there, or list the names."
                raise OdetError(
                    message, code="missing-data", where=source.key_of(keys().classes), remedy=remedy
                )
            continue  # The rest of the data is missing too, which is reported elsewhere.
        elif isinstance(classes, str) and "://" not in classes and not Path(classes).is_file():
            where, text = source.key_of(keys().classes), classes
            message = f"It is the text {classes!r}, and no file of class names has that path."
        else:
            continue
        remedy = f"For one class, write ({text!r},) with the comma."
        raise OdetError(message, code="bad-config", where=where, remedy=remedy)


def require_usable(data: Datasets) -> None:
    require_images(data.train, "train")
    require_images(data.val, "val")


def require_images(dataset: Sized | None, split: str) -> None:
    if dataset is not None and len(dataset) == 0:
        raise OdetError(
            "The dataset has no usable image.",
            code="empty-split",
            where=keys().dataset(split),
            remedy=f"Check that `{keys().classes}` has the annotation file's names, in their "
            "letter case: training drops an image that has no box of those classes.",
        )


def check_same_labels(
    labels: Sequence[str], origin: str, dataset: Any, split: str
) -> list[Finding]:
    """Whether each label means the same class in a split as in the checkpoint `origin`."""
    actual = label_names(dataset)
    if not (labels and actual) or tuple(labels) == actual:
        return []
    here, there = (some_of(names, 6) for names in (actual, labels))
    message = f"Its labels are {here}, but those of {origin} are {there}."
    remedy = "Give both the same classes in the same order, or the metrics mean nothing."
    return [Finding("class-order/checkpoint", "warning", keys().dataset(split), message, remedy)]
