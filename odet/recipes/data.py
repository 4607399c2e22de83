"""Apply a recipe's data settings: its folder, splits, classes and image size."""

from pathlib import Path
from typing import Any

from odet.config import splits
from odet.config.classes import set_class_count
from odet.config.components import has_role
from odet.config.sections import Section, plain
from odet.config.splits import longest_side, scale_sizes
from odet.data.annotations import ImageRecord
from odet.data.names import normalise_name
from odet.data.selection import all_classes, listing, named_split, read_split, splits_in
from odet.data.splits import Split
from odet.diagnostics.findings import OdetError, did_you_mean, some_of
from odet.recipes.recipe import Recipe, listed

DATASET = "odet.FolderDataset"
ROLES = ("train", "val", "test")

_VAL_SHARE = 0.2
_FOLDER_SETTINGS = ("image_dir", "train_split", "val_split", "test_split", "val_share")
_KEPT_DATASET_KEYS = ("pipeline", "filter_empty_gt", "samples_per_gpu", "test_mode")

Part = dict[str, Any]
"""A dataset's `folder_split`."""


def use_data(root: Section, recipe: Recipe) -> None:
    settings = recipe.settings
    classes = [normalise_name(name) for name in listed(settings.classes)]
    if len(set(classes)) < len(classes):
        raise recipe.fault("classes", "A name is listed twice.", "List each class once.")
    if settings.dataset_dir is not None:
        classes = _use_folder(root, recipe, recipe.path(settings.dataset_dir), classes)
    for name in () if settings.dataset_dir else _FOLDER_SETTINGS:
        if getattr(settings, name) is not None:
            raise recipe.fault(name, "It needs a folder, and none is named.", "Set dataset_dir.")
    if classes:
        for source in (source for role in ROLES for source in splits.sources(root, role)):
            source.set("classes", tuple(classes))
        set_class_count(root, len(classes))


def _use_folder(root: Section, recipe: Recipe, folder: str, classes: list[str]) -> list[str]:
    _require_boxes_and_masks_alone(root, recipe)
    images = recipe.settings.image_dir and recipe.path(recipe.settings.image_dir)
    parts: dict[str, Part | None] = dict.fromkeys(ROLES)
    # Without the folder, the recipe still compiles, so that it can rehearse on synthetic data.
    if all(Path(path).exists() for path in (folder, images or folder)):
        found = _read(recipe, folder, images)
        parts.update(_choose_parts(recipe, found))
        names = dict.fromkeys(name for part in parts.values() for name in (part or {})["names"])
        classes = _choose_classes(recipe, [named_split(found, name) for name in names], classes)
    elif not classes:
        message = "The data is not on this machine, so the model keeps its own number of classes."
        recipe.note("dataset_dir", message, "To compile it alike everywhere, list `classes`.")
    for role in ROLES:
        place = {"ann_file": folder, "img_prefix": images, "folder_split": parts[role]}
        _replace_sources(root, role, {key: value for key, value in place.items() if value})
    for name in ("data_root", "dataset_type"):
        root.drop(name)
    for step in (step for role in ROLES for step in splits.transforms(root, role)):
        step.drop("denorm_bbox")  # It is for boxes that are stored as fractions.
    for wrapper in splits.datasets(root, "train") if recipe.settings.epoch_num else ():
        wrapper.cap("times", 1)  # So that an epoch is one pass.
    if _drop_semantic_branch(root):
        message = "The model's semantic branch is left out: it needs segmentation maps."
        recipe.note("dataset_dir", message, "You need not change anything.")
    return classes


def _require_boxes_and_masks_alone(root: Section, recipe: Recipe) -> None:
    sources = splits.sources(root, "train")
    if not (sources and splits.sources(root, "val")):
        lack = "has no data.train or data.val, whose pipelines a recipe needs"
    elif any(has_role(source.values, "panoptic dataset") for source in sources):
        lack = "learns from panoptic maps, which a folder of boxes and masks lacks"
    elif any(source.get("proposal_file") for source in sources):
        lack = "learns from precomputed proposals, which a folder of boxes and masks lacks"
    else:
        return
    raise recipe.fault("model", f"This config {lack}.", "Choose another, or leave out dataset_dir.")


def _read(recipe: Recipe, folder: str, images: str | None) -> list[Split]:
    try:
        return splits_in(Path(folder), Path(images) if images else None)
    except OdetError as error:
        raise recipe.placed(error, "dataset_dir") from None


