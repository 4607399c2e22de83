"""Apply a recipe's data settings: its folder, splits, classes and image size."""

from pathlib import Path
from typing import Any

from odet.config import splits
from odet.config.classes import set_class_count
from odet.config.components import has_role
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.config.splits import longest_side, scale_sizes
from odet.data.annotations import ImageRecord
from odet.data.names import normalise_name
from odet.data.selection import all_classes, listing, named_split, read_split, splits_in
from odet.data.splits import Split
from odet.diagnostics.findings import OdetError, did_you_mean, some_of
from odet.project.generation import generation
from odet.recipes.recipe import Recipe, listed

DATASET = "odet.FolderDataset"
ROLES = ("train", "val", "test")

_VAL_SHARE = 0.2
_FOLDER_SETTINGS = ("image_dir", "train_split", "val_split", "test_split", "val_share")
_KEPT_DATASET_KEYS = (
    *("pipeline", "filter_empty_gt", "samples_per_gpu", "test_mode"),
    *("filter_cfg", "return_classes"),
)
_BATCH_PADDING = "BatchFixedSizePad"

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
            source.set(keys().classes, tuple(classes))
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
    if generation() == 3:
        _add_evaluation_loops(root)
    for role in ROLES:
        place = {"ann_file": folder, keys().image_folders[0]: images, "folder_split": parts[role]}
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
        lack = f"has no {keys().dataset('train')} or {keys().dataset('val')}, "
        lack += "whose pipelines a recipe needs"
    elif root.get("train_dataloader.sampler.source_ratio") and generation() == 3:
        lack = "draws each batch from several datasets, and a folder is one"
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


def _add_evaluation_loops(root: Section) -> None:
    """MMEngine wants a loop and a loader for each split. Testing is then as validating is."""
    root.set("val_cfg", root.get("val_cfg", {"type": "ValLoop"}))
    root.set("test_cfg", root.get("test_cfg", {"type": "TestLoop"}))
    if not splits.sources(root, "test"):
        root.set("test_dataloader", plain(root.get("val_dataloader")))


def _replace_sources(root: Section, role: str, place: dict[str, Any]) -> None:
    """Replace a split's datasets by one. Wrappers that mix or repeat images stay."""
    if not splits.sources(root, role):
        root.set(keys().dataset(role), plain(root.get(keys().dataset("val"))))
        return

    def replaced(dataset: Any) -> Any:
        if isinstance(dataset, list | tuple):
            return replaced(dataset[0])
        if dataset.get("datasets"):
            return replaced(dataset["datasets"])
        if dataset.get("dataset"):
            return {**dataset, "dataset": replaced(dataset["dataset"])}
        kept = {name: dataset[name] for name in _KEPT_DATASET_KEYS if name in dataset}
        source = Section({"type": DATASET})
        for name, value in plain(place).items():
            source.set(name, value)
        source.values.update(kept)
        source.drop("filter_cfg.bbox_min_size")  # Only a VOC dataset has it.
        return source.values

    holder, _, name = keys().dataset(role).rpartition(".")
    root.child(holder).values[name] = replaced(root.get(keys().dataset(role)))
    for source in splits.sources(root, role):  # The pipeline still comes from the model.
        for name in ("type", *(key.partition(".")[0] for key in place)):
            source.record(name, source.get(name))


def training_images(root: Section) -> list[ImageRecord] | None:
    """The images of a compiled recipe's folder. None without a folder, or if it is not here."""
    for source in splits.sources(root, "train"):
        if source.get("folder_split") and Path(source.get("ann_file")).exists():
            names = "ann_file", keys().image_folders[0], "folder_split", keys().classes
            return read_split(*map(source.get, names)).annotations.images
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
            if collected := step.get("keys"):
                step.set("keys", [key for key in collected if key != "gt_semantic_seg"])
    return bool(owners)


def resize(root: Section, recipe: Recipe) -> None:
    if (side := longest_side(root)) is None:
        message = "This model's images have a fixed size, or no step of its pipeline resizes them."
        raise recipe.fault("image_size", message, "Leave it out, or choose another model.")
    if recipe.settings.image_size not in (None, side):
        scale_sizes(root, factor := (recipe.settings.image_size or side) / side, ROLES)
        splits.scale_pipeline(list(root.walk("tta_pipeline")), factor)


def pad(root: Section, recipe: Recipe) -> None:
    side = recipe.settings.pad_size or 0
    pipelines = [splits.transforms(root, "train"), *filter(None, splits.later_pipelines(root))]
    pads = [[step for step in steps if has_role(step.values, "pad")] for steps in pipelines]
    if not (all(pads) or splits.preprocessor(root).values):
        raise recipe.fault("pad_size", "The training pipeline has no Pad.", "Leave it out.")
    if side < (longest := longest_side(root) or 0):
        message = f"Training images have sides of up to {longest}."
        raise recipe.fault("pad_size", message, "Give at least that, or lower image_size.")
    if not all(pads):
        _pad_batches(root, side)
    for *_, last in filter(None, pads):
        last.drop("size_divisor")
        last.drop("pad_to_square")
        last.set("size", (side, side))


def _pad_batches(root: Section, side: int) -> None:
    """Most models of MMDetection 3 pad their batches themselves."""
    part = splits.preprocessor(root)
    steps = part.get("batch_augments", [])
    own = next((step for step in steps if step.get("type") == _BATCH_PADDING), None)
    usual: dict[str, Any] = {"type": _BATCH_PADDING}
    for kind in ("mask", "seg"):
        usual[f"pad_{kind}"] = any(
            one.get(f"with_{kind}") for one in splits.transforms(root, "train")
        )
    others = [step for step in steps if step is not own]
    part.set("batch_augments", [*others, (own or usual) | {"size": (side, side)}])
