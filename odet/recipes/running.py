"""Apply a recipe's settings for loaders and logs, and those that are only copied."""

import os
from collections.abc import Callable
from pathlib import Path

from odet.config import splits
from odet.config.components import has_role
from odet.config.extras import SECTION, SPEED_SWITCHES
from odet.config.keys import SPLITS, keys
from odet.config.sections import Section
from odet.config.settings import batch_size, loader_sections
from odet.project.generation import generation
from odet.recipes.recipe import Recipe, listed

# The settings that go as they are to one key of the config.
COPIED = {
    "output_dir": "work_dir",
    "resume_from": "resume_from",
    "seed": "seed",
    "ignore_findings": "ignore_findings",
    **{
        name: f"{SECTION}.{name}"
        for name in (
            *("max_iters", "val_loss", "load_best_model_at_end"),
            *("freeze", "freeze_bn", "dataloader_drop_last", "export"),
            *("amp", "amp_level", "amp_dtype", "amp_loss_scale", "amp_keep_fp32"),
            *SPEED_SWITCHES,
        )
    },
}

_MAX_WORKERS = 4
_EVALUATED = ("val", "test")
_DEFAULT_HOOKS: dict[str, dict[str, object]] = {
    "default_hooks.checkpoint": {"type": "CheckpointHook", "interval": 1},
    "default_hooks.logger": {"type": "LoggerHook"},
}
_TENSORBOARD_BACKEND = "TensorboardVisBackend"
ONLY_IN_2 = ("fast_loader", "multigrid")


def copier(name: str) -> Callable[[Section, Recipe], None]:
    """The step that copies one of the settings in `COPIED` to its key."""

    def copy(root: Section, recipe: Recipe) -> None:
        value, (parent, _, key) = getattr(recipe.settings, name), COPIED[name].rpartition(".")
        if name in ("output_dir", "resume_from"):
            value = value.replace("\\", "/") if name == "output_dir" else recipe.path(value)
        elif name == "freeze":
            value = listed(value)
        (root.ensure(parent) if parent else root).set(key, value)

    return copy


def default_hook(root: Section, key: str) -> Section:
    """The hook's settings at that key. Those that MMEngine would imply are spelt out."""
    is_implied, hook = root.get(key) is None, root.ensure(key)
    for name, value in _DEFAULT_HOOKS.get(key, {}).items():
        if is_implied or name == "type":
            hook.values.setdefault(name, value)
    return hook


def refuse_other_generations_settings(root: Section, recipe: Recipe) -> None:
    for name in ONLY_IN_2 if generation() == 3 else ():
        if getattr(recipe.settings, name):
            message = "It is for models of MMDetection 2, and this one is of MMDetection 3."
            raise recipe.fault(name, message, "Leave it out.")


def _loaders(root: Section, *names: str) -> list[Section]:
    """The section of each split's own loader. In MMDetection 3, a split without one has no data."""
    if generation() == 3:
        return loader_sections(root, *names)
    return [root.ensure(f"data.{split}_dataloader") for split in names]


def set_batch_size(root: Section, recipe: Recipe) -> None:
    root.drop("data.imgs_per_gpu")
    root.drop("data.train_dataloader.samples_per_gpu")
    root.set(keys().batch_size, recipe.settings.batch_size)


def set_evaluation_batch_size(root: Section, recipe: Recipe) -> None:
    size = recipe.settings.val_batch_size
    if size == 0:
        raise recipe.fault("val_batch_size", "It is 0.", "Give 1 or more, or -1.")
    if size == -1:
        size = batch_size(root)
    for split in _EVALUATED:
        for dataset in splits.datasets(root, split):
            dataset.drop("samples_per_gpu")
        for loader in _loaders(root, split):
            loader.set(keys().val_batch_size.rpartition(".")[2], size)


def set_workers(root: Section, recipe: Recipe) -> None:
    count = recipe.settings.dataloader_num_workers
    suited = min((os.cpu_count() or 1) // 2, _MAX_WORKERS)
    count = suited if count == -1 else count
    root.set(keys().workers, count)
    for loader in _loaders(root, *SPLITS) if generation() == 3 else ():
        loader.set("num_workers", count)
        if not count:
            loader.drop("persistent_workers")


def pin_memory(root: Section, recipe: Recipe) -> None:
    for loader in _loaders(root, *SPLITS):
        loader.set("pin_memory", recipe.settings.dataloader_pin_memory)


def set_log_interval(root: Section, recipe: Recipe) -> None:
    log = default_hook(root, keys().log)
    log.set("interval", recipe.settings.print_steps)
    if generation() == 2:
        log.values.setdefault("hooks", [{"type": "TextLoggerHook"}])


def log_short_epochs(root: Section, recipe: Recipe) -> None:
    """A folder's epoch may be shorter than the log's interval, and MMCV would then log no loss."""
    for hook in root.sections("log_config.hooks"):
        hook.set("ignore_last", False)


def use_tensorboard(root: Section, recipe: Recipe) -> None:
    (_set_tensorboard_hook if generation() == 2 else _set_tensorboard_backend)(root, recipe)


def _set_tensorboard_hook(root: Section, recipe: Recipe) -> None:
    options, log = recipe.settings.tensorboard, root.ensure("log_config")
    log.values.setdefault("interval", 50)
    hooks = [one for one in log.get("hooks", []) if not has_role(one, "tensorboard hook")]
    if options is not False:
        hook = {"type": "TensorboardLoggerHook"}
        hooks.append(hook | dict(options) if isinstance(options, dict) else hook)
    log.set("hooks", hooks)


def _set_tensorboard_backend(root: Section, recipe: Recipe) -> None:
    options, listed_now = recipe.settings.tensorboard, root.sections(keys().services)
    backends = [one.values for one in listed_now if one.get("type") != _TENSORBOARD_BACKEND]
    if options is not False:
        backend, given = (
            {"type": _TENSORBOARD_BACKEND},
            options if isinstance(options, dict) else {},
        )
        if "log_dir" in given:
            backend["save_dir"] = Path(given["log_dir"], given.get("comment", "")).as_posix()
        elif given.get("comment"):
            message = "MMEngine names the folder of a run's events itself."
            raise recipe.fault("tensorboard.comment", message, "Give log_dir too, or leave it out.")
        backends.append(backend)
        root.ensure("visualizer").values.setdefault("type", "DetLocalVisualizer")
    root.set(keys().services, backends or None)
