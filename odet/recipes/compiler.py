"""Apply a recipe's settings to its model's config."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from odet.config.components import component_class, parameter_names
from odet.config.keys import keys
from odet.config.load import apply_overrides, misspelt_overrides
from odet.config.origins import RecipeOrigins
from odet.config.sections import Section, lookup
from odet.config.splits import sources
from odet.diagnostics.findings import UsageError
from odet.project.generation import generation
from odet.recipes import augmentation, data, evaluation, model, optimizer, running, schedule, timing
from odet.recipes.reading import bad_recipe
from odet.recipes.recipe import Recipe

Step = Callable[[Section, Recipe], None]

# The steps in order, each with the settings that it reads. A step runs if any of those is set.
# A finding about a key that the step changed is placed at the first one that is set.
_STEPS: dict[Step, tuple[str, ...]] = {
    running.refuse_other_generations_settings: running.ONLY_IN_2,
    optimizer.require_one_optimizer: optimizer.FOR_ONE_OPTIMIZER,
    # These two add wrappers, which would move the keys that later steps have set.
    augmentation.mix_mosaics: ("mosaic",),
    augmentation.add_repeater: ("tile_size",),
    data.use_data: (
        *("dataset_dir", "classes", "image_dir"),
        *("train_split", "val_split", "test_split", "val_share"),
    ),
    data.resize: ("image_size",),
    data.pad: ("pad_size",),
    augmentation.keep_empty_images: ("keep_empty_images",),
    augmentation.cut_tiles: ("tile_size",),
    augmentation.set_flips: ("flips",),
    augmentation.jitter_scale: ("scale_jitter",),
    augmentation.jitter_colors: ("color_jitter",),
    model.use_detector_weights: ("pretrained",),
    model.use_backbone_weights: ("pretrained_backbone",),
    model.choose_losses: ("loss",),
    model.synchronise_norms: ("sync_bn",),
    timing.rescale_schedule: ("epoch_num", "step_num", "batch_size"),
    running.set_batch_size: ("batch_size",),
    running.set_evaluation_batch_size: ("val_batch_size",),
    running.set_workers: ("dataloader_num_workers",),
    running.pin_memory: ("dataloader_pin_memory",),
    optimizer.free_learning_rate: ("lr", "optimizer", "auto_scale_lr"),
    optimizer.choose_optimizer: ("optimizer",),
    optimizer.set_learning_rate: ("lr",),
    optimizer.set_auto_scaling: ("auto_scale_lr",),
    optimizer.accumulate_gradients: ("gradient_accumulation_steps",),
    optimizer.clip_gradients: ("max_grad_norm",),
    optimizer.average_weights: ("ema_decay",),
    schedule.choose_schedule: ("lr_scheduler_type",),
    schedule.shorten_warmup: ("dataset_dir", "step_num"),
    schedule.set_warmup: ("warmup_steps", "warmup_ratio"),
    evaluation.choose_metric: ("metric", "dataset_dir"),
    evaluation.schedule_evaluation: ("eval_steps", "eval_interval", "eval_strategy"),
    evaluation.keep_checkpoints: ("model_checkpoint",),
    evaluation.stop_early: ("early_stopping",),
    running.set_log_interval: ("print_steps",),
    running.use_tensorboard: ("tensorboard",),
    running.log_short_epochs: ("dataset_dir",),
    **{running.copier(name): (name,) for name in running.COPIED},
}


_OF_ANY_WRAPPER = ("type", "_delete_", "samples_per_gpu")


def compile_recipe(root: Section, recipe: Recipe) -> RecipeOrigins:
    """Change the config, and say which setting changed each key."""
    places: dict[str, str] = {}
    for step, names in _STEPS.items():
        if given := recipe.first_given(names):
            step(recorded := Section(root.values), recipe)
            for change in recorded.changes:
                places.pop(change.key, None)
                places[change.key] = recipe.where(given)
    for key, value in (recipe.settings.overrides or {}).items():
        place = f"{recipe.gathered.items['overrides'].entries[key].where}: overrides"
        own_key = key_in_dataset(root, key)
        places[own_key] = _override(root, recipe, own_key, value, place)
    remedies = {key: one.name for one in fields(recipe.settings) for key in one.metadata["sets"]}
    return RecipeOrigins(places, remedies)


def key_in_dataset(root: Section, key: str) -> str:
    """Lead `data.train.NAME` to the dataset, if the model has a wrapper without such a setting.

    A recipe's author names a split, and need not know that the model repeats or mixes its images.
    """
    if (split := keys().split_of(key)) is None:
        return key
    outer, inner = root.child(keys().dataset(split)), sources(root, split)
    name, *below = (rest := key.removeprefix(outer.key).removeprefix(".")).split(".")
    # MMDetection 3 groups a dataset's settings, as in `filter_cfg.filter_empty_gt`.
    is_a_setting = name and name not in _OF_ANY_WRAPPER and (generation() == 3 or not below)
    wrapper = component_class(outer.values, "dataset")
    if is_a_setting and len(inner) == 1 and wrapper and name not in parameter_names(wrapper):
        return inner[0].key_of(rest)
    return key


def _override(root: Section, recipe: Recipe, key: str, value: Any, place: str) -> str:
    values = dict(root.values)
    for finding in misspelt_overrides(values, {key: value}):
        recipe.gathered.findings.append(replace(finding, where=f"{place} ({key})"))
    try:
        apply_overrides(values, {key: _with_tuples(value, lookup(values, key.split(".")))})
    except UsageError as error:
        raise bad_recipe(error.finding.message, place, error.finding.remedy) from None
    root.values.update(values)
    return place


def _with_tuples(value: Any, old: Any) -> Any:
    """YAML has only lists, and to MMDetection a list of two numbers is not a size."""
    if isinstance(value, dict):
        return {key: _with_tuples(item, lookup(old, [key])) for key, item in value.items()}
    if not isinstance(value, list) or not isinstance(old, list | tuple):
        return value
    is_sizes = isinstance(old, tuple) or any(isinstance(item, tuple) for item in old)
    if is_sizes and all(isinstance(item, int | float) for item in value):
        return tuple(value)
    return [_with_tuples(item, () if is_sizes else None) for item in value]