def _choose_parts(recipe: Recipe, found: list[Split]) -> dict[str, Part]:
    recipe.refuse_both("val_split", "val_share")
    chosen = {role: _named(recipe, found, f"{role}_split") for role in ROLES}
    for role in ROLES:
        free = [split for split in found if not any(split in own for own in chosen.values())]
        fitting = [split for split in free if split.role == role]
        if role == "train" and not fitting and len(free) == 1 and free[0].role != "test":
            fitting = free
        if chosen[role] or (role == "val" and recipe.settings.val_share):
            continue
        if len(fitting) == 1:
            chosen[role] = fitting
        elif role == "train" or (role == "val" and fitting):
            several = "Several splits have" if fitting else "No unused split has"
            message = f"{several} a name like {role!r}. The folder has {listing(found)}."
            example = f"{role}_split: {(fitting or free or found)[0].name}"
            raise recipe.fault(f"{role}_split", message, f"Choose: add `{example}` or the like.")
    parts: dict[str, Part] = {role: {"names": [one.name for one in chosen[role]]} for role in ROLES}
    if not chosen["val"]:
        parts["val"] = parts["train"] | {"only": recipe.settings.val_share or _VAL_SHARE}
        parts["train"]["without"] = parts["val"]["only"]
        if recipe.settings.val_share is None:
            message = f"No split is left for validation, so {_VAL_SHARE:.0%} of the training "
            message += "images are held out, always the same ones."
            recipe.note("dataset_dir", message, "Set val_split or val_share to choose.")
    return parts if chosen["test"] else parts | {"test": parts["val"]}


def _named(recipe: Recipe, found: list[Split], setting: str) -> list[Split]:
    try:
        return [named_split(found, name) for name in listed(getattr(recipe.settings, setting))]
    except OdetError as error:
        raise recipe.placed(error, setting) from None


def _choose_classes(recipe: Recipe, used: list[Split], wanted: list[str]) -> list[str]:
    known = all_classes(used)
    for name in (name for name in wanted if known and name not in known):
        remedy = did_you_mean(name, known, f"It has {some_of(known, 12)}.")
        raise recipe.fault("classes", f"The data has no class {name!r}.", remedy)
    return wanted or known


def _replace_sources(root: Section, role: str, place: dict[str, Any]) -> None:
    """Replace a split's datasets by one. Wrappers that mix or repeat images stay."""
    data = root.ensure("data")
    if not splits.sources(root, role):
        data.set(role, plain(data.get("val")))
        return

    def replaced(dataset: Any) -> Any:
        if isinstance(dataset, list | tuple):
            return replaced(dataset[0])
        if dataset.get("datasets"):
            return replaced(dataset["datasets"])
        if dataset.get("dataset"):
            return {**dataset, "dataset": replaced(dataset["dataset"])}
        kept = {name: dataset[name] for name in _KEPT_DATASET_KEYS if name in dataset}
        return {"type": DATASET, **plain(place), **kept}

    data.values[role] = replaced(data.values[role])
    for source in splits.sources(root, role):  # The pipeline still comes from the model.
        for name in ("type", *place):
            source.record(name, source.get(name))


def training_images(root: Section) -> list[ImageRecord] | None:
    """The images of a compiled recipe's folder. None without a folder, or if it is not here."""
    for source in splits.sources(root, "train"):
        if source.get("folder_split") and Path(source.get("ann_file")).exists():
            place = map(source.get, ("ann_file", "img_prefix", "folder_split", "classes"))
            return read_split(*place).annotations.images
    return None


def _drop_semantic_branch(root: Section) -> bool:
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


def resize(root: Section, recipe: Recipe) -> None:
    if (side := longest_side(root)) is None:
        message = "This model's images have a fixed size, or no step of its pipeline resizes them."
        raise recipe.fault("image_size", message, "Leave it out, or choose another model.")
    if recipe.settings.image_size not in (None, side):
        scale_sizes(root, (recipe.settings.image_size or side) / side, ROLES)


def pad(root: Section, recipe: Recipe) -> None:
    side = recipe.settings.pad_size or 0
    steps = [step for step in splits.transforms(root, "train") if has_role(step.values, "pad")]
    if not steps:
        raise recipe.fault("pad_size", "The training pipeline has no Pad.", "Leave it out.")
    if side < (longest := longest_side(root) or 0):
        message = f"Training images have sides of up to {longest}."
        raise recipe.fault("pad_size", message, "Give at least that, or lower image_size.")
    steps[-1].drop("size_divisor")
    steps[-1].drop("pad_to_square")
    steps[-1].set("size", (side, side))
