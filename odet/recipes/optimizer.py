"""Apply a recipe's optimizer, learning rate, schedule and warm-up."""

import math
from typing import Any

from odet.config import splits
from odet.config.components import has_role, registered_class, registered_names
from odet.config.extras import set_extra
from odet.config.sections import Section, plain
from odet.config.settings import loader_settings
from odet.recipes.data import training_images
from odet.recipes.recipe import Choice, Recipe, defaults_of
from odet.recipes.timing import counts_in_epochs, run_length

_UNUSABLE = {
    "lbfgs": "it evaluates the model several times a step",
    "sparseadam": "it takes only sparse gradients",
    "muon": "it takes only matrices, not convolutions or biases",
}
_KEPT_KEYS = ("constructor", "paramwise_cfg")
_ACCUMULATING = {
    "OptimizerHook": "GradientCumulativeOptimizerHook",
    "Fp16OptimizerHook": "GradientCumulativeFp16OptimizerHook",
}

POLICIES = {
    "step": "Step",
    "linear": "odet.Linear",
    "cosine": "odet.Cosine",
    "cosine_with_restarts": "odet.CosineWithRestarts",
    "polynomial": "odet.Polynomial",
    "constant": "odet.Constant",
    "constant_with_warmup": "odet.Constant",
    "lambda_decay": "odet.LambdaDecay",
}

_WARMUP_KEYS = ("warmup", "warmup_iters", "warmup_by_epoch")
_MAX_WARMUP, _USUAL_WARMUP = 0.25, 0.1  # As shares of the run.
_WARMUP_START = 0.001  # As in the zoo. MMCV's own schedules cannot start at 0.


def choose_optimizer(root: Section, recipe: Recipe) -> None:
    old = plain(root.get("optimizer", {}))
    choice = Choice.of(recipe, "optimizer", recipe.settings.optimizer)
    if reason := _UNUSABLE.get(str(choice.name).lower()):
        message = f"{choice.name} cannot train a detector: {reason}."
        raise recipe.fault("optimizer", message, "Choose another, such as AdamW or SGD.")
    names = {
        name
        for name in registered_names("optimizer")
        if name.lower() not in {*_UNUSABLE, "optimizer"}
    }
    kind = old["type"] if choice.name is None and old else choice.among(names)
    defaults = defaults_of(registered_class(kind, "optimizer"))
    defaults.pop("params", None)
    options = choice.options_among(defaults)
    if "lr" in options and recipe.settings.lr is not None:
        raise recipe.fault("optimizer.lr", "lr is set too.", "Keep one of the two.")
    if kind != old.get("type"):  # The old learning rate and momentum would not suit it.
        own = {name: defaults[name] for name in ("lr", "weight_decay") if name in defaults}
        old = {"type": kind, **own, **{name: old[name] for name in _KEPT_KEYS if name in old}}
    root.set("optimizer", old | options)


def set_learning_rate(root: Section, recipe: Recipe) -> None:
    root.ensure("optimizer").set("lr", recipe.settings.lr)


def set_auto_scaling(root: Section, recipe: Recipe) -> None:
    root.ensure("auto_scale_lr").set("enable", recipe.settings.auto_scale_lr)


def accumulate_gradients(root: Section, recipe: Recipe) -> None:
    hook, steps = root.ensure("optimizer_config"), recipe.settings.gradient_accumulation_steps
    kind = hook.get("type", "OptimizerHook")
    if steps == hook.get("cumulative_iters", 1):
        return
    if kind not in (*_ACCUMULATING, *_ACCUMULATING.values()) and not hook.get("cumulative_iters"):
        message = f"The model steps its optimizer with {kind}, which does not accumulate."
        raise recipe.fault("gradient_accumulation_steps", message, "Leave it out.")
    hook.set("type", _ACCUMULATING.get(kind, kind))
    hook.set("cumulative_iters", steps)


def clip_gradients(root: Section, recipe: Recipe) -> None:
    norm = recipe.settings.max_grad_norm
    root.ensure("optimizer_config").set("grad_clip", {"max_norm": norm} if norm else None)


def average_weights(root: Section, recipe: Recipe) -> None:
    """odet's moving average replaces any EMA hook that the model has."""
    hooks = root.get("custom_hooks", [])
    if others := [hook for hook in hooks if not has_role(hook, "ema hook")]:
        root.set("custom_hooks", others)
    else:
        root.drop("custom_hooks")
    set_extra(root, "ema_decay", recipe.settings.ema_decay)


