"""Apply a recipe's augmentation, its tiles and its images without boxes to the training data."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from odet.config import splits
from odet.config.components import has_role
from odet.config.extras import set_extra
from odet.config.sections import Section
from odet.framework import ComponentRole
from odet.recipes.data import training_images
from odet.recipes.recipe import Recipe

# Mirroring both ways is a flip along the diagonal. All four outcomes are then equally likely.
_FLIPS: dict[bool | str, dict[str, Any]] = {
    False: {"flip_ratio": 0.0},  # The step stays, because `Collect` reads what it records.
    "horizontal": {"flip_ratio": 0.5, "direction": "horizontal"},
    "vertical": {"flip_ratio": 0.5, "direction": "vertical"},
    "both": {"flip_ratio": 0.75, "direction": ["horizontal", "vertical", "diagonal"]},
}
_FINISHING: tuple[ComponentRole, ...] = ("normalize", "pad", "formatting")


def keep_empty_images(root: Section, recipe: Recipe) -> None:
    keeps = bool(recipe.settings.keep_empty_images)
    for source in splits.sources(root, "train"):
        source.set("filter_empty_gt", not keeps)
    for crop in _steps_that(root, "crop") if keeps else ():
        crop.set("allow_negative_crop", True)  # Otherwise it rejects each of them.


def set_flips(root: Section, recipe: Recipe) -> None:
    choice = recipe.settings.flips
    settings = _FLIPS["horizontal" if choice is True else choice or False]
    if choice and not _steps_that(root, "flip"):
        _add_step(root, recipe, "flips", {"type": "RandomFlip"})
    for step in _steps_that(root, "flip"):
        for name, value in settings.items():
            step.set(name, value)


def jitter_scale(root: Section, recipe: Recipe) -> None:
    if amount := recipe.settings.scale_jitter:
        _add_step(root, recipe, "scale_jitter", {"type": "odet.ScaleJitter", "amount": amount})


def jitter_colors(root: Section, recipe: Recipe) -> None:
    _remove_steps(root, "colour jitter")
    if strength := recipe.settings.color_jitter:
        _add_step(root, recipe, "color_jitter", {"type": "odet.ColorJitter", "strength": strength})


def mix_mosaics(root: Section, recipe: Recipe) -> None:
    """Move the end of the pipeline into a wrapper, which can draw further images."""
    chance, outer = recipe.settings.mosaic, list(splits.datasets(root, "train"))
    if mixing := [one for one in outer if one.get("pipeline") and splits.wrapped(one)]:
        if chance:
            message = f"The model mixes images in its own way, in {mixing[0].key_of('pipeline')}."
            raise recipe.fault("mosaic", message, "Leave it out, or give 0 to switch that off.")
        _remove_steps(root, "image mixing")
    elif chance:
        for source in splits.sources(root, "train"):
            steps, end = source.get("pipeline"), _end_of_geometry(source, recipe, "mosaic")
            mosaic = {"type": "odet.Mosaic", "prob": chance}
            source.set("pipeline", steps[:end])
            _wrap(source, type="MultiImageMixDataset", pipeline=[mosaic, *steps[end:]])


def add_repeater(root: Section, recipe: Recipe) -> None:
    for source in splits.sources(root, "train") if recipe.settings.dataset_dir else ():
        _wrap(source, type="RepeatDataset", times=1)


def cut_tiles(root: Section, recipe: Recipe) -> None:
    size = recipe.settings.tile_size or 0
    allows_empty = bool(recipe.settings.keep_empty_images)
    tile = {"type": "odet.RandomTile", "size": size, "allow_empty": allows_empty}
    for source in splits.sources(root, "train"):
        loaded = _index_of(source, lambda step: has_role(step.values, "annotation loader"))
        if loaded is None:
            message = f"{source.key_of('pipeline')} has no LoadAnnotations to cut tiles after."
            raise recipe.fault("tile_size", message, "Leave it out, or choose another model.")
        steps = source.get("pipeline")
        source.set("pipeline", [*steps[: loaded + 1], dict(tile), *steps[loaded + 1 :]])
    set_extra(root, "tile_size", size)
    images = training_images(root) if recipe.settings.dataset_dir else None
    if sizes := [(one.width, one.height) for one in images or () if one.width]:
        # An epoch draws about as many tiles as it takes to cover the images once.
        tiles = fmean(max(width / size, 1) * max(height / size, 1) for width, height in sizes)
        _, repeater, *_ = splits.datasets(root, "train")
        repeater.set("times", round(tiles))
    else:
        message = "The images' sizes are not known here, so an epoch has one tile of each image."
        recipe.note("tile_size", message, "Set dataset_dir, or lengthen the run to match.")


def _steps_that(root: Section, role: ComponentRole) -> list[Section]:
    return [step for step in splits.transforms(root, "train") if has_role(step.values, role)]


def _remove_steps(root: Section, role: ComponentRole) -> None:
    for dataset in splits.datasets(root, "train"):
        if steps := dataset.get("pipeline"):
            dataset.set("pipeline", [step for step in steps if not has_role(step, role)])


def _add_step(root: Section, recipe: Recipe, setting: str, step: dict[str, Any]) -> None:
    """Add it where the image has its final size, in the pipeline that a sample passes last."""
    pending = root.sections("data.train")
    for dataset in pending:
        if steps := dataset.get("pipeline"):
            end = _end_of_geometry(dataset, recipe, setting)
            dataset.set("pipeline", [*steps[:end], dict(step), *steps[end:]])
        else:
            pending += splits.wrapped(dataset)


def _end_of_geometry(dataset: Section, recipe: Recipe, setting: str) -> int:
    """The index of the first step that prepares the finished image for the model."""
    end = _index_of(dataset, lambda step: any(has_role(step.values, one) for one in _FINISHING))
    if end is None:
        message = f"{dataset.key_of('pipeline')} has no Normalize, Pad or DefaultFormatBundle, "
        message += "so the place for another step is not known."
        raise recipe.fault(setting, message, "Leave it out, and add the step to the model itself.")
    return end


def _index_of(dataset: Section, matches: Callable[[Section], bool]) -> int | None:
    return next((n for n, step in enumerate(dataset.sections("pipeline")) if matches(step)), None)


def _wrap(dataset: Section, **wrapper: Any) -> None:
    """Put a dataset inside a wrapper, in its place in the config."""
    inner = dict(dataset.values)
    dataset.values.clear()
    for name, value in wrapper.items():
        dataset.set(name, value)
    dataset.values["dataset"] = inner
