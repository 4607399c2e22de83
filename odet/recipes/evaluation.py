"""Apply a recipe's metrics, and its settings for evaluations and checkpoints."""

from typing import Any

from odet.config import splits
from odet.config.extras import set_extra
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import COCO_METRICS, VOC_METRICS
from odet.project.generation import generation
from odet.recipes.lengths import counts_in_epochs
from odet.recipes.recipe import Choice, Recipe, listed
from odet.recipes.running import default_hook

_KNOWN = (*COCO_METRICS, *VOC_METRICS)
_FOLDER_METRIC = "odet.FolderMetric"
_COMPUTED_BY = {"CocoMetric": COCO_METRICS, "VOCMetric": VOC_METRICS, _FOLDER_METRIC: _KNOWN}
_KEPT_OF_COCO = ("classwise", "proposal_nums", "iou_thrs", "metric_items", "prefix")
_VALUES_OF_VOC = ("mAP", "AP", "recall@")
_VALUES_OF_COCO = ("bbox_", "segm_", "AR")


def choose_metric(root: Section, recipe: Recipe) -> None:
    metrics = listed(recipe.settings.metric)
    if recipe.settings.dataset_dir:
        metrics = [Choice(recipe, "metric", name, {}).among(_KNOWN) for name in metrics]
        if not metrics and not set(_own_metrics(root)) <= set(_KNOWN):
            metrics = ["bbox"]  # The model's metric exists only for its original dataset.
        is_usual = all(one.get("type") in _COMPUTED_BY for one in splits.metrics(root))
        if generation() == 3 and not is_usual:  # Such as LVIS's, whose values have other names.
            metrics = metrics or list(dict.fromkeys(_own_metrics(root)))
    if generation() == 3:
        _choose_evaluators(root, recipe, metrics)
    elif metrics:
        root.set("evaluation.metric", _one_or_list(metrics))
    best = default_hook(root, keys().best)
    if metrics or not best.get("save_best"):
        # "auto" takes the first metric, and in MMDetection 2, VOC's first is a rounded copy of mAP.
        is_voc = generation() == 2 and _own_metrics(root)[:1] == ["mAP"]
        best.set("save_best", "mAP" if is_voc else "auto")
        best.drop("rule")


def _own_metrics(root: Section) -> list[str]:
    if generation() == 2:
        return listed(root.get("evaluation.metric"))
    names: list[str] = []
    for metric in splits.metrics(root):
        kind = metric.get("type")  # Without `metric`, a class computes its first.
        names += listed(metric.get("metric")) or _COMPUTED_BY.get(kind, [str(kind)])[:1]
    return names


def _one_or_list(metrics: list[str]) -> str | list[str]:
    return metrics if len(metrics) > 1 else metrics[0]


def _choose_evaluators(root: Section, recipe: Recipe, metrics: list[str]) -> None:
    if recipe.settings.dataset_dir:
        names = metrics or list(dict.fromkeys(_own_metrics(root))) or ["bbox"]
        evaluator: dict[str, Any] = {"type": _FOLDER_METRIC, "metric": _one_or_list(names)}
        for own in (one for one in splits.metrics(root) if one.get("type") == "CocoMetric"):
            evaluator |= {name: own.get(name) for name in _KEPT_OF_COCO if own.get(name)}
        for split in ("val", "test"):
            root.set(keys().metrics(split), dict(evaluator))
        return
    for split in ("val", "test") if metrics else ():
        found = splits.metrics(root, split)
        if len(found) > 1 or (split == "val" and not found):
            message = f"The model has {len(found)} metrics in {keys().metrics(split)}, and not one."
            raise recipe.fault("metric", message, "Set dataset_dir, or that key under `overrides`.")
        for metric in found:
            offered = _COMPUTED_BY.get(metric.get("type"), tuple(metrics))
            if not set(metrics) <= set(offered):
                message = f"The model's {metric.get('type')} computes only {', '.join(offered)}."
                raise recipe.fault("metric", message, "Choose from those, or set dataset_dir.")
            metric.set("metric", _one_or_list(metrics))


def _with_prefix(root: Section, name: str) -> str:
    """MMEngine calls `bbox_mAP` `coco/bbox_mAP`. A recipe may leave the prefix out."""
    known = [one for one in splits.metrics(root) if one.get("type") in _COMPUTED_BY]
    if generation() == 2 or not known or not name.startswith((*_VALUES_OF_VOC, *_VALUES_OF_COCO)):
        return name
    usual = "pascal_voc" if name.startswith(_VALUES_OF_VOC) else "coco"
    return f"{known[0].get('prefix', usual)}/{name}"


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
    if strategy == "steps" and counts_in_epochs(root) and generation() == 3:
        message = "In a run of epochs, MMEngine evaluates only between them."
        raise recipe.fault("eval_steps", message, "Set eval_interval instead, or step_num too.")
    root.drop("no_validate")
    evaluation = root.ensure(keys().evaluation_schedule)
    evaluation.drop("dynamic_intervals")
    evaluation.drop(keys().evaluation_start)
    if generation() == 2:
        evaluation.set("by_epoch", strategy != "steps")
    evaluation.set(keys().evaluation_interval, settings.eval_steps or settings.eval_interval or 1)


def keep_checkpoints(root: Section, recipe: Recipe) -> None:
    options, hook = recipe.settings.model_checkpoint or {}, default_hook(root, keys().checkpoint)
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
        name = _with_prefix(root, metric) if isinstance(metric, str) else "auto" if metric else None
        root.ensure(keys().best).set("save_best", name)
        root.ensure(keys().best).drop("rule")


def stop_early(root: Section, recipe: Recipe) -> None:
    given = recipe.settings.early_stopping
    options = dict(given) if isinstance(given, dict) else {}
    if "monitor" in options:
        options["monitor"] = _with_prefix(root, str(options["monitor"]))
    set_extra(root, "early_stopping", None if given is False else options)
