"""Apply a recipe's settings for loaders, evaluations, checkpoints and logs."""

import os
from collections.abc import Callable

from odet.config import splits
from odet.config.components import has_role
from odet.config.extras import SECTION, SPEED_SWITCHES, set_extra
from odet.config.sections import Section
from odet.config.settings import COCO_METRICS, VOC_METRICS, loader_settings
from odet.recipes.recipe import Choice, Recipe, listed
from odet.recipes.timing import counts_in_epochs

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


def set_batch_size(root: Section, recipe: Recipe) -> None:
    data = root.ensure("data")
    data.drop("imgs_per_gpu")
    for loader in data.sections("train_dataloader"):
        loader.drop("samples_per_gpu")
    data.set("samples_per_gpu", recipe.settings.batch_size)


def set_evaluation_batch_size(root: Section, recipe: Recipe) -> None:
    size = recipe.settings.val_batch_size
    if size == 0:
        raise recipe.fault("val_batch_size", "It is 0.", "Give 1 or more, or -1.")
    if size == -1:
        size = loader_settings(root, "train")["samples_per_gpu"]
    for split in _EVALUATED:
        for dataset in splits.datasets(root, split):
            dataset.drop("samples_per_gpu")
        root.ensure("data").ensure(f"{split}_dataloader").set("samples_per_gpu", size)


def set_workers(root: Section, recipe: Recipe) -> None:
    count = recipe.settings.dataloader_num_workers
    suited = min((os.cpu_count() or 1) // 2, _MAX_WORKERS)
    root.ensure("data").set("workers_per_gpu", suited if count == -1 else count)


def pin_memory(root: Section, recipe: Recipe) -> None:
    for split in ("train", *_EVALUATED):
        loader = root.ensure("data").ensure(f"{split}_dataloader")
        loader.set("pin_memory", recipe.settings.dataloader_pin_memory)


def choose_metric(root: Section, recipe: Recipe) -> None:
    evaluation, known = root.ensure("evaluation"), (*COCO_METRICS, *VOC_METRICS)
    metrics = listed(recipe.settings.metric)
    if recipe.settings.dataset_dir:
        metrics = [Choice(recipe, "metric", name, {}).among(known) for name in metrics]
        if not metrics and not set(listed(evaluation.get("metric"))) <= set(known):
            metrics = ["bbox"]  # The model's metric exists only for its original dataset.
    if metrics:
        evaluation.set("metric", metrics if len(metrics) > 1 else metrics[0])
    if metrics or not evaluation.get("save_best"):
        # "auto" takes the first metric, and VOC's first is a rounded copy of mAP.
        is_voc = listed(evaluation.get("metric"))[:1] == ["mAP"]
        evaluation.set("save_best", "mAP" if is_voc else "auto")
        evaluation.drop("rule")


def schedule_evaluation(root: Section, recipe: Recipe) -> None:
    settings = recipe.settings
    recipe.refuse_both("eval_interval", "eval_steps")
    strategy = settings.eval_strategy or ("steps" if settings.eval_steps else "epoch")
    fitting = {"steps": "eval_steps", "no": None}.get(strategy, "eval_interval")
    for name in {"eval_steps", "eval_interval"} - {fitting}:
        if getattr(settings, name):
            raise recipe.fault(name, f"eval_strategy is {strategy}.", "Keep one of the two.")
    if strategy == "no":
        root.set("no_validate", True)
        return
    if strategy == "steps" and not settings.eval_steps:
        raise recipe.fault("eval_strategy", "No number of steps is given.", "Set eval_steps.")
    if strategy != "steps" and not counts_in_epochs(root):
        name = "eval_interval" if settings.eval_interval else "eval_strategy"
        raise recipe.fault(name, "An iteration-based run has no epochs.", "Set eval_steps instead.")
    root.drop("no_validate")
    evaluation = root.ensure("evaluation")
    evaluation.drop("dynamic_intervals")
    evaluation.drop("start")
    evaluation.set("by_epoch", strategy != "steps")
    evaluation.set("interval", settings.eval_steps or settings.eval_interval or 1)


def keep_checkpoints(root: Section, recipe: Recipe) -> None:
    options, hook = recipe.settings.model_checkpoint or {}, root.ensure("checkpoint_config")
    epochs, steps = options.get("every_n_epoch"), options.get("every_n_iteration")
    if epochs and (steps or not counts_in_epochs(root)):
        message = (
            "every_n_iteration is set too." if steps else "An iteration-based run has no epochs."
        )
        raise recipe.fault(
            "model_checkpoint.every_n_epoch", message, "Use every_n_iteration alone."
        )
    if epochs or steps:
        hook.set("by_epoch", bool(epochs))
        hook.set("interval", epochs or steps)
    if "keep_last" in options:
        hook.set("max_keep_ckpts", options["keep_last"])
    if (metric := options.get("save_best")) is not None:
        root.ensure("evaluation").set("save_best", "auto" if metric is True else metric or None)
        root.ensure("evaluation").drop("rule")


def stop_early(root: Section, recipe: Recipe) -> None:
    options = recipe.settings.early_stopping
    set_extra(
        root, "early_stopping", None if options is False else {} if options is True else options
    )


def set_log_interval(root: Section, recipe: Recipe) -> None:
    log = root.ensure("log_config")
    log.set("interval", recipe.settings.print_steps)
    log.values.setdefault("hooks", [{"type": "TextLoggerHook"}])


def log_short_epochs(root: Section, recipe: Recipe) -> None:
    """A folder's epoch may be shorter than the log's interval, and would then log no loss."""
    for hook in root.sections("log_config.hooks"):
        hook.set("ignore_last", False)


def use_tensorboard(root: Section, recipe: Recipe) -> None:
    options, log = recipe.settings.tensorboard, root.ensure("log_config")
    log.values.setdefault("interval", 50)
    hooks = [one for one in log.get("hooks", []) if not has_role(one, "tensorboard hook")]
    if options is not False:
        hook = {"type": "TensorboardLoggerHook"}
        hooks.append(hook | dict(options) if isinstance(options, dict) else hook)
    log.set("hooks", hooks)
