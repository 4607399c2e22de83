"""Apply a recipe's augmentation, its tiles and its images without boxes to the training data."""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any

from odet.config import splits
from odet.config.components import has_role
from odet.config.extras import set_extra
from odet.config.keys import keys
from odet.config.sections import Section
from odet.framework import ComponentRole
from odet.project.generation import generation
from odet.recipes.data import training_images
from odet.recipes.recipe import Recipe

# Mirroring both ways is a flip along the diagonal. All four outcomes are then equally likely.
_FLIPS: dict[bool | str, tuple[float, str | list[str] | None]] = {
    False: (0.0, None),  # The step stays, because `Collect` reads what it records.
    "horizontal": (0.5, "horizontal"),
    "vertical": (0.5, "vertical"),
    "both": (0.75, ["horizontal", "vertical", "diagonal"]),
}
_LATER = "switch_pipeline"
_FINISHING: tuple[ComponentRole, ...] = ("normalize", "pad", "formatting")


def keep_empty_images(root: Section, recipe: Recipe) -> None:
    keeps = bool(recipe.settings.keep_empty_images)
    for source in splits.sources(root, "train"):
        source.set(keys().drops_empty_images, not keeps)
    for crop in _steps_that(root, "crop") if keeps else ():
        crop.set("allow_negative_crop", True)  # Otherwise it rejects each of them.


def set_flips(root: Section, recipe: Recipe) -> None:
    choice = recipe.settings.flips
    chance, direction = _FLIPS["horizontal" if choice is True else choice or False]
    if choice and not _steps_that(root, "flip"):
        _add_step(root, recipe, "flips", {"type": "RandomFlip"})
    for step in _steps_that(root, "flip"):
        step.set(keys().flip_probability, chance)
        if direction:
            step.set("direction", direction)


def jitter_scale(root: Section, recipe: Recipe) -> None:
    if amount := recipe.settings.scale_jitter:
        _add_step(root, recipe, "scale_jitter", {"type": "odet.ScaleJitter", "amount": amount})


def jitter_colors(root: Section, recipe: Recipe) -> None:
    _remove_steps(root, "colour jitter")
    if strength := recipe.settings.color_jitter:
        _add_step(root, recipe, "color_jitter", {"type": "odet.ColorJitter", "strength": strength})


def mix_mosaics(root: Section, recipe: Recipe) -> None:
    """Move the end of the pipeline into a wrapper, which can draw further images."""
    chance, switches = recipe.settings.mosaic, _switches(root)
    if mixing := _mixing_dataset(root):
        if chance:
            message = f"The model mixes images in its own way, in {mixing.key_of('pipeline')}."
            raise recipe.fault("mosaic", message, "Leave it out, or give 0 to switch that off.")
        if switches and not splits.wrapped(mixing):
            # The model's later pipeline does without mixing, and has the sizes that suit that.
            mixing.set("pipeline", switches[0].get(_LATER))
            hooks = root.get("custom_hooks")
            root.set("custom_hooks", [hook for hook in hooks if hook is not switches[0].values])
        _remove_steps(root, "image mixing")
    elif chance and switches:
        message = f"{switches[0].key} replaces the pipeline, which it cannot do inside a mosaic."
        raise recipe.fault("mosaic", message, "Leave it out.")
    elif chance:
        for source in splits.sources(root, "train"):
            steps, end = (
                source.get("pipeline"),
                _end_of_geometry(source, "pipeline", recipe, "mosaic"),
            )
            mosaic = {"type": "odet.Mosaic", "prob": chance}
            source.set("pipeline", steps[:end])
            _wrap(source, type="MultiImageMixDataset", pipeline=[mosaic, *steps[end:]])


def _mixing_dataset(root: Section) -> Section | None:
    """MMDetection 3 needs no wrapper for that: `CachedMosaic` keeps earlier images itself."""
    for dataset in splits.datasets(root, "train"):
        steps = list(dataset.walk("pipeline"))
        caches = generation() == 3 and any(has_role(one.values, "image mixing") for one in steps)
        if steps and (caches or splits.wrapped(dataset)):
            return dataset
    return None


def _repeats_tiles(root: Section, recipe: Recipe) -> bool:
    """A hook switches the pipeline of the outermost dataset, so that must not become a wrapper."""
    return bool(recipe.settings.dataset_dir) and not _switches(root)