def choose_schedule(root: Section, recipe: Recipe) -> None:
    settings, old = recipe.settings, root.get("lr_config", {})
    choice = Choice.of(recipe, "lr_scheduler_type", settings.lr_scheduler_type)
    name = choice.among(POLICIES)
    hook_class = registered_class(f"{POLICIES[name]}LrUpdaterHook", "hook")
    defaults = {"by_epoch": False} | defaults_of(hook_class)
    if name == "step":
        defaults |= {"by_epoch": True}
    options = choice.options_among(defaults)
    by_epoch = options.setdefault("by_epoch", defaults["by_epoch"] and counts_in_epochs(root))
    if by_epoch and not counts_in_epochs(root):
        raise recipe.fault(
            choice.setting, "An iteration-based run has no epochs.", "Leave out by_epoch."
        )
    if name == "step":
        options = {
            "step": _milestones(root, choice, options),
            "warmup_ratio": _WARMUP_START,
        } | options
    warmup = {key: old[key] for key in _WARMUP_KEYS if key in old and name != "constant"}
    warmup |= {"warmup": "linear"} if warmup.get("warmup") else {}
    is_asked = settings.warmup_steps or settings.warmup_ratio
    if name == "constant" and is_asked:
        raise recipe.fault(choice.setting, "It has no warm-up.", "Choose constant_with_warmup.")
    if name == "constant_with_warmup" and not (is_asked or warmup.get("warmup")):
        raise recipe.fault(choice.setting, "No warm-up is set.", "Set warmup_steps.")
    root.set("lr_config", {"policy": POLICIES[name], **options, **warmup})


def _milestones(root: Section, choice: Choice, options: dict[str, Any]) -> Any:
    """The given milestones, or else the zoo's usual ones, at 2/3 and 11/12 of the run."""
    step = options.get("step")
    if step is None and options["by_epoch"] == counts_in_epochs(root):
        return sorted({run_length(root) * 2 // 3, run_length(root) * 11 // 12} - {0})
    if not all(type(at) is int and at > 0 for at in (step if type(step) is list else [step])):
        remedy = "Give the milestones at which the learning rate decays, such as `step: [8, 11]`."
        raise choice.recipe.fault(f"{choice.setting}.step", f"It is {step!r}.", remedy)
    return step


def shorten_warmup(root: Section, recipe: Recipe) -> None:
    """The model's warm-up was chosen for other data, and may be longer than this whole run."""
    settings, schedule = recipe.settings, Section(root.get("lr_config", {}))
    is_own = settings.warmup_steps is None and settings.warmup_ratio is None
    if not (is_own and schedule.get("warmup")) or schedule.get("warmup_by_epoch"):
        return
    if (length := schedule.get("warmup_iters", 0)) > _MAX_WARMUP * (steps := _steps(root)):
        _set_warmup_share(root, _USUAL_WARMUP)
        message = f"The model's warm-up would take {length:,} of about {steps:,.0f} steps, "
        message += f"so it is cut to {_USUAL_WARMUP:.0%} of the run."
        setting = "dataset_dir" if settings.dataset_dir else "step_num"
        recipe.note(setting, message, "Set warmup_steps or warmup_ratio to choose.")


def _steps(root: Section) -> float:
    """The run's steps on one device, or infinity if the data is not here to count."""
    if not counts_in_epochs(root):
        return run_length(root)
    if (found := training_images(root)) is None:
        return math.inf
    images = len(found) * math.prod(one.get("times", 1) for one in splits.datasets(root, "train"))
    return run_length(root) * math.ceil(images / loader_settings(root, "train")["samples_per_gpu"])


def set_warmup(root: Section, recipe: Recipe) -> None:
    if steps := recipe.settings.warmup_steps:
        _set_warmup(root, steps, by_epoch=False)
    elif share := recipe.settings.warmup_ratio:
        _set_warmup_share(root, share)
    else:
        for schedule in root.sections("lr_config"):
            schedule.set("warmup", None)
            schedule.set("warmup_iters", 0)
            schedule.drop("warmup_by_epoch")


def _set_warmup_share(root: Section, share: float) -> None:
    length = round(share * run_length(root), 6)
    by_epoch = counts_in_epochs(root)
    _set_warmup(root, length if by_epoch else math.ceil(length), by_epoch=by_epoch)


def _set_warmup(root: Section, length: float, *, by_epoch: bool) -> None:
    schedule = root.ensure("lr_config")
    policy = schedule.values.setdefault("policy", POLICIES["constant"])
    if not (schedule.get("warmup") or policy.startswith("odet.")):
        schedule.values.setdefault("warmup_ratio", _WARMUP_START)
    schedule.set("warmup", schedule.get("warmup", "linear"))
    schedule.set("warmup_iters", length)
    schedule.set("warmup_by_epoch", by_epoch)