def add_repeater(root: Section, recipe: Recipe) -> None:
    for source in splits.sources(root, "train") if _repeats_tiles(root, recipe) else ():
        _wrap(source, type="RepeatDataset", times=1)


def cut_tiles(root: Section, recipe: Recipe) -> None:
    size = recipe.settings.tile_size or 0
    allows_empty = bool(recipe.settings.keep_empty_images)
    tile = {"type": "odet.RandomTile", "size": size, "allow_empty": allows_empty}
    for owner, name in _with_later(root, splits.sources(root, "train")):
        loaded = _index_of(owner, name, lambda step: has_role(step.values, "annotation loader"))
        if loaded is None:
            message = f"{owner.key_of(name)} has no LoadAnnotations to cut tiles after."
            raise recipe.fault("tile_size", message, "Leave it out, or choose another model.")
        steps = owner.get(name)
        owner.set(name, [*steps[: loaded + 1], dict(tile), *steps[loaded + 1 :]])
    set_extra(root, "tile_size", size)
    images = training_images(root) if _repeats_tiles(root, recipe) else None
    if sizes := [(one.width, one.height) for one in images or () if one.width]:
        # An epoch draws about as many tiles as it takes to cover the images once.
        tiles = fmean(max(width / size, 1) * max(height / size, 1) for width, height in sizes)
        _, repeater, *_ = splits.datasets(root, "train")
        repeater.set("times", round(tiles))
    elif _switches(root):
        message = "The model switches its pipeline, so an epoch has one tile of each image."
        recipe.note("tile_size", message, "Lengthen the run to match.")
    else:
        message = "The images' sizes are not known here, so an epoch has one tile of each image."
        recipe.note("tile_size", message, "Set dataset_dir, or lengthen the run to match.")


def _switches(root: Section) -> list[Section]:
    """The hooks that give the training data another pipeline for the last epochs."""
    return [hook for hook in root.sections("custom_hooks") if hook.get(_LATER)]


def _with_later(root: Section, datasets: Iterable[Section]) -> list[tuple[Section, str]]:
    """The owner and the name of these datasets' pipelines, and of those that replace them."""
    return [(one, "pipeline") for one in datasets] + [(hook, _LATER) for hook in _switches(root)]


def _steps_that(root: Section, role: ComponentRole) -> list[Section]:
    pipelines = _with_later(root, splits.datasets(root, "train"))
    steps = (step for owner, name in pipelines for step in owner.walk(name))
    return [step for step in steps if has_role(step.values, role)]


def _remove_steps(root: Section, role: ComponentRole) -> None:
    for owner, name in _with_later(root, splits.datasets(root, "train")):
        if steps := owner.get(name):
            owner.set(name, [step for step in steps if not has_role(step, role)])


def _add_step(root: Section, recipe: Recipe, setting: str, step: dict[str, Any]) -> None:
    """Add it where the image has its final size, in the pipeline that a sample passes last."""
    for owner, name in _with_later(root, _passed_last(splits.outermost(root, "train"))):
        steps, end = owner.get(name), _end_of_geometry(owner, name, recipe, setting)
        owner.set(name, [*steps[:end], dict(step), *steps[end:]])


def _passed_last(datasets: Iterable[Section]) -> Iterator[Section]:
    for dataset in datasets:
        yield from [dataset] if dataset.get("pipeline") else _passed_last(splits.wrapped(dataset))


def _end_of_geometry(owner: Section, name: str, recipe: Recipe, setting: str) -> int:
    """The index of the first step that prepares the finished image for the model."""
    end = _index_of(owner, name, lambda step: any(has_role(step.values, one) for one in _FINISHING))
    if end is None:
        formatting = "DefaultFormatBundle" if generation() == 2 else "PackDetInputs"
        message = f"{owner.key_of(name)} has no Normalize, Pad or {formatting}, "
        message += "so the place for another step is not known."
        raise recipe.fault(setting, message, "Leave it out, and add the step to the model itself.")
    return end


def _index_of(owner: Section, name: str, matches: Callable[[Section], bool]) -> int | None:
    return next((n for n, step in enumerate(owner.sections(name)) if matches(step)), None)


def _wrap(dataset: Section, **wrapper: Any) -> None:
    """Put a dataset inside a wrapper, in its place in the config."""
    inner = dict(dataset.values)
    dataset.values.clear()
    for name, value in wrapper.items():
        dataset.set(name, value)
    dataset.values["dataset"] = inner
